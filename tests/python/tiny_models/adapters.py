"""A base, and an adapter for it in which no factor is zero."""

import math

import numpy as np

from zerodrift import _engine

from .draws import random_weights, uniform
from .files import write_model

# The scale is no power of two, so it rounds.
LORA = {"lora_r": 3, "lora_alpha": 5.0}


def write_adapted_model(folder, variant, seed, **options):
    """Writes `base` and `adapter` under `folder`, and returns the base's weights."""
    weights = random_weights(variant, seed)
    write_model(folder / "base", variant, weights)

    def draw(tensors):
        for name in tensors.keys():  # noqa: SIM118 (it is no dict)
            shape = tensors[name].shape
            size = 1 / math.sqrt(shape[1]) if "lora_A" in name else 0.3
            tensors[name] = (size * uniform(f"{seed}/{name}", *shape)).astype(np.float32)

    policy = _engine.Policy(str(folder / "base"), {"threads": 1, **LORA, **options})
    policy.apply_weight_update(1, draw)
    policy.save(str(folder / "adapter"))
    return weights


def flat_scores(folder, groups):
    pairs = [(group["prompt_ids"], one["ids"]) for group in groups for one in group["completions"]]
    return np.concatenate(_engine.Policy(str(folder), {"threads": 1}).score(pairs, {}))
