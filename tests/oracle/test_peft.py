"""PEFT loads the engine's adapters and the engine PEFT's, and both compute the same with them."""

import functools
import tempfile
import warnings
from pathlib import Path

import engine_probe
import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from reference import Reference
from safetensors.numpy import load_file
from tiny_models.adapters import flat_scores, write_adapted_model
from tiny_models.draws import add_stale_logprobs, random_groups, random_weights
from tiny_models.files import write_model
from tiny_models.updates import OPTIONS, Update
from tiny_models.variants import VARIANTS
from transformers import AutoModelForCausalLM

from zerodrift import InputError, _engine
from zerodrift.options import Settings, apply_peft_config

MODELS = [
    *("llama-biased", "mistral", "qwen2", "qwen3"),
    *("qwen3_moe", "qwen3_moe-fused", "qwen2_moe-mixed", "mixtral", "olmoe", "granitemoe"),
    *("qwen3_5_text-long", "qwen3_5_moe_text", "qwen3_next", "gpt_oss", "gemma3_text"),
    *("glm4_moe", "deepseek_v3", "glm4_moe_lite"),
]
SEEDS = range(8)
QUANTITIES = ("logprobs", "gradients", "updated")
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def base_in_pytorch(variant, weights, precision="float64"):
    reference = Reference(variant.config, precision)
    reference.load(weights)
    return reference


def with_adapter(reference, folder):
    with warnings.catch_warnings():
        # That is how PEFT reports a key that it misses or does not know.
        warnings.filterwarnings("error", message=".*(missing adapter keys|Unexpected keyword)")
        reference.model = PeftModel.from_pretrained(reference.model, folder, is_trainable=True)
    return reference


def peft_update(reference, groups):
    update = reference.update(OPTIONS, groups)
    names = {name.replace(".default", ""): name for name in update.gradients}
    for tensors in ("gradients", "updated"):
        values = getattr(update, tensors)
        setattr(update, tensors, {stored: values[name] for stored, name in names.items()})
    return update


def engine_update(folder, groups, dtype):
    result = engine_probe.probe_update(
        str(folder), {"threads": 1, "dtype": dtype, **OPTIONS}, groups
    )
    logprobs = np.concatenate([row for group in result["logprobs"] for row in group])
    return Update(logprobs, result["metrics"]["loss"], result["gradients"], result["updated"], {})


def relative_error(values, exact):
    return np.linalg.norm(values - exact) / np.linalg.norm(exact)


@functools.cache
def errors_of(name):
    """By precision and quantity: the engine's and PEFT's errors against PEFT in FP64, by seed."""
    variant = VARIANTS[name]
    errors = {dtype: {q: [] for q in QUANTITIES} for dtype in ("float32", "bfloat16")}
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as scratch:
            weights = write_adapted_model(Path(scratch), variant, seed)
            adapter, groups = Path(scratch, "adapter"), random_groups(variant, seed)
            oracle = with_adapter(base_in_pytorch(variant, weights), adapter)
            # A token that BF16 alone clips would outweigh the adapters' own errors.
            add_stale_logprobs(groups, oracle.logprobs(groups), seed, spread=0.1)
            exact = peft_update(oracle, groups)
            for dtype, rows in errors.items():
                ours = engine_update(adapter, groups, dtype)
                assert ours.gradients.keys() == exact.gradients.keys()
                peer = with_adapter(base_in_pytorch(variant, weights, dtype), adapter)
                both = (ours, peft_update(peer, groups))
                for q in QUANTITIES:
                    rows[q].append([relative_error(one.flat(q), exact.flat(q)) for one in both])
    return errors


@pytest.mark.parametrize("name", MODELS)
def test_float32_errors_are_within_twice_pefts(name):
    for quantity, rows in errors_of(name)["float32"].items():
        ours, theirs = np.sqrt(np.mean(np.square(rows), axis=0))
        assert theirs < 1e-5, f"{quantity}: PEFT's own error is too large to be a yardstick"
        assert ours <= 2 * theirs, quantity


# In BF16 either side now and then picks another expert than FP64 does, so the median answers.
@pytest.mark.parametrize("quantity", QUANTITIES)
def test_typical_bfloat16_errors_are_within_twice_pefts_under_autocast(quantity):
    rows = [row for name in MODELS for row in errors_of(name)["bfloat16"][quantity]]
    ours, theirs = np.median(rows, axis=0)
    assert theirs < 0.05
    assert ours <= 2 * theirs


@pytest.mark.parametrize(
    "targets",
    [
        ["q_proj", "v_proj"],
        ["experts.down_proj"],
        ["experts.gate_up_proj"],
        ["down_proj"],
        ["layers.1.self_attn.o_proj", "layers.2.mlp.up_proj", "shared_expert.gate_proj"],
    ],
    ids=" ".join,
)
def test_peft_loads_an_adapter_of_some_projections(targets, tmp_path):
    variant = VARIANTS["qwen2_moe-mixed"]
    weights = write_adapted_model(tmp_path, variant, 0, lora_target_modules=targets)
    reference = with_adapter(base_in_pytorch(variant, weights), tmp_path / "adapter")
    loaded = {k: v.numpy() for k, v in get_peft_model_state_dict(reference.model).items()}
    np.testing.assert_equal(loaded, load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    groups = random_groups(variant, 0)
    expected = reference.logprobs(groups)
    np.testing.assert_allclose(flat_scores(tmp_path / "adapter", groups), expected, atol=2e-5)


def adapted_by_peft(folder, name, **fields):
    variant = VARIANTS[name]
    write_model(folder / "base", variant, random_weights(variant, 0))
    reference = Reference(variant.config, "float32")
    base = AutoModelForCausalLM.from_pretrained(
        folder / "base", dtype=torch.float32, experts_implementation="eager"
    )
    torch.manual_seed(0)
    reference.model = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False, **fields))
    reference.model.save_pretrained(folder / "adapter")
    return reference


SHARED_CONFIGS = [
    ("llama", {}),
    ("llama", {"target_modules": "all-linear", "use_rslora": True}),
    ("olmoe", {"target_modules": ["k_proj"], "target_parameters": EXPERTS}),
    ("mixtral", {"target_modules": [], "target_parameters": EXPERTS[1:]}),
    ("granitemoe", {"target_modules": [], "target_parameters": ["gate_up_proj"]}),
]


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *SHARED_CONFIGS,
        ("qwen3", {"target_modules": r".*\.1\.mlp\.(up|down)_proj"}),
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
    ],
)
def test_an_adapter_that_peft_made_scores_the_same_and_goes_back(name, fields, tmp_path):
    groups = random_groups(VARIANTS[name], 0)
    expected = adapted_by_peft(tmp_path, name, **fields).logprobs(groups)
    np.testing.assert_allclose(flat_scores(tmp_path / "adapter", groups), expected, atol=1e-4)
    assert np.abs(flat_scores(tmp_path / "base", groups) - expected).max() > 0.01

    _engine.Policy(str(tmp_path / "adapter"), {"threads": 1}).save(str(tmp_path / "again"))
    base = base_in_pytorch(VARIANTS[name], random_weights(VARIANTS[name], 0))
    again = with_adapter(base, tmp_path / "again").logprobs(groups)
    np.testing.assert_allclose(again, expected, atol=1e-4)


@pytest.mark.parametrize(("name", "fields"), SHARED_CONFIGS)
def test_a_lora_config_adapts_what_it_does_in_peft(name, fields, tmp_path):
    adapted_by_peft(tmp_path, name, **fields)
    settings = Settings({"threads": 1})
    apply_peft_config(LoraConfig(r=2, task_type="CAUSAL_LM", **fields), settings)
    _engine.Policy(str(tmp_path / "base"), settings.values).save(str(tmp_path / "ours"))
    ours, theirs = (
        {k: v.shape for k, v in load_file(tmp_path / folder / "adapter_model.safetensors").items()}
        for folder in ("ours", "adapter")
    )
    assert ours == theirs
    _engine.Policy(str(tmp_path / "adapter"), settings.values)  # It refuses another scale.


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"rank_pattern": {"q_proj": 4}}, "rank_pattern"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
    ],
)
def test_pefts_other_adapters_are_refused_by_name(fields, named, tmp_path):
    adapted_by_peft(tmp_path, "llama-biased", **fields)
    with pytest.raises(InputError, match=named):
        _engine.Policy(str(tmp_path / "adapter"), {})


@pytest.mark.parametrize("name", MODELS)
def test_the_merged_model_has_the_weights_of_pefts_merge(name, tmp_path):
    variant = VARIANTS[name]
    weights = write_adapted_model(tmp_path, variant, 0)
    _engine.Policy(str(tmp_path / "adapter"), {}).save(str(tmp_path / "merged"), merge=True)
    ours, report = AutoModelForCausalLM.from_pretrained(
        tmp_path / "merged", dtype=torch.float64, output_loading_info=True
    )
    assert not any(report.values()), report
    adapted = with_adapter(base_in_pytorch(variant, weights), tmp_path / "adapter").model
    expected = adapted.merge_and_unload().state_dict()
    torch.testing.assert_close(ours.state_dict(), expected, rtol=0, atol=2e-7, check_dtype=False)
