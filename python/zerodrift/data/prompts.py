"""A prompt: text, or a conversation in text."""

import re
from collections.abc import Mapping
from typing import Any

from zerodrift.data.columns import unpack
from zerodrift.data.rows import excerpt
from zerodrift.errors import InputError

Prompt = str | list[dict[str, Any]]

STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


class JoinedParts(str):
    """The content of a message that was a list of text parts, which some templates read."""

    parts: list[dict[str, Any]]


def as_prompt(value: Any, place: str, *, may_be_blank: bool = False) -> Prompt:
    """Checks that a cell is text or a conversation in text."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str) and STARTS_AS_MESSAGES.match(value):
        value = unpack(value)
    if isinstance(value, str) and value.strip():
        return checked_text(value, place)
    if isinstance(value, (list, tuple)):
        messages = [as_message(message, place) for message in value]
        if any(may_be_blank or message.get("content", "").strip() for message in messages):
            return messages
    if value is None or isinstance(value, (str, list, tuple)):
        raise InputError(f"{place}: the prompt is empty")
    raise InputError(
        f"{place}: a prompt must be text or a list of {{role, content}}; found {excerpt(value)}"
    )


def as_opening(value: Any, place: str) -> Prompt:
    """The same where an environment adds to the prompt, which may so be empty or missing."""
    if value is None or (isinstance(value, str) and not value.strip()):
        return [{"role": "user", "content": ""}]
    return as_prompt(value, place, may_be_blank=True)


def with_system_prompt(prompt: Prompt, system_prompt: str | None) -> Prompt:
    """Any system prompt, even an empty one, makes a conversation of a plain prompt."""
    if system_prompt is None:
        return prompt
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if system_prompt and messages[0]["role"] != "system":
        return [{"role": "system", "content": system_prompt}, *messages]
    return messages


def refuse_images(cells: Mapping[str, Any], place: str) -> None:
    for name in ("image", "images"):
        if isinstance(image := cells.get(name), (list, dict)) and not image:
            continue
        if image is not None:
            raise InputError(f"{place}: images are not supported; remove the column {name!r}")


def as_message(message: Any, place: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f"{place}: a message needs a role and content; found {excerpt(message)}")
    content = message.get("content")
    if isinstance(content, list):
        content = JoinedParts("".join(_text_of_part(part, place) for part in content))
        content.parts = message["content"]
    if not isinstance(content, str) and not (content is None and message.get("tool_calls")):
        raise InputError(f"{place}: a message's content must be text; found {excerpt(message)}")
    # Arrow gives every message every field that any message has, as null.
    fields = {key: value for key, value in message.items() if value is not None}
    # A template compares roles exactly, and may drop a message from "User" without a word.
    role = fields.pop("role").strip().lower()
    text = {} if content is None else {"content": checked_text(content, place)}
    return {"role": role, **fields, **text}


def _text_of_part(part: Any, place: str) -> str:
    if isinstance(part, Mapping) and isinstance(text := part.get("text"), str):
        return text
    raise InputError(f"{place}: images and other media are not supported; found {excerpt(part)}")


def checked_text(text: str, place: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{place}: the text holds half a character, {text[error.start]!a}"
        ) from None
    return text
