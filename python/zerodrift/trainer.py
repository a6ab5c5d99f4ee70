"""`GRPOTrainer`: a model, a dataset and rewards, handed to the engine's training loop."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zerodrift.config import GRPOConfig
from zerodrift.training.base_trainer import BaseTrainer
from zerodrift.training.grpo_inputs import GrpoInputs

Function = str | Callable[..., Any]


class GRPOTrainer(BaseTrainer[GRPOConfig]):
    """Trains `model` to raise the rewards of its completions.

    The model is a hub id, a folder, or a transformers or PEFT model, of which a copy is trained.
    A reward is a function, a built-in's name, `"file.py:function"` or `"module.function"`. A
    dataset is a list of dicts, a `datasets.Dataset`, a path or a hub id; `eval_dataset` may be a
    dict of those.
    `processing_class` replaces the model's own tokenizer. `peft_config`, a `LoraConfig` or a dict
    of its fields, sets the `lora_*` options, and a 4-bit `quantization_config` sets
    `quantize_base`.

    With `tools` or an `environment_factory`, each completion is an episode of several turns. So
    it is with `agent(base_url, row)`, which talks to the policy through any OpenAI client and
    returns the reward. See docs/agents.md.

    Three more functions, each optional, take over a part of GRPO; docs/objectives.md has examples.
    `select_prompts(step, count, history)` returns row numbers. `advantage_func` gets `rewards` and
    a reward's keywords. `loss_func` gets `logprobs`, `old_logprobs`, `ref_logprobs`, `advantages`
    and `mask`, and returns the loss and its derivatives by `logprobs`.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Function | Sequence[Function] | None = None,
        args: GRPOConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        *,
        callbacks: Sequence[object] | None = None,
        peft_config: Any = None,
        quantization_config: Any = None,
        tools: Sequence[Function] | None = None,
        environment_factory: Function | Mapping[str, Function] | None = None,
        agent: Function | None = None,
        select_prompts: Function | None = None,
        advantage_func: Function | None = None,
        loss_func: Function | None = None,
        **unsupported: Any,
    ) -> None:
        hooks = {
            "select_prompts": select_prompts,
            "advantage_func": advantage_func,
            "loss_func": loss_func,
        }
        super().__init__(
            "grpo",
            lambda settings: GrpoInputs(
                model,
                processing_class,
                train_dataset,
                settings,
                reward_funcs,
                hooks,
                tools,
                environment_factory,
                agent,
            ),
            args=GRPOConfig() if args is None else args,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=processing_class,
            callbacks=callbacks,
            peft_config=peft_config,
            quantization_config=quantization_config,
            unsupported=unsupported,
        )
