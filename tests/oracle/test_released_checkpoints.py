"""Checkpoints load as they are released, and transformers loads what is saved from them."""

import json

import pytest
import torch
from released import (
    FAMILIES,
    WRAPPERS,
    assert_scores_alike,
    load_whole,
    policy,
    replace_tensors,
    tensors_in,
    unused_tensors,
    write_release,
)
from runs import SMALL_RUN, SMALL_SFT, digest, variety
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config

from zerodrift import GRPOConfig, GRPOTrainer, InputError, SFTConfig, SFTTrainer, toy
from zerodrift.model import Model
from zerodrift.options import Settings

ROWS = toy.rows()[:6]


def trainer(model, run, rows=ROWS, **options):
    options = SMALL_RUN | {"max_steps": 2, "save_steps": 1} | options
    return GRPOTrainer(model, variety, GRPOConfig(run, **options), rows)


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_release_scores_as_in_transformers_and_is_saved_in_its_layout(
    family, original_format, tmp_path
):
    source = write_release(tmp_path / "source", family, original_format=original_format)
    model = load_whole(source)
    assert_scores_alike(source, model)

    policy(source).save(str(tmp_path / "saved"), "bfloat16")
    assert tensors_in(tmp_path / "saved").keys() == tensors_in(source).keys()
    assert_same_weights(load_whole(tmp_path / "saved"), model)


@pytest.mark.parametrize("family", [*WRAPPERS, "qwen3_next", "glm4_moe", "deepseek_v3"])
def test_unused_tensors_and_processor_files_survive_training_and_a_resume(family, tmp_path):
    source = write_release(tmp_path / "source", family)
    (source / "preprocessor_config.json").write_text('{"patch_size": 2}')
    run = tmp_path / "run"
    trainer(source, run, stop_after_steps=1).train()
    resumed = digest(trainer(source, run), resume_from_checkpoint=True)
    assert resumed == digest(trainer(source, tmp_path / "whole")) != policy(source).weights_digest

    assert len(unused_tensors(source)) >= 3
    for saved in (run / "checkpoint-1", run / "final"):
        assert unused_tensors(saved) == unused_tensors(source)
        assert (saved / "preprocessor_config.json").read_text() == '{"patch_size": 2}'
    model = load_whole(run / "final", dtype="auto")
    assert {tensor.dtype for tensor in model.parameters()} == {torch.float32}
    assert "bfloat16" not in (run / "final/config.json").read_text()
    assert_scores_alike(run / "final", model)


@pytest.mark.parametrize("tied", [True, False])
def test_gemma_loads_under_the_names_that_it_was_released_with(tied, tmp_path):
    text = FAMILIES["gemma3"][1]["text_config"] | {"tie_word_embeddings": tied}
    changes = {"text_config": text, "tie_word_embeddings": tied}
    source = write_release(tmp_path / "source", "gemma3", original_format=False, **changes)
    model, tensors = load_whole(source), {}
    for name, tensor in tensors_in(source).items():
        name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        name = name.replace("vision_tower.", "vision_tower.vision_model.")
        tensors[name.replace("lm_head.", "language_model.lm_head.")] = tensor
    replace_tensors(source, tensors)
    assert ("language_model.lm_head.weight" in tensors) != tied

    assert_scores_alike(source, model)
    policy(source).save(str(tmp_path / "saved"))
    assert tensors_in(tmp_path / "saved").keys() == tensors.keys()
    assert_same_weights(load_whole(tmp_path / "saved"), model)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_model_that_transformers_takes_out_of_a_wrapper_loads(family, tmp_path):
    source = write_release(tmp_path / "source", family)
    load_whole(source, AutoModelForCausalLM).save_pretrained(tmp_path / "text")
    assert policy(tmp_path / "text").weights_digest == policy(source).weights_digest


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_wrappers_limits_are_its_text_models_and_images_are_refused(family, tmp_path):
    source = write_release(tmp_path / "source", family)
    model = Model.find(source, Settings({}), weights=False)
    assert (model.vocab_size, model.context_length) == (12, 64)
    with pytest.raises(InputError, match="images are not supported"):
        trainer(source, tmp_path / "run", [row | {"image": "cat.png"} for row in ROWS])


@pytest.mark.parametrize(("family", "expected"), [("qwen3_5_moe", 0.001), ("deepseek_v3", 0)])
def test_supervised_training_takes_the_text_models_balance_loss(family, expected, tmp_path):
    source = write_release(tmp_path / "source", family)
    config = json.loads((source / "config.json").read_text())
    config.get("text_config", config).pop("router_aux_loss_coef", None)
    (source / "config.json").write_text(json.dumps(config))
    rows = [{"text": row["prompt"] + row["answer"]} for row in ROWS]
    SFTTrainer(
        source, SFTConfig(tmp_path / "run", **SMALL_SFT | {"max_steps": 1}), None, rows
    ).train()
    options = json.loads((tmp_path / "run/run.json").read_text())["options"]
    assert options["router_aux_loss_coef"] == expected


def quantise_to_fp8(folder, scale_dtype):
    """Gives every projection random codes and scales, in blocks of 4 x 8."""
    tensors = tensors_in(folder)
    for name, tensor in list(tensors.items()):
        *experts, rows, cols = tensor.shape if tensor.ndim > 1 else (1, 1)
        if "_proj" not in name or "visual" in name or rows % 4 or cols % 8:
            continue
        signs = torch.randint(2, tensor.shape) * 128
        codes = (torch.randint(127, tensor.shape) + signs).to(torch.uint8)
        scales = (1 + torch.rand(*experts, rows // 4, cols // 8)) * 2**-10
        if scale_dtype == torch.uint8:
            scales = scales.to(torch.float8_e8m0fnu).view(torch.uint8)
        tensors[name] = codes.view(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales.to(scale_dtype)
    quantisation = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [4, 8]}
    replace_tensors(folder, tensors, quantization_config=quantisation)


def quantise_to_mxfp4(folder):
    tensors = tensors_in(folder)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 124, groups, dtype=torch.uint8)
    replace_tensors(folder, tensors, quantization_config={"quant_method": "mxfp4"})


@pytest.mark.parametrize(
    ("family", "scale_dtype"),
    [
        ("deepseek_v3", torch.float32),
        ("deepseek_v3", torch.float8_e8m0fnu),
        ("qwen3_moe", torch.bfloat16),
        ("qwen3_moe", torch.uint8),
        ("qwen3_5_moe", torch.bfloat16),
    ],
)
def test_fp8_is_widened_to_transformers_bits(family, scale_dtype, tmp_path):
    source = write_release(tmp_path / "source", family)
    quantise_to_fp8(source, scale_dtype)
    policy(source).save(str(tmp_path / "saved"))
    expected = load_whole(source, quantization_config=FineGrainedFP8Config(dequantize=True))
    assert_same_weights(load_whole(tmp_path / "saved"), expected)
    assert not any("scale_inv" in name for name in tensors_in(tmp_path / "saved"))


def test_mxfp4_is_widened_to_transformers_bits(tmp_path):
    source = write_release(tmp_path / "source", "gpt_oss", hidden_size=96)
    quantise_to_mxfp4(source)
    expected = load_whole(source, quantization_config=Mxfp4Config(dequantize=True))
    assert_scores_alike(source, expected)
    for dtype in ("float32", "bfloat16"):
        policy(source).save(str(tmp_path / dtype), dtype)
        assert_same_weights(load_whole(tmp_path / dtype), expected)


def test_a_quantised_model_trains_and_resumes_as_its_widened_copy_does(tmp_path, capsys):
    source = write_release(tmp_path / "source", "deepseek_v3")
    quantise_to_fp8(source, torch.float32)
    policy(source).save(str(tmp_path / "widened"))
    expected = digest(trainer(tmp_path / "widened", tmp_path / "plain"))
    assert "widened as they are read" not in capsys.readouterr().err

    run = tmp_path / "run"
    trainer(source, run, stop_after_steps=1).train()
    assert "FP8 weights are widened as they are read" in capsys.readouterr().err
    assert digest(trainer(source, run), resume_from_checkpoint=True) == expected
    assert unused_tensors(run / "final") == unused_tensors(tmp_path / "widened")
    # A checkpoint may stand in for the model.
    fork = trainer(run / "checkpoint-1", tmp_path / "fork")
    assert digest(fork, resume_from_checkpoint=str(run / "checkpoint-1")) == expected
