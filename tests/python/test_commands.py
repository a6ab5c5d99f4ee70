"""Each command, given good input."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from mock_hub import TOKEN, MockHub
from runs import SMALL_RUN, VARIETY, command_line, digest, logs

from zerodrift import evaluation
from zerodrift.cli import main
from zerodrift.cli.arguments import parse
from zerodrift.cli.commands import COMMANDS

DEMO_DIGEST = "3915a8b46b0b88ce202c858f4d7ef53a"


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def train(cli, model, dataset_file, tmp_path):
    def run(name="run", **flags):
        usual = {**SMALL_RUN, "model": model, "dataset": dataset_file, "reward_funcs": VARIETY}
        (result,) = cli("train", **{**usual, "output_dir": tmp_path / name, **flags}).records()
        return result

    return run


def test_the_demo_learns_and_ends_on_the_same_weights_everywhere(cli):
    done = cli("demo")
    before, after = map(float, re.findall(r"([\d.]+)%", done.out))
    assert before < 15
    assert after >= 90
    assert done.out.split()[-1] == DEMO_DIGEST


@pytest.mark.parametrize(
    ("arithmetic", "expected"),
    [
        ("hopper", "b519cf42222cb22886da5087825456e8"),
        ("ampere", "968d1d4ef9033c2dbdd4cfcdab2fbeb5"),
    ],
)
def test_the_demo_learns_on_emulated_tensor_cores(cli, arithmetic, expected):
    done = cli("demo", "--dtype", "bfloat16", "--arithmetic", arithmetic)
    assert float(re.findall(r"([\d.]+)%", done.out)[1]) >= 90
    assert done.out.split()[-1] == expected


def test_flags_yaml_and_python_give_one_run(
    train, cli, make_trainer, model, dataset_file, tmp_path
):
    config = tmp_path / "run.yaml"
    config.write_text(
        f"model_name_or_path: {model}\ndataset: {dataset_file}\nreward_funcs: [{VARIETY}]\n"
        "learning-rate: 1e-3\nmax_steps: 100\nnum_generations: 4\nsave_strategy: no\n"
    )
    flags = ["--max-steps", 4, "--max_completion_length", 6, "--output-dir", tmp_path / "yaml"]
    (from_yaml,) = cli("train", "--config", config, *flags).records()
    expected = digest(make_trainer("python"))
    assert from_yaml["weights_digest"] == train()["weights_digest"] == expected


@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("--ignore_eos --shuffle-dataset False", {"ignore_eos": True, "shuffle_dataset": False}),
        ("--entropy_coef -1e-3 --max_steps=-1", {"entropy_coef": -0.001, "max_steps": -1}),
        ("--reward_weights 1 -.5 --min_p none", {"reward_weights": [1, -0.5], "min_p": None}),
        ("--scale_rewards none --top_k None", {"scale_rewards": "none", "top_k": 0}),
        ("--scale_rewards False --run_name 007", {"scale_rewards": "none", "run_name": "007"}),
        ("--max_memory 6GiB --vllm-mode server", {"max_memory": "6GiB", "vllm_mode": "server"}),
        ("--resume_from_checkpoint", {"resume_from_checkpoint": True}),
        ("--resume_from_checkpoint 10", {"resume_from_checkpoint": "10"}),
        ('--chat_template_kwargs {"a":1}', {"chat_template_kwargs": {"a": 1}}),
        ("--fp16 false --repetition_penalty 1", {"fp16": False, "repetition_penalty": 1}),
    ],
)
def test_flags_are_read_by_their_options_type(words, options):
    assert parse(["train", *words.split()]).options == options


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*command.split(), "--help"])
    assert f"usage: zerodrift {command}" in capsys.readouterr().out


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "zerodrift", "train", "--help"]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "zerodrift.cli" in loaded
    assert not loaded & {"numpy", "pyarrow", "tokenizers", "jinja2", "rich", "huggingface_hub"}


def test_train_evaluates_at_the_end_when_given_only_a_dataset(train, dataset_file, tmp_path):
    result = train(eval_dataset=dataset_file)
    (entry,) = logs(tmp_path / "run")["eval.jsonl"]
    assert (entry["step"], entry["eval_reward"]) == (4, result["eval_reward"])


def test_train_pushes_the_final_model(model, dataset_file, tmp_path):
    hub = MockHub()
    flags = {**SMALL_RUN, "model": model, "dataset": dataset_file, "reward_funcs": "numeric"}
    flags |= {"push_to_hub": True, "hub_model_id": "me/tuned", "hub_token": TOKEN}
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "1"}
    try:
        subprocess.run(command_line("train", **flags), cwd=tmp_path, env=environment, check=True)
    finally:
        hub.stop()
    final = {path.name: path.read_bytes() for path in (tmp_path / "trainer_output/final").iterdir()}
    assert hub.repos == {"models/me/tuned": final}


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.7, "top_k": 9, "top_p": 0.9}, {"dtype": "bfloat16"}]
)
def test_score_equals_generate(cli, model, dataset_file, tmp_path, sampling):
    flags = {"model": model, "num_generations": 3, "max_completion_length": 40, **sampling}
    samples = cli("generate", dataset=dataset_file, **flags).records()
    scores = cli("score", dataset=write_rows(tmp_path / "out.jsonl", samples), **flags).records()
    assert scores == [{"logprobs": sample["logprobs"]} for sample in samples]
    assert len({sample["completion"] for sample in samples}) > 6
    for sample in samples:
        assert sample["finish_reason"] == ("length" if sample["completion_ids"][-1] else "stop")


def test_generate_keeps_input_order_whatever_its_batches(cli, model, dataset_file, monkeypatch):
    flags = {"model": model, "dataset": dataset_file, "max_completion_length": 8}
    at_once = cli("generate", **flags).records()
    monkeypatch.setattr(evaluation, "_COMPLETIONS_PER_BATCH", 4)
    assert cli("generate", **flags).records() == at_once
    prompts = [json.loads(line)["prompt"] for line in dataset_file.read_text().splitlines()]
    digits = [[int(digit) + 1 for digit in prompt[:4]] for prompt in prompts]
    assert [sample["prompt_ids"][:4] for sample in at_once] == digits


def test_a_system_prompt_puts_the_prompt_through_the_chat_template(cli, model):
    flags = {"model": model, "max_completion_length": 4}
    chat = {"system_prompt": "s", "chat_template_kwargs": '{"opening": "o"}'}
    written_out = cli("generate", prompt="[system]s[user]hi[assistant]o", **flags).records()
    assert cli("generate", prompt="hi", **chat, **flags).records() == written_out


def test_rows_of_text_score_as_their_ids_do_with_no_tokenizer(cli, model, tmp_path):
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    text = write_rows(tmp_path / "text.jsonl", [{"prompt": "01", "completion": "234"}])
    ids = write_rows(tmp_path / "ids.jsonl", [{"prompt_ids": [1, 2], "completion_ids": [3, 4, 5]}])
    (expected,) = cli("score", model=model, dataset=text).records()
    assert len(expected["logprobs"]) == 3
    assert cli("score", model=bare, dataset=ids).records() == [expected]
    assert "no tokenizer" in cli("score", model=bare, dataset=text).refusal()


def test_generate_says_which_training_options_it_passes_over(cli, model, tmp_path):
    (tmp_path / "run.yaml").write_text(f"model: {model}\nreward_funcs: numeric\nbeta: 0.1\n")
    done = cli("generate", config=tmp_path / "run.yaml", prompt="1", max_completion_length=1)
    assert len(done.records()) == 1
    assert done.err == "zerodrift: generate has no use for reward_funcs, beta\n"


def test_generate_ends_quietly_when_its_reader_leaves(model):
    command = command_line("generate", model=model, prompt=1)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 141


def test_plan_needs_only_the_config(cli, model, dataset_file, tmp_path):
    shutil.copy(model / "config.json", tmp_path)
    flags = {"max_memory": "2GiB", "threads": 1}
    (plan,) = cli("plan", "--json", model=tmp_path, max_prompt_length=5, **flags).records()
    assert plan["peak_bytes"] == sum(plan["parts"].values()) <= 2 << 30
    assert cli("plan", "--json", model=model, dataset=dataset_file, **flags).records() == [plan]
    table = cli("plan", model=model, max_prompt_length=5, **flags).out
    assert all(name in table for name in [*plan["parts"], f"{plan['parameters']:,}"])


def test_verify_replays_a_run_and_fails_on_a_changed_one(train, cli, tmp_path):
    result = train(rollout_ahead=1, save_steps=2)
    run = tmp_path / "run"
    done = cli("verify", run, threads=3)
    assert (done.status, "4 steps" in done.out) == (0, True)
    assert result["weights_digest"] in done.err
    assert "2 steps" in cli("verify", run, checkpoint=run / "checkpoint-2").out

    metrics = run / "metrics.jsonl"
    metrics.write_text(metrics.read_text().replace(result["weights_digest"], "0" * 32))
    done = cli("verify", run)
    assert (done.status, done.out) == (1, "")
    assert "step 4" in done.err.splitlines()[-1]


def test_diff_names_where_two_runs_part(train, cli, tmp_path):
    for name, flags in {"a": {}, "b": {"threads": 2}, "c": {"learning_rate": 2e-3}}.items():
        train(name, save_steps=2, **flags)
    assert "agree" in cli("diff", tmp_path / "a", tmp_path / "b").out
    (result,) = cli("diff", tmp_path / "a", tmp_path / "c", "--json").records()
    assert (result["step"], result["what"], result["checkpoint_step"]) == (1, "weights", 2)
    text = cli("diff", tmp_path / "a", tmp_path / "c").out
    assert all(part in text for part in ("step 1", "learning_rate", "lm_head.weight"))


def test_report_writes_a_page_of_the_run(train, cli, dataset_file, tmp_path):
    train(eval_dataset=dataset_file)
    page = tmp_path / "run" / "report.html"
    assert cli("report", tmp_path / "run").out == f"{page}\n"
    assert "reward" in page.read_text()


def test_a_prompt_flag_displaces_a_training_configs_dataset(cli, model, dataset_file, tmp_path):
    config = tmp_path / "run.yaml"
    config.write_text(f"model: {model}\ndataset: {dataset_file}\nmax_completion_length: 2\n")
    assert len(cli("generate", config=config, prompt="12=").records()) == 1


def test_generate_reads_a_pipe(model, dataset_file):
    words = command_line("generate", model=model, dataset="/dev/stdin", max_completion_length=2)
    done = subprocess.run(words, input=dataset_file.read_bytes(), capture_output=True, check=True)
    assert len(done.stdout.splitlines()) == 6


def test_a_token_that_the_model_lacks_is_placed(cli, model, tmp_path):
    path = tmp_path / "ids.jsonl"
    path.write_text("".join(f'{{"prompt_ids": [1], "completion_ids": [{n}]}}\n' for n in (2, 999)))
    refusal = cli("score", model=model, dataset=path).refusal()
    assert "ids.jsonl:2: completion_ids holds the token 999" in refusal
    assert "eos_token_ids" in cli("generate", model=model, prompt="1", eos_token_ids=999).refusal()


def test_a_bad_hub_id_is_refused_before_training(cli, model, dataset_file, tmp_path):
    flags = {"model": model, "dataset": dataset_file, "output_dir": tmp_path / "run"}
    flags |= {"reward_funcs": VARIETY, "push_to_hub": True, "hub_model_id": "bad id"}
    assert "hub_model_id" in cli("train", **flags).refusal()
    assert not (tmp_path / "run").exists()
