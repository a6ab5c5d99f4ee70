"""What supervised training learns from."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from zerodrift import _engine
from zerodrift.chat_template import end_of_turn
from zerodrift.data import Selection
from zerodrift.errors import InputError
from zerodrift.options import Settings
from zerodrift.status import phase
from zerodrift.supervised import MEANS, SupervisedTask, read_examples
from zerodrift.task import training_part
from zerodrift.terminal import notice
from zerodrift.training.inputs import Inputs, Keep
from zerodrift.training.ranks import together
from zerodrift.training.state import TrainerState


class SftInputs(Inputs[SupervisedTask]):
    figures = MEANS

    def __init__(
        self,
        model: Any,
        processing_class: Any,
        source: Any,
        settings: Settings,
        formatting_func: Any,
    ) -> None:
        super().__init__(model, source, settings)
        self._formatting_func = formatting_func
        with phase("reading the dataset"):
            rows, layout = read_examples(
                source, training_part(settings), settings, self._formatting_func
            )
        self.model = self._find_model(model, processing_class)
        self.task = SupervisedTask(rows, layout, self.model, settings)
        if self.task.is_conversational:
            tokenizer = self.model.require_tokenizer()
            headers = tokenizer.stop_headers(settings["chat_template_kwargs"])
            self.model = self.model.for_conversations(settings).ending_at(headers)
        self.model = replace(self.model, options=self.model.options | self.task.engine_options())
        self._rows_per_step = self.model.options["prompts_per_step"]
        self.epoch_steps = math.ceil(len(self.task.lengths) / self._rows_per_step)
        self._check_end_token()

    def evaluate(
        self, policy: _engine.Policy, task: SupervisedTask, state: TrainerState, keep: Keep | None
    ) -> dict[str, Any]:
        return task.evaluate(policy)

    def check_held_out_fits(
        self, engine: _engine.Trainer, eval_tasks: dict[str, SupervisedTask]
    ) -> None:
        examples = (one for task in eval_tasks.values() for one in task.examples)
        longest = max(examples, key=lambda one: len(one[0]), default=None)
        if longest is None or len(longest[0]) <= self.task.longest:
            return
        try:
            with phase("trying the longest held-out row"):
                together(
                    engine, "try", lambda: engine.policy.evaluate([longest], self.model.options)
                )
        except InputError as error:
            error.args = (f"for a held-out row of {len(longest[0]):,} tokens, {error}",)
            raise

    def _held_out(self, source: Any, part: Selection) -> SupervisedTask:
        rows, layout = read_examples(source, part, self.settings, self._formatting_func)
        return SupervisedTask(rows, layout, self.model, self.settings)

    def _batch_in_words(self) -> str:
        lengths = self.task.lengths
        return (
            f"{min(self._rows_per_step, len(lengths)):,} of {len(lengths):,} rows, of "
            f"{sum(lengths) / len(lengths):,.0f} tokens on average and up to {self.task.longest:,}"
        )

    def _engine_data(self) -> dict[str, Any]:
        return {"prompts": [], "examples": self.task.examples}

    def _check_end_token(self) -> None:
        """Adapters leave the head alone, and so cannot single out a token that it never learned."""
        options, tokenizer = self.model.options, self.model.tokenizer
        if tokenizer is None or not (options.get("lora_r") or options.get("base_model")):
            return
        ends = tokenizer.eos_token_ids
        if self.task.is_conversational:
            ends = end_of_turn(tokenizer, self.settings["chat_template_kwargs"] or {})
        base = options.get("base_model") or str(self.model.folder)
        for token in ends:
            if _engine.is_untrained_token(base, token):
                (text,) = tokenizer.decode([[token]], skip_special_tokens=False)
                notice(
                    f"the model was never trained to write {text}, which ends a reply, and LoRA "
                    "cannot train its row of the head, so the model may not learn to stop. Train "
                    "in full, start from the instruct model, or end replies with another token."
                )
