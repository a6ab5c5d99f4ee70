"""From a row to its ids, and to the masks that say which are labels, with TRL's meanings."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from zerodrift.data import Rows
from zerodrift.data.columns import unpack
from zerodrift.data.examples import Example, Layout
from zerodrift.data.rows import ROWS_PER_CHECK, excerpt
from zerodrift.errors import InputError
from zerodrift.model import Model
from zerodrift.options import Settings
from zerodrift.task import notice_unusable_tools
from zerodrift.terminal import notice
from zerodrift.text import Tokenizer
from zerodrift.text.conversations import Conversation, common_length

_NO_LABEL = -100
_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_TEMPLATE_OPTIONS = ("system_prompt", "chat_template_kwargs")
TEXT_OPTIONS = ("prompt_column", "answer_column", "dataset_text_field", *_TEMPLATE_OPTIONS)


class Tokens(NamedTuple):
    ids: list[int]
    masks: list[list[int]]  # A token is a label if it is set in all of them.


class Labeller:
    def __init__(self, model: Model, settings: Settings) -> None:
        self.is_conversational = False  # known once the first row is out
        self._model, self._settings = model, settings
        self._noticed: set[str] = set()

    def tokenize(self, rows: Rows, layout: Layout) -> Iterator[Tokens]:
        kind = layout.kind_of(rows)
        if kind == "ids":
            self._check_options(kind, layout, rows.rows[0])
            masks = self._mask_columns(rows.rows[0])
            for row, place in zip(rows.rows, rows.places, strict=True):
                yield _given_tokens(row, masks, place)
            return
        tokenizer = self._model.require_tokenizer()
        examples = zip(rows.places, layout.examples(rows, kind), strict=True)
        batch = list(itertools.islice(examples, ROWS_PER_CHECK))
        self.is_conversational = batch[0][1].is_conversation
        self._check_options(kind, layout, rows.rows[0])
        encode = self._conversations if self.is_conversational else self._texts
        while batch:
            yield from encode(batch, tokenizer)
            batch = list(itertools.islice(examples, ROWS_PER_CHECK))

    def _check_options(self, kind: str, layout: Layout, first: dict[str, Any]) -> None:
        """Refuses a mask that the rows cannot have, and names the options that cannot act."""
        settings, has_ids = self._settings, kind == "ids"
        if settings["assistant_only_loss"] and not (
            self.is_conversational or (has_ids and first.keys() & {"assistant_masks", "labels"})
        ):
            raise InputError("assistant_only_loss needs conversations, and these rows hold none")
        has_prompt = kind == "completion" or (has_ids and "completion_mask" in first)
        if settings["completion_only_loss"] and not has_prompt:
            notice(
                "completion_only_loss has no effect: the rows have no prompt and completion"
                + "; see assistant_only_loss" * self.is_conversational
            )
        if has_ids or layout.formatting_func is not None:
            idle = [*TEXT_OPTIONS, *["formatting_func"] * has_ids]
        else:
            idle = [] if self.is_conversational else list(_TEMPLATE_OPTIONS)
            idle += ["dataset_text_field"] * (kind == "completion")
        given = settings.values | {"formatting_func": layout.formatting_func}
        if unused := [name for name in idle if given.get(name) not in (None, "text", {})]:
            held = "ids" if has_ids else "messages" if self.is_conversational else "plain text"
            notice(f"the rows give {held}, so these have no effect: {', '.join(unused)}")
        if self.is_conversational:
            notice_unusable_tools(first)

    def _texts(self, batch: list[tuple[str, Example]], tokenizer: Tokenizer) -> Iterator[Tokens]:
        if (eos := tokenizer.eos_token) is None:
            raise InputError("the tokenizer has no EOS to end a row with; set eos_token")
        wholes = [f"{one.prompt}{str(one.rest).removesuffix(eos)}{eos}" for _, one in batch]
        prompts = tokenizer.encode_prompts([one.prompt for _, one in batch])
        for (place, one), prompt_ids, ids in zip(
            batch, prompts, tokenizer.encode_prompts(wholes), strict=True
        ):
            yield Tokens(ids, self._completion_mask(prompt_ids if one.prompt else [], ids, place))

    def _conversations(
        self, batch: list[tuple[str, Example]], tokenizer: Tokenizer
    ) -> Iterator[Tokens]:
        chats = [Conversation(place, *one) for place, one in batch]  # type: ignore[arg-type]
        replies = self._settings["assistant_only_loss"]
        encoded = tokenizer.encode_conversations(chats, find_replies=replies)
        for chat, (ids, prompt_ids, in_reply, notices) in zip(chats, encoded, strict=True):
            if in_reply is not None and not any(in_reply):
                raise InputError(f"{chat.place}: assistant_only_loss finds no reply in the row")
            roles = {message["role"] for message in chat.rest} - _ROLES
            if replies and roles:
                notices["role"] = (
                    f"the role {min(roles)!r} is not the assistant's, so it is not learned"
                )
            for topic, text in notices.items():
                self._notice_once(topic, f"{chat.place}: {text}")
            masks = self._completion_mask(prompt_ids, ids, chat.place)
            yield Tokens(ids, masks if in_reply is None else [*masks, in_reply])

    def _completion_mask(
        self, prompt_ids: list[int], ids: list[int], place: str
    ) -> list[list[int]]:
        """The completion starts where the row's ids leave those of its prompt alone."""
        if not prompt_ids or self._settings["completion_only_loss"] is False:
            return []
        start = common_length(prompt_ids, ids)
        if start < len(prompt_ids):
            (end,) = self._model.require_tokenizer().decode(
                [prompt_ids[start:]], skip_special_tokens=False
            )
            self._notice_once(
                "boundary",
                f"{place}: the prompt's end, {excerpt(end)}, has other tokens once the completion "
                "follows, so the model learns in another context than it is prompted with",
            )
        return [[0] * start + [1] * (len(ids) - start)]

    def _mask_columns(self, first: dict[str, Any]) -> list[str]:
        """Of rows that hold ids. Those that the first has, every row must have."""
        if first.get("labels") is not None:
            return ["labels"]
        names = [n for n in ("assistant_masks", "completion_mask") if first.get(n) is not None]
        if (wanted := self._settings["completion_only_loss"]) is None:
            wanted = first.keys() >= {"prompt", "completion"}
            if "completion_mask" in names and not wanted:
                notice("as in TRL, the column completion_mask needs completion_only_loss=True")
        return [name for name in names if wanted or name != "completion_mask"]

    def _notice_once(self, topic: str, text: str) -> None:
        if topic not in self._noticed:
            self._noticed.add(topic)
            notice(f"{text}. This is said once.")


def _given_tokens(row: dict[str, Any], masks: list[str], place: str) -> Tokens:
    ids = _integers(row, "input_ids", place)
    if min(ids, default=0) < 0:
        raise InputError(f"{place}: input_ids holds {min(ids)}, which is no token")
    plain = {
        "attention_mask": [1] * len(ids),
        "position_ids": list(range(len(ids))),
        "seq_lengths": [len(ids)],
    }
    for name, expected in plain.items():
        if row.get(name) is not None and _integers(row, name, place) != expected:
            raise InputError(
                f"{place}: by its {name}, the row is padded or packed; give each sequence a row "
                "of its own, as it is"
            )
    columns = {name: _integers(row, name, place) for name in masks}
    for name, values in columns.items():
        if len(values) != len(ids):
            raise InputError(f"{place}: {len(ids)} input_ids, but {len(values)} in {name}")
    if (labels := columns.get("labels")) is None:
        return Tokens(ids, list(columns.values()))
    if any(label not in (token, _NO_LABEL) for token, label in zip(ids, labels, strict=True)):
        raise InputError(f"{place}: a label must be its own token, unshifted, or {_NO_LABEL}")
    return Tokens(ids, [[label != _NO_LABEL for label in labels]])


def _integers(row: dict[str, Any], name: str, place: str) -> list[int]:
    values = unpack(row.get(name))
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, list | tuple) or not all(isinstance(one, int) for one in values):
        raise InputError(f"{place}: {name} must be a list of integers; found {excerpt(values)}")
    return list(values)
