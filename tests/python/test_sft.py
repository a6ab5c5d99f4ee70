"""Supervised training as a run: its options, its one answer, and the commands around it."""

import dataclasses
import json
import shutil
import signal

import numpy as np
import pytest
from mpi_jobs import mpirun, needs_mpi
from runs import SMALL_SFT, command_line, digest, logs, saved_steps, write_rows
from safetensors.numpy import load_file, save_file

from zerodrift import GRPOConfig, InputError, SFTConfig, SFTTrainer, TrlParser, _engine, toy, worker


@pytest.fixture
def flags(model, example_rows, tmp_path):
    return {"model": model, "dataset": write_rows(tmp_path / "a.jsonl", example_rows), **SMALL_SFT}


def test_the_defaults_are_trls_and_rows_share_packs():
    config = SFTConfig(gradient_accumulation_steps=3)
    assert (config.learning_rate, config.max_length, config.loss_type) == (2e-5, 1024, "nll")
    assert (config.prompts_per_step, config.pack_tokens) == (24, 2048)
    assert SFTConfig(loss_type="chunked_nll") == SFTConfig(loss_type="nll")
    assert SFTConfig(**dataclasses.asdict(config)).to_dict() == config.to_dict()
    assert dataclasses.replace(config, per_device_train_batch_size=1).prompts_per_step == 3


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        (SFTConfig, {"beta": 0.1}, "beta is an option of GRPOConfig"),
        (SFTConfig, {"loss_type": "dapo"}, "one of nll, dft"),
        (SFTConfig, {"packing_strategy": "wrapped"}, "never split"),
        (SFTConfig, {"packing": True, "max_length": None}, "packing needs max_length"),
        (SFTConfig, {"chat_template_path": "some/model"}, "must be a .jinja file"),
        (SFTConfig, {"neftune_noise_alpha": 5}, "not supported"),
        (SFTConfig, {"max_lenght": 5}, "Did you mean max_length"),
        (SFTConfig, {"prompts_per_step": 2, "gradient_accumulation_steps": 2}, "means 16"),
        (GRPOConfig, {"max_length": 8}, "max_length is an option of SFTConfig"),
        (GRPOConfig, {"loss_type": "nll"}, "one of dapo"),
    ],
)
def test_a_bad_option_is_refused_by_name(config, options, message):
    with pytest.raises(InputError, match=message):
        config(**options)


def test_trls_parser_fills_the_config():
    (config,) = TrlParser(SFTConfig).parse_args_and_config(["--max_length", "9", "--packing"])
    assert config == SFTConfig(max_length=9, packing=True)


def test_what_belongs_to_pytorchs_trainer_is_refused(model, example_rows):
    with pytest.raises(InputError, match="data_collator is not supported"):
        SFTTrainer(model, None, object(), example_rows)
    with pytest.raises(InputError, match="must be zerodrift's SFTConfig or TRL's"):
        SFTTrainer(model, GRPOConfig(), train_dataset=example_rows)


@pytest.mark.parametrize("lora_r", [None, 4])
def test_threads_splits_and_stops_change_nothing(make_sft, example_rows, tmp_path, lora_r):
    options = {"max_steps": 5, "pack_tokens": 40, "eval_steps": 2, "eval_dataset": example_rows[:3]}
    make_sft("unbroken", lora_r=lora_r, **options).train()
    for step in range(1, 6):
        layout = {
            "threads": 1 + step % 3,
            "micro_batch_tokens": 32 * step,
            "stop_after_steps": step,
        }
        make_sft(lora_r=lora_r, **options, **layout).train(resume_from_checkpoint=step > 1)
    run = logs(tmp_path / "run")
    assert run == logs(tmp_path / "unbroken")
    assert len({step["weights_digest"] for step in run["metrics.jsonl"]}) == 5
    assert run["eval.jsonl"][-1]["eval_loss"] < run["eval.jsonl"][0]["eval_loss"]
    assert sorted(line["row"] for line in run["examples.jsonl"][:7]) == list(range(7))


@needs_mpi
def test_three_ranks_train_the_weights_of_one(cli, flags, tmp_path):
    flags |= {"pack_tokens": 16, "eval_dataset": flags["dataset"]}
    (alone,) = cli("sft", output_dir=tmp_path / "one", **flags).records()
    (three,) = mpirun(3, command_line("sft", output_dir=tmp_path / "three", **flags)).records()
    for name in ("weights_digest", "eval_loss", "eval_mean_token_accuracy"):
        assert three[name] == alone[name]


def test_a_resume_refuses_other_labels(make_sft):
    make_sft(stop_after_steps=1).train()
    with pytest.raises(InputError, match="completion_only_loss"):
        make_sft(completion_only_loss=False).train(resume_from_checkpoint=True)


def test_the_commands_plan_verify_diff_and_report_a_run(cli, flags, make_sft, tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    (result,) = cli("sft", output_dir=first, **flags).records()
    assert result["weights_digest"] == digest(make_sft())
    (plan,) = cli("plan", "sft", json=True, **flags).records()
    assert plan["fits"]
    cli("sft", output_dir=second, completion_only_loss=False, **flags).records()
    flags["dataset"].unlink()
    assert "verified: 4 steps" in cli("verify", first, threads=2).out
    assert "part at step 1, in their examples" in cli("diff", first, second).out
    assert cli("report", first).status == 0
    assert "Token accuracy" in (first / "report.html").read_text()


def test_a_warm_start_learns_the_task_and_to_stop(make_sft, cli, tmp_path):
    rows = toy.rows()
    examples = [{"prompt": row["prompt"], "completion": row["answer"]} for row in rows[100:]]
    make_sft(rows=examples, max_steps=80, prompts_per_step=32).train()
    held_out = write_rows(tmp_path / "test.jsonl", rows[:100])
    rewards = ["--reward_funcs", "zerodrift.toy.correct", "zerodrift.toy.ends"]
    sampling = {"temperature": 0, "max_completion_length": 4}
    (figures,) = cli(
        "eval", *rewards, model=tmp_path / "run" / "final", dataset=held_out, **sampling
    ).records()
    assert figures["reward"] > 1.9


def test_rows_keep_their_order_only_when_trls_option_says_so(make_sft, tmp_path, capsys):
    def order(run, **options):
        make_sft(run, max_steps=3, **options).train()
        return [line["row"] for line in logs(tmp_path / run)["examples.jsonl"]]

    assert order("a", train_sampling_strategy="sequential") == list(range(7))
    assert order("b", shuffle_dataset=False) == order("c") != list(range(7))
    assert capsys.readouterr().err.count("still visits the rows in a random order") == 1


def test_packing_counts_the_batch_in_full_sequences(make_sft, tmp_path, capsys):
    rows = [{"text": "abcd"}] * 40
    make_sft(rows=rows, packing=True, max_length=20, prompts_per_step=2, max_steps=1).train()
    assert len(logs(tmp_path / "run")["examples.jsonl"]) == 8
    assert "an update takes 8 rows" in capsys.readouterr().err


def test_the_balance_loss_has_the_weight_that_transformers_gives_the_model(make_sft):
    unset = digest(make_sft("a"))
    assert unset == digest(make_sft("b", router_aux_loss_coef=0.001))
    assert unset != digest(make_sft("c", router_aux_loss_coef=0))


@pytest.mark.parametrize("row", ["trained", "zero", "copy"])
def test_lora_on_an_end_token_that_was_never_trained_gets_a_notice(
    make_sft, model, tmp_path, capsys, row
):
    base = shutil.copytree(model, tmp_path / "base")
    tensors = load_file(base / "model.safetensors")
    head = tensors["lm_head.weight"]
    head[toy.END_ID] = {
        "trained": head[toy.END_ID],
        "zero": 0,
        "copy": head[-1] * np.float32(1.01),
    }[row]
    save_file(tensors, base / "model.safetensors")
    make_sft(model=base)
    assert "never trained" not in capsys.readouterr().err
    make_sft(model=base, lora_r=2)
    assert ("never trained" in capsys.readouterr().err) == (row != "trained")


def test_the_saved_model_stops_at_the_token_that_ended_its_rows(make_sft, tmp_path):
    make_sft(eos_token="]", eos_token_ids=[5], max_steps=1).train()
    final = tmp_path / "run" / "final"
    assert json.loads((final / "tokenizer_config.json").read_text())["eos_token"] == "]"
    (last,) = {line["labels"][-1] for line in logs(tmp_path / "run")["examples.jsonl"]}
    assert last != toy.END_ID
    saved = json.loads((final / "generation_config.json").read_text())["eos_token_id"]
    assert saved == [toy.END_ID, 5, last]
    with pytest.raises(InputError, match="no token of the tokenizer"):
        make_sft(eos_token="<stop>")


def test_a_signal_cuts_an_evaluation_short(make_sft, tmp_path, monkeypatch):
    pieces, evaluate = [], _engine.Policy.evaluate

    def counting(policy, examples, options):
        pieces.append(len(examples))
        if len(pieces) == 2:
            signal.raise_signal(signal.SIGINT)
        return evaluate(policy, examples, options)

    options = {"eval_dataset": [{"text": "abc"}] * 4000, "eval_steps": 3}
    monkeypatch.setattr(_engine.Policy, "evaluate", counting)
    with pytest.raises(KeyboardInterrupt):
        make_sft(**options).train()
    assert (pieces, saved_steps(tmp_path / "run")) == ([1024, 1024], [3])
    trainer = make_sft(**options)
    trainer.train(resume_from_checkpoint=True)
    evaluations = logs(tmp_path / "run")["eval.jsonl"]
    assert [(entry["step"], entry["eval_num_labels"]) for entry in evaluations] == [
        (3, 12000),
        (4, 12000),
    ]
    assert evaluations[1]["eval_loss"] == pytest.approx(
        trainer.evaluate([{"text": "abc"}])["eval_loss"], rel=1e-12
    )


def test_an_evaluation_that_cannot_work_is_refused_before_training(
    make_sft, example_rows, cli, flags, tmp_path
):
    options = {"eval_steps": 1, "load_best_model_at_end": True}
    with pytest.raises(InputError, match="eval_accuracy, but an evaluation gives eval_loss"):
        make_sft(eval_dataset=example_rows, metric_for_best_model="accuracy", **options)
    with pytest.raises(InputError, match="eval_loss, but an evaluation gives eval_a_loss"):
        make_sft(eval_dataset={"a": example_rows, "b": example_rows}, **options)

    (plan,) = cli("plan", "sft", json=True, **flags).records()
    flags |= {"max_memory": plan["peak_bytes"] + (2 << 20), "max_length": "none"}
    held_out = write_rows(tmp_path / "long.jsonl", [{"text": "a" * 20000}])
    refused = cli("sft", output_dir=tmp_path / "long", eval_dataset=held_out, **flags)
    assert "for a held-out row of 20,001 tokens" in refused.err
    assert (refused.status, (tmp_path / "long" / "metrics.jsonl").exists()) == (2, False)


def test_under_a_memory_limit_the_tokenizers_process_is_gone_before_training(make_sft):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    make_sft(rows=[{"messages": chat}], max_memory="8GiB")
    assert worker._child.process.poll() is not None
