"""One update's results in a form that the engine and the oracle share.

`engine_probe.probe_update(folder, options, groups)` makes the engine's. A group has `prompt_ids`
and `completions`. A completion has `ids`, either `advantage` or `reward` (None allowed), and
optionally `logprobs` (the old policy's; by default the model's own), `reference_logprobs` (needed
if `beta` > 0) and `finished` (true). The update uses `learning_rate` as it is. Keys of the result:
`logprobs` and `advantages` (by group, then completion), `metrics` (as in metrics.jsonl),
`gradients` (before clipping) and `updated`, both arrays under the tensor names of the model's
files, or of its adapter's.
"""

from dataclasses import dataclass

import engine_probe
import numpy as np

from .tensors import fuse

# With the usual epsilon, Adam's first step is the gradient's sign, which would hide a wrong
# magnitude or a wrong clip. The large rate lifts the step and the decay far above rounding.
OPTIONS = {
    "loss_type": "grpo",
    "learning_rate": 1e-2,
    "adam_epsilon": 1e-3,
    "weight_decay": 0.1,
    "max_grad_norm": 0.25,
}

MARIN_OPTIONS = {
    "loss_type": "grpo",
    "learning_rate": 1e-5,
    "adam_epsilon": 1e-8,
    "weight_decay": 0.01,
    "weight_decay_all": True,
    "max_grad_norm": 0.5,
}


@dataclass
class Update:
    logprobs: np.ndarray  # of all completions, end to end
    loss: float
    gradients: dict  # before clipping, in the fused layout, without the frozen biases
    updated: dict
    metrics: dict

    def flat(self, quantity):
        values = getattr(self, quantity)
        if isinstance(values, dict):
            values = np.concatenate([values[name].ravel() for name in sorted(values)])
        return np.atleast_1d(values).astype(np.float64)


def is_frozen(config, name):
    """Whether it is a bias that only chooses experts. gpt-oss's router bias also weighs them."""
    snowball = config["model_type"] == "grug_moe"
    return name.endswith("mlp.router.bias" if snowball else "e_score_correction_bias")


def engine_update(folder, config, options, groups):
    result = engine_probe.probe_update(str(folder), {"threads": 1, **options}, groups)
    gradients = fuse(config, result["gradients"])
    return Update(
        logprobs=np.concatenate([row for group in result["logprobs"] for row in group]),
        loss=result["metrics"]["loss"],
        gradients={k: v for k, v in gradients.items() if not is_frozen(config, k)},
        updated=fuse(config, result["updated"]),
        metrics=result["metrics"] | {"advantages": np.concatenate(result["advantages"])},
    )
