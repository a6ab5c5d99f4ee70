"""A rollout in the terms of a reward function: prompts, completions and columns."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from zerodrift.episodes.transcript import AgentTranscript, Transcript, last_turn, tool_metrics
from zerodrift.rewards.loading import RewardFunction, is_built_in
from zerodrift.rewards.outputs import copy_containers, jsonable
from zerodrift.rewards.signature import RENDERED_PROMPTS

if TYPE_CHECKING:
    from zerodrift._engine import Group, Rollout
    from zerodrift.data import Dataset
    from zerodrift.rewards.tags import SpecialTags
    from zerodrift.text import Tokenizer


class Batch:
    """Its lists have an entry for each completion."""

    def __init__(
        self,
        rollout: Rollout,
        dataset: Dataset,
        tokenizer: Tokenizer,
        tags: SpecialTags,
        chat_template_kwargs: Mapping[str, Any] | None,
    ) -> None:
        self._groups = groups = rollout["groups"]
        self._dataset = dataset
        self._tokenizer = tokenizer
        self._tags = tags
        self._chat_template_kwargs = chat_template_kwargs
        self._sampled = [completion for group in groups for completion in group["completions"]]
        self._ids = [completion["ids"] for completion in self._sampled]
        self.rows = [dataset.rows[group["row"]] for group in groups for _ in group["completions"]]

    @functools.cached_property
    def texts(self) -> list[str]:
        return self._tokenizer.decode(self._ids)

    def supply(self, given: Mapping[str, Any], source: str, function: RewardFunction) -> Any:
        """Each function gets lists of its own, so one that edits them harms nothing else."""
        if source in given:
            return given[source]
        if source == "prompts":
            return copy_containers(self._prompts())
        if source == "completions":
            return self._completions(function)
        if source == "completion_ids":
            return copy_containers(self._ids)
        if source == RENDERED_PROMPTS:
            return [text for group in self._groups for text in self._render(group, function)]
        return [copy_containers(row[source]) for row in self.rows]

    def notes(self) -> list[dict[str, Any]]:
        """For the lines of rollouts.jsonl."""
        pairs = zip(self._prompts(), self.texts, strict=True)
        return [{"prompt": jsonable(prompt), "completion": text} for prompt, text in pairs]

    def metrics(self) -> dict[str, float]:
        return {}

    def _prompts(self) -> list[Any]:
        return [row["prompt"] for row in self.rows]

    def _completions(self, function: RewardFunction) -> list[Any]:
        tagged = self._tags.decode(self._ids) if self._tags and is_built_in(function) else None
        return list(map(_in_style_of, self.rows, tagged or self.texts))

    def _render(self, group: Group, function: RewardFunction) -> list[str]:
        row, count = self._dataset.rows[group["row"]], len(group["completions"])
        if isinstance(row["prompt"], str):
            return [self._tokenizer.render(row["prompt"], None)] * count
        # A built-in reads only the last tag. Decoding shows that without the template's process.
        if is_built_in(function) and (ids := group.get("prompt_ids")):
            return self._tokenizer.decode([ids], skip_special_tokens=False) * count
        variables = self._dataset.template_variables(row, self._chat_template_kwargs)
        return [self._tokenizer.render(row["prompt"], variables)] * count


class _ConversationBatch(Batch, abc.ABC):
    """A completion is all the messages after the prompt. A built-in reward gets the last reply."""

    @property
    @abc.abstractmethod
    def transcripts(self) -> Sequence[Transcript | AgentTranscript]: ...

    @abc.abstractmethod
    def _last_replies(self) -> list[str]: ...

    def notes(self) -> list[dict[str, Any]]:
        pairs = zip(super().notes(), self.transcripts, strict=True)
        return [note | {"messages": jsonable(one.messages)} for note, one in pairs]

    def _completions(self, function: RewardFunction) -> list[Any]:
        if is_built_in(function):
            return list(map(_in_style_of, self.rows, self._last_replies()))
        return [copy_containers(one.messages) for one in self.transcripts]

    def _render(self, group: Group, function: RewardFunction) -> list[str]:
        own = [one.get("own_prompt_ids", []) for one in group["completions"]]
        prompts = [group["prompt_ids"] + ids for ids in own]
        return self._tokenizer.decode(prompts, skip_special_tokens=False)


class EpisodeBatch(_ConversationBatch):
    """Episodes with tools or an environment."""

    @functools.cached_property
    def transcripts(self) -> list[Transcript]:
        return [Transcript.of(completion) for completion in self._sampled]

    def metrics(self) -> dict[str, float]:
        return tool_metrics(self.transcripts)

    def _prompts(self) -> list[Any]:
        return list(map(Transcript.prompt, self.transcripts, super()._prompts()))

    def _last_replies(self) -> list[str]:
        decode = self._tags.decode if self._tags else self._tokenizer.decode
        return decode(list(map(last_turn, self._sampled)))


class AgentBatch(_ConversationBatch):
    """Episodes that an agent played. The ids are those of each one's first trajectory."""

    @functools.cached_property
    def transcripts(self) -> list[AgentTranscript]:
        return [AgentTranscript.of(completion) for completion in self._sampled]

    def _prompts(self) -> list[Any]:
        return [one.prompt for one in self.transcripts]

    def _last_replies(self) -> list[str]:
        return [one.messages[-1]["content"] if one.messages else "" for one in self.transcripts]


def _in_style_of(row: Mapping[str, Any], text: str) -> Any:
    return text if isinstance(row["prompt"], str) else [{"role": "assistant", "content": text}]
