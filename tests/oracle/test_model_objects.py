"""A transformers or PEFT model that is given as an object, and what transformers reads back."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from released import write_release
from runs import SMALL_RUN, digest, logs, variety
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    Mxfp4Config,
    Qwen3_5ForConditionalGeneration,
)

from zerodrift import GRPOConfig, GRPOTrainer, toy
from zerodrift.errors import InputError


@pytest.fixture
def base(tmp_path):
    return toy.write_model(tmp_path / "base", hidden_size=32)


def trainer(model, run, **options):
    return GRPOTrainer(model, variety, GRPOConfig(run, **SMALL_RUN | options), toy.rows()[:6])


def first_rollout_error(model, run):
    """How far the model's log-probs are from those of the run's first completion."""
    line = logs(run)["rollouts.jsonl"][0]
    ids, start = torch.tensor(line["prompt_ids"] + line["completion_ids"]), len(line["prompt_ids"])
    with torch.no_grad():
        logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
    return (
        (logprobs.gather(-1, ids[start:, None])[:, 0] - torch.tensor(line["logprobs"])).abs().max()
    )


def test_a_model_object_trains_and_resumes_as_its_folder_does(base, tmp_path):
    trainer(AutoModelForCausalLM.from_pretrained(base), tmp_path / "a", stop_after_steps=2).train()
    resumed = trainer(AutoModelForCausalLM.from_pretrained(base), tmp_path / "a")
    assert digest(resumed, resume_from_checkpoint=True) == digest(trainer(base, tmp_path / "b"))
    assert len(list((tmp_path / "a").glob("initial-*"))) == 1
    assert (tmp_path / "a/final/tokenizer.json").exists()


def test_a_peft_model_is_trained_as_it_is_in_memory(base, tmp_path):
    edited = AutoModelForCausalLM.from_pretrained(base)
    edited.model.layers[0].self_attn.q_proj.weight.data *= 3
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(edited, config)
    trainer(model, tmp_path / "run", learning_rate=1e-12, max_steps=1).train()
    assert first_rollout_error(model, tmp_path / "run") < 1e-5

    final = tmp_path / "run/final"
    named = json.loads((final / "adapter_config.json").read_text())["base_model_name_or_path"]
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(named), final)
    assert first_rollout_error(loaded, tmp_path / "run") < 1e-5


def test_a_wrapper_that_comes_with_its_tokenizer_keeps_its_processor(base, tmp_path):
    source = tmp_path / "source"
    write_release(source, "qwen3_5")
    (source / "preprocessor_config.json").write_text('{"patch_size": 2}')
    GRPOTrainer(
        Qwen3_5ForConditionalGeneration.from_pretrained(source),
        variety,
        GRPOConfig(tmp_path / "run", **SMALL_RUN),
        toy.rows()[:6],
        processing_class=AutoTokenizer.from_pretrained(base),
    ).save_model(tmp_path / "saved")
    assert (tmp_path / "saved/preprocessor_config.json").read_text() == '{"patch_size": 2}'


def test_a_quantization_config_is_taken_if_it_only_asks_to_dequantize(base, tmp_path):
    def asking(**fields):
        keywords = {"quantization_config": Mxfp4Config(**fields)}
        return trainer(base, tmp_path / "a", model_init_kwargs=keywords)

    assert digest(asking(dequantize=True)) == digest(trainer(base, tmp_path / "b"))
    with pytest.raises(InputError, match="need no config"):
        asking()


def test_a_model_from_no_files_needs_a_tokenizer(base, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.config.name_or_path = ""
    with pytest.raises(InputError, match="give processing_class"):
        trainer(model, tmp_path / "run")


def test_transformers_reads_two_rope_blocks_and_the_eos_as_they_were_run(base, tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
    parameters = {"rope_type": "default", "rope_theta": 50.0}
    config = json.loads((base / "config.json").read_text())
    config |= {"rope_scaling": yarn, "rope_parameters": parameters}
    (base / "config.json").write_text(json.dumps(config))
    trainer(base, tmp_path / "run", learning_rate=1e-12, max_steps=1, eos_token_ids=[11]).train()
    source, saved = map(AutoModelForCausalLM.from_pretrained, (base, tmp_path / "run/final"))
    assert first_rollout_error(saved, tmp_path / "run") < 1e-5
    assert first_rollout_error(source, tmp_path / "run") > 1e-3
    assert GenerationConfig.from_pretrained(tmp_path / "run/final").eos_token_id == [0, 11]
