"""Tokenizing whole conversations, and finding the replies in them. It runs in the worker process.

The ids are always those of one rendering of the whole conversation. Other renderings only locate
things in it, since a template may write a turn differently once another follows.
"""

import contextlib
import json
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from zerodrift.data.rows import excerpt
from zerodrift.errors import InputError
from zerodrift.text import turns
from zerodrift.text.auto_tokenizer import Source, Template

Messages = list[dict[str, Any]]

_MARKS_REPLIES = re.compile(r"\{%-?\s*generation\s*-?%\}")  # as transformers looks for them
_STAND_IN = "ZERODRIFT0REPLY"
_QUOTED_ARGUMENTS = (
    "a tool call's arguments are text, which the chat template quotes, and the model would learn "
    "to; give them as an object"
)


class Conversation(NamedTuple):
    place: str
    prompt: Messages  # may be empty
    rest: Messages
    variables: dict[str, Any]


class Encoded(NamedTuple):
    ids: list[int]
    prompt_ids: list[int]  # as a sampler would get the prompt
    in_reply: list[int] | None  # for each token, if it was asked for
    notices: dict[str, str]  # by topic, what the template did that the user may not expect


class StopHeaders(NamedTuple):
    """The next speaker's header, where that is all that ends a reply (GLM); otherwise ""."""

    after_text: str
    after_call: str


def stop_headers(source: Source, variables: dict[str, Any]) -> StopHeaders:
    def header(turn: turns.Message, following: turns.Message) -> str:
        with contextlib.suppress(InputError):  # If the rows fail too, they say so.
            renderer = turns.Renderer(source, variables)
            stop = renderer.stop_token(turn, following)
            if stop is not None and stop.opens_next_turn:
                return str(renderer.tokenizer.decode([stop.id]))
        return ""

    result = {"role": "tool", "name": "tool", "content": "result"}
    after_text = header(turns.REPLY, turns.QUESTION)
    return StopHeaders(after_text, after_text and header(turns.calling("tool", {}), result))


def encode(
    source: Source, conversations: list[Conversation], find_replies: bool
) -> tuple[list[Encoded], bool]:
    """Also returns whether the template asked for the date."""
    template, results = Template(source), []
    headers: dict[object, StopHeaders] = {}  # by what chooses among a tokenizer's templates
    for conversation in conversations:
        variables = conversation.variables
        choice = (variables.get("chat_template"), variables.get("tools") is None)
        if choice not in headers:
            headers[choice] = stop_headers(source, variables)
        try:
            rendering = _Rendering(template, conversation, headers[choice])
            results.append(rendering.encode(find_replies))
        except InputError as error:
            raise InputError(f"{conversation.place}: {error}") from None
    return results, template.dated


def common_length(first: Any, second: Any) -> int:
    """Of the longest prefix that two texts, or two lists of ids, share."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are no paths)


class _Rendering:
    def __init__(
        self, template: Template, conversation: Conversation, headers: StopHeaders
    ) -> None:
        self._template = template
        self._headers = headers
        self._prompt = conversation.prompt
        self._messages = conversation.prompt + conversation.rest
        self._variables = conversation.variables
        self._text: str = self._render(self._messages)
        last = self._messages[-1]
        header = headers.after_call if last.get("tool_calls") else headers.after_text
        self._whole = self._text + header if last["role"] == "assistant" else self._text

    def encode(self, find_replies: bool) -> Encoded:
        whole = self._tokenize(self._whole)
        prompt_ids = self._render(self._prompt, True, tokenize=True) if self._prompt else []
        in_reply = self._reply_mask(whole["offset_mapping"]) if find_replies else None
        return Encoded(whole["input_ids"], prompt_ids, in_reply, dict(self._notices()))

    def _render(self, messages: Messages, opens_reply: bool = False, **options: Any) -> Any:
        fixed = {"tokenize": False, "return_dict": False, "add_generation_prompt": opens_reply}
        return self._template.apply(messages, **self._variables | fixed | options)

    def _reply_mask(self, offsets: list[tuple[int, int]]) -> list[int]:
        choice = (self._variables.get(name) for name in ("chat_template", "tools"))
        if _MARKS_REPLIES.search(self._template.tokenizer.get_chat_template(*choice)):
            asked = dict.fromkeys(("tokenize", "return_dict", "return_assistant_tokens_mask"), True)
            marked = list(self._render(self._messages, **asked)["assistant_masks"])
            return marked + [1] * (len(offsets) - len(marked))
        roles = enumerate(message["role"] for message in self._messages)
        spans = [self._with_stop(*self._span_of(i)) for i, role in roles if role == "assistant"]
        # Some tokenizers trim the offsets of a blank token to an empty range at its end.
        return [
            any(start < last and min(first, last - 1) < end for start, end in spans)
            for first, last in offsets
        ]

    def _with_stop(self, start: int, end: int) -> tuple[int, int]:
        """A reply's span, extended over the stop header that follows it."""
        header = next((one for one in self._headers if self._whole.startswith(one, end)), "")
        return start, end + len(header) if end > start else end

    def _span_of(self, index: int) -> tuple[int, int]:
        """The characters of a reply: what follows the assistant's header, to the turn's end."""
        before, text = self._messages[:index], self._text
        opened = self._render(before, True) if before else ""
        closed = self._render(self._messages[: index + 1])
        if before and text.startswith(opened) and text.startswith(closed):
            return len(opened), len(closed)
        # The template rewrites history. A stand-in for the reply shows what surrounds it.
        stand_in = {"role": "assistant", "content": _STAND_IN}
        whole = self._render([*before, stand_in, *self._messages[index + 1 :]])
        head, found, tail = whole.partition(_STAND_IN)
        if not found:
            return 0, 0  # The template leaves the reply out.
        closing = self._render([*before, stand_in]).partition(_STAND_IN)[2]
        later = tail[self._closing_length(tail, closing) :]
        if not text.endswith(later):
            raise InputError(
                f"cannot tell where message {index} ends, as the chat template writes later ones "
                "differently without it; mark the replies in it with {% generation %}"
            )
        start = common_length(head, text)
        if before and text.startswith(self._render(before)):  # Sampling starts after `opened`.
            start = min(start, common_length(opened, text))
        return start, len(text) - len(later)

    def _closing_length(self, tail: str, closing: str) -> int:
        """How many characters of `tail`, the text after a reply, belong to the reply's turn.

        `closing` is what follows the same reply when it is the last message.
        """
        if not (tail and closing):
            return 0
        ours, last = (self._tokenize(text) for text in (tail, closing))
        # Some templates end the last turn with another token than the others.
        tokens = max(1, common_length(ours["input_ids"], last["input_ids"]))
        return int(ours["offset_mapping"][tokens - 1][1])

    def _tokenize(self, text: str) -> Any:
        return self._template.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)

    def _notices(self) -> Iterator[tuple[str, str]]:
        for message in reversed(self._messages):  # so that the first of a topic stands
            texts = (message.get(key) for key in ("content", "reasoning_content", "thinking"))
            parts = [p for t in texts if isinstance(t, str) for p in re.split(r"</?think>", t)]
            for call in message.get("tool_calls") or ():
                function = (call.get("function") or call) if isinstance(call, dict) else {}
                parts.append(str(function.get("name", "")))
                arguments = function.get("arguments")
                if isinstance(arguments, str) and f'"{_escaped(arguments)}"' in self._text:
                    yield "arguments", _QUOTED_ARGUMENTS
            for part in map(str.strip, parts):
                # A template may write a tool's result as JSON.
                if part not in self._text and _escaped(part) not in self._text:
                    fate = "so the model does not see it"
                    yield "left out", f"the chat template leaves out {excerpt(part)}, {fate}"


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
