"""Real processes under mpirun. tests/cpp/executor covers the layouts; these cover the launch."""

import json
import os
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from mpi_jobs import MPIRUN, PLUGIN, mpirun, needs_mpi, run
from runs import SMALL_RUN, VARIETY, command_line, logs, saved_steps

import zerodrift
from zerodrift import toy

HERE = Path(__file__).parent


def portable_logs(folder):
    def portable(line):
        return {k: v for k, v in line.items() if not k.startswith(("bytes_sent/", "publication/"))}

    return {name: list(map(portable, lines)) for name, lines in logs(folder).items()}


def messages(finished):
    """Ours, without mpirun's."""
    return [line for line in finished.err.splitlines() if line.startswith("zerodrift:")]


@pytest.fixture
def flags(model, dataset_file):
    return {"model": model, "dataset": dataset_file, "reward_funcs": VARIETY, **SMALL_RUN}


def script(model, folder, mishap="", **options):
    return [sys.executable, HERE / "ranks_script.py", model, folder, json.dumps(options), mishap]


def result_of(folder, rank=0):
    return json.loads(Path(f"{folder}-result-{rank}").read_text())


@pytest.fixture(scope="module")
def unbroken(model, tmp_path_factory):
    """The folder of the script's run in one process."""
    folder = tmp_path_factory.mktemp("unbroken") / "run"
    finished = run(script(model, folder))
    assert finished.status == 0, finished.err
    return folder


def expect_resumable(model, folder, unbroken):
    finished = run(script(model, folder, resume_from_checkpoint=True))
    assert finished.status == 0, finished.err
    assert result_of(folder) == result_of(unbroken)
    assert portable_logs(folder) == portable_logs(unbroken)


@needs_mpi
def test_the_command_saves_on_four_ranks_and_resumes_on_one_and_three(cli, flags, tmp_path):
    flags |= {"dtype": "bfloat16", "rollout_ahead": 1}
    whole, one, three = (tmp_path / name for name in ("whole", "one", "three"))
    (expected,) = cli("train", output_dir=whole, **flags).records()
    words = command_line("train", output_dir=one, expert_parallel=4, stop_after_steps=2, **flags)
    (stopped,) = mpirun(4, words).records()
    assert (stopped["step"], stopped["stopped"]) == (2, True)
    assert len(list(one.glob("checkpoint-2/optimizer-rank*.safetensors"))) == 4
    assert len(list(one.glob("checkpoint-2/model-*-of-00004.safetensors"))) == 4
    shutil.copytree(one, three)

    flags["resume_from_checkpoint"] = True
    (on_one,) = cli("train", output_dir=one, **flags).records()
    words = command_line("train", output_dir=three, sampler_ranks=1, expert_parallel=2, **flags)
    (on_three,) = mpirun(3, words).records()
    assert on_one["weights_digest"] == on_three["weights_digest"] == expected["weights_digest"]
    assert portable_logs(one) == portable_logs(three) == portable_logs(whole)


@needs_mpi
@pytest.mark.parametrize("model_type", ["qwen3", "qwen3_moe"])
def test_splitting_the_experts_of_a_dense_model_gets_a_notice(model_type, flags, tmp_path):
    characters = "0123456789abcdefghijklmnopqrstuvwxyz=[] "
    flags["model"] = toy.write_model(tmp_path / "model", characters, model_type=model_type)
    finished = mpirun(
        2, command_line("train", output_dir=tmp_path / "run", expert_parallel=2, **flags)
    )
    assert finished.status == 0, finished.err
    notices = finished.err.count("expert_parallel is 2, but the model has no experts to split")
    assert notices == (model_type == "qwen3")


@needs_mpi
def test_a_script_trains_evaluates_and_saves(model, unbroken, tmp_path):
    folder = tmp_path / "run"
    finished = mpirun(3, script(model, folder, sampler_ranks=2, sampler_expert_parallel=2))
    assert finished.status == 0, finished.err
    assert [result_of(folder, rank) for rank in range(3)] == [result_of(unbroken)] * 3
    assert portable_logs(folder) == portable_logs(unbroken)
    saved, expected = (Path(f"{run}-saved/model.safetensors") for run in (folder, unbroken))
    assert saved.read_bytes() == expected.read_bytes()


@needs_mpi
def test_a_rank_killed_in_mid_step_costs_no_bit(model, unbroken, tmp_path):
    folder = tmp_path / "run"
    finished = mpirun(3, script(model, folder, "kill", save_steps=1, expert_parallel=3))
    assert finished.status == 128 + 9
    assert saved_steps(folder) == [1, 2]
    expect_resumable(model, folder, unbroken)


@needs_mpi
def test_sigterm_saves_a_checkpoint_with_all_ranks(model, unbroken, tmp_path):
    folder = tmp_path / "run"
    finished = mpirun(2, script(model, folder, "terminate"))
    assert finished.status == 128 + 15, finished.err
    assert "Traceback" not in finished.err
    expect_resumable(model, folder, unbroken)


@needs_mpi
def test_sigterm_to_a_sampler_alone_saves_a_checkpoint(model, unbroken, tmp_path):
    folder = tmp_path / "run"
    finished = mpirun(3, script(model, folder, "terminate another", sampler_ranks=1))
    assert finished.status == 128 + 15, finished.err
    assert "Rank 2 was told to stop" in finished.err
    assert "Traceback" not in finished.err
    assert saved_steps(folder) == [3]
    expect_resumable(model, folder, unbroken)


@needs_mpi
def test_a_rank_that_stops_answering_is_named_and_costs_no_bit(model, unbroken, tmp_path):
    folder = tmp_path / "run"
    finished = mpirun(3, script(model, folder, "freeze", save_steps=1, rank_timeout=3))
    assert finished.status == 1
    assert "rank 2 has not answered for 3 s (rank_timeout)" in finished.err
    assert saved_steps(folder) == [1, 2]
    expect_resumable(model, folder, unbroken)


@needs_mpi
def test_a_long_reward_or_save_is_not_taken_for_a_silent_rank(model, unbroken, tmp_path):
    folder = tmp_path / "run"
    finished = mpirun(2, script(model, folder, "dawdle", rank_timeout=2))
    assert finished.status == 0, finished.err
    assert result_of(folder) == result_of(unbroken)


@needs_mpi
def test_a_reward_that_raises_is_reported_once(model, unbroken, tmp_path):
    folder = tmp_path / "run"
    finished = mpirun(3, script(model, folder, "raise"))
    assert finished.status == 1
    assert finished.err.count("\nValueError: the judge is away") == 1, finished.err
    assert finished.err.count("in <module>") == 1, finished.err
    assert saved_steps(folder) == [2]
    expect_resumable(model, folder, unbroken)


@needs_mpi
def test_options_that_differ_are_named_once(flags, tmp_path):
    words = command_line("train", output_dir=tmp_path / "run", **flags)
    finished = mpirun(2, [*words, ":", "-n", 1, *words, "--seed=7"])
    assert finished.status == 2
    assert messages(finished) == [
        "zerodrift: error: the ranks' options differ: seed is 42 on rank 0 and 7 on rank 2"
    ]


@needs_mpi
def test_an_output_folder_that_a_learner_cannot_see_is_refused_at_the_start(flags, tmp_path):
    # Each rank finds another folder under this one name, as on hosts with disks of their own.
    words = command_line("train", output_dir="/proc/self/cwd/run", **flags)
    (tmp_path / "other").mkdir()
    here, there = (["-wdir", folder, *words] for folder in (tmp_path, tmp_path / "other"))
    finished = mpirun(1, [*here, ":", "-n", 1, *there])
    assert finished.status == 2
    (message,) = messages(finished)
    assert "rank 1 does not see the output_dir" in message


@needs_mpi
@pytest.mark.parametrize("rank", [0, 2])
def test_a_rank_that_leaves_early_ends_the_job(model, tmp_path, rank):
    finished = mpirun(3, script(model, tmp_path / "run", f"rank {rank} leaves"))
    assert finished.status == 1
    (message,) = messages(finished)
    assert f"rank {rank} has ended while it is still needed" in message


@needs_mpi
def test_a_rank_that_makes_another_call_gets_no_wrong_result(model, tmp_path):
    finished = mpirun(2, script(model, tmp_path / "run", "rank 1 evaluates first"))
    assert finished.status == 1
    assert "rank 1 called evaluate while rank 0 called train" in finished.err


@needs_mpi
def test_two_hosts_over_tcp(cli, flags, tmp_path):
    hosts = HERE / "two_hosts.sh"
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc", hosts]
    if not shutil.which("unshare") or (probe := run([*apart, "true"])).status != 0:
        reason = probe.err.strip() if shutil.which("unshare") else "unshare is missing"
        pytest.skip(f"this machine allows no network namespaces joined by veth: {reason}")

    (expected,) = cli("train", output_dir=tmp_path / "alone", **flags).records()
    over_tcp = ["--mca", "btl", "self,tcp", "--mca", "plm_rsh_agent", hosts]
    words = command_line("train", output_dir=tmp_path / "run", sampler_ranks=1, **flags)
    result, crossed = run(
        [*apart, *MPIRUN, *over_tcp, "--host", "10.0.0.1,10.0.0.2", "-n", 2, *words]
    ).records()
    assert result["weights_digest"] == expected["weights_digest"]
    steps = logs(tmp_path / "run")["metrics.jsonl"]
    assert crossed > sum(step["bytes_sent/publication"] for step in steps) > 0


def test_without_the_plugin_only_many_ranks_are_refused(flags, tmp_path):
    package = tmp_path / "site" / "zerodrift"
    shutil.copytree(Path(zerodrift.__file__).parent, package, ignore=lambda *_: [PLUGIN.name])
    words = command_line("train", output_dir=tmp_path / "run", **flags)
    # Without -S, an editable install would lead the import back to the checkout.
    words = [words[0], "-S", *words[1:]]
    site = os.pathsep.join([str(package.parent), sysconfig.get_path("purelib")])
    launch = {"site": site, "OMPI_COMM_WORLD_RANK": "0"}
    refusal = run(words, **launch, OMPI_COMM_WORLD_SIZE="2").refusal()
    assert "one of 2 ranks" in refusal
    assert "install Open MPI" in refusal
    assert run(words, **launch, OMPI_COMM_WORLD_SIZE="1").status == 0


SNOWBALL_67B = {
    "model_type": "grug_moe",
    "vocab_size": 128256,
    "hidden_size": 2560,
    "num_hidden_layers": 26,
    "num_attention_heads": 20,
    "num_key_value_heads": 5,
    "head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1280,
    "shared_expert_intermediate_size": 2560,
    "sliding_window": 2048,
    "max_position_embeddings": 65536,
    "qk_mult": 1.5703274004183786,
}


@pytest.fixture
def marin(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SNOWBALL_67B))
    recipe = HERE.parents[1] / "examples" / "marin_recipe.yaml"
    layout = {"ranks": 40, "sampler_ranks": 8, "sampler_expert_parallel": 8}
    return {"config": recipe, "model": tmp_path, "max_memory": "80GiB", **layout}


@pytest.mark.parametrize("team", [8, 32])
def test_the_67b_fits_marins_layout_and_sends_under_8_tb_between_hosts(cli, marin, team):
    (plan,) = cli("plan", "--json", **marin, expert_parallel=team, step_tokens=717_953).records()
    chunk = plan["choices"]["micro_batch_tokens"]
    assert chunk >= 2048
    # The choice that is shown is one that every learner has room for.
    (fixed,) = cli(
        "plan", "--json", **marin, expert_parallel=team, micro_batch_tokens=chunk
    ).records()
    assert max(fixed["rank_peak_bytes"][:32]) < 80 * 2**30
    assert (plan["parameters"], plan["expert_slices"]) == (67_078_882_816, 19_968)
    assert len(plan["rank_peak_bytes"]) == 40
    assert max(plan["rank_peak_bytes"]) < 80 * 2**30
    assert 0 < sum(kind["bytes_between_hosts"] for kind in plan["step"]["traffic"].values()) < 8e12


def test_plan_prints_its_estimate_with_what_it_assumed(cli, marin):
    lines = cli("plan", **marin, expert_parallel=8, network_gb_per_s=12.5).out.splitlines()
    assert ["network_gb_per_s", "12.5"] in [line.split() for line in lines]
    assert lines[-1].startswith("in all")
    assert "tflops is 0" in cli("plan", **marin, tflops=0).refusal()
    assert "give --ranks" in cli("plan", model=marin["model"], tflops=9).refusal()
