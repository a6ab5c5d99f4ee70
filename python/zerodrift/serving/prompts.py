"""From a request's text or messages to token ids, and from a reply's ids to a message.

These block on the tokenizer and on its process, so they run apart from the event loop.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
from typing import Any

from zerodrift.chat_template import end_of_turn
from zerodrift.data.prompts import as_message
from zerodrift.data.rows import check_nesting
from zerodrift.errors import InputError
from zerodrift.model import Model
from zerodrift.options import Settings
from zerodrift.serving.choice import Choice, Vocabulary
from zerodrift.serving.history import History, Prompt
from zerodrift.serving.protocol import Conversation
from zerodrift.serving.refusal import Refusal
from zerodrift.text import response_templates
from zerodrift.text.turns import Message, ToolFormat


def too_long(message: str) -> Refusal:
    return Refusal(message, "max_model_len", code="context_length_exceeded")


class Prompts:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.model = model
        self.vocabulary = Vocabulary(model.tokenizer)
        self._settings = settings
        self._variables = settings["chat_template_kwargs"] or {}

    @functools.cached_property
    def chat_stops(self) -> list[int]:
        return list(self.model.for_conversations(self._settings).options["eos_token_ids"])

    @functools.cached_property
    def tool_format(self) -> ToolFormat:
        return self.model.require_tokenizer().tool_format({**self._variables, "tools": []})

    def text(
        self, text: str, add_special_tokens: bool, history: History | None, seed: int | None = None
    ) -> Prompt:
        tokenizer = self.model.require_tokenizer()
        self._check_length(text)
        if history is not None and (ids := history.text_ids(text, seed, tokenizer)):
            return Prompt(ids, text)
        if add_special_tokens:
            return Prompt(tokenizer.encode_prompts([text])[0], text)
        return Prompt(tokenizer.encode_completion(text), text)

    def chat(
        self, request: Conversation, history: History | None, seed: int | None = None
    ) -> Prompt:
        tokenizer = self.model.require_tokenizer()
        variables = self._variables | request.chat_template_kwargs
        if request.tools:
            variables["tools"] = request.tools
            if not self.tool_format.shows_schemas:
                raise Refusal("the chat template does not show the model any tools", "tools")
        flags = request.model_dump(include={"add_generation_prompt", "continue_final_message"})
        flags = {name: value for name, value in flags.items() if value is not None}
        given = _standard([one.model_dump(exclude_none=True) for one in request.messages])
        messages = list(map(_with_parsed_arguments, given))
        try:
            text = tokenizer.render(list(map(self._with_calls_shown, messages)), variables | flags)
        except InputError:
            if messages == given or not self.tool_format.writes_calls:
                raise
            text = tokenizer.render(given, variables | flags)  # DeepSeek's take only text.
        self._check_length(text)
        prompt = Prompt(
            tokenizer.encode_completion(text),
            text,
            messages,
            variables,
            request.continue_final_message,
        )
        if history is None:
            return prompt
        stops = {*self._closing_tokens, *(self.tool_format.stop_tokens if request.tools else ())}
        return prompt._replace(ids=history.chat_ids(prompt, seed, tokenizer, stops) or prompt.ids)

    def parse(self, prompt: Prompt, choice: Choice) -> Message:
        """The message in a finished reply to a conversation with tools."""
        tokenizer, tools = self.model.require_tokenizer(), prompt.variables["tools"]
        message = tokenizer.parse_turn(self.tool_format, choice.ids, prompt.ids, tools)
        if isinstance(stop := choice.stop_reason, str):
            for name, text in message.items():
                if choice.hidden.startswith(stop) and name != "role" and isinstance(text, str):
                    message[name] = text.partition(stop)[0]
        for index, call in enumerate(message.get("tool_calls", ())):
            # A template may write the id, so it must repeat. Mistral's wants nine characters.
            digest = hashlib.sha256(repr((prompt.ids, choice.ids, index)).encode())
            call["id"] = digest.hexdigest()[:9]
        return {"role": "assistant", **message}

    def _with_calls_shown(self, message: Message) -> Message:
        """Granite 3's template drops a message's calls, so they go into its text."""
        if not message.get("tool_calls") or self.tool_format.writes_calls:
            return message
        if self.tool_format.response_template != response_templates.GRANITE_3:
            raise Refusal("the chat template leaves out a message's tool_calls", "messages")
        functions = (call["function"] for call in message["tool_calls"])
        calls = [{"name": one["name"], "arguments": one["arguments"]} for one in functions]
        written = response_templates.GRANITE_3_CALL + json.dumps(calls, ensure_ascii=False)
        return {"role": message["role"], "content": message.get("content", "") + written}

    @functools.cached_property
    def _closing_tokens(self) -> list[int]:
        return end_of_turn(self.model.require_tokenizer(), self._variables)

    def _check_length(self, text: str) -> None:
        """Before it is encoded, which takes hundreds of bytes a token."""
        if len(text) > (limit := self.model.options["max_model_len"]) * self.vocabulary.longest:
            raise too_long(f"a prompt of {len(text):,} characters passes max_model_len ({limit})")


def _standard(given: list[Message]) -> list[Message]:
    """As chat templates expect them: all have content, and a tool's result has the tool's name."""
    messages, names = [], {}
    for index, one in enumerate(given):
        if one["role"] == "assistant":
            one.setdefault("content", "")
        message = as_message(one, f"messages[{index}]")
        if message["role"] == "developer":
            message["role"] = "system"
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        for call in message.get("tool_calls", ()):
            names[str(call.get("id"))] = call["function"]["name"]
        if message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
            message.setdefault("name", name)
        messages.append(message)
    return messages


def _with_parsed_arguments(message: Message) -> Message:
    def parsed(call: dict[str, Any]) -> dict[str, Any]:
        function = dict(call["function"])
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            function["arguments"] = json.loads(function["arguments"])
        check_nesting(function, "a tool call's arguments")
        return call | {"function": function}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(parsed, calls))} if calls else message
