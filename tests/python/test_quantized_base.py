"""The ways to ask for a 4-bit base, and what the commands do with an adapter of one."""

import json

import pytest
from runs import SMALL_RUN, digest, variety

import zerodrift
from zerodrift import GRPOConfig, GRPOTrainer, InputError, ModelConfig

LORA = {"lora_r": 2, "learning_rate": 0.02}
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


def asking(**fields):
    return {"model_init_kwargs": {"quantization_config": NF4 | fields}}


def test_trls_ways_to_ask_for_4_bits_are_one_run(make_trainer, model, prompt_rows, tmp_path):
    expected = digest(make_trainer("own", quantize_base="nf4", **LORA))
    assert digest(make_trainer("plain", **LORA)) != expected
    assert digest(make_trainer("flag", load_in_4bit=True, **LORA)) == expected
    keywords = {"quantization_config": NF4}
    assert digest(make_trainer("keywords", model_init_kwargs=keywords, **LORA)) == expected
    config = zerodrift.get_quantization_config(ModelConfig(load_in_4bit=True))
    args = GRPOConfig(tmp_path / "argument", **SMALL_RUN | LORA)
    trainer = GRPOTrainer(model, variety, args, prompt_rows, quantization_config=config)
    assert digest(trainer) == expected


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, "asks for fp4"),
        ({"model_init_kwargs": {"quantization_config": {"load_in_4bit": True}}}, "asks for fp4"),
        ({"load_in_4bit": True, "use_bnb_nested_quant": True}, "scales stay in FP32"),
        ({"model_init_kwargs": {"load_in_4bit": True}}, "asks for fp4"),
        ({"use_bnb_nested_quant": True}, "no effect without load_in_4bit"),
    ],
)
def test_what_runs_otherwise_than_it_was_asked_gets_a_notice(options, said, make_trainer, capsys):
    make_trainer(**options, **LORA)
    assert said in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"load_in_4bit": True}, "needs LoRA"),
        ({"load_in_4bit": True, "quantize_base": "none", **LORA}, "only one of them"),
        ({"quantize_base": "int4", **LORA}, "nf4"),
        ({"model_init_kwargs": {"load_in_4bit": "false"}}, "load_in_4bit=True"),
        (asking(load_in_8bit=True), "not supported"),
        (asking(bnb_4bit_compute_dtype="float16"), "float32 or bfloat16"),
        (asking(bnb_4bit_quant_type="int4"), "nf4 or fp4"),
        (asking(bnb_4bit_use_double_quantt=True), "no field bnb_4bit_use_double_quantt"),
        ({"load_in_8bit": True, **LORA}, "Use load_in_4bit"),
        ({"model_init_kwargs": {"quantization_config": {"load_in_8bit": True}}}, "load_in_4bit"),
        (asking(llm_int8_skip_modules=["a"]), "skips a"),
    ],
)
def test_what_cannot_be_done_is_refused(options, cause, make_trainer):
    with pytest.raises(InputError, match=cause):
        make_trainer(**options)


def test_a_resume_takes_any_way_of_asking_for_the_same_base(make_trainer, tmp_path, capsys):
    make_trainer("plain", stop_after_steps=2, **LORA).train()
    make_trainer("plain", quantize_base="none", **LORA).train(resume_from_checkpoint=True)
    make_trainer(quantize_base="nf4", save_steps=2, **LORA).train()
    assert "quantises the routed experts too" in " ".join(capsys.readouterr().err.split())
    adapter = tmp_path / "run/final"
    make_trainer("more", model=adapter, quantize_base="nf4", stop_after_steps=2).train()
    make_trainer("more", model=adapter).train(resume_from_checkpoint=True)
    with pytest.raises(InputError, match=r"quantize_base is none, but .* was trained with nf4"):
        make_trainer("fork", fork_from=str(tmp_path / "run/checkpoint-2"), **LORA).train()


def test_the_commands_quantise_an_adapters_base_unasked(make_trainer, model, cli, tmp_path):
    make_trainer(quantize_base="nf4", **LORA).train()
    run = tmp_path / "run"
    assert "4 steps" in cli("verify", run).out
    (sampled,) = cli(
        "generate", model=run / "final", prompt="12=", max_completion_length=8
    ).records()
    rows = tmp_path / "sampled.jsonl"
    rows.write_text(json.dumps(sampled))

    def scored(folder, **flags):
        return cli("score", model=folder, dataset=rows, **flags).records()[0]["logprobs"]

    assert scored(run / "final") == sampled["logprobs"]
    assert scored(model, quantize_base="nf4") != scored(model)
    merging = cli("merge", model=run / "final", output_dir=tmp_path / "merged")
    assert "keeps their rounding errors" in " ".join(merging.err.split())
    assert scored(tmp_path / "merged") == pytest.approx(sampled["logprobs"], abs=1e-4)
