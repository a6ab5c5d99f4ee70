"""Snowball against the values of Marin's own model and optimizer."""

import numpy as np
from safetensors.numpy import load_file
from tiny_models import grug_tiny
from tiny_models.updates import MARIN_OPTIONS, engine_update, is_frozen

pytestmark = grug_tiny.needs_grug_tiny


def test_an_update_matches_marins():
    config, groups, expected = grug_tiny.load()
    actual = engine_update(grug_tiny.FOLDER, config, MARIN_OPTIONS, groups)
    grug_tiny.assert_matches(actual, expected)
    assert round(actual.metrics["clip_ratio/region_mean"] * len(actual.logprobs)) == 5


def test_the_router_bias_alone_stays_as_it_was():
    config, groups, _ = grug_tiny.load()
    before = load_file(grug_tiny.FOLDER / "model.safetensors")
    after = engine_update(grug_tiny.FOLDER, config, MARIN_OPTIONS, groups).updated
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    assert unchanged == {name for name in before if is_frozen(config, name)}
