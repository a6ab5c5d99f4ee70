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
    continues: bool = False  # the reply goes on with the last message


class _Answer(NamedTuple):
    ids: array[int]  # of the prompt and the reply
    prompt_text: str
    shown: str
    hidden: tuple[str, ...]  # spellings of its end that the client was not shown, longest first
    stop_token: int | None
    seed: int | None  # that its request gave
    message: Message
    earlier: bytes  # a digest of the messages before it, exactly as they came

    def likeness(self, theirs: Message, earlier: bytes, seed: int | None) -> tuple[Any, ...]:
        """How surely the client's message is this reply, and not a sibling that reads alike."""
        ours = self.message
        return (
            _call_ids(ours) == _call_ids(theirs),
            self.earlier == earlier,
            sum(value == theirs.get(name) for name, value in ours.items()),
            self.seed == seed,
            self.ids,
        )

    def continued(self, text: str, tokenizer: Tokenizer) -> list[int] | None:
        """The ids of a text that begins with the prompt and the reply."""
        if not text.startswith(head := self.prompt_text + self.shown):
            return None
        rest = text[len(head) :]
        rest = rest.removeprefix(next(filter(rest.startswith, self.hidden), ""))
        return [*self.ids, *tokenizer.encode_completion(rest)]


class History:
    """Where two answers read the same, it goes by the request's seed, and then by their ids."""

    def __init__(self, episode: int) -> None:
        self.episode = episode
        self.ended = False
        self._completions: list[_Answer] = []
        self._replies: dict[bytes, list[_Answer]] = {}  # by the conversation that each ends
        self._shortest: tuple[int, list[int], Any] | None = None
        self._longest: tuple[int, list[int], list[Message]] | None = None

    def remember(self, prompt: Prompt, choice: Choice, seed: int | None) -> None:
        ids, stop, earlier = prompt.ids + choice.ids, choice.stop_reason, prompt.messages or []
        message = choice.message or {"role": "assistant", "content": choice.text}
        if prompt.continues:
            *earlier, begun = earlier
            message = begun | {"content": begun["content"] + choice.text}
        opening = (len(prompt.ids), prompt.ids, prompt.messages or prompt.text or "")
        if self._shortest is None or opening[:2] < self._shortest[:2]:
            self._shortest = opening
        if self._longest is None or (len(ids), ids) > self._longest[:2]:
            self._longest = (len(ids), ids, [*earlier, message])
        if prompt.text is None:
            return
        answer = _Answer(
            array("i", ids),
            prompt.text,
            choice.text,
            hidden=(choice.hidden, stop) if isinstance(stop, str) else (choice.hidden,),
            stop_token=stop if isinstance(stop, int) else None,
            seed=seed,
            message=message,
            earlier=_exact_digest(earlier),
        )
        if prompt.messages is not None:
            key = _keys([*earlier, message], prompt.variables)[-1]
            self._replies.setdefault(key, []).append(answer)
        elif answer.shown:
            self._completions.append(answer)

    def conversation(self) -> tuple[Any, list[Message]]:
        """The shortest prompt, and what the longest exchange has after it."""
        if self._shortest is None or self._longest is None:
            return "", []
        opening, messages = self._shortest[2], self._longest[2]
        goes_on = messages[: len(opening)] == opening
        return opening, messages[len(opening) :] if goes_on else messages

    def text_ids(self, text: str, seed: int | None, tokenizer: Tokenizer) -> list[int] | None:
        """None unless the text goes on from an earlier prompt and its completion."""
        earlier = [one for one in self._completions if text.startswith(one.prompt_text + one.shown)]
        if not earlier:
            return None
        longest = max(earlier, key=lambda a: (len(a.prompt_text + a.shown), a.seed == seed, a.ids))
        return longest.continued(text, tokenizer)

    def chat_ids(
        self, prompt: Prompt, seed: int | None, tokenizer: Tokenizer, stops: Collection[int]
    ) -> list[int] | None:
        """None unless the messages go on from an earlier conversation and its reply."""
        assert prompt.messages is not None and prompt.text is not None
        for index, key in reversed(list(enumerate(_keys(prompt.messages, prompt.variables)))):
            answers = self._replies.get(key, [])
            if prompt.continues and index + 1 == len(prompt.messages):
                # Only a reply that was cut short, with no stop token or string, can be continued.
                answers = [one for one in answers if not any(one.hidden)]
            if answers:
                echoed, earlier = prompt.messages[index], _exact_digest(prompt.messages[:index])
                answer = max(answers, key=lambda one: one.likeness(echoed, earlier, seed))
                break
        else:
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


def _call_ids(message: Message) -> list[Any]:
    return [call.get("id") for call in message.get("tool_calls") or ()]


def _exact_digest(messages: Sequence[Message]) -> bytes:
    return _digest(json.dumps(messages, sort_keys=True))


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
    """The episodes being played, keyed by a hash of each one's secret against timing attacks."""

    def __init__(self) -> None:
        self._open: dict[bytes, History] = {}

    def open(self, history: History) -> str:
        secret = secrets.token_hex(16)
        self._open[_digest(secret)] = history
        return secret

    def find(self, secret: str) -> History | None:
        return self._open.get(_digest(secret))

    def close(self, secret: str) -> None:
        self._open.pop(_digest(secret)).ended = True


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode(errors="replace")).digest()
