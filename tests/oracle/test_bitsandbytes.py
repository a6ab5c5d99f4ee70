"""An NF4 base has bitsandbytes' weights, and adapters on it compute what PEFT's do on its model."""

import json

import numpy as np
import pytest
import torch
from bitsandbytes import functional as bnb
from peft import LoraConfig, get_peft_model
from reference import Reference
from safetensors.torch import load_file
from test_model_objects import digest, trainer
from test_peft import base_in_pytorch, engine_update, peft_update, relative_error, with_adapter
from tiny_models.adapters import flat_scores, write_adapted_model
from tiny_models.draws import add_stale_logprobs, random_groups
from tiny_models.variants import VARIANTS
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig

from zerodrift import InputError, _engine, toy

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def write_llama(folder, dtype=torch.bfloat16):
    """Its rows hold whole blocks, parts of blocks, and an odd number of weights."""
    toy.write_model(folder)
    vocabulary = json.loads((folder / "config.json").read_text())["vocab_size"]
    sizes = {"hidden_size": 192, "intermediate_size": 137, "head_dim": 8, "num_hidden_layers": 2}
    config = LlamaConfig(vocab_size=vocabulary, num_attention_heads=3, eos_token_id=0, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=dtype).save_pretrained(folder)
    return folder


def in_4_bits(folder, dtype=torch.bfloat16, **fields):
    config = BitsAndBytesConfig(**NF4 | fields)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, quantization_config=config, device_map="cpu"
    )


def dequantized(model):
    """Every tensor, in the type that the model has."""
    return {
        name: bnb.dequantize_4bit(p.data, p.quant_state) if hasattr(p, "quant_state") else p.data
        for name, p in model.named_parameters()
    }


def our_weights(folder, saved, dtype="float32", **options):
    _engine.Policy(str(folder), {"threads": 2, **options}).save(str(saved), dtype)
    return load_file(saved / "model.safetensors")


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_quantize_base_gives_the_weights_of_transformers_4_bit_model(dtype, tmp_path):
    base = write_llama(tmp_path / "base", getattr(torch, dtype))
    expected = dequantized(in_4_bits(base, getattr(torch, dtype)))
    assert_equal(our_weights(base, tmp_path / "ours", dtype, quantize_base="nf4"), expected)
    original = load_file(base / "model.safetensors")
    assert sum(not torch.equal(original[name], expected[name]) for name in expected) == 14


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"bnb_4bit_use_double_quant": True},
        {"bnb_4bit_quant_storage": torch.bfloat16},
        {"llm_int8_skip_modules": ["down_proj"]},  # Then the head is quantised.
    ],
    ids=lambda fields: " ".join(fields),
)
def test_files_that_bitsandbytes_wrote_are_read_to_its_weights(fields, tmp_path):
    base = write_llama(tmp_path / "base")
    model = in_4_bits(base, **fields)
    model.save_pretrained(tmp_path / "nf4")
    assert_equal(our_weights(tmp_path / "nf4", tmp_path / "ours", "bfloat16"), dequantized(model))
    stored, asked = (
        _engine.Policy(str(folder), {"quantize_base": "nf4"}).weights_digest
        for folder in (tmp_path / "nf4", base)
    )
    assert (stored == asked) == (not fields or "bnb_4bit_quant_storage" in fields)


def test_on_a_moe_only_the_routed_experts_differ_and_its_files_leave_none(tmp_path):
    toy.write_model(tmp_path / "base")
    model = in_4_bits(tmp_path / "base", torch.float32)
    model.save_pretrained(tmp_path / "nf4")
    expected = dequantized(model)

    def differing(folder, **options):
        our_weights(tmp_path / folder, tmp_path / f"{folder}-ours", **options)
        ours = AutoModelForCausalLM.from_pretrained(tmp_path / f"{folder}-ours").state_dict()
        return {name for name, tensor in expected.items() if not torch.equal(ours[name], tensor)}

    assert (
        differing("base", quantize_base="nf4") == {n for n in expected if ".experts." in n} != set()
    )
    assert differing("nf4") == set()


def test_an_adapter_of_nf4_files_loads_with_the_option_or_without(tmp_path):
    in_4_bits(write_llama(tmp_path / "base")).save_pretrained(tmp_path / "nf4")
    _engine.Policy(str(tmp_path / "nf4"), {"lora_r": 2}).save(str(tmp_path / "adapter"))
    policies = (
        _engine.Policy(str(tmp_path / "adapter"), {"quantize_base": q}) for q in (None, "nf4")
    )
    assert len({policy.weights_digest for policy in policies}) == 1


def test_fp4_files_are_refused_by_name(tmp_path):
    model = in_4_bits(write_llama(tmp_path / "base"), bnb_4bit_quant_type="fp4")
    model.save_pretrained(tmp_path / "fp4")
    with pytest.raises(InputError, match="only nf4 is supported, not fp4"):
        _engine.Policy(str(tmp_path / "fp4"), {})


def test_a_config_an_object_and_the_option_train_alike(tmp_path):
    base = write_llama(tmp_path / "base")
    expected = digest(trainer(base, tmp_path / "a", lora_r=2, quantize_base="nf4"))
    assert expected != digest(trainer(base, tmp_path / "b", lora_r=2))
    keywords = {"quantization_config": BitsAndBytesConfig(**NF4)}
    assert digest(trainer(base, tmp_path / "c", lora_r=2, model_init_kwargs=keywords)) == expected
    assert digest(trainer(in_4_bits(base), tmp_path / "d", lora_r=2)) == expected


def test_a_peft_model_in_4_bits_is_taken_whole(tmp_path):
    base = write_llama(tmp_path / "base")
    adapted = get_peft_model(in_4_bits(base), LoraConfig(r=2, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    expected = digest(trainer(tmp_path / "adapter", tmp_path / "a", quantize_base="nf4"))
    assert digest(trainer(adapted, tmp_path / "b")) == expected


def through_nf4(name, values):
    """Each projection, and each expert's, as bitsandbytes would hold it."""
    if values.ndim < 2 or "layers" not in name or name.endswith(".gate.weight"):
        return values
    return bnb.dequantize_4bit(*bnb.quantize_4bit(torch.tensor(values), quant_type="nf4")).numpy()


@pytest.mark.parametrize("name", ["llama-biased", "qwen3", "qwen3_moe", "qwen2_moe", "olmoe"])
def test_float32_errors_are_within_twice_pefts_over_the_same_weights(name, tmp_path):
    variant, errors = VARIANTS[name], {"logprobs": [], "gradients": []}
    for seed in range(4):
        folder, groups = tmp_path / str(seed), random_groups(variant, seed)
        weights = write_adapted_model(folder, variant, seed, quantize_base="nf4")
        weights = {key: through_nf4(key, values) for key, values in weights.items()}
        oracle, peer = (
            with_adapter(base_in_pytorch(variant, weights, precision), folder / "adapter")
            for precision in ("float64", "float32")
        )
        add_stale_logprobs(groups, oracle.logprobs(groups), seed, spread=0.1)
        exact = peft_update(oracle, groups)
        both = (engine_update(folder / "adapter", groups, "float32"), peft_update(peer, groups))
        for quantity, rows in errors.items():
            rows.append([relative_error(one.flat(quantity), exact.flat(quantity)) for one in both])
    for quantity, rows in errors.items():
        ours, theirs = np.sqrt(np.mean(np.square(rows), axis=0))
        print(f"{name} {quantity}: {ours:.1e} beside PEFT's {theirs:.1e}")
        assert ours <= 2 * theirs < 2e-5, quantity


def test_our_adapter_works_on_bitsandbytes_own_layers(tmp_path):
    variant = VARIANTS["qwen3"]
    write_adapted_model(tmp_path, variant, 0, quantize_base="nf4")
    reference, groups = Reference(variant.config, "float32"), random_groups(variant, 0)
    reference.model = in_4_bits(tmp_path / "base", torch.float32)
    # In training mode it never takes its BF16 kernel for CPUs.
    with_adapter(reference, tmp_path / "adapter").model.train()
    expected = reference.logprobs(groups)
    np.testing.assert_allclose(flat_scores(tmp_path / "adapter", groups), expected, atol=2e-5)
