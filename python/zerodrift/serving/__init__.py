"""The HTTP server, in vLLM's dialect of OpenAI's API. Only this file works without the extra."""

from __future__ import annotations

import importlib
from dataclasses import replace
from typing import TYPE_CHECKING

from zerodrift import worker
from zerodrift.errors import InputError
from zerodrift.terminal import notice

if TYPE_CHECKING:
    from zerodrift.model import Model
    from zerodrift.options import Settings

KEY_VARIABLE = "ZERODRIFT_API_KEY"
_LENGTH_IN_A_RUN = 4096


def require_extra(user: str) -> None:
    """Imports the server now, so that the memory plan counts it."""
    try:
        importlib.import_module(f"{__name__}.server")
    except ModuleNotFoundError as error:
        raise InputError(f"{user} needs {error.name}: pip install 'zerodrift[serve]'") from None


def with_service(model: Model, settings: Settings, *, in_run: bool) -> Model:
    """With the options under which the engine keeps a generator for requests."""
    length, context = settings["max_model_len"], model.context_length
    if length is None:
        length = max(_LENGTH_IN_A_RUN, 2 * settings["max_completion_length"])
        length = min(length, context or length) if in_run else context or length
    elif context is not None and length > context:
        notice(
            f"max_model_len passes the model's context of {context}; it may write nonsense there"
        )
    options = {"serve_port": settings["serve_port"] or 0, "max_model_len": length}
    return replace(model, options=model.options | options)


def worker_bytes(model: Model, settings: Settings) -> int:
    """What the process that renders chat templates takes of `max_memory` while a server runs."""
    model.for_conversations(settings)  # The worker loads the tokenizer.
    return worker.lasting_bytes()
