"""`serve`."""

import concurrent.futures
import dataclasses
import os

from zerodrift import _engine, serving
from zerodrift.cli.commands import ARGUMENTS, Request
from zerodrift.cli.inference import settings_of
from zerodrift.errors import InputError
from zerodrift.memory import MIB, advising
from zerodrift.model import Model
from zerodrift.options import Settings
from zerodrift.status import displaying, phase
from zerodrift.task import memory_limit
from zerodrift.terminal import json_line, notice
from zerodrift.training.signals import handling_stop_signals

_SIGNAL_POLL_SECONDS = 0.1
_LEAST_DEFAULT_LENGTH = 2048


def serve(request: Request) -> None:
    serving.require_extra("serve")
    from zerodrift.serving.endpoint import Endpoint
    from zerodrift.serving.guards import Access, is_loopback
    from zerodrift.serving.prompts import Prompts
    from zerodrift.serving.server import Server, listen

    given = {
        name: ARGUMENTS[name].default for name in request.command.arguments
    } | request.arguments
    settings, name = settings_of(request), request.require("model")
    if given["api_key"] == "":
        raise InputError("api_key is empty")
    key = given["api_key"] or os.environ.get(serving.KEY_VARIABLE) or None
    if not 0 <= given["port"] < 1 << 16:
        raise InputError(f"port is {given['port']}, but must be from 0 to 65535")
    if not (is_loopback(given["host"]) or key or given["allow_unauthenticated"]):
        raise InputError(
            f"others can reach the host {given['host']!r}, so it needs --api_key or "
            f"{serving.KEY_VARIABLE}; --allow_unauthenticated serves them without a key"
        )
    with listen(given["host"], given["port"]) as listener:
        with displaying(quiet=bool(settings["disable_tqdm"])), phase("loading the model"):
            model = serving.with_service(Model.find(name, settings), settings, in_run=False)
            model, policy = _load(_beside_worker(model, settings), settings)
            prompts = Prompts(model, settings)
            if model.tokenizer is not None:
                _ = prompts.chat_stops  # The template's process starts now, and not at a request.
        name, names_ids = given["served_model_name"] or name, given["return_tokens_as_token_ids"]
        endpoint = Endpoint(name, policy, prompts, settings, names_ids=names_ids)
        server = Server(endpoint, listener, Access(is_loopback(given["host"]), key), None)
        with handling_stop_signals(lambda _: server.stop()), server.running():
            ready = {"base_url": f"{server.origin}/v1", "model": name}
            print(json_line(ready | {"max_model_len": endpoint.max_model_len}), flush=True)
            while not server.ended.done():
                concurrent.futures.wait([server.ended], _SIGNAL_POLL_SECONDS)
    notice("the server has stopped")


def _load(model: Model, settings: Settings) -> tuple[Model, _engine.Policy]:
    """A context that the user did not choose is halved until it fits."""
    length = whole = model.options["max_model_len"]
    while True:
        model = dataclasses.replace(model, options=model.options | {"max_model_len": length})
        try:
            with advising(memory_limit(settings), model.options):
                policy = model.load_policy()
            break
        except InputError as error:
            length //= 2
            chosen = settings["max_model_len"] is not None
            if chosen or length < _LEAST_DEFAULT_LENGTH or "max_model_len" not in str(error):
                raise
    if length < whole:
        notice(
            f"max_model_len is {length}, as the model's context of {whole} does not fit in memory"
        )
    return model, policy


def _beside_worker(model: Model, settings: Settings) -> Model:
    """With `max_memory` less what the chat template's process takes."""
    if (limit := memory_limit(settings).limit) is None or model.tokenizer is None:
        return model
    if (taken := serving.worker_bytes(model, settings)) >= limit:
        raise InputError(
            f"the chat template's process alone takes {taken // MIB} MiB of max_memory"
        )
    return dataclasses.replace(model, options=model.options | {"max_memory": limit - taken})
