"""GRPOTrainer, as a script that was written for TRL uses it."""

import json
import re
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from runs import digest, logs, saved_steps, variety
from safetensors.numpy import load_file

from zerodrift import GRPOConfig, GRPOTrainer, InputError, RunError, toy

QUICK_START = """
import sys
from zerodrift import GRPOConfig, GRPOTrainer

def reward_len(completions, **kwargs):
    return [-abs(3 - len(set(completion))) for completion in completions]

training_args = GRPOConfig(
    output_dir="out", per_device_train_batch_size=4, gradient_accumulation_steps=2,
    num_generations=4, max_completion_length=8, num_train_epochs=1, use_vllm=True, bf16=False,
    logging_steps=1, report_to="none", warmup_ratio=0.1,
)
dataset = [{"prompt": f"{number}="} for number in range(7)]
trainer = GRPOTrainer(
    model=sys.argv[1], reward_funcs=reward_len, args=training_args, train_dataset=dataset
)
result = trainer.train()
trainer.save_model(training_args.output_dir)
print(result.global_step, sorted({"torch", "transformers"} & set(sys.modules)))
"""


def test_a_script_shaped_like_trls_quick_start_runs(model, tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", QUICK_START, model], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "3 []\n", done.stderr
    assert done.stderr.count("use_vllm") == 1
    assert re.search(r"step 3/3 .*reward -?\d.* drift 0 .*\d tokens/s .* left", done.stderr)
    out = tmp_path / "out"
    for name in ("model.safetensors", "config.json", "tokenizer.json", "chat_template.jinja"):
        assert (out / name).read_bytes() == (out / "final" / name).read_bytes()


def test_every_step_has_zero_drift_and_moves_the_weights(make_trainer, tmp_path):
    final = digest(make_trainer())
    steps = logs(tmp_path / "run")["metrics.jsonl"]
    assert [step["step"] for step in steps] == [1, 2, 3, 4]
    for step in steps:
        assert step["sampling/sampling_logp_difference/max"] == 0
        assert step["ratio/min"] == step["ratio/max"] == 1
        assert step["update_l2"] > 0
    assert steps[-1]["weights_digest"] == final


def test_rewards_run_on_the_main_thread_with_every_column(make_trainer, tmp_path):
    rows = [{"prompt": [{"role": "user", "content": f"q{i}"}], "level": i} for i in range(4)]
    calls = []

    def judge(prompts, completions, level, trainer_state, log_metric, log_extra, **_):
        calls.append((threading.current_thread(), trainer_state.global_step))
        assert prompts == [rows[index]["prompt"] for index in level]
        assert {completion[0]["role"] for completion in completions} == {"assistant"}
        log_metric("judged", 2.5)
        log_extra("level", level)
        return [len(completion[0]["content"]) for completion in completions]

    make_trainer(rewards=judge, rows=rows, rollout_ahead=1, max_steps=3).train()
    assert calls == [(threading.main_thread(), step) for step in range(3)]
    written = logs(tmp_path / "run")
    assert {step["judged"] for step in written["metrics.jsonl"]} == {2.5}
    for line in written["rollouts.jsonl"]:
        assert (line["level"], line["prompt"]) == (line["row"], rows[line["row"]]["prompt"])
        assert line["reward"] == len(line["completion"])


def test_rows_with_one_prompt_keep_separate_baselines(make_trainer, tmp_path):
    rows = [{"prompt": "1=", "answer": "0"}, {"prompt": "1=", "answer": "9"}]
    make_trainer(rewards=lambda answer, **_: list(map(int, answer)), rows=rows).train()
    lines = logs(tmp_path / "run")["rollouts.jsonl"]
    assert {(line["reward"], line["advantage"]) for line in lines} == {(0, 0), (9, 0)}


def test_a_completion_that_no_reward_scores_leaves_the_baseline(make_trainer, tmp_path):
    options = {"max_steps": 1, "prompts_per_step": 1, "scale_rewards": False}
    make_trainer(rewards=lambda **_: [1, None, 0, 1], **options).train()
    advantages = [line["advantage"] for line in logs(tmp_path / "run")["rollouts.jsonl"]]
    assert advantages == pytest.approx([1 / 3, 0, -2 / 3, 1 / 3])


@pytest.mark.parametrize("rewards", [[float("inf")] * 8, [1.0] * 3])
def test_a_reward_that_is_no_score_stops_the_run_by_name(make_trainer, rewards):
    def broken(**_):
        return rewards

    with pytest.raises((InputError, RunError), match="broken"):
        make_trainer(rewards=broken).train()


def test_rows_beyond_the_tokenizer_are_never_sampled(make_trainer, tmp_path):
    padded = toy.write_model(tmp_path / "padded", vocab_size=64)
    make_trainer(model=padded).train()
    lines = logs(tmp_path / "run")["rollouts.jsonl"]
    assert max(token for line in lines for token in line["completion_ids"]) == 11


def test_processing_class_replaces_the_tokenizer_and_is_saved(make_trainer, model, tmp_path):
    class Tokenizer:
        def save_pretrained(self, folder):
            shutil.copy(model / "tokenizer.json", folder)
            (tmp_path / folder / "tokenizer_config.json").write_text('{"eos_token": "z"}')

    trainer = make_trainer(processing_class=Tokenizer(), max_completion_length=64, max_steps=1)
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    z = json.loads((model / "tokenizer.json").read_text())["model"]["vocab"]["z"]
    completions = [line["completion_ids"] for line in logs(tmp_path / "run")["rollouts.jsonl"]]
    assert any(ids[-1] == z for ids in completions)
    assert not any(z in ids[:-1] for ids in completions)
    for folder in ("saved", "run/final"):
        assert (tmp_path / folder / "tokenizer_config.json").read_text() == '{"eos_token": "z"}'


def test_the_chat_templates_end_of_turn_ends_a_reply(make_trainer, model, tmp_path):
    base = shutil.copytree(model, tmp_path / "base")
    (base / "tokenizer_config.json").write_text('{"eos_token": "<end>", "sep_token": "z"}')
    (base / "chat_template.jinja").write_text("{% for m in messages %}{{m.content}}z{% endfor %}")
    z = json.loads((base / "tokenizer.json").read_text())["model"]["vocab"]["z"]
    for run, system_prompt, stops in (("chat", "", True), ("plain", None, False)):
        options = {"max_completion_length": 64, "system_prompt": system_prompt}
        make_trainer(run, model=base, **options).train()
        lines = logs(tmp_path / run)["rollouts.jsonl"]
        assert any(z in line["completion_ids"][:-1] for line in lines) != stops


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"save_steps": 2}, [2, 4, 6]),
        ({"save_strategy": "epoch"}, [3, 6]),
        ({"save_strategy": "no"}, []),
    ],
)
def test_save_strategy_decides_the_checkpoints(make_trainer, tmp_path, options, steps):
    make_trainer(max_steps=6, **options).train()
    assert saved_steps(tmp_path / "run") == steps


@pytest.mark.parametrize(
    "options", [{}, {"rollout_slices": 2, "num_iterations": 3}, {"max_prompt_length": 5}]
)
def test_python_and_the_engine_agree_on_an_epoch(make_trainer, prompt_rows, options):
    rows = [*prompt_rows, *[{"prompt": "1234567=", "answer": "7"}] * 3]
    trainer = make_trainer(rows=rows, max_steps=-1, num_train_epochs=2, **options)
    assert trainer.train().metrics["epoch"] == 2


def test_a_weight_update_is_whole_or_absent(make_trainer, tmp_path):
    trainer = make_trainer()

    def saved():
        trainer.save_model(tmp_path / "saved")
        return load_file(tmp_path / "saved" / "model.safetensors")["model.norm.weight"]

    def double(weights):
        weights["model.norm.weight"] *= 2

    def fail_half_way(weights):
        assert list(weights) == weights.keys() == [name for name, _ in weights.items()]
        assert "model.norm.weight" in weights
        double(weights)
        raise ZeroDivisionError

    before = saved()
    with pytest.raises(ZeroDivisionError):
        trainer.apply_weight_update(1, fail_half_way)
    np.testing.assert_array_equal(saved(), before)
    trainer.apply_weight_update(1, double)
    with pytest.raises((InputError, RunError), match="version"):
        trainer.apply_weight_update(1, double)
    np.testing.assert_array_equal(saved(), 2 * before)


def test_the_final_model_is_pushed_and_a_stopped_one_is_not(make_trainer, monkeypatch):
    pushes = []

    def push_folder(folder, repo_id, **options):
        pushes.append(((folder / "model.safetensors").read_bytes(), repo_id, options))
        return repo_id

    monkeypatch.setattr("zerodrift.training.base_trainer.push_folder", push_folder)
    monkeypatch.setattr("zerodrift.training.base_trainer.check_push", lambda *_, **__: None)
    options = {"push_to_hub": True, "hub_private_repo": True, "hub_token": "t"}
    make_trainer(stop_after_steps=1, **options).train()
    assert pushes == []
    trainer = make_trainer(**options)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.push_to_hub() == "run"
    assert pushes == [(pushes[0][0], "run", {"private": True, "token": "t"})] * 2


def test_options_cannot_change_unnoticed_once_the_trainer_is_built(model, tmp_path, capsys):
    args = GRPOConfig(tmp_path, max_steps=1, max_completion_length=2)
    trainer = GRPOTrainer(model, variety, args, [{"prompt": "1"}])
    with pytest.raises(InputError, match="max_steps cannot change"):
        trainer.args.max_steps = 2
    args.max_steps = 2
    assert trainer.train().global_step == 1
    assert "not used: max_steps" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": object()}, "model must be a hub id or a folder"),
        ({"quantization_config": object()}, "quantization_config is not supported"),
        ({"rollout_func": print}, "rollout_func is not supported"),
        ({"max_steps": 3}, "options go in GRPOConfig"),
        ({"args": {"max_steps": 3}}, "zerodrift's GRPOConfig"),
        ({"train_dataset": None}, "train_dataset is required"),
        ({"train_dataset": [{"prompt": "1"}, {"prompt": "?"}]}, r"dataset\[1\].* no tokens"),
        ({"args": GRPOConfig(reward_weights=[1, 2])}, "reward_weights has 2 entries"),
        ({"args": GRPOConfig(max_prompt_length=1)}, "longer than max_prompt_length"),
        ({"args": GRPOConfig(eval_steps=1)}, "no eval_dataset"),
        ({"args": GRPOConfig(num_generations=1, prompts_per_step=1)}, "num_generations"),
    ],
)
def test_what_cannot_be_trained_is_refused_as_the_trainer_is_built(model, arguments, message):
    usual = {"model": model, "reward_funcs": variety, "train_dataset": [{"prompt": "12"}]}
    with pytest.raises(InputError, match=message):
        GRPOTrainer(**{**usual, **arguments})


@pytest.mark.parametrize(
    ("variable", "launcher"),
    [("TORCHELASTIC_RUN_ID", "torchrun"), ("ACCELERATE_DYNAMO_USE_FULLGRAPH", "accelerate launch")],
)
def test_pytorchs_launchers_are_refused(make_trainer, monkeypatch, variable, launcher):
    monkeypatch.setenv(variable, "x")
    monkeypatch.setattr(sys, "argv", ["my script.py", "--fast"])
    with pytest.raises(InputError, match=f"under {launcher}. Run: python 'my script.py' --fast"):
        make_trainer()
