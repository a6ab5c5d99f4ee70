"""A Snowball with reference values from Marin's own PyTorch model, kept outside the repository."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from .updates import Update, is_frozen

FOLDER = Path(__file__).resolve().parents[4] / "shared" / "data" / "grug-tiny"
needs_grug_tiny = pytest.mark.skipif(
    not FOLDER.is_dir(), reason="Marin's reference values (../shared/data/grug-tiny) are absent"
)


def load():
    """The config, the batch with one group for each sequence, and Marin's update."""
    config = json.loads((FOLDER / "config.json").read_text())
    expected = load_file(FOLDER / "expected.safetensors")
    scored = expected["loss_mask"] > 0
    groups = []
    for row, ids in enumerate(expected["input_ids"]):
        columns = np.flatnonzero(scored[row])
        completion = {
            "ids": ids[columns + 1].tolist(),
            "advantage": float(expected["advantages"][row, 0]),
            "logprobs": expected["old_log_probs"][row, columns].tolist(),
        }
        groups.append({"prompt_ids": ids[: columns[0] + 1].tolist(), "completions": [completion]})

    def under(prefix):
        return {k.removeprefix(prefix): v for k, v in expected.items() if k.startswith(prefix)}

    update = Update(
        logprobs=expected["log_probs"][scored],
        loss=expected["loss"].item(),
        gradients={k: v for k, v in under("gradient.").items() if not is_frozen(config, k)},
        updated=under("updated."),
        metrics={"grad_norm": expected["grad_norm"].item()},
    )
    return config, groups, update


def assert_matches(actual, expected):
    assert actual.gradients.keys() == expected.gradients.keys()
    for quantity in ("logprobs", "loss", "gradients", "updated"):
        np.testing.assert_allclose(
            actual.flat(quantity), expected.flat(quantity), rtol=0, atol=3e-6, err_msg=quantity
        )
    assert actual.metrics["grad_norm"] == pytest.approx(expected.metrics["grad_norm"], abs=3e-6)
