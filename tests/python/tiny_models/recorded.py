"""What is recorded of the oracle's updates: little enough to keep in the repository."""

from pathlib import Path

import numpy as np

from .draws import uniform
from .updates import OPTIONS

RECORDED = Path(__file__).with_name("recorded.safetensors")
SEED = 0


def options_for(variant):
    return OPTIONS | ({"router_aux_loss_coef": 0.3} if variant.has_balance_loss else {})


def sketch(tensors):
    """Eight random projections of each tensor, in name order.

    A projection keeps lengths on average, so the distance between two sketches estimates that
    between the tensors, and an error in any one element shows.
    """
    rows = []
    for name in sorted(tensors):
        values = tensors[name].astype(np.float64).ravel()
        rows.append((np.sign(uniform(name, 8, values.size)) * values).sum(axis=1) / np.sqrt(8))
    return np.stack(rows)


def summary(update, weights):
    """What is recorded of an update that started from the fused `weights`."""
    steps = {name: update.updated[name].astype(np.float64) - weights[name] for name in weights}
    return {
        "logprobs": update.flat("logprobs"),
        "loss": update.flat("loss"),
        "gradients": sketch(update.gradients),
        "steps": sketch(steps),
    }
