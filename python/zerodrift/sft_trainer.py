"""`SFTTrainer`: a model and examples to imitate, handed to the engine's training loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from zerodrift.config import SFTConfig
from zerodrift.training.base_trainer import BaseTrainer
from zerodrift.training.sft_inputs import SftInputs


class SFTTrainer(BaseTrainer[SFTConfig]):
    """Trains `model` to predict the rows of a dataset. Its arguments are as `GRPOTrainer`'s.

    A row holds `messages`, a `prompt` and a `completion`, `text`, or `input_ids`. With
    `formatting_func`, its text is what that function makes of it.
    """

    def __init__(
        self,
        model: Any,
        args: SFTConfig | None = None,
        data_collator: None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Sequence[object] | None = None,
        peft_config: Any = None,
        quantization_config: Any = None,
        formatting_func: str | Callable[[dict[str, Any]], str] | None = None,
        **unsupported: Any,
    ) -> None:
        super().__init__(
            "sft",
            lambda settings: SftInputs(
                model, processing_class, train_dataset, settings, formatting_func
            ),
            args=SFTConfig() if args is None else args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            peft_config=peft_config,
            quantization_config=quantization_config,
            unsupported={"data_collator": data_collator, **unsupported},
        )
