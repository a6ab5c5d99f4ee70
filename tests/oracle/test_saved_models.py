"""transformers loads what the engine saves, and the engine what transformers saves."""

import numpy as np
import pytest
import torch
from reference import stored_tensors
from safetensors.numpy import load_file
from tiny_models.draws import random_weights
from tiny_models.files import write_model
from tiny_models.tensors import fuse
from tiny_models.variants import VARIANTS
from transformers import AutoModelForCausalLM

from zerodrift import _engine

# transformers has no Snowball, and loads Gemma's wrapper only with a vision tower.
IN_TRANSFORMERS = [
    name for name, variant in VARIANTS.items() if not variant.is_snowball and name != "gemma3"
]
PAIR = ([5, 1, 17, 30, 8, 44, 9], [3, 50, 21, 12, 7, 33])


def load_whole(folder, **arguments):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, **arguments
    )
    assert not any(report.values()), report
    return model


def source(folder, variant):
    weights = random_weights(variant, seed=0)
    write_model(folder, variant, weights)
    return weights


def policy(folder):
    return _engine.Policy(str(folder), {"threads": 1})


def saved_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_transformers_loads_a_saved_model_with_equal_values(name, dtype, tmp_path):
    variant = VARIANTS[name]
    expected = fuse(variant.config, source(tmp_path / "source", variant))
    policy(tmp_path / "source").save(str(tmp_path / "saved"), dtype)

    model = load_whole(tmp_path / "saved")

    assert model.dtype == getattr(torch, dtype)
    loaded = stored_tensors(model)
    assert loaded.keys() == expected.keys()
    for tensor, values in expected.items():
        # transformers keeps some tensors in FP32, and a file may hold those in either type.
        assert torch.equal(loaded[tensor].to(model.dtype), torch.tensor(values).to(model.dtype))


@pytest.mark.parametrize("name", VARIANTS)
def test_a_saved_model_keeps_its_sources_layout(name, tmp_path):
    expected = source(tmp_path / "source", VARIANTS[name])
    policy(tmp_path / "source").save(str(tmp_path / "saved"))
    np.testing.assert_equal(saved_tensors(tmp_path / "saved"), expected)


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_a_model_that_transformers_saved_again_scores_the_same(name, original_format, tmp_path):
    source(tmp_path / "source", VARIANTS[name])
    model = load_whole(tmp_path / "source", dtype=torch.float32)
    model.save_pretrained(tmp_path / "again", save_original_format=original_format)
    before, after = (policy(tmp_path / folder).score([PAIR], {}) for folder in ("source", "again"))
    assert after == before


@pytest.mark.parametrize("name", IN_TRANSFORMERS)
def test_transformers_loads_a_created_model(name, tmp_path):
    _engine.create_model(str(tmp_path), VARIANTS[name].config, 0)
    embedding = load_whole(tmp_path).get_input_embeddings().weight
    assert embedding.std().item() == pytest.approx(0.02, rel=0.1)
