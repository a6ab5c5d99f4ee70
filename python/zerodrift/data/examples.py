"""The rows of supervised training: text, a prompt and its completion, a conversation, or ids."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from zerodrift.data.columns import MISSING, lookup, require, unpack
from zerodrift.data.dataset import Dataset
from zerodrift.data.prompts import (
    STARTS_AS_MESSAGES,
    Prompt,
    as_message,
    checked_text,
    refuse_images,
    with_system_prompt,
)
from zerodrift.data.rows import Row, Rows, excerpt
from zerodrift.errors import InputError
from zerodrift.terminal import notice
from zerodrift.tracebacks import raised

Kind = Literal["ids", "completion", "messages", "text"]

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Example(NamedTuple):
    """A row that is yet to be tokenized. Its two parts are both text, or both messages."""

    prompt: Prompt  # empty unless the row has a prompt and a completion
    rest: Prompt
    variables: dict[str, Any]  # for the chat template

    @property
    def is_conversation(self) -> bool:
        return not isinstance(self.rest, str)


@dataclass(frozen=True)
class Layout:
    """Where a dataset's rows hold their text, and what is added to it."""

    prompt_column: str = "prompt"
    completion_column: str = "completion"
    text_column: str = "text"
    system_prompt: str | None = None
    template_variables: Mapping[str, Any] | None = None
    formatting_func: Callable[[Row], Any] | None = None

    @property
    def names(self) -> list[str]:
        return [self.prompt_column, self.completion_column, self.text_column, "messages"]

    def kind_of(self, rows: Rows) -> Kind:
        """The first row decides, as in TRL. A column that the user named comes before others."""
        row, place = rows.rows[0], rows.locate(0)
        if "input_ids" in row:
            return "ids"
        if self.formatting_func is not None:
            return "text"
        if (self.prompt_column, self.completion_column) != ("prompt", "completion"):
            return "completion"
        if self.text_column != "text":
            return "text"
        found: dict[Kind, list[str]] = {
            "completion": ["prompt", "completion"],
            "messages": [_messages_column(row)],
            "text": ["text"],
        }
        kinds = [kind for kind, names in found.items() if all(_has(row, name) for name in names)]
        if not kinds:
            raise InputError(
                f"{place}: found nothing to learn from among the keys {list(row)}. A row needs "
                "'messages', 'prompt' and 'completion', or 'text'; name other columns with "
                "prompt_column and answer_column, or dataset_text_field"
            )
        others = [name for kind in kinds[1:] for name in found[kind]]
        if unused := others + ["system"] * _has(row, "system"):
            notice(f"{place}: the model learns from {found[kinds[0]]}, and does not see {unused}")
        return kinds[0]

    def examples(self, rows: Rows, kind: Kind) -> Iterator[Example]:
        first = None
        for place, row in zip(rows.places, rows.rows, strict=True):
            refuse_images(row, place)
            prompt, rest = self._parts(row, kind, place)
            try:
                variables = Dataset.template_variables(row, self.template_variables)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            example = Example(prompt, rest, variables)
            first = first or example
            if example.is_conversation != first.is_conversation:
                raise InputError(
                    f"{place}: plain text and conversations are mixed (see {rows.locate(0)})"
                )
            yield example

    def _parts(self, row: Row, kind: Kind, place: str) -> tuple[Prompt, Prompt]:
        if kind == "text":
            if self.formatting_func is None:
                return "", _text(require(row, self.text_column, place), self.text_column, place)
            try:
                text = self.formatting_func(dict(row))
            except Exception as error:
                raise InputError(f"{place}: formatting_func {raised(error)}") from error
            return "", _text(text, "what formatting_func returns", place)
        if kind == "messages":
            column = _messages_column(row)
            messages = _messages(unpack(require(row, column, place)), column, place)
            return [], with_system_prompt(messages, self.system_prompt)
        prompt = _text_or_messages(row, self.prompt_column, place, unpacks=True)
        # After a plain prompt, text that looks like messages is what the model should write.
        unpacks = not isinstance(prompt, str)
        completion = _text_or_messages(row, self.completion_column, place, unpacks=unpacks)
        plain = isinstance(completion, str) and self.system_prompt is None
        prompt = with_system_prompt(prompt, None if plain else self.system_prompt or "")
        if isinstance(completion, str) and not isinstance(prompt, str):
            completion = [{"role": "assistant", "content": completion}]
        return prompt, completion


def _has(row: Row, name: str) -> bool:
    value = lookup(row, name)
    return value is not MISSING and value is not None


def _messages_column(row: Row) -> str:
    sharegpt = _has(row, "conversations") and not _has(row, "messages")
    return "conversations" if sharegpt else "messages"


def _text(value: Any, what: str, place: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"{place}: {what} must be text; found {excerpt(value)}")
    return checked_text(value, place)


def _text_or_messages(row: Row, column: str, place: str, *, unpacks: bool) -> Prompt:
    value = require(row, column, place)
    if unpacks and isinstance(value, str) and STARTS_AS_MESSAGES.match(value):
        value = unpack(value)
    if isinstance(value, list | tuple) or hasattr(value, "shape"):
        return _messages(value, column, place)
    return _text(value, column, place)


def _messages(value: Any, column: str, place: str) -> list[dict[str, Any]]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple) or not value:
        raise InputError(
            f"{place}: {column} must be a list of {{role, content}}; found {excerpt(value)}"
        )
    return [as_message(_from_sharegpt(message), place) for message in value]


def _from_sharegpt(message: Any) -> Any:
    if not isinstance(message, Mapping) or not {"from", "value"} <= message.keys():
        return message
    fields = dict(message)
    role, content = fields.pop("from"), fields.pop("value")
    return fields | {"role": _SHAREGPT_ROLES.get(str(role), role), "content": content}
