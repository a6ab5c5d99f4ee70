"""examples/upcycle.py, run as a user runs it."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tiny_models.draws import random_groups, random_weights
from tiny_models.files import write_model
from tiny_models.updates import OPTIONS, engine_update
from tiny_models.variants import VARIANTS, Variant, config

SCRIPT = Path(__file__).resolve().parents[2] / "examples" / "upcycle.py"
PARENTS = {
    "tied-bf16": VARIANTS["llama"],
    "defaults-f16-sharded": Variant(config("llama"), storage="F16", shards=2),
}


def upcycle(folder, variant, *flags):
    write_model(folder / "dense", variant, random_weights(variant, seed=0))
    command = [sys.executable, SCRIPT, folder / "dense", folder / "moe", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("name", PARENTS)
def test_an_upcycled_model_scores_like_its_parent_and_its_experts_then_part(name, tmp_path):
    variant = PARENTS[name]
    result = upcycle(tmp_path, variant, "--experts", "3")
    assert result.returncode == 0, result.stderr

    groups = random_groups(variant, seed=0)
    dense = engine_update(tmp_path / "dense", variant.config, OPTIONS, groups)
    moe = engine_update(tmp_path / "moe", variant.config, OPTIONS, groups)

    np.testing.assert_allclose(moe.logprobs, dense.logprobs, rtol=0, atol=1e-5)
    experts = moe.updated["model.layers.0.mlp.experts.down_proj"]
    assert len({expert.tobytes() for expert in experts}) == 3


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [("qwen3", [], "qwen3"), ("llama-biased", [], "biases"), ("llama", ["--top-k", "5"], "top-k")],
)
def test_what_mixtral_cannot_hold_is_refused(name, flags, cause, tmp_path):
    result = upcycle(tmp_path, VARIANTS[name], *flags)
    assert result.returncode == 2
    assert cause in result.stderr
    assert not (tmp_path / "moe").exists()
