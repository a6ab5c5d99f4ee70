"""What an episode came to, as text that the engine keeps with its completion."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from zerodrift._engine import Completion

Message = dict[str, Any]
_Kind = TypeVar("_Kind", bound="_Stored")


class _Stored:
    @classmethod
    def of(cls: type[_Kind], completion: Completion) -> _Kind:
        return cls(**json.loads(completion["transcript"]))

    def dumps(self) -> str:
        return json.dumps(vars(self), default=str)


@dataclasses.dataclass
class Transcript(_Stored):
    observation: str = ""  # what `reset` added to the prompt's last message
    messages: list[Message] = dataclasses.field(default_factory=list)  # that follow the prompt
    calls: int = 0
    failures: int = 0
    overlong: bool = False  # it ended at a call whose result did not fit

    def prompt(self, given: Sequence[Message]) -> list[Message]:
        """The row's prompt as the model saw it."""
        *earlier, last = given
        if not self.observation:
            return list(given)
        return [*earlier, {**last, "content": last.get("content", "") + self.observation}]


@dataclasses.dataclass
class AgentTranscript(_Stored):
    prompt: str | list[Message]  # of its shortest request
    messages: list[Message]  # what its longest request and the reply have after that
    reward: float | None


def tool_metrics(transcripts: Sequence[Transcript]) -> dict[str, float]:
    calls = sum(one.calls for one in transcripts)
    return {
        "tools/call_frequency": calls / len(transcripts),
        "tools/failure_frequency": sum(one.failures for one in transcripts) / max(calls, 1),
        "tools/overlong_frequency": sum(one.overlong for one in transcripts) / len(transcripts),
    }


def last_turn(completion: Completion) -> list[int]:
    """The ids of the last turn that the model sampled."""
    ids = completion["ids"]
    mask = completion.get("completion_mask") or [1] * len(ids)
    end = max(index for index, sampled in enumerate(mask) if sampled) + 1
    start = max((index for index in range(end) if not mask[index]), default=-1) + 1
    return ids[start:end]
