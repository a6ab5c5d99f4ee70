"""Every architecture against recorded values of the FP64 oracle (see tests/oracle/record.py)."""

import numpy as np
import pytest
from safetensors.numpy import load_file
from tiny_models.draws import add_stale_logprobs, random_groups, random_weights
from tiny_models.files import write_model
from tiny_models.recorded import RECORDED, SEED, options_for, summary
from tiny_models.tensors import fuse
from tiny_models.updates import engine_update
from tiny_models.variants import VARIANTS

# A recurrent layer's decays have one number for each head, whose gradient is a sum that mostly
# cancels. PyTorch's FP32 is up to this far off on them, over 20 seeds.
DECAYS, PYTORCHS_ERROR_ON_DECAYS = ("A_log", "dt_bias"), 3.9e-5


@pytest.mark.parametrize("name", VARIANTS)
def test_an_update_matches_the_recorded_oracle(name, tmp_path):
    variant, recorded = VARIANTS[name], load_file(RECORDED)
    weights, groups = random_weights(variant, SEED), random_groups(variant, SEED)
    write_model(tmp_path, variant, weights)
    add_stale_logprobs(groups, recorded[f"{name}/logprobs"], SEED)

    update = engine_update(tmp_path, variant.config, options_for(variant), groups)

    assert update.metrics["clip_ratio/region_mean"] > 0
    weights = fuse(variant.config, weights)
    actual = summary(update, weights)
    for quantity, tolerance in (("logprobs", 1e-5), ("loss", 1e-6)):
        expected = recorded[f"{name}/{quantity}"]
        np.testing.assert_allclose(actual[quantity], expected, rtol=0, atol=tolerance)
    # A step is a small difference of two FP32 weights, so fewer of its digits are right.
    for quantity, tensors, tolerance in (
        ("gradients", update.gradients, 1e-5),
        ("steps", update.updated, 1e-4),
    ):
        expected = recorded[f"{name}/{quantity}"]
        for tensor, ours, theirs in zip(sorted(tensors), actual[quantity], expected, strict=True):
            allowed = tolerance * np.linalg.norm(theirs)
            if tensor.endswith(DECAYS) and quantity == "gradients":
                allowed = PYTORCHS_ERROR_ON_DECAYS * np.linalg.norm(theirs)
            elif tensor.endswith(DECAYS):  # Their steps are so small that storing them shows.
                allowed += np.linalg.norm(np.spacing(weights[tensor])) / 2
            assert np.linalg.norm(ours - theirs) <= allowed, f"{quantity} of {tensor}"
