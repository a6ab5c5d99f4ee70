"""Reading a sampled turn, and encoding the tools' results that follow it.

An episode's ids are only ever appended to: no sampled token is encoded again. The functions that
take a `Source` or a `Template` run in the worker process.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from zerodrift.errors import InputError
from zerodrift.text.auto_tokenizer import Source, Template
from zerodrift.text.response_templates import ResponseTemplate

Message = dict[str, Any]
Schemas = Sequence[Mapping[str, Any]]

QUESTION: Message = {"role": "user", "content": "question"}
REPLY: Message = {"role": "assistant", "content": "reply"}
# Arguments nested much deeper would pass Python's recursion limit when copied or saved.
_MAX_NESTING = 100


@dataclass(frozen=True)
class ToolFormat:
    """How a model calls tools under one chat template."""

    response_template: ResponseTemplate
    stop_tokens: tuple[int, ...]  # that end a turn, with or without a call; may include the EOS
    shows_schemas: bool  # whether the chat template puts the tools' schemas in the prompt
    header_token: int | None  # the first of the assistant's header, if that is an added token
    writes_calls: bool = True  # whether the chat template writes a message's `tool_calls`

    def open_turn(self, prefix_ids: Sequence[int]) -> list[int]:
        """The end of a prefix, from the assistant's last header. The parser reads no more."""
        backwards = range(len(prefix_ids) - 1, -1, -1)
        start = next((i for i in backwards if prefix_ids[i] == self.header_token), 0)
        return list(prefix_ids[start:])


class Turn(NamedTuple):
    ids: Sequence[int]  # as sampled, with the stop token if there was one
    prefix_ids: Sequence[int]  # all that came before
    schemas: Schemas | None  # of the tools; they give the arguments their types


def parse_turns(source: Source, template: ResponseTemplate, turns: list[Turn]) -> list[Message]:
    tokenizer = Template(source).tokenizer
    return [parse(tokenizer, template, turn) for turn in turns]


def parse(tokenizer: Any, template: ResponseTemplate, turn: Turn) -> Message:
    """A turn with a malformed call is a plain reply, as in TRL."""
    try:
        message: Message = tokenizer.parse_response(
            turn.ids, template, prefix=turn.prefix_ids, tools=turn.schemas
        )
        _check_nesting(message)
        content = message.get("content") or ""
        if isinstance(content, str):
            content = content.removesuffix(tokenizer.eos_token or "")
        message["content"] = content
        if "tool_calls" in message:
            message["tool_calls"] = [_standard_call(call) for call in message["tool_calls"]]
        return message
    except Exception:  # The parser's error depends on the text: ValueError, KeyError and others.
        text = tokenizer.decode(turn.ids, skip_special_tokens=True)
        return {"role": "assistant", "content": text}


def _standard_call(call: dict[str, Any]) -> dict[str, Any]:
    """With a `type`, and a `function` that has a `name` and `arguments`."""
    call = {"type": "function"} | (call if "function" in call else {"function": call})
    function = call["function"]
    if not isinstance(function["name"], str):
        raise ValueError("a tool's name must be text")
    if function.get("arguments") is None:
        function["arguments"] = {}
    return call


def _check_nesting(value: Any, depth: int = 0) -> None:
    if depth > _MAX_NESTING:
        raise ValueError("nested too deeply")
    if isinstance(value, (dict, list)):
        for item in value.values() if isinstance(value, dict) else value:
            _check_nesting(item, depth + 1)


class StopToken(NamedTuple):
    id: int
    opens_next_turn: bool


class Renderer:
    """Encodes short stand-in conversations, to see what the chat template puts between turns."""

    def __init__(self, source: Source, variables: Mapping[str, Any]) -> None:
        self._template = Template(source)
        self.tokenizer = self._template.tokenizer
        # The schemas are long, and stand only before the first turn, so they are left out. They
        # still choose among a tokenizer's named templates.
        self._variables = {**variables, "tools": None, "continue_final_message": False}
        if self.tokenizer.chat_template is not None:
            choice = (variables.get(name) for name in ("chat_template", "tools"))
            self._variables["chat_template"] = self.tokenizer.get_chat_template(*choice)

    def ids(self, messages: list[Message], opens_reply: bool = True, **options: Any) -> list[int]:
        fixed = {"tokenize": True, "return_dict": False, "add_generation_prompt": opens_reply}
        keywords = self._variables | fixed | options
        try:
            return list(self._template.apply(messages, **keywords))
        except InputError:  # DeepSeek's templates take a call's arguments only as text.
            return list(self._template.apply(list(map(_with_text_arguments, messages)), **keywords))

    def stop_token(self, turn: Message, following: Message) -> StopToken | None:
        """The special token that ends `turn`, or else the one that opens `following` (GLM)."""
        special = {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.special}
        closed = self.ids([QUESTION, turn], opens_reply=False)
        last = next((t for t in reversed(closed) if self.tokenizer.decode([t]).strip()), None)
        if last is not None and last in special:
            return StopToken(last, opens_next_turn=False)
        # Special tokens are counted, since a template may rewrite the turn once another follows.
        earlier = sum(token in special for token in closed)
        later = [t for t in self.ids([QUESTION, turn, following]) if t in special][earlier:]
        return StopToken(later[0], opens_next_turn=True) if later else None


def _with_text_arguments(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    (call,) = message["tool_calls"]
    return calling(call["function"]["name"], json.dumps(call["function"]["arguments"]))


def calling(name: str, arguments: dict[str, Any] | str) -> Message:
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def end_of_first_reply(opened: list[int], whole: list[int], stops: Collection[int]) -> int:
    """The index in `whole` after the stop token of the reply that `opened` asks for.

    Stop tokens are counted, because `opened` need not be a prefix of `whole`: a template may
    rewrite a turn once another follows.
    """
    ends = [index + 1 for index, token in enumerate(whole) if token in stops]
    earlier = sum(token in stops for token in opened)
    if len(ends) <= earlier:
        raise InputError("the chat template writes no stop token between a call and its result")
    return ends[earlier]


def encode_results(
    source: Source, stops: tuple[int, ...], batch: list[list[Message]], variables: dict[str, Any]
) -> list[list[int]]:
    """For each list of results, the ids from after a call's stop token to the next reply."""
    renderer, encoded = Renderer(source, variables), []
    opened = renderer.ids([QUESTION], sanitize_control_tokens=True)
    for messages in batch:
        results = [{key: _encodable(value) for key, value in m.items()} for m in messages]
        # gpt-oss heads a result with the name in the call before it.
        conversation = [QUESTION, calling(results[0]["name"], {}), *results]
        whole = renderer.ids(conversation, sanitize_control_tokens=True)
        encoded.append(whole[end_of_first_reply(opened, whole, stops) :])
    return encoded


def _encodable(value: Any) -> Any:
    """A lone surrogate becomes "?". A model can put one in a tool's name, as a JSON escape."""
    return value.encode(errors="replace").decode() if isinstance(value, str) else value
