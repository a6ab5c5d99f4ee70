"""A model's files and tokenizer, and the engine options that follow from them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zerodrift import _engine
from zerodrift.data import Dataset
from zerodrift.errors import InputError
from zerodrift.hub import resolve_model
from zerodrift.options import Settings
from zerodrift.text import Tokenizer
from zerodrift.text.files import read_object


@dataclass(frozen=True)
class Model:
    folder: Path
    tokenizer: Tokenizer | None
    options: dict[str, Any]
    vocab_size: int | None  # None if config.json is at fault, which the engine will say

    @classmethod
    def find(
        cls,
        name: str | os.PathLike[str],
        settings: Settings,
        *,
        tokenizer_folder: Path | None = None,
        weights: bool = True,
    ) -> Model:
        """Downloads a hub id, and an adapter's base if that is one. No weights are read yet."""
        if not isinstance(name, str | os.PathLike):
            raise InputError(
                f"model must be a hub id or a folder, not a {type(name).__name__} object. "
                "Save the model with save_pretrained(folder), and pass the folder."
            )
        revision = (settings["model_init_kwargs"] or {}).get("revision")
        folder = resolve_model(name, revision=revision, weights=weights)
        options = settings.engine_options()
        base = find_base(folder, settings["base_model"], weights=weights)
        if base is None or tokenizer_folder is not None:
            tokenizer = Tokenizer.load(tokenizer_folder or folder)
        else:
            tokenizer = Tokenizer.load(folder, model_folder=base) or Tokenizer.load(base)
        if base is not None:
            options["base_model"] = str(base)
        if tokenizer is not None:
            if options.get("valid_vocab_size") is None:
                options["valid_vocab_size"] = tokenizer.size
            options.setdefault("eos_token_ids", list(tokenizer.eos_token_ids))
        model = cls(folder, tokenizer, options, _vocab_size(base or folder))
        model.check_ids(settings["eos_token_ids"], "eos_token_ids")
        return model

    def check_ids(self, ids: Sequence[int], what: str, limit: int | None = None) -> None:
        """They must be ids of the model, and below `limit` too."""
        limit = min(filter(None, (limit, self.vocab_size)), default=None)
        if limit is not None and max(ids, default=0) >= limit:
            raise InputError(f"{what} holds the token {max(ids)}, but ids run up to {limit - 1}")

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise InputError(f"{self.folder} has no tokenizer.json, so it cannot take text")
        return self.tokenizer

    def for_prompts(self, dataset: Dataset, settings: Settings) -> Model:
        """A reply in a conversation also ends where the chat template would end it.

        A base model's template may close a turn with a token that its files do not call an EOS.
        """
        if "eos_token_ids" in settings.values or isinstance(dataset.rows[0]["prompt"], str):
            return self
        closing = _end_of_turn(self.require_tokenizer(), settings["chat_template_kwargs"] or {})
        ids = list(dict.fromkeys([*self.options["eos_token_ids"], *closing]))
        return replace(self, options={**self.options, "eos_token_ids": ids})

    def load_policy(self) -> _engine.Policy:
        return _engine.Policy(str(self.folder), self.options)


def find_base(folder: Path, name: str | None, *, weights: bool = True) -> Path | None:
    """The folder of the base that an adapter names, or of `name`; None for a whole model."""
    if not (path := folder / "adapter_config.json").exists():
        return None
    if name is not None:
        return resolve_model(name, weights=weights)
    config = read_object(path)
    name, revision = config.get("base_model_name_or_path"), config.get("revision")
    if not isinstance(name, str):
        raise InputError(f"{path} names no base; set base_model")
    try:
        return resolve_model(name, revision=revision, weights=weights)
    except InputError as error:
        raise InputError(
            f"the adapter {folder} needs its base, but {error}; set base_model"
        ) from None


def _vocab_size(folder: Path) -> int | None:
    size = read_object(folder / "config.json").get("vocab_size")
    return size if isinstance(size, int) and size > 0 else None


def _end_of_turn(tokenizer: Tokenizer, variables: dict[str, Any]) -> list[int]:
    """The special token that the template writes after a reply, if it writes one."""
    turns = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "REPLY"}]
    try:
        text = tokenizer.render(turns, {**variables, "add_generation_prompt": False})
    except InputError:  # If the dataset's own prompts fail too, they say so.
        return []
    first = tokenizer.encode_completion(text.partition("REPLY")[2].lstrip())[:1]
    return first if tokenizer.decode([first]) == [""] else []
