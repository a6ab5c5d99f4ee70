"""A model's tokenizer and chat template.

transformers builds the pipeline and applies the template, in the worker process. This process holds
only the finished pipeline, with which it encodes plain text and decodes.
"""

import functools
import itertools
import os
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from zerodrift import hub, toy, worker
from zerodrift.data.prompts import Prompt
from zerodrift.errors import InputError
from zerodrift.terminal import notice
from zerodrift.text import auto_tokenizer, conversations, tool_probe, turns
from zerodrift.text.files import read_object
from zerodrift.text.turns import Message, Schemas, ToolFormat, Turn

Variables = Mapping[str, Any] | None

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
_BATCH_CHARACTERS = 1 << 17  # An encoding takes hundreds of bytes a token.


class Tokenizer:
    @classmethod
    def load(
        cls, folder: str | os.PathLike[str], *, model_folder: Path | None = None, lazy: bool = False
    ) -> "Tokenizer | None":
        """None if the folder has no tokenizer. An adapter's base is its `model_folder`."""
        if not any(Path(folder, name).exists() for name in _VOCABULARIES):
            return None
        tokenizer = cls(Path(folder), model_folder or Path(folder))
        return tokenizer if lazy or tokenizer.size else None

    def __init__(self, folder: Path, model_folder: Path) -> None:
        self.folder, self.model_folder = folder, model_folder
        kind = str(read_object(model_folder / "config.json").get("model_type"))
        name = (hub.cached_model(model_folder) or [""])[0]
        self._source = auto_tokenizer.Source(folder.absolute(), kind, name, uuid.uuid4().hex)
        self._date_announced = False

    @functools.cached_property
    def size(self) -> int:
        """One more than the largest id."""
        return int(max(self._backend.get_vocab().values(), default=-1)) + 1

    @property
    def eos_token_ids(self) -> list[int]:
        """The tokenizer's own; the engine reads those in the model's config files."""
        backend, eos = self._pipeline
        return [i for i in [backend.token_to_id(eos) if eos else None] if i is not None]

    @property
    def eos_token(self) -> str | None:
        return self._pipeline[1]

    @property
    def special_tokens(self) -> dict[int, str]:
        added = self._backend.get_added_tokens_decoder()
        return {index: token.content for index, token in added.items() if token.special}

    def render(self, prompt: Prompt, chat_template_kwargs: Variables = None) -> str:
        """The text that the model continues. A plain prompt is that already."""
        if isinstance(prompt, str):
            return prompt
        return str(self._apply_template([(prompt, chat_template_kwargs)], tokenize=False)[0])

    def encode_prompts(
        self, prompts: Sequence[Prompt], chat_template_kwargs: Variables = None
    ) -> list[list[int]]:
        return list(self.encode_each((prompt, chat_template_kwargs) for prompt in prompts))

    def encode_each(self, prompts: Iterable[tuple[Prompt, Variables]]) -> Iterator[list[int]]:
        """A plain prompt gets the tokenizer's BOS, if it adds one; a template writes its own."""
        characters = 0

        def batch_of(item: tuple[Prompt, Variables]) -> tuple[bool, int]:
            nonlocal characters
            characters += 64 + len(str(item[0]))
            return isinstance(item[0], str), characters // _BATCH_CHARACTERS

        for (plain, _), batch in itertools.groupby(prompts, batch_of):
            if plain:
                yield from self._encode([text for text, _ in batch], add_special_tokens=True)
            else:
                yield from self._apply_template(batch, tokenize=True)

    def encode_conversations(
        self, batch: list[conversations.Conversation], *, find_replies: bool
    ) -> list[conversations.Encoded]:
        results, dated = worker.call(conversations.encode, self._source, batch, find_replies)
        self._announce_date(dated)
        return results

    def stop_headers(self, variables: Variables = None) -> list[int]:
        """The headers that end a reply, under a chat template that closes none itself."""
        headers = worker.call(conversations.stop_headers, self._source, dict(variables or {}))
        return [token for header in headers for token in self.encode_completion(header)]

    def tool_format(self, variables: Variables = None) -> ToolFormat:
        """Raises InputError if the model cannot call tools. `variables` go to the chat template."""
        return worker.call(tool_probe.tool_format, self._source, dict(variables or {}))

    def parse_turn(
        self,
        format: ToolFormat,
        ids: Sequence[int],
        prefix_ids: Sequence[int],
        schemas: Schemas | None,
    ) -> Message:
        """The assistant's message in `ids`, which were sampled after `prefix_ids`.

        It always has a `content`. Each of its `tool_calls`, if it has any, holds a `function` with
        a `name` (text) and `arguments` (any JSON value). A malformed call leaves only `content`.
        """
        return self.parse_turns(format, [Turn(ids, prefix_ids, schemas)])[0]

    def parse_turns(self, format: ToolFormat, batch: Iterable[Turn]) -> list[Message]:
        """As `parse_turn` for each, in one call to the worker."""
        short = [Turn(list(ids), format.open_turn(prefix), tools) for ids, prefix, tools in batch]
        return worker.call(turns.parse_turns, self._source, format.response_template, short)

    def encode_tool_results(
        self, format: ToolFormat, tool_messages: Sequence[Message], variables: Variables = None
    ) -> list[int]:
        """The ids between a turn's stop token and the next reply. There must be a message.

        Text that spells one of the chat template's tokens is encoded as ordinary text.
        """
        return self.encode_tool_results_batch(format, [tool_messages], variables)[0]

    def encode_tool_results_batch(
        self, format: ToolFormat, batch: Iterable[Sequence[Message]], variables: Variables = None
    ) -> list[list[int]]:
        """As `encode_tool_results` for each, in one call to the worker."""
        listed, options = [list(messages) for messages in batch], dict(variables or {})
        return worker.call(turns.encode_results, self._source, format.stop_tokens, listed, options)

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)  # type: ignore[no-any-return]

    def spellings(self) -> list[bytes]:
        """By id, the bytes that a token adds to a text. They may be only part of a character."""
        backend = self._backend
        # A decoder may strip the space that begins a text, so each token follows another.
        lead = self.encode_completion("a")[-1:] or [0]
        (before,) = self.decode([lead], skip_special_tokens=False)
        texts = backend.decode_batch([[*lead, i] for i in range(self.size)], False)
        return [
            ("\ufffd" in text and _raw_bytes(backend.id_to_token(index)))
            or text.removeprefix(before).encode()
            for index, text in enumerate(texts)
        ]

    def encode_completion(self, text: str) -> list[int]:
        return self._encode([text], add_special_tokens=False)[0]

    def decode(
        self, sequences: Sequence[Sequence[int]], *, skip_special_tokens: bool = True
    ) -> list[str]:
        """Drops unknown ids. Half a character becomes U+FFFD."""
        known = ([i for i in ids if 0 <= i < self.size] for ids in sequences)
        return [self._backend.decode(ids, skip_special_tokens) for ids in known]

    @property
    def _backend(self) -> Any:
        return self._pipeline[0]

    @functools.cached_property
    def _pipeline(self) -> tuple[Any, str | None]:
        path = self.folder / "tokenizer.json"
        # The demo's leaves transformers nothing to decide, and so is not worth its import.
        if toy.is_own_tokenizer(
            lambda name: read_object(self.folder / name), self._source.model_type
        ):
            return tokenizers.Tokenizer.from_file(str(path)), toy.END
        try:
            text, eos, splits_special_tokens = worker.call(auto_tokenizer.pipeline, self._source)
        except InputError as error:
            found = next((name for name in _VOCABULARIES if (self.folder / name).exists()), "files")
            fault = f"{self.folder} has {found} but no tokenizer.json"
            fault = f"{path} is not a tokenizer" if path.exists() else fault
            raise InputError(f"{fault}; {error}") from None
        backend = tokenizers.Tokenizer.from_str(text)
        backend.encode_special_tokens = splits_special_tokens
        backend.no_padding()
        backend.no_truncation()
        return backend, eos

    def _apply_template(self, chats: Iterable[tuple[Any, Variables]], tokenize: bool) -> list[Any]:
        listed = [(messages, dict(variables or {})) for messages, variables in chats]
        results, dated = worker.call(auto_tokenizer.apply_template, self._source, listed, tokenize)
        self._announce_date(dated)
        return results

    def _announce_date(self, dated: bool) -> None:
        if dated and not self._date_announced:
            self._date_announced = True
            notice(
                f"the chat template writes today's date. It gets {auto_tokenizer.FIXED_DATE}, so "
                "that the run can be repeated; choose another with "
                'chat_template_kwargs={"today": "YYYY-MM-DD"}.'
            )

    def _encode(self, texts: list[Any], *, add_special_tokens: bool) -> list[list[int]]:
        backend = self._backend
        with worker.refusing("the tokenizer cannot encode the text"):
            encodings = backend.encode_batch(texts, add_special_tokens=add_special_tokens)
        return [encoding.ids for encoding in encodings]


def _raw_bytes(token: str) -> bytes:
    """Of a byte-fallback or byte-level token; the library's decoders give only valid text."""
    if fallback := re.fullmatch(r"<0x([0-9A-F]{2})>", token):
        return bytes.fromhex(fallback[1])
    alphabet = _byte_level_alphabet()
    return bytes(alphabet[c] for c in token) if set(token) <= alphabet.keys() else b""


@functools.cache
def _byte_level_alphabet() -> dict[str, int]:
    """Printable bytes stand for themselves, and the others, in order, for later characters."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    printable = [ord(letter) for letter in letters if ord(letter) < 256]
    others = sorted(set(range(256)) - set(printable))
    return dict(zip(letters, printable + others, strict=True))


def tokenizer_folder(processing_class: object, scratch: Path) -> Path:
    """The files of a transformers tokenizer (saved under `scratch`), a folder or a hub id."""
    if isinstance(processing_class, (str, os.PathLike)):
        folder = hub.resolve_model(processing_class, weights=False)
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
    if not any((folder / name).exists() for name in _VOCABULARIES):
        raise InputError("processing_class has no tokenizer.json; use a fast tokenizer")
    return folder
