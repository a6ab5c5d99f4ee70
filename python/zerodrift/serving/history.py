"""What an episode has been told, so that a reply which comes back as text keeps its sampled ids."""

from __future__ import annotations

import hashlib
import json
import secrets
from array import array
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from zerodrift.errors import InputError
from zerodrift.text.turns import Message, end_of_first_reply

if TYPE_CHECKING:
    from zerodrift.serving.choice import Choice
    from zerodrift.text import Tokenizer


class Prompt(NamedTuple):
    ids: list[int]
    text: str | None = None  # if it was given as text, or rendered
    messages: list[Message] | None = None
    variables: Mapping[str, Any] = {}


class _Answer(NamedTuple):
    ids: array[int]  # of the prompt and the reply
    prompt_text: str
    shown: str
    hidden: tuple[str, ...]  # spellings of its end that the client was not shown, longest first
    stop_token: int | None

    def continued(self, text: str, tokenizer: Tokenizer) -> list[int] | None:
        """The ids of a text that begins with the prompt and the reply."""
        if not text.startswith(head := self.prompt_text + self.shown):
            return None
        rest = text[len(head) :]
        rest = rest.removeprefix(next(filter(rest.startswith, self.hidden), ""))
        return [*self.ids, *tokenizer.encode_completion(rest)]


class History:
    """Where two answers would do, it chooses by their ids, and never by their order."""

    def __init__(self, episode: int) -> None:
        self.episode = episode
        self._completions: list[_Answer] = []
        self._replies: dict[bytes, _Answer] = {}  # by the conversation that each ends
        self._shortest: tuple[int, list[int], Any] | None = None
        self._longest: tuple[int, list[int], list[Message]] | None = None

    def remember(self, prompt: Prompt, choice: Choice, message: Message) -> None:
        ids, stop = prompt.ids + choice.ids, choice.stop_reason
        opening = (len(prompt.ids), prompt.ids, prompt.messages or prompt.text or "")
        if self._shortest is None or opening[:2] < self._shortest[:2]:
            self._shortest = opening
        if self._longest is None or (len(ids), ids) > self._longest[:2]:
            self._longest = (len(ids), ids, [*(prompt.messages or ()), message])
        if prompt.text is None:
            return
        hidden = (choice.hidden, stop) if isinstance(stop, str) else (choice.hidden,)
        stop_token = stop if isinstance(stop, int) else None
        answer = _Answer(array("i", ids), prompt.text, choice.text, hidden, stop_token)
        if prompt.messages is None:
            self._completions += [answer] * bool(answer.shown)
        else:
            key = _keys([*prompt.messages, message], prompt.variables)[-1]
            self._replies[key] = min(answer, self._replies.get(key, answer), key=lambda a: a.ids)

    def conversation(self) -> tuple[Any, list[Message]]:
        """The shortest prompt, and what the longest exchange has after it."""
        if self._shortest is None or self._longest is None:
            return "", []
        opening, messages = self._shortest[2], self._longest[2]
        goes_on = messages[: len(opening)] == opening
        return opening, messages[len(opening) :] if goes_on else messages

    def text_ids(self, text: str, tokenizer: Tokenizer) -> list[int] | None:
        """None unless the text goes on from an earlier prompt and its completion."""
        earlier = [one for one in self._completions if text.startswith(one.prompt_text + one.shown)]
        if not earlier:
            return None
        longest = max(earlier, key=lambda one: (len(one.prompt_text + one.shown), one.ids))
        return longest.continued(text, tokenizer)

    def chat_ids(
        self, prompt: Prompt, tokenizer: Tokenizer, stops: Collection[int]
    ) -> list[int] | None:
        """None unless the messages go on from an earlier conversation and its reply."""
        assert prompt.messages is not None and prompt.text is not None
        keys = reversed(_keys(prompt.messages[:-1], prompt.variables))
        if (answer := next(filter(None, map(self._replies.get, keys)), None)) is None:
            return None
        if (ids := answer.continued(prompt.text, tokenizer)) is not None:
            return ids
        # The template writes the reply otherwise than it was sampled. Its end is found by counting
        # stop tokens, which a reply that spells one would upset.
        if any(token in stops for token in tokenizer.encode_completion(answer.shown)):
            return None
        try:
            opened = tokenizer.encode_completion(answer.prompt_text)
            end = end_of_first_reply(opened, prompt.ids, stops)
        except InputError:
            return None
        return [*answer.ids, *prompt.ids[end - (answer.stop_token not in stops) :]]


def _keys(messages: Sequence[Message], variables: Mapping[str, Any]) -> list[bytes]:
    """For each message, a digest of the conversation up to it."""
    hasher, keys = hashlib.sha256(json.dumps(variables, default=str).encode()), []
    for message in messages:
        essence: Any = message
        if message["role"] == "assistant":  # A harness keeps of a reply only what it needs.
            calls = [call["function"] for call in message.get("tool_calls") or ()]
            content = (message.get("content") or "").strip()
            essence = [content, [(call["name"], call["arguments"]) for call in calls]]
        hasher.update(json.dumps(essence, sort_keys=True).encode())
        keys.append(hasher.digest())
    return keys


class Episodes:
    """Those that are being played, each under a secret. A lookup's time says nothing of one."""

    def __init__(self) -> None:
        self._open: dict[bytes, History] = {}

    def open(self, history: History) -> str:
        secret = secrets.token_hex(16)
        self._open[_digest(secret)] = history
        return secret

    def find(self, secret: str) -> History | None:
        return self._open.get(_digest(secret))

    def close(self, secret: str) -> None:
        del self._open[_digest(secret)]


def _digest(secret: str) -> bytes:
    return hashlib.sha256(secret.encode(errors="replace")).digest()
