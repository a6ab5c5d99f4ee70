"""Adapters, from the options that ask for them to the folders that hold them."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from runs import SMALL_RUN, VARIETY, digest, logs, variety
from safetensors.numpy import load_file, save_file
from tiny_models.adapters import flat_scores, write_adapted_model
from tiny_models.draws import random_groups
from tiny_models.variants import VARIANTS

from zerodrift import GRPOConfig, GRPOTrainer, InputError, _engine

WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def base(model, tmp_path):
    return shutil.copytree(model, tmp_path / "base")


@pytest.fixture
def adapter(make_trainer, base, tmp_path):
    make_trainer(model=base, lora_r=2, learning_rate=0.02, save_steps=2).train()
    return tmp_path / "run" / "final"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, edit):
    tensors = load_file(path)
    edit(tensors)
    save_file(tensors, path)


def samples(cli, model, **flags):
    return cli("generate", model=model, prompt="1234=", max_completion_length=8, **flags).records()


def test_a_checkpoint_holds_the_adapters_their_moments_and_nothing_of_the_base(adapter, base):
    checkpoint = adapter.parent / "checkpoint-2"
    files = {path.name: load_file(path) for path in checkpoint.glob("*.safetensors")}
    assert files.keys() == {WEIGHTS, "optimizer.safetensors"}
    assert all(".lora_" in name for tensors in files.values() for name in tensors)
    recorded = json.loads((checkpoint / "base_model.json").read_text())["weights_digest"]
    assert recorded == _engine.Policy(str(base), {}).weights_digest


def test_the_commands_take_an_adapter(adapter, base, cli, dataset_file, tmp_path):
    (sampled,) = samples(cli, adapter)
    assert [sampled] != samples(cli, base)
    (tmp_path / "sampled.jsonl").write_text(json.dumps(sampled))
    scored = cli("score", model=adapter, dataset=tmp_path / "sampled.jsonl").records()
    assert scored == [{"logprobs": sampled["logprobs"]}]
    flags = {"dataset": dataset_file, "reward_funcs": VARIETY, "max_completion_length": 6}
    tuned, plain = (cli("eval", model=folder, **flags).records() for folder in (adapter, base))
    assert tuned != plain
    assert "4 steps" in cli("verify", adapter.parent).out
    assert (
        "2 steps" in cli("verify", adapter.parent, checkpoint=adapter.parent / "checkpoint-2").out
    )


def test_training_goes_on_from_an_adapter_which_is_its_kl_reference(
    adapter, make_trainer, cli, tmp_path
):
    make_trainer("more", model=adapter, beta=0.1).train()
    first, *later = logs(tmp_path / "more")["metrics.jsonl"]
    assert first["kl"] == 0
    assert all(step["kl"] > 0 for step in later)
    before, after = (load_file(f / WEIGHTS) for f in (adapter, tmp_path / "more" / "final"))
    assert all(0 < np.abs(after[name] - before[name]).max() < 0.01 for name in before)
    assert "4 steps" in cli("verify", tmp_path / "more").out


def test_diff_names_the_adapters_that_differ(make_trainer, cli, tmp_path):
    for run, rate in (("a", 1e-3), ("b", 2e-3)):
        make_trainer(run, lora_r=2, lora_target_modules="v_proj", learning_rate=rate).train()
    (result,) = cli("diff", tmp_path / "a", tmp_path / "b", "--json").records()
    assert result["tensors"] == sorted(load_file(tmp_path / "a" / "final" / WEIGHTS))


def test_a_base_that_has_moved_is_given_as_base_model(adapter, base, cli, tmp_path):
    expected = samples(cli, adapter)
    moved = base.rename(tmp_path / "moved")
    assert "set base_model" in cli("generate", model=adapter, prompt="1=").refusal()
    assert samples(cli, adapter, base_model=moved) == expected
    checkpoint = adapter.parent / "checkpoint-2"
    assert "2 steps" in cli("verify", adapter.parent, checkpoint=checkpoint, model=moved).out


def test_an_adapter_without_a_tokenizer_uses_its_bases(adapter, cli):
    expected = samples(cli, adapter)
    for path in adapter.glob("tokenizer*"):
        path.unlink()
    assert samples(cli, adapter) == expected


@pytest.mark.parametrize("name", VARIANTS)
def test_the_merged_model_scores_like_base_plus_adapter(name, cli, tmp_path):
    write_adapted_model(tmp_path, VARIANTS[name], 0)
    assert cli("merge", model=tmp_path / "adapter", output_dir=tmp_path / "merged").status == 0
    groups = random_groups(VARIANTS[name], 0)
    base, adapted, merged = (
        flat_scores(tmp_path / f, groups) for f in ("base", "adapter", "merged")
    )
    np.testing.assert_allclose(merged, adapted, rtol=0, atol=5e-5)
    assert np.abs(base - adapted).max() > 0.01


def test_save_model_writes_the_adapter_or_the_merged_model(make_trainer, base, cli, tmp_path):
    trainer = make_trainer(model=base, lora_r=2)
    trainer.train()
    trainer.save_model(tmp_path / "adapter")
    trainer.save_model(tmp_path / "merged", merge=True)
    cli("merge", model=tmp_path / "adapter", output_dir=tmp_path / "by-command")
    ours, theirs = (load_file(tmp_path / f / "model.safetensors") for f in ("merged", "by-command"))
    np.testing.assert_equal(ours, theirs)
    assert (tmp_path / "by-command" / "tokenizer.json").exists()

    with pytest.raises(InputError, match="holds a model"):
        trainer.save_model(base)
    with pytest.raises(InputError, match="holds an adapter"):
        trainer.save_model(tmp_path / "adapter", merge=True)
    assert "holds a model" in cli("merge", model=tmp_path / "adapter", output_dir=base).refusal()
    assert "holds no adapter" in cli("merge", model=base, output_dir=tmp_path / "x").refusal()


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"r": 4}, {"lora_r": 4, "lora_alpha": 8, "lora_target_modules": ["q_proj", "v_proj"]}),
        (
            SimpleNamespace(r=4, lora_alpha=3, use_rslora=True, target_modules="all-linear"),
            {"lora_r": 4, "lora_alpha": 6},
        ),
        (
            {"lora_alpha": 32, "target_modules": {"o_proj"}, "target_parameters": ["down_proj"]},
            {"lora_r": 8, "lora_target_modules": ["o_proj", "mlp.experts.down_proj"]},
        ),
        ({"r": 16, "lora_alpha": 32, "use_dora": False, "rank_pattern": {}}, {"use_peft": True}),
    ],
)
def test_peft_config_means_its_options(config, options, make_trainer, model, prompt_rows, tmp_path):
    args = GRPOConfig(tmp_path / "peft", **SMALL_RUN)
    trainer = GRPOTrainer(model, variety, args, prompt_rows, peft_config=config)
    assert digest(trainer) == digest(make_trainer(**options))
    assert args.lora_r is None


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"use_dora": True}, "use_dora=True is not supported"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ".*_proj"}, "regular expression"),
        ({"target_modules": []}, "nothing would be trained"),
        ({"target_parameters": ["down_proj"]}, "give target_modules too"),
        ({"r": 4}, "lora_r is 8, but peft_config means 4"),
        ("lora", "must be a LoraConfig"),
    ],
)
def test_an_unsupported_peft_config_is_refused_by_field(config, message, model, prompt_rows):
    with pytest.raises(InputError, match=message):
        GRPOTrainer(model, variety, GRPOConfig(lora_r=8), prompt_rows, peft_config=config)


def test_dropout_changes_nothing_and_says_so(make_trainer, capsys):
    assert digest(make_trainer("a", lora_r=2, lora_dropout=0.1)) == digest(make_trainer(lora_r=2))
    assert capsys.readouterr().err.count("lora_dropout is treated as 0") == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_alpha": 4}, "lora_alpha is set, but there are no adapters without lora_r"),
        ({"lora_r": 0}, "lora_r is 0"),
        ({"lora_r": 2, "use_peft": False}, "use_peft=False"),
        ({"lora_r": 2, "lora_target_modules": ["lm_head"]}, "'lm_head', but .* k_proj"),
        ({"lora_r": 2, "lora_target_modules": ["up_proj"]}, "adapt the two together"),
        ({"base_model": "other"}, "base_model is set, but .* holds no adapter"),
    ],
)
def test_options_that_make_no_adapter_are_refused(options, message, make_trainer):
    with pytest.raises(InputError, match=message):
        make_trainer(**options)


def test_options_cannot_reshape_a_stored_adapter(adapter, make_trainer):
    for name, value in {"lora_r": 4, "lora_alpha": 1, "lora_target_modules": "q_proj"}.items():
        with pytest.raises(InputError, match=f"{name} .* the adapter"):
            make_trainer("more", model=adapter, **{name: value})


A = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight"
B = A.replace("lora_A", "lora_B")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(B), f"{B} is missing"),
        (lambda tensors: tensors.pop(A), f"{B} is not part of"),
        (lambda tensors: tensors.update({B: tensors[B][1:]}), f"{B} has shape"),
        (lambda tensors: tensors.update({A: tensors[A] * np.nan}), f"{A} holds NaN"),
        (lambda tensors: tensors.update({A.replace(".0.", ".9."): tensors[A]}), "layers.9"),
        (lambda tensors: tensors.clear(), "holds no LoRA tensors"),
    ],
)
def test_damaged_tensors_are_refused_by_name(edit, message, adapter, cli):
    edit_tensors(adapter / WEIGHTS, edit)
    assert message in cli("generate", model=adapter, prompt="1=").refusal()


def test_an_adapter_of_another_kind_is_refused(adapter, cli):
    original = (adapter / "adapter_config.json").read_text()
    for name, value in {"peft_type": "IA3", "init_lora_weights": "pissa", "r": "8"}.items():
        edit_json(adapter / "adapter_config.json", **{name: value})
        assert f": {name} " in cli("generate", model=adapter, prompt="1=").refusal()
        (adapter / "adapter_config.json").write_text(original)


def test_a_run_does_not_overwrite_its_adapters_base(make_trainer, tmp_path):
    make_trainer("full").train()
    make_trainer("lora", model=tmp_path / "full" / "final", lora_r=2).train()
    trainer = make_trainer("full", model=tmp_path / "lora" / "final", overwrite_output_dir=True)
    with pytest.raises(InputError, match="would delete"):
        trainer.train()
