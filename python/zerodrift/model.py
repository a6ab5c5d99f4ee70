"""A model's files and tokenizer, and the engine options that follow from them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from zerodrift import _engine, worker
from zerodrift.chat_template import chosen_template, edited, end_of_turn
from zerodrift.data import Dataset
from zerodrift.errors import InputError
from zerodrift.hub import cached_model, resolve_model
from zerodrift.model_object import check_model_object, save_model_object, source_folder
from zerodrift.options import Settings
from zerodrift.terminal import notice
from zerodrift.text import Tokenizer
from zerodrift.text.files import read_object
from zerodrift.text.stop_strings import token_texts

_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class Model:
    folder: Path
    tokenizer: Tokenizer | None
    options: dict[str, Any]
    # config.json, or a wrapper's text_config. Unchecked: if it is at fault, the engine will say so.
    config: dict[str, Any]

    @classmethod
    def find(
        cls,
        name: Any,
        settings: Settings,
        *,
        tokenizer_folder: Path | None = None,
        weights: bool = True,
    ) -> Model:
        """`name` is a folder, a hub id, or a transformers or PEFT model. No weights are read yet.

        Without `weights`, as for a plan, none are downloaded, and the tokenizer loads when used.
        """
        earlier = _earlier_run(settings)
        if isinstance(name, str | os.PathLike):
            revision = _revision(name, settings, earlier)
            folder = resolve_model(name, revision=revision, weights=weights)
        else:
            check_model_object(name)
            tokenizer_folder = tokenizer_folder or source_folder(name)
            folder = save_model_object(name, Path(settings["output_dir"]))
        options = settings.engine_options()
        base = find_base(folder, settings["base_model"], weights=weights)
        if base is not None:
            options["base_model"] = str(base)
        config = _text_config(read_object((base or folder) / "config.json"))
        _refuse_remote_code(base or folder, tokenizer_folder or folder, settings)
        if base or options.get("lora_r"):
            _warn_of_two_rope_blocks(config)

        if tokenizer_folder is not None:
            tokenizer = Tokenizer.load(tokenizer_folder, lazy=not weights)
        else:
            load = partial(Tokenizer.load, model_folder=base or folder, lazy=not weights)
            tokenizer = load(folder) or (load(base) if base else None)
        template, eos_token = chosen_template(settings), settings.values.get("eos_token")
        if tokenizer is not None and (template or eos_token is not None):
            tokenizer = edited(tokenizer, template, eos_token)
        if tokenizer is not None and weights:
            if options.get("valid_vocab_size") is None:
                # A later transformers may add a token that the files only name.
                same_model = earlier.get("model") == str(folder.absolute())
                recorded = earlier.get("options", {}).get("valid_vocab_size") if same_model else 0
                options["valid_vocab_size"] = recorded or tokenizer.size
            if settings.method == "sft":  # The saved model must stop where its rows did.
                options["eos_token_ids"] = [*settings["eos_token_ids"], *tokenizer.eos_token_ids]
            options.setdefault("eos_token_ids", list(tokenizer.eos_token_ids))
        model = cls(folder, tokenizer, options, config)
        model.check_ids(settings["eos_token_ids"], "eos_token_ids")
        if weights and settings["stop_strings"]:
            options["token_texts"] = token_texts(
                settings["stop_strings"], model.require_tokenizer()
            )
        return model

    @property
    def tokenizer_folder(self) -> Path | None:
        """Where saved models take their tokenizer and chat template from."""
        return self.tokenizer.folder if self.tokenizer else None

    @property
    def vocab_size(self) -> int | None:
        return _positive(self.config.get("vocab_size"))

    @property
    def context_length(self) -> int | None:
        """`max_position_embeddings`, or more if RoPE is scaled to more."""
        length = _positive(self.config.get("max_position_embeddings"))
        rope = self.config.get("rope_scaling") or self.config.get("rope_parameters")
        if length is None or not isinstance(rope, dict):
            return length
        original = _positive(rope.get("original_max_position_embeddings")) or length
        factor = rope.get("factor")
        is_yarn = rope.get("rope_type", rope.get("type")) == "yarn"
        if is_yarn and isinstance(factor, int | float):
            return max(length, int(original * factor))
        return length

    def description(self) -> dict[str, str]:
        """For `run.json`. A resume announces every entry that differs from its checkpoint's.

        Earlier builds took an empty `rope_scaling` to cancel the scaling in `rope_parameters`. The
        config is the same, so only this entry tells their runs from ours.
        """
        rope = self.config.get("rope_parameters")
        if self.config.get("rope_scaling") != {} or not isinstance(rope, dict):
            return {}
        kind = rope.get("rope_type") or rope.get("type") or "default"
        return {} if kind == "default" else {"the model's RoPE scaling": str(kind)}

    def check_ids(self, ids: Sequence[int], what: str, limit: int | None = None) -> None:
        """They must be ids of the model, and below `limit` too."""
        limit = min(filter(None, (limit, self.vocab_size)), default=None)
        if limit is not None and max(ids, default=0) >= limit:
            raise InputError(f"{what} holds the token {max(ids)}, but ids run up to {limit - 1}")

    def checked_ids(self, ids: Any, place: str, name: str) -> list[int]:
        """A cell of a prompt's or a completion's ids, as its `name` says."""
        if not isinstance(ids, list) or not all(type(i) is int and 0 <= i < 2**31 for i in ids):
            raise InputError(f"{place}: {name} must be a list of token ids")
        is_prompt = name.startswith("prompt")
        if is_prompt and not ids:
            raise InputError(f"{place}: {name} is empty")
        limit = None if is_prompt else self.options.get("valid_vocab_size")
        self.check_ids(ids, f"{place}: {name}", limit)
        return ids

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            problem = f"{self.folder} has no tokenizer.json, so it cannot take text"
            if read_object(self.folder / "tokenizer_config.json").get("auto_map"):
                problem += (
                    ". Its tokenizer is code in its repository, which is never run; convert it to "
                    "a tokenizer.json, and give that as processing_class"
                )
            raise InputError(problem)
        return self.tokenizer

    def for_prompts(self, dataset: Dataset, settings: Settings) -> Model:
        """A reply in a conversation also ends where the chat template would end it.

        A base model's template may close a turn with a token that its files do not call an EOS.
        """
        plain = isinstance(dataset.rows[0]["prompt"], str)
        return self if plain else self.for_conversations(settings)

    def for_conversations(self, settings: Settings) -> Model:
        if "eos_token_ids" in settings.values and settings.method == "grpo":
            return self
        closing = end_of_turn(self.require_tokenizer(), settings["chat_template_kwargs"] or {})
        return self.ending_at(closing)

    def ending_at(self, tokens: Sequence[int]) -> Model:
        """These end a turn as well."""
        ids = list(dict.fromkeys([*self.options.get("eos_token_ids", ()), *tokens]))
        return replace(self, options={**self.options, "eos_token_ids": ids})

    def note_what_merging_loses(self) -> None:
        base = Path(self.options.get("base_model") or self.folder)
        recorded = read_object(self.folder / "base_model.json").get("quantize_base")
        in_files = {**self.config, **read_object(base / "config.json")}.get("quantization_config")
        if in_files or "nf4" in (self.options.get("quantize_base"), recorded):
            notice(
                "the base is quantised, so the adapter was merged into its dequantised weights. "
                "The result keeps their rounding errors but not their size, and quantising it "
                "again would round away much of the adapter's change."
            )

    def load_policy(self) -> _engine.Policy:
        if self.options.get("max_memory") is not None:
            worker.stop()  # The engine's plan does not count that process.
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
    # The cache that it was trained from need not be the one that the hub's client would look in.
    trained_from = Path(str(read_object(folder / "base_model.json").get("folder")))
    if cached_model(trained_from) == (name, revision) and any(trained_from.glob("*.safetensors")):
        return trained_from
    try:
        return resolve_model(name, revision=revision, weights=weights)
    except InputError as error:
        raise InputError(
            f"the adapter {folder} needs its base, but {error}; set base_model"
        ) from None


def _text_config(config: dict[str, Any]) -> dict[str, Any]:
    """A multimodal wrapper describes its language model in a section of its own."""
    section = config.get("text_config")
    if not isinstance(section, dict):
        return config
    return {"model_type": f"{config.get('model_type')}_text", **section}


def _positive(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


def _earlier_run(settings: Settings) -> dict[str, Any]:
    """The record of the run that this one would resume, if there is one.

    `train(resume_from_checkpoint=True)` comes after the model is loaded, so any run in `output_dir`
    counts, unless it is to be replaced.
    """
    resume = settings["resume_from_checkpoint"]
    try:
        if isinstance(resume, str):
            return dict(read_object(Path(resume, "state.json")).get("run", {}))
        if resume or not settings["overwrite_output_dir"]:
            return read_object(Path(settings["output_dir"], "run.json"))
    except (InputError, OSError):  # If it is resumed, the engine says what is wrong with it.
        pass
    return {}


def _revision(name: object, settings: Settings, earlier: dict[str, Any]) -> str | None:
    """A branch may have moved since the run began, so a resume takes the commit that it used."""
    given: str | None = (settings["model_init_kwargs"] or {}).get("revision")
    hub_id, commit = cached_model(str(earlier.get("model"))) or (None, None)
    resumes = settings["resume_from_checkpoint"]
    if hub_id != name or (given and (not resumes or _COMMIT.fullmatch(given))):
        return given
    notice(f"{name} is taken at the revision that this run began from, {commit}")
    return commit


def _refuse_remote_code(model_folder: Path, tokenizer_folder: Path, settings: Settings) -> None:
    keywords = settings["model_init_kwargs"] or {}
    if not (keywords.get("trust_remote_code") or settings.values.get("trust_remote_code")):
        return
    for path in (model_folder / "config.json", tokenizer_folder / "tokenizer_config.json"):
        if read_object(path).get("auto_map"):
            raise InputError(
                f"trust_remote_code asks for the code that auto_map names in {path}, and such code "
                "is never run. Leave trust_remote_code out to use the built-in architecture."
            )


def _warn_of_two_rope_blocks(config: dict[str, Any]) -> None:
    """A saved model's config.json is mended, but an adapter has none."""
    scaling, parameters = config.get("rope_scaling"), config.get("rope_parameters")
    if scaling and isinstance(scaling, dict) and isinstance(parameters, dict):
        theta = parameters.get("rope_theta")
        if theta and "rope_theta" not in scaling and config.get("rope_theta") != theta:
            notice(
                "the base's config.json has rope_scaling, so transformers ignores the rope_theta "
                f'in its rope_parameters. Merge the adapter, or add "rope_theta": {theta} there.'
            )
