"""One choice of a reply, from its tokens to its text and its log-probs."""

import codecs
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from zerodrift import _engine
from zerodrift.serving.sampler import Drawn, Output, Scored
from zerodrift.text import Tokenizer


class Vocabulary:
    """What each token spells. Without a tokenizer, none spells anything."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self.special = tokenizer.special_tokens if tokenizer else {}
        self._spellings = all_ = tokenizer.spellings() if tokenizer else []
        self.longest = max(map(len, all_), default=0)
        plain = [b"" if token in self.special else text for token, text in enumerate(all_)]
        self.with_special, self.without_special = map(_engine.Spellings, (all_, plain))
        # SentencePiece marks a text's first word with a space, which its decoder takes off again.
        self.strips_first_space = tokenizer is not None and any(
            not tokenizer.decode([[token]])[0].startswith(" ")
            for token in [i for i, text in enumerate(all_) if text == b" a"][:1]
        )

    def spell(self, token: int) -> bytes:
        return self._spellings[token] if token < len(self._spellings) else b""


class Style(NamedTuple):
    """How a request wants its choices written."""

    stop_strings: Sequence[str]
    keeps_stop: bool
    skips_special: bool
    begins_text: bool  # as a message does, where a completion goes on from its prompt
    names_ids: bool  # a token is written as `token_id:7`
    # Greedy sampling gives its token the probability 1, so the model's own is reported instead.
    unfiltered: bool


class Choice:
    """After each `add`, `new_text` and the log-probs are those of that output alone."""

    def __init__(self, index: int, vocabulary: Vocabulary, style: Style) -> None:
        self.index = index
        self.ids: list[int] = []
        self.text = self.new_text = ""
        self.hidden = ""  # what was sampled after `text`: the stop, and the rest of its token
        self.message: dict[str, Any] | None = None  # if it is more than `text`
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self._vocabulary = vocabulary
        self._style = style
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._shown = 0
        self._drawn: list[Drawn] = []
        self._offsets: list[int] = []

    @property
    def new_ids(self) -> list[int]:
        return [scored[0] for scored, _ in self._drawn]

    @property
    def is_new(self) -> bool:
        return len(self.ids) == len(self._drawn)

    def add(self, output: Output) -> None:
        self._drawn, self._offsets = output.tokens, []
        style, last = self._style, len(self.ids) + len(output.tokens) - 1
        for token in self.new_ids:
            spelled = self._vocabulary.spell(token)
            if not self.ids and style.begins_text and self._vocabulary.strips_first_space:
                spelled = spelled.removeprefix(b" ")
            skipped = style.skips_special and token in self._vocabulary.special
            if len(self.ids) == last and output.finish == "stop_token":
                self.stop_reason = token
                if skipped := skipped or not style.keeps_stop:
                    self.hidden = spelled.decode(errors="replace")
            self._offsets.append(len(self.text))
            self.text += "" if skipped else self._decoder.decode(spelled)
            self.ids.append(token)
        if output.finish:
            self._finish(output.finish)
        # The end of an unfinished text may be the beginning of a stop string.
        held = 0 if output.finish else max(map(len, style.stop_strings), default=1) - 1
        self.new_text = self.text[self._shown : max(0, len(self.text) - held)]
        self._shown += len(self.new_text)

    def _finish(self, finish: str) -> None:
        self.text += self._decoder.decode(b"", final=True)
        self.finish_reason = "length" if finish == "length" else "stop"
        found = [(self.text.find(one), one) for one in self._style.stop_strings if one in self.text]
        if finish == "stop_string" and found:
            start, self.stop_reason = min(found)
            end = start + len(self.stop_reason) * self._style.keeps_stop
            self.text, self.hidden = self.text[:end], self.text[end:]

    def chat_logprobs(self) -> dict[str, Any]:
        def entry(scored: Scored) -> dict[str, Any]:
            spelled = list(self._vocabulary.spell(scored[0]))
            return {"token": self._name(scored), "logprob": self._value(scored), "bytes": spelled}

        return {
            "content": [
                entry(scored) | {"top_logprobs": list(map(entry, self._possible(others)))}
                for scored, others in self._drawn
            ]
        }

    def completion_logprobs(self) -> dict[str, Any]:
        return {
            "tokens": [self._name(scored) for scored, _ in self._drawn],
            "token_logprobs": [self._value(scored) for scored, _ in self._drawn],
            "top_logprobs": [
                {self._name(one): self._value(one) for one in (*self._possible(others), scored)}
                for scored, others in self._drawn
            ],
            "text_offset": self._offsets,
        }

    def _name(self, scored: Scored) -> str:
        if self._style.names_ids:
            return f"token_id:{scored[0]}"
        return self._vocabulary.spell(scored[0]).decode(errors="backslashreplace")

    def _value(self, scored: Scored) -> float:
        return scored[2] if self._style.unfiltered else scored[1]

    def _possible(self, alternatives: list[Scored]) -> list[Scored]:
        return [one for one in alternatives if math.isfinite(self._value(one))]
