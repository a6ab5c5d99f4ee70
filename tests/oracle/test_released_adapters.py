"""Adapters of released checkpoints have PEFT's names and layout, under a wrapper too."""

import warnings

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from released import (
    FAMILIES,
    WRAPPERS,
    assert_scores_alike,
    load_whole,
    policy,
    unused_tensors,
    write_release,
)
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from zerodrift import InputError
from zerodrift.options import Settings, apply_peft_config

WEIGHTS = "adapter_model.safetensors"
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PROJECTIONS = ["o_proj", "gate_proj", "up_proj", "down_proj"]


def write_adapter(base, folder, **options):
    """One of ours, in which no factor is zero."""

    def draw(tensors):
        random = np.random.default_rng(0)
        for name, values in tensors.items():
            tensors[name] = random.normal(0, 0.1, values.shape).astype(np.float32)

    adapted = policy(base, lora_r=2, lora_alpha=3.0, **options)
    adapted.apply_weight_update(1, draw)
    adapted.save(str(folder))
    return folder


def with_adapter(model, folder):
    with warnings.catch_warnings():
        # That is how PEFT reports a key that it misses or does not know.
        warnings.filterwarnings("error", message=".*(missing adapter keys|Unexpected keyword)")
        return PeftModel.from_pretrained(model, folder)


def write_pefts_adapter(base, folder, loader=None, **fields):
    """As training on text would leave it: the vision tower's adapters have not moved."""
    model = get_peft_model(load_whole(base, loader), LoraConfig(r=2, **fields))
    for name, tensor in model.named_parameters():
        if "lora_B" in name and "vis" not in name:
            torch.nn.init.normal_(tensor, std=0.1)
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_peft_loads_our_adapter_and_merges_it_alike(family, tmp_path):
    base = write_release(tmp_path / "base", family)
    adapter = write_adapter(base, tmp_path / "adapter")
    model = with_adapter(load_whole(base), adapter)
    assert_scores_alike(adapter, model)

    policy(adapter).save(str(tmp_path / "merged"), merge=True)
    assert unused_tensors(tmp_path / "merged") == unused_tensors(base)
    merged, expected = load_whole(tmp_path / "merged"), model.merge_and_unload()
    torch.testing.assert_close(merged.state_dict(), expected.state_dict(), rtol=0, atol=1e-7)


@pytest.mark.parametrize("family", WRAPPERS)
def test_an_adapter_of_one_layer_and_one_for_the_text_class_go_both_ways(family, tmp_path):
    base = write_release(tmp_path / "base", family)
    targets = ["model.language_model.layers.1.self_attn.q_proj"]
    ours = write_adapter(base, tmp_path / "ours", lora_target_modules=targets)
    assert_scores_alike(ours, with_adapter(load_whole(base), ours))

    theirs = write_pefts_adapter(
        base, tmp_path / "theirs", AutoModelForCausalLM, target_modules=["q_proj", "v_proj"]
    )
    assert_scores_alike(tmp_path / "theirs", theirs)


def test_qwens_text_class_takes_our_adapter_with_the_documented_key_mapping(tmp_path):
    base = write_release(tmp_path / "base", "qwen3_5_moe")
    adapter = write_adapter(base, tmp_path / "adapter")
    text, mapping = load_whole(base, AutoModelForCausalLM), {r"^model\.language_model": "model"}
    assert_scores_alike(adapter, PeftModel.from_pretrained(text, adapter, key_mapping=mapping))


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("qwen3_5", {"target_modules": "all-linear"}),
        ("gemma3", {"target_modules": "all-linear"}),
        ("gemma3_text", {}),
        ("qwen3_5_moe", {"target_modules": PROJECTIONS}),
        ("qwen3_5_moe", {"target_modules": ["in_proj_qkv"], "target_parameters": EXPERTS}),
        ("qwen3_5_moe_text", {"target_modules": PROJECTIONS}),
        ("qwen3_next", {"target_modules": ["in_proj_qkvz", "in_proj_ba", "out_proj", "down_proj"]}),
        ("gpt_oss", {"target_modules": PROJECTIONS}),
        ("gpt_oss", {"target_modules": "all-linear"}),
        ("gpt_oss", {"target_modules": "all-linear", "target_parameters": [f"1.{EXPERTS[0]}"]}),
        ("gpt_oss", {"target_modules": [], "target_parameters": EXPERTS}),
        ("deepseek_v3", {"target_modules": ["q_a_proj", "kv_a_proj_with_mqa", "down_proj"]}),
        (
            "glm4_moe_lite",
            {"target_modules": ["q_b_proj", "kv_b_proj", "shared_experts.down_proj"]},
        ),
        ("glm4_moe", {"target_modules": ["q_proj"], "target_parameters": EXPERTS}),
    ],
)
def test_a_lora_config_adapts_what_it_does_in_peft_and_its_adapter_loads(family, fields, tmp_path):
    base = write_release(tmp_path / "base", family)
    model = write_pefts_adapter(base, tmp_path / "theirs", **fields)
    assert_scores_alike(tmp_path / "theirs", model)

    settings = Settings({})
    apply_peft_config(LoraConfig(r=2, **fields), settings)
    policy(base, **settings.values).save(str(tmp_path / "ours"))
    ours, theirs = (
        {k: v.shape for k, v in load_file(tmp_path / folder / WEIGHTS).items() if "vis" not in k}
        for folder in ("ours", "theirs")
    )
    assert ours == theirs


def test_an_adapter_that_changes_the_vision_tower_is_refused(tmp_path):
    base = write_release(tmp_path / "base", "gemma3")
    write_pefts_adapter(base, tmp_path / "adapter", target_modules=["q_proj"])
    tensors = load_file(tmp_path / "adapter" / WEIGHTS)
    moved = {name: tensor + ("vision_tower" in name) for name, tensor in tensors.items()}
    save_file(moved, tmp_path / "adapter" / WEIGHTS)
    with pytest.raises(InputError, match=r"adapts model\.vision_tower"):
        policy(tmp_path / "adapter")
