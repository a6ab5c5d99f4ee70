"""A model's tokenizer and chat template."""

import itertools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from zerodrift.data.columns import Prompt
from zerodrift.errors import InputError
from zerodrift.hub import resolve_model
from zerodrift.text import files
from zerodrift.text.template import ChatTemplate

_UNREADABLE_FORMATS = ("tokenizer.model", "spiece.model", "vocab.json", "vocab.txt", "tekken.json")
_BATCH = 1024  # An encoding is far larger than its ids, so a dataset is not encoded all at once.


class Tokenizer:
    size: int
    """One more than the largest id."""
    eos_token_ids: list[int]
    """The tokenizer's own; the engine reads those in the model's config files."""

    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, model_folder: Path | None = None
    ) -> "Tokenizer | None":
        """None if the folder has no tokenizer. An adapter's base is its `model_folder`."""
        folder = Path(folder)
        if not (folder / "tokenizer.json").exists():
            for name in _UNREADABLE_FORMATS:
                if (folder / name).exists():
                    raise InputError(
                        f"{folder} has {name} but no tokenizer.json; write one with transformers: "
                        "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
                    )
            return None
        try:
            return cls(folder, model_folder or folder)
        except InputError:
            raise
        except Exception as error:  # `tokenizers` raises plain Exception.
            reason = f"{error} is missing" if isinstance(error, KeyError) else error
            raise InputError(f"{folder / 'tokenizer.json'} is not a tokenizer: {reason}") from None

    def __init__(self, folder: Path, model_folder: Path) -> None:
        config = files.read_config(folder)
        backend: Any = tokenizers.Tokenizer.from_str(
            json.dumps(files.read_pipeline(folder, config, model_folder))
        )
        # From tokenizers 1.0 on, encoding is a compiled tokenizer's job.
        self._backend = backend.compile() if hasattr(backend, "compile") else backend
        self._folder = folder
        self._special_tokens = files.special_tokens(config)
        self._template_source = files.read_chat_template(folder, config)
        self._templates: dict[str, ChatTemplate] = {}
        self.size = max(self._backend.get_vocab().values()) + 1
        eos = self._special_tokens.get("eos_token")
        eos_id = self._backend.token_to_id(eos) if eos else None
        self.eos_token_ids = [] if eos_id is None else [eos_id]

    def render(self, prompt: Prompt, chat_template_kwargs: Mapping[str, Any] | None = None) -> str:
        """The text that the model continues. A plain prompt is that already."""
        if isinstance(prompt, str):
            return prompt
        variables = chat_template_kwargs or {}
        source = variables.get("chat_template") or self._template_source
        if source is None:
            raise InputError(
                f"the prompts are conversations, but {self._folder} has no chat template; use "
                "plain prompts and no system_prompt, or an instruction-tuned model"
            )
        if source not in self._templates:
            self._templates[source] = ChatTemplate(source, self._special_tokens)
        return self._templates[source].render(prompt, variables)

    def encode_prompts(
        self, prompts: Sequence[Prompt], chat_template_kwargs: Mapping[str, Any] | None = None
    ) -> list[list[int]]:
        """A plain prompt gets the tokenizer's BOS, if it adds one; a template writes its own."""
        ids: list[list[int]] = []
        for plain, run in itertools.groupby(prompts, key=lambda prompt: isinstance(prompt, str)):
            while batch := list(itertools.islice(run, _BATCH)):
                texts = [self.render(prompt, chat_template_kwargs) for prompt in batch]
                ids += self._encode(texts, add_special_tokens=plain)
        return ids

    def encode_completion(self, text: str) -> list[int]:
        return self._encode([text], add_special_tokens=False)[0]

    def decode(self, sequences: Sequence[Sequence[int]]) -> list[str]:
        """Drops special tokens and unknown ids. Half a character becomes U+FFFD."""
        return [
            self._backend.decode([i for i in ids if 0 <= i < self.size], skip_special_tokens=True)
            for ids in sequences
        ]

    def _encode(self, texts: list[str], *, add_special_tokens: bool) -> list[list[int]]:
        try:
            encodings = self._backend.encode_batch(texts, add_special_tokens=add_special_tokens)
        except Exception as error:  # `tokenizers` raises plain Exception.
            raise InputError(f"the tokenizer cannot encode the text: {error}") from None
        return [list(encoding.ids) for encoding in encodings]


def tokenizer_folder(processing_class: object, scratch: Path) -> Path:
    """The files of a transformers tokenizer (saved under `scratch`), a folder or a hub id."""
    if isinstance(processing_class, (str, os.PathLike)):
        folder = resolve_model(processing_class, weights=False)
    elif hasattr(processing_class, "image_processor"):
        raise InputError("images are not supported; pass the processor's .tokenizer instead")
    elif callable(save := getattr(processing_class, "save_pretrained", None)):
        folder = scratch
        folder.mkdir(parents=True, exist_ok=True)
        save(str(folder))
    else:
        raise InputError(
            "processing_class must be a transformers tokenizer, a folder or a hub id, "
            f"not {type(processing_class).__name__}"
        )
    if not (folder / "tokenizer.json").exists():
        raise InputError("processing_class has no tokenizer.json; use a fast tokenizer")
    return folder
