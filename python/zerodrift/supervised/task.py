"""The examples of one dataset, as the engine takes them."""

from __future__ import annotations

import functools
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from zerodrift import _engine, worker
from zerodrift.data import Rows, Selection
from zerodrift.data.dataset import rows_of
from zerodrift.data.examples import Layout
from zerodrift.data.rows import ROWS_PER_CHECK
from zerodrift.errors import InputError, RunError
from zerodrift.model import Model
from zerodrift.options import Settings
from zerodrift.rewards.loading import load_function
from zerodrift.status import phase
from zerodrift.supervised.labels import TEXT_OPTIONS, Labeller, Tokens
from zerodrift.task import memory_limit
from zerodrift.terminal import notice
from zerodrift.text import auto_tokenizer

MEANS = ("loss", "entropy", "mean_token_accuracy")
_TOKENS_PER_PIECE = 4096  # of an evaluation, which a signal can stop only between two
_DATA_OPTIONS = (
    *(*TEXT_OPTIONS, "dataset_config", "dataset_split", "eos_token"),
    *("max_length", "truncation_mode", "completion_only_loss", "assistant_only_loss"),
)


def read_examples(
    source: Any, selection: Selection, settings: Settings, formatting_func: Any
) -> tuple[Rows, Layout]:
    layout = Layout(
        settings["prompt_column"] or "prompt",
        settings["answer_column"] or "completion",
        settings["dataset_text_field"],
        settings["system_prompt"],
        settings["chat_template_kwargs"],
        formatting_func and load_function(formatting_func, "formatting_func"),
    )
    return rows_of(source, selection, layout.names, memory_limit(settings)), layout


class SupervisedTask:
    """`examples` has an entry for each row. One with no label is empty, and the engine skips it."""

    def __init__(self, rows: Rows, layout: Layout, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        self._cancelled = False
        labeller = Labeller(model, settings)
        self.examples: list[_engine.Example] = []
        memory, engine_bytes, self._cut = memory_limit(settings), 0, 0
        with phase("tokenizing", len(rows), "rows") as progress:
            for place, tokens in zip(rows.places, labeller.tokenize(rows, layout), strict=True):
                model.check_ids(tokens.ids, f"{place}: the row")
                self.examples.append(self._labelled(tokens))
                engine_bytes += 128 + 5 * len(self.examples[-1][1])  # for the engine's copy
                progress.done += 1
                if progress.done % ROWS_PER_CHECK == 0:
                    memory.check(f"the tokens of the rows up to {place}", engine_bytes)
        self.is_conversational = labeller.is_conversational
        self.lengths = [len(ids) for ids, _ in self.examples if len(ids)]
        self._report_lengths(rows)

    @property
    def longest(self) -> int:
        return max(self.lengths)

    def engine_options(self) -> dict[str, Any]:
        """Those that follow from the rows and the model."""
        settings, options = self._settings, {}
        if settings["packing"]:
            sequences, limit = settings["prompts_per_step"], settings["max_length"]
            rows = round(sequences * limit * len(self.lengths) / sum(self.lengths))
            options["prompts_per_step"] = rows = min(rows, len(self.lengths))
            notice(
                f"packing: an update takes {rows:,} rows, which fill about "
                f"{sequences} x {limit:,} tokens"
            )
        name, config = "router_aux_loss_coef", self._model.config
        if settings[name] is None and any(config[key] for key in config if "experts" in key):
            if (value := config.get(name)) is None:
                value = worker.call(
                    auto_tokenizer.default_setting, str(config.get("model_type")), name
                )
            options[name] = value or 0.0
        return options

    def digest(self) -> str:
        return self._digest

    @functools.cached_property
    def _digest(self) -> str:
        digest = hashlib.blake2b(digest_size=16)
        for ids, is_label in self.examples:
            digest.update(len(ids).to_bytes(8, "little") + ids.astype("<i4").tobytes() + is_label)
        return digest.hexdigest()

    def description(self) -> dict[str, str]:
        """What it was made from, for `run.json`."""
        options = {name: self._settings[name] for name in _DATA_OPTIONS}
        given = {name: str(value) for name, value in options.items() if value is not None}
        return given | self._model.description()

    def evaluate(self, policy: _engine.Policy) -> dict[str, Any]:
        parts = []
        with phase("evaluating", len(self.lengths), "rows") as progress:
            for examples in self._pieces():
                if self._cancelled:
                    raise RunError("the evaluation was cancelled")
                parts.append(policy.evaluate(examples, self._model.options))
                progress.done += len(examples)
        labels, rows = int(sum(part["num_labels"] for part in parts)), len(self.lengths)
        means = {
            name: math.fsum(part[name] * (part["num_labels"] / labels) for part in parts)
            for name in MEANS
        }
        counts = {"num_labels": labels, "rows": rows, "skipped_rows": len(self.examples) - rows}
        return {**means, **counts}

    def cancel(self) -> None:
        """Fails the `evaluate` in progress, and every later one until `reopen`."""
        self._cancelled = True

    def reopen(self) -> None:
        self._cancelled = False

    def _pieces(self) -> Iterator[list[_engine.Example]]:
        """The cuts order a sum, so they follow from the rows alone."""
        piece, tokens = [], 0
        for example in (one for one in self.examples if one[1]):
            piece.append(example)
            tokens += len(example[0])
            if tokens >= _TOKENS_PER_PIECE:
                yield piece
                piece, tokens = [], 0
        if piece:
            yield piece

    def _labelled(self, tokens: Tokens) -> _engine.Example:
        ids = np.array(tokens.ids, np.int32)
        is_label = np.ones(len(ids), bool)
        for mask in tokens.masks:
            is_label &= np.array(mask, bool)
        if (limit := self._settings["max_length"]) is not None and len(ids) > limit:
            self._cut += 1
            from_start = self._settings["truncation_mode"] == "keep_start"
            kept = slice(limit) if from_start else slice(-limit, None)
            ids, is_label = ids[kept].copy(), is_label[kept]
        # Nothing comes before the first token, to predict it from.
        return (ids, is_label.tobytes()) if is_label[1:].any() else (ids[:0].copy(), b"")

    def _report_lengths(self, rows: Rows) -> None:
        limit, context = self._settings["max_length"], self._model.context_length
        if not self.lengths:
            cause = f" within max_length ({limit}); raise it" if self._cut else ""
            raise InputError(f"no row has a token to learn from{cause} (see {rows.locate(0)})")
        if self._cut:
            notice(f"{self._cut:,} of {len(rows):,} rows are cut to max_length ({limit})")
        if context is not None and self.longest > context:
            notice(
                f"a row of {self.longest} tokens passes the model's context of {context} "
                "(max_position_embeddings)"
            )
