"""Whole runs of episodes: one answer, faults and resumes, and the commands."""

import asyncio
import html
import json
import os
import signal
import threading
from pathlib import Path

import agents
import pytest
import soak
from agents import AGENT_ROWS, AGENT_RUN, Counter, SlowCounter, add, as_tool, double, episodes
from mpi_jobs import mpirun, needs_mpi
from runs import SMALL_RUN, VARIETY, command_line, digest, logs, saved_steps, write_rows

from zerodrift import RunError

SLOW = f"{agents.__file__}:SlowCounter"


@pytest.fixture
def flags(agent, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", AGENT_ROWS)
    return {"model": agent, "dataset": rows, "environment_factory": SLOW, **SMALL_RUN, **AGENT_RUN}


@pytest.mark.parametrize("ahead", [0, 1])
def test_the_weights_depend_on_no_layout_and_no_delay(make_agent, tmp_path, ahead):
    layouts = [
        {"environment_factory": Counter},
        {"environment_factory": SlowCounter, "threads": 3, "max_observation_length": 40},
        {"environment_factory": SlowCounter, "max_running_sequences": 2, "micro_batch_tokens": 32},
        {"environment_factory": SlowCounter, "max_memory": "4GiB", "gradient_checkpointing": True},
    ]
    runs = [make_agent(f"run{i}", rollout_ahead=ahead, **one) for i, one in enumerate(layouts)]
    assert len(set(map(digest, runs))) == 1
    assert all(line["grad_norm"] > 0 for line in logs(tmp_path / "run0")["metrics.jsonl"])


@needs_mpi
def test_ranks_give_the_weights_of_one_process(cli, flags, tmp_path):
    flags |= {"rollout_ahead": 1, "eval_dataset": flags["dataset"], "eval_steps": 2}
    (expected,) = cli("train", output_dir=tmp_path / "one", **flags).records()
    for ranks, layout in ((2, {"expert_parallel": 2}), (3, {"sampler_ranks": 2})):
        folder = tmp_path / str(ranks)
        (found,) = mpirun(
            ranks, command_line("train", output_dir=folder, **flags, **layout)
        ).records()
        assert found["weights_digest"] == expected["weights_digest"]
        assert logs(folder)["eval.jsonl"] == logs(tmp_path / "one")["eval.jsonl"]


def test_a_run_survives_sigkill(agent, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(Path(soak.__file__).parent))
    config = {"model": str(agent), "environment_factory": SLOW, "reward_funcs": VARIETY}
    config |= {"max_completion_length": 100, "num_generations": 4}
    assert soak.soak(tmp_path, kills=2, seed=3, **config).endswith("the unbroken run's")


def hang():
    threading.Event().wait()


def signal_and_hang(number):
    os.kill(os.getpid(), number)
    hang()


async def signal_and_wait(number):
    os.kill(os.getpid(), number)
    await asyncio.Event().wait()


class Faulty(Counter):
    """From its third episode on, it makes the call that `faults` has for a method."""

    faults = {}  # noqa: RUF012
    played = 0

    def reset(self, group_seed):
        self.played += 1
        self._fault("reset")
        self.total = 0
        return f" Room {group_seed % 5}."

    def add(self, n: int) -> int:
        self._fault("add")
        return super().add(n)

    async def double(self, n: int) -> int:
        await (self._fault("double") or asyncio.sleep(0))
        return await super().double(n)

    def get_reward(self):
        self._fault("get_reward")
        return super().get_reward()

    def _fault(self, method):
        return self.faults[method]() if self.played > 2 and method in self.faults else None

    add.__doc__, double.__doc__ = Counter.add.__doc__, Counter.double.__doc__


@pytest.mark.parametrize(
    ("method", "fault", "error", "message"),
    [
        ("add", hang, RunError, r"(?s)the tool add, .* tool_timeout \(0.5 seconds\).*in hang"),
        ("double", lambda: asyncio.Event().wait(), RunError, "the tool double, .* tool_timeout"),
        ("reset", hang, RunError, "Faulty.reset, .* tool_timeout"),
        ("reset", lambda: 1 / 0, RunError, r"(?s)Faulty.reset, .* ZeroDivisionError.*1 / 0"),
        ("get_reward", lambda: 1 / 0, RunError, "'Faulty' raised ZeroDivisionError"),
        ("add", lambda: signal_and_hang(signal.SIGINT), KeyboardInterrupt, None),
        ("reset", lambda: signal_and_hang(signal.SIGTERM), SystemExit, "143"),
        ("double", lambda: signal_and_wait(signal.SIGTERM), SystemExit, "143"),
    ],
)
@pytest.mark.parametrize("ahead", [0, 1])
def test_a_run_cut_short_in_an_episode_is_resumable(
    make_agent, monkeypatch, tmp_path, method, fault, error, message, ahead
):
    options = {"environment_factory": Faulty, "rollout_ahead": ahead}
    trainer = make_agent(tool_timeout=0.5 if "timeout" in str(message) else 0, **options)
    with monkeypatch.context() as patch, pytest.raises(error, match=message):
        patch.setattr(Faulty, "faults", {method: fault})
        trainer.train()
    assert saved_steps(tmp_path / "run") == [2 - ahead]

    trainer.train(resume_from_checkpoint=True)
    make_agent("unbroken", **options).train()
    assert logs(tmp_path / "run") == logs(tmp_path / "unbroken")


def test_an_interrupted_evaluation_leaves_the_trainer_whole(make_agent):
    signals = [signal.SIGINT]
    tool = as_tool(lambda n: signal_and_hang(signals.pop()) if signals else n + 1)
    trainer = make_agent(tools=[tool, double], eval_dataset=AGENT_ROWS)
    with pytest.raises(KeyboardInterrupt):
        trainer.evaluate()
    calm = make_agent("calm", tools=[add, double], eval_dataset=AGENT_ROWS)
    assert trainer.evaluate() == calm.evaluate()


def test_verify_and_diff_need_no_tool(make_agent, cli, tmp_path):
    make_agent("first", tools=[add, double], rollout_ahead=1, save_steps=2).train()
    make_agent("second", tools=[as_tool(lambda n: n + 2), double], rollout_ahead=1).train()
    first = tmp_path / "first"
    assert "verified: 3 steps" in cli("verify", first).out
    assert "verified: 1 step " in cli("verify", first, checkpoint=first / "checkpoint-2").out
    text = cli("diff", first, tmp_path / "second").out
    assert "part at step 1, in their tools" in text
    assert "got different results from a tool" in text


def test_the_report_shows_whole_conversations_as_text(make_agent, cli, tmp_path):
    tool = as_tool(lambda n: "<script>alert(1)</script>")
    options = {"says": agents.call("add"), "max_tool_calling_iterations": 2}
    make_agent(tools=[tool], max_steps=1, **options).train()
    cli("report", tmp_path / "run")
    page = (tmp_path / "run" / "report.html").read_text()
    asks = 'assistant: calls {"arguments": {"n": 1}, "name": "add"}'
    assert html.escape("\n\ntool add: <script>alert(1)</script>\n\n".join([asks] * 3)) in page
    assert "<script>alert" not in page


def test_eval_equals_the_trainers_and_keeps_the_episodes(make_agent, agent, cli, flags, tmp_path):
    expected = make_agent(environment_factory=SlowCounter, rewards=None, eval_dataset=AGENT_ROWS)
    flags = {name: flags[name] for name in ("model", "dataset", "environment_factory")}
    flags |= {"num_generations": 4, "max_completion_length": 200, "output_dir": tmp_path / "eval"}
    (figures,) = cli("eval", **flags).records()
    assert {f"eval_{name}": one for name, one in figures.items()} == pytest.approx(
        expected.evaluate(), rel=1e-12
    )
    lines = soak.read_log(tmp_path / "eval" / "eval_rollouts.jsonl")
    sampled = [sum(line.get("completion_mask") or [len(line["completion_ids"])]) for line in lines]
    assert figures["completions/mean_length"] == sum(sampled) / 24
    assert figures["tools/call_frequency"] > 1


def test_no_figure_of_an_evaluation_depends_on_its_batches(agent, cli, tmp_path):
    flags = {"model": agent, "dataset": write_rows(tmp_path / "rows.jsonl", AGENT_ROWS)}
    flags |= {"reward_funcs": "numeric", "tools": f"{agents.__file__}:add", "num_generations": 4}
    few, many = (cli("eval", max_running_sequences=size, **flags).records() for size in (4, 24))
    assert few == many
    assert 0 < few[0]["tools/failure_frequency"] < 1


def test_plan_and_train_agree_on_what_the_tokenizers_process_leaves(cli, flags, tmp_path):
    flags |= {"max_memory": "300MiB", "output_dir": tmp_path / "run"}
    (plan,) = cli("plan", "--json", **flags).records()
    assert (plan["fits"], plan["limit_bytes"] < 250 * 2**20) == (False, True)
    assert "max_memory is too little for tools" in cli("train", **flags).refusal()


def test_the_commands_need_no_dataset_with_an_environment(agent, cli, tmp_path):
    flags = {"model": agent, "environment_factory": SLOW, "num_generations": 4}
    flags |= {"max_completion_length": 100}
    (figures,) = cli("eval", num_prompts=3, **flags).records()
    assert figures["prompts"] == 3
    cli("train", output_dir=tmp_path / "run", max_steps=2, prompts_per_step=3, **flags).records()
    assert len(episodes(tmp_path / "run")) == 24
    small, large = (
        cli("plan", "--json", max_observation_length=length, **flags).records()[0]["peak_bytes"]
        for length in (10, 4000)
    )
    assert small < large


def test_a_config_file_names_tools_and_a_dict_of_factories(agent, cli, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "Go.", "environment": "slow"}])
    tools = tmp_path / "my_tools.py"
    tools.write_text('def wait() -> str:\n    """Waits."""\n    return ""\n')
    config = {"model": str(agent), "dataset": str(rows), "tools": [f"{tools}:wait"], "max_steps": 1}
    config |= {"environment_factory": {"slow": SLOW}, "max_completion_length": 50}
    (tmp_path / "config.json").write_text(json.dumps(config))
    cli("train", config=tmp_path / "config.json", output_dir=tmp_path / "run").records()
    record = json.loads((tmp_path / "run" / "run.json").read_text())
    assert record["data"]["tools"] == "wait, add, double"
