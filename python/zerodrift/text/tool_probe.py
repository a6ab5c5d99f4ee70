"""Finding a model's `ToolFormat`, by rendering a made-up call. It runs in the worker process.

Chat templates are edited too often to be recognised by their text, so only their output counts.
"""

from typing import Any

from zerodrift.errors import InputError
from zerodrift.text import response_templates, turns
from zerodrift.text.auto_tokenizer import Source
from zerodrift.text.conversations import common_length
from zerodrift.text.response_templates import ResponseTemplate
from zerodrift.text.turns import QUESTION, REPLY, Message, ToolFormat
from zerodrift.worker import refusing

# Lower-case letters, which even a toy vocabulary can spell.
_NAME, _PARAMETER, _VALUE, _OUTPUT = "probetool", "probekey", "probevalue", "probeoutput"
_CALL = turns.calling(_NAME, {_PARAMETER: _VALUE})
_RESULT = {"role": "tool", "name": _NAME, "content": _OUTPUT}
_SCHEMA = {
    "type": "function",
    "function": {
        "name": _NAME,
        "description": "a tool",
        "parameters": {
            "type": "object",
            "properties": {_PARAMETER: {"type": "string", "description": "an argument"}},
            "required": [_PARAMETER],
        },
    },
}

_OTHER_TEMPLATE = "use a model that was tuned for tools, or give the option chat_template"
_OWN_PARSER = "give the option chat_template, or put a response_template in tokenizer_config.json"


def tool_format(source: Source, variables: dict[str, Any]) -> ToolFormat:
    return _Probe(source, variables).tool_format()


def _refusal(cause: str, remedy: str) -> InputError:
    return InputError(f"the model cannot call tools: {cause}; {remedy}")


class _Probe:
    def __init__(self, source: Source, variables: dict[str, Any]) -> None:
        self._renderer = turns.Renderer(source, variables)
        self._tokenizer = self._renderer.tokenizer
        self._added = self._tokenizer.added_tokens_decoder
        if self._tokenizer.chat_template is None and not variables.get("chat_template"):
            raise _refusal("its tokenizer has no chat template", _OTHER_TEMPLATE)
        self._opened = self._renderer.ids([QUESTION])
        try:
            self._whole = self._renderer.ids([QUESTION, _CALL, _RESULT])
        except InputError as error:
            cause = f"a conversation with a tool's call and result fails ({error})"
            raise _refusal(cause, _OTHER_TEMPLATE) from None

    def tool_format(self) -> ToolFormat:
        if not self._shows(_OUTPUT, self._whole):
            raise _refusal("its chat template leaves out a tool's result", _OTHER_TEMPLATE)
        stops = self._stop_tokens()
        template = self._own_response_template() or self._known_response_template(stops)
        first = self._header_token(template)
        shows_schemas = self._shows(_NAME, self._renderer.ids([QUESTION], tools=[_SCHEMA]))
        header = first if first in self._added else None
        return ToolFormat(template, stops, shows_schemas, header, self._shows(_VALUE, self._whole))

    def _shows(self, text: str, ids: list[int]) -> bool:
        return text in self._tokenizer.decode(ids)

    def _stop_tokens(self) -> tuple[int, ...]:
        after_call = self._closing_token(_CALL, _RESULT)
        if after_call is None:
            cause = "its chat template ends a turn with no special token of the tokenizer"
            raise _refusal(cause, _OTHER_TEMPLATE)
        unwritten = map(self._tokenizer.get_added_vocab().get, response_templates.UNWRITTEN_STOPS)
        stops = {after_call, self._closing_token(REPLY, QUESTION), *unwritten}
        return tuple(sorted(token for token in stops if token is not None))

    def _closing_token(self, turn: Message, following: Message) -> int | None:
        stop = self._renderer.stop_token(turn, following)
        return None if stop is None else stop.id

    def _own_response_template(self) -> ResponseTemplate | None:
        template: ResponseTemplate | None = self._tokenizer.response_template
        if template is not None:
            with refusing("the tokenizer's response_template is not valid"):
                self._tokenizer.get_response_parser(template, prefix="")
            if "tool_calls" not in template["fields"]:
                raise _refusal("its response_template has no field tool_calls", "add one")
        return template

    def _known_response_template(self, stops: tuple[int, ...]) -> ResponseTemplate:
        if not self._shows(_VALUE, self._whole):
            granite = response_templates.GRANITE_3
            has_token = response_templates.GRANITE_3_CALL in self._tokenizer.get_added_vocab()
            if has_token and self._header_token(granite) is not None:
                return granite
            cause = "its chat template does not write tool calls"
            raise _refusal(cause, f"use a model that was tuned for tools, {_OWN_PARSER}")
        end = turns.end_of_first_reply(self._opened, self._whole, stops)
        # The parser reads from the header on, so the cut between prefix and turn does not matter.
        call = turns.Turn([self._whole[end - 1]], self._whole[: end - 1], [_SCHEMA])
        for template in response_templates.FAMILIES.values():
            parsed = turns.parse(self._tokenizer, template, call)
            if parsed == _CALL and self._header_token(template) is not None:
                return template
        written = self._tokenizer.decode(
            self._whole[common_length(self._opened, self._whole) : end]
        )
        known = ", ".join(response_templates.FAMILIES)
        cause = f"its chat template writes a call as {written!r}, unlike those of {known}"
        raise _refusal(cause, _OWN_PARSER)

    def _header_token(self, template: ResponseTemplate) -> int | None:
        """The token at which the template's start anchor begins, if the prompt has that anchor."""
        from transformers.utils.chat_parsing.response_templates import load_response_template

        anchor = load_response_template(template).start_anchor_re
        for start in reversed(range(len(self._opened))):
            if anchor.search(self._tokenizer.decode(self._opened[start:])):
                return self._opened[start]
        return None
