"""Bad input gets one clear line and exit status 2; a failed run gets status 1."""

import json
import shutil

import pytest
from runs import SMALL_RUN, VARIETY


@pytest.fixture
def flags(model, dataset_file, tmp_path):
    """A good run's, on a copy of the model that a test may damage."""
    paths = {"dataset": dataset_file, "output_dir": tmp_path / "run"}
    paths["model"] = shutil.copytree(model, tmp_path / "model")
    return {**SMALL_RUN, **paths, "reward_funcs": VARIETY}


def remove(path):
    path.unlink()


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-50])


def empty(path):
    path.write_bytes(b"")


def setting(**fields):
    return lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.mark.parametrize(
    ("file", "damage", "named"),
    [
        ("model.safetensors", remove, "safetensors"),
        ("model.safetensors", cut_short, "model.safetensors"),
        ("model.safetensors", empty, "model.safetensors"),
        ("config.json", remove, "config.json"),
        ("config.json", cut_short, "config.json"),
        ("config.json", setting(hidden_size=48), "48"),
        ("config.json", setting(num_hidden_layers=3), "layers.2"),
        ("config.json", setting(num_hidden_layers=1), "layers.1"),
        ("config.json", setting(hidden_size="wide"), "hidden_size"),
        ("config.json", setting(model_type="mamba", architectures=["Mamba"]), "mamba"),
        ("tokenizer.json", remove, "tokenizer.json"),
        ("tokenizer.json", cut_short, "tokenizer.json"),
    ],
)
@pytest.mark.parametrize("command", ["train", "generate"])
def test_a_damaged_model_is_refused(cli, flags, command, file, damage, named):
    damage(flags["model"] / file)
    given = flags if command == "train" else {"model": flags["model"], "prompt": "1"}
    assert named in cli(command, **given).refusal()
    assert not flags["output_dir"].exists()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"max-step": 3}, "unknown option max_step. Did you mean max_steps?"),
        ({"reward_func": "numeric"}, "Did you mean reward_funcs?"),
        ({"max_steps": "many"}, "max_steps must be an integer, not 'many'"),
        ({"ignore_eos": "maybe"}, "ignore_eos must be true or false"),
        ({"temperature": 0}, "temperature"),
        ({"fp16": "true"}, "fp16=True is not supported"),
        ({"prompt": "hi"}, "train does not take prompt"),
        ({"model": "/no/such/model"}, "/no/such/model"),
        ({"dataset": "/no/such.jsonl"}, "/no/such.jsonl"),
        ({"config": "/no/such.yaml"}, "/no/such.yaml"),
        ({"reward_funcs": "numerc"}, "did you mean 'numeric'"),
        ({"prompts_per_step": 7}, "prompts"),
        ({"max_memory": "1MiB"}, "max_memory"),
        ({"rollout_ahead": 1, "rollout_max_policy_lag": 0}, "rollout_max_policy_lag"),
        ({"resume_from_checkpoint": "true"}, "checkpoint"),
    ],
)
def test_a_bad_flag_is_refused(cli, flags, change, named):
    assert named in cli("train", **{**flags, **change}).refusal()


@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("", "no command was given"),
        ("trian", "Did you mean train?"),
        ("train", "train needs --model"),
        ("train --max_steps", "--max_steps: expected one argument"),
        ("train stray", "stray"),
        ("generate --model m", "either --prompt or --dataset"),
        ("verify", "RUN"),
        ("verify /no/run", "/no/run"),
        ("verify /no/run --learning_rate 1", "verify does not take learning_rate"),
        ("diff /no/run /no/run", "/no/run"),
        ("report /no/run", "/no/run"),
    ],
)
def test_a_bad_command_is_refused(cli, words, named):
    assert named in cli(*words.split()).refusal()


@pytest.mark.parametrize("line", ['{"prompt": "1", ', '{"text": "1"}', "[1]", '{"prompt": null}'])
def test_a_malformed_row_is_refused_with_its_line(cli, flags, line):
    flags["dataset"].write_text(flags["dataset"].read_text() + line + "\n")
    assert "rows.jsonl:7" in cli("train", **flags).refusal()


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"prompt_ids": [1]}, "rows.jsonl:2: a row to score needs completion_ids"),
        ({"prompt_ids": [], "completion_ids": [1]}, "rows.jsonl:2: prompt_ids"),
        ({"prompt_ids": [1], "completion_ids": [1.5]}, "rows.jsonl:2: completion_ids"),
        ({"prompt_ids": [1], "completion_ids": [999]}, "999"),
    ],
)
def test_a_row_that_cannot_be_scored_is_refused(cli, model, dataset_file, row, named):
    dataset_file.write_text(f'{{"prompt_ids": [1], "completion_ids": [2]}}\n{json.dumps(row)}\n')
    assert named in cli("score", model=model, dataset=dataset_file).refusal()


def test_an_unknown_yaml_key_is_refused_with_its_file(cli, tmp_path):
    (tmp_path / "run.yaml").write_text("temprature: 1\n")
    refusal = cli("train", config=tmp_path / "run.yaml").refusal()
    assert refusal.endswith("run.yaml: unknown option temprature. Did you mean temperature?")


def test_a_reward_that_raises_fails_the_run_with_its_own_traceback(cli, flags, tmp_path):
    (tmp_path / "mine.py").write_text("def fragile(**_):\n    raise ValueError('\\x1b[2J')\n")
    done = cli("train", **{**flags, "reward_funcs": f"{tmp_path}/mine.py:fragile"})
    assert (done.status, done.out) == (1, "")
    assert "'fragile' raised ValueError: \\u001b[2J" in done.err
    assert [line for line in done.err.splitlines() if line.startswith("  File")] == [
        f'  File "{tmp_path}/mine.py", line 2, in fragile'
    ]
