"""Runs whose episodes a harness plays through `base_url`."""

import asyncio
import contextlib
import functools
import os
import re
import runpy
import signal
import threading
import time
from pathlib import Path

import harnesses
import pytest
import soak
from agents import AGENT_ROWS, AGENT_RUN, END, add, episodes, write_agent
from harnesses import branching, client_for, forgetful, slow_and_forgetful, use_tools
from mpi_jobs import mpirun, needs_mpi, run
from runs import SMALL_RUN, command_line, digest, logs, saved_steps, write_rows
from scripted_model import START
from servers import QUESTION, Client

from zerodrift import InputError, RunError
from zerodrift.serving import endpoint

LATER = "agent/later_trajectories"
SLOW = f"{harnesses.__file__}:slow_and_forgetful"


@pytest.fixture
def make_run(make_agent):
    return functools.partial(make_agent, rewards=None)


def sampled_ids(line):
    mask = line.get("completion_mask") or [1] * len(line["completion_ids"])
    return [token for token, sampled in zip(line["completion_ids"], mask, strict=True) if sampled]


@pytest.mark.parametrize("ahead", [0, 1])
def test_the_weights_depend_on_no_delay_and_verify_needs_no_harness(
    make_run, agent, cli, tmp_path, ahead
):
    cramped = {"max_running_sequences": 3, "threads": 2, "max_model_len": 999}
    expected = digest(make_run("plain", agent=forgetful, rollout_ahead=ahead))
    assert digest(make_run(agent=slow_and_forgetful, rollout_ahead=ahead, **cramped)) == expected
    assert logs(tmp_path / "run") == logs(tmp_path / "plain")
    lines = episodes(tmp_path / "run")
    assert any(LATER in line for line in lines) and all(line["advantage"] for line in lines[:1])
    assert all(len(line["agent/requests"]) <= 2 for line in lines)
    assert cli("verify", tmp_path / "run").status == 0
    assert cli("report", tmp_path / "run").status == 0
    first = [line for line in lines if line["policy_version"] == 0]
    rows = write_rows(tmp_path / "first.jsonl", first)
    (found,) = cli("audit", model=agent, dataset=rows).records()
    sampled = [sampled_ids(one) for line in first for one in (line, *line.get(LATER, ()))]
    assert (found["tokens"], found["differing_tokens"]) == (sum(map(len, sampled)), 0)


def test_requests_that_overlap_are_keyed_by_what_they_ask(make_trainer, tmp_path):
    runs = [make_trainer(name, rewards=None, agent=branching, max_steps=2) for name in "ab"]
    assert digest(runs[0]) == digest(runs[1])
    assert logs(tmp_path / "a") == logs(tmp_path / "b")
    pairs = [(one, one[LATER][0]) for one in episodes(tmp_path / "a")]
    assert all(first["prompt_ids"] == second["prompt_ids"] for first, second in pairs)
    assert any(first["completion_ids"] != second["completion_ids"] for first, second in pairs)


def test_equal_requests_of_eight_episodes_differ_under_the_runs_settings(
    make_trainer, model, tmp_path
):
    def play(base_url, row):
        client = Client(base_url)
        status, reply = client.ask("/v1/completions", {"prompt": "1", "top_k": 1})
        assert status == 400 and "the run samples with 0" in reply["error"]["message"]
        asked = {"prompt": "1", "seed": 7, "temperature": 0.9, "top_k": -1, "max_tokens": 999}
        return len(client.post("/v1/completions", **asked)["choices"][0]["text"])

    greedy = tmp_path / "greedy"
    make_trainer("source").save_model(greedy)
    (greedy / "generation_config.json").write_text('{"top_k": 1}')
    options = {"num_generations": 8, "prompts_per_step": 1, "max_steps": 1, "temperature": 0.9}
    for name in "ab":
        make_trainer(name, model=greedy, rewards=None, agent=play, **options).train()
    first, second = ([tuple(e["completion_ids"]) for e in episodes(tmp_path / n)] for n in "ab")
    assert first == second and len(set(first)) == 8 and max(map(len, first)) == 6


# The second is not how the chat template writes a call, so only the message can identify it.
@pytest.mark.parametrize(
    "written", ['{"name": "add", "arguments": {"n": 1}}', '{"name":"add","arguments":{"n":1}}']
)
def test_a_tool_call_that_comes_back_as_a_message_keeps_its_ids(make_run, tmp_path, written):
    trainer = make_run(says=f"<tool_call>{written}</tool_call>", agent=use_tools, max_steps=1)
    trainer.train()
    tokenizer = trainer._inputs.model.tokenizer
    for line in episodes(tmp_path / "run"):
        assert LATER not in line and len(sampled_ids(line)) == 2 * len(line["agent/requests"]) == 8
        turn = f"<tool_call>{written}</tool_call>{END}"
        results = [f"\n<|im_start|>tool\n{n}{END}\n<|im_start|>assistant\n" for n in (1, 2, 3)]
        (text,) = tokenizer.decode([line["completion_ids"]], skip_special_tokens=False)
        assert text == turn + turn.join(results) + turn
        assert [m["role"] for m in line["messages"]] == ["assistant", "tool"] * 3 + ["assistant"]


@pytest.mark.parametrize(
    ("route", "limit", "expected"),
    [
        (
            "chat",
            {},
            f"go on. {END}\n<|im_start|>user\nMore.{END}\n<|im_start|>assistant\ngo on. {END}",
        ),
        (
            "chat",
            {"max_tokens": 1},
            f"go on. {END}\n<|im_start|>user\nMore.{END}\n<|im_start|>assistant\ngo on. ",
        ),
        ("text", {}, f"go on. {END}. More.go on. {END}"),
        ("text", {"stop": "."}, "go on. More.go on. "),
    ],
    ids=["chat", "cut-chat", "text", "stopped-text"],
)
def test_a_reply_that_comes_back_as_text_keeps_its_ids(make_run, tmp_path, route, limit, expected):
    def play(base_url, row):
        client = client_for(base_url)
        if route == "text":
            ask = functools.partial(client.completions.create, model="any", **limit)
            ask(prompt="Go:" + ask(prompt="Go:").choices[0].text + ". More.")
        else:
            ask = functools.partial(client.chat.completions.create, model="any", **limit)
            said = ask(messages=QUESTION).choices[0].message.content.strip()
            more = [{"role": "assistant", "content": said}, {"role": "user", "content": "More."}]
            ask(messages=QUESTION + more)
        return 0

    trainer = make_run(says="go on. ", agent=play, max_steps=1)
    trainer.train()
    for line in episodes(tmp_path / "run"):
        decoded = trainer._inputs.model.tokenizer.decode(
            [line["completion_ids"]], skip_special_tokens=False
        )
        assert LATER not in line and decoded == [expected]


def test_each_of_several_replies_that_read_alike_keeps_its_own_ids(make_run, tmp_path):
    def play(base_url, row):
        ask = functools.partial(client_for(base_url).chat.completions.create, model="any")
        for choice in ask(messages=QUESTION, n=4).choices:
            ask(messages=[*QUESTION, choice.message, *QUESTION])
        return 0

    script = {START: dict.fromkeys(["Xa", "Xa ", "Xa\n"], "end"), "end": {END: START}}
    make_run(model=write_agent(tmp_path / "model", script), agent=play, max_steps=1).train()
    for line in episodes(tmp_path / "run"):
        assert [len(one["agent/requests"]) for one in (line, *line[LATER])] == [2] * 4


def test_a_reply_that_was_cut_can_be_continued(make_run, tmp_path):
    def play(base_url, row):
        ask = functools.partial(Client(base_url).post, "/v1/chat/completions")
        begun = ask(messages=QUESTION, max_tokens=1)["choices"][0]["message"]
        ask(messages=[*QUESTION, begun], continue_final_message=True)
        ask(messages=[*QUESTION, begun, *QUESTION])
        return 0

    make_run(says="go on.", agent=play, max_steps=1).train()
    assert all(len(line["agent/requests"]) == 3 for line in episodes(tmp_path / "run"))


def test_requests_that_are_given_up_and_streams_that_are_cut_change_no_bit(
    make_trainer, monkeypatch
):
    asked = {"prompt": "1", "n": 3, "seed": 1, "max_tokens": 6}
    finished, whole = threading.Semaphore(0), endpoint._Reply.whole

    async def held_back(reply, outputs):
        result = await whole(reply, outputs)
        if reply._ask.sampling.model == "given up":
            finished.release()
            await asyncio.Event().wait()
        return result

    def play(base_url, row, impatient):
        client = Client(base_url)
        if impatient:
            with contextlib.closing(client.send("/v1/completions", asked | {"model": "given up"})):
                assert finished.acquire(timeout=60)
            time.sleep(0.05)  # A client's pause before it tries again.
            with contextlib.closing(
                client.send("/v1/completions", asked | {"stream": True})
            ) as cut:
                cut.getresponse().read(1)
        else:
            client.stream("/v1/completions", **asked)
        return sum(client.post("/v1/completions", **asked)["choices"][0]["text"].encode()) % 7

    monkeypatch.setattr(endpoint._Reply, "whole", held_back)
    options = {"rewards": None, "max_steps": 1, "max_running_sequences": 1}
    runs = [
        make_trainer(str(impatient), agent=functools.partial(play, impatient=impatient), **options)
        for impatient in (False, True)
    ]
    assert digest(runs[0]) == digest(runs[1])


def test_the_memory_that_a_refusal_names_is_enough(agent, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", AGENT_ROWS[:1])
    flags = {"model": agent, "dataset": rows, "agent": SLOW, "num_generations": 2, "max_steps": 1}
    flags |= {"prompts_per_step": 1, "output_dir": tmp_path / "run"}
    refused = run(command_line("train", max_memory="420MiB", **flags)).refusal()
    assert "but max_memory is 420 MiB" in refused
    enough = re.search(r"max_memory (\d+MiB)", refused)[1]
    assert run(command_line("train", max_memory=enough, **flags)).status == 0


def test_each_episode_has_a_secret_address_that_ends_with_it(make_trainer):
    urls, statuses = [], []

    def play(base_url, row):
        urls.append(base_url)
        assert row.keys() == {"question", "answer"}
        for other in (urls[0], re.sub(r"/episodes/\w+", "", base_url)):
            statuses.append(Client(other).ask("/v1/models")[0])
        Client(base_url).post("/v1/completions", prompt=row["question"])
        return 1

    rows = [{"question": "1=", "answer": "1"}] * 2
    make_trainer(rewards=None, rows=rows, agent=play, max_steps=1, max_running_sequences=1).train()
    assert all(re.fullmatch(r"http://127.0.0.1:\d+/episodes/[0-9a-f]{32}/v1", url) for url in urls)
    assert len(set(urls)) == 8 and statuses == [200] + [404] * 15


def hang():
    threading.Event().wait()


def interrupt():
    os.kill(os.getpid(), signal.SIGTERM)
    hang()


@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        (lambda: 1 / 0, RunError, r"the agent play, on dataset\[\d\], raised ZeroDivisionError"),
        (lambda: next(iter(())), RunError, "raised StopIteration"),
        (lambda: "good", RunError, "returned 'good'; a reward is a finite number"),
        (hang, RunError, r"did not finish dataset\[\d\] within agent_timeout"),
        (interrupt, SystemExit, "143"),
    ],
    ids=["raises", "stops", "returns-text", "overruns", "signal"],
)
def test_a_fault_stops_the_run_resumably(make_trainer, tmp_path, fault, error, words):
    faults = []

    def play(base_url, row):
        reply = Client(base_url).post("/v1/completions", prompt=row["prompt"])
        if faults and reply["policy_version"] == 1:
            return faults.pop()()
        return sum(reply["choices"][0]["text"].encode()) % 7

    make = functools.partial(make_trainer, rewards=None, agent=play, max_steps=2)
    expected = digest(make("plain"))
    faults.append(fault)
    with pytest.raises(error, match=words):
        make(agent_timeout=3 if fault is hang else 600).train()
    assert saved_steps(tmp_path / "run") == [1]
    assert digest(make(), resume_from_checkpoint=True) == expected


def test_a_run_survives_sigkill(agent, monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(Path(soak.__file__).parent))
    config = {"model": str(agent), "agent": SLOW, "reward_funcs": None, "num_generations": 2}
    config |= {"max_completion_length": 20, "prompts_per_step": 2}
    assert soak.soak(tmp_path, kills=2, seed=3, **config).endswith("the unbroken run's")


@needs_mpi
def test_the_commands_take_an_agent_in_one_process_and_on_ranks(cli, agent, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", AGENT_ROWS)
    flags = {"model": agent, "dataset": rows, "agent": SLOW, **SMALL_RUN, **AGENT_RUN}
    (plan,) = cli("plan", json=True, **flags).records()
    assert plan["parts"]["serving"] > 0
    (measured,) = cli("eval", **flags).records()
    flags |= {"eval_dataset": rows, "eval_on_start": True}
    (expected,) = cli("train", output_dir=tmp_path / "one", **flags).records()
    assert logs(tmp_path / "one")["eval.jsonl"][0]["eval_reward"] == measured["reward"]
    words = command_line("train", output_dir=tmp_path / "two", expert_parallel=2, **flags)
    (found,) = mpirun(2, words).records()
    assert found["weights_digest"] == expected["weights_digest"]


def test_reward_functions_get_the_conversation_beside_the_agents_reward(make_agent, tmp_path):
    def turns(prompts, completions, **_):
        assert all(prompt[0]["content"].startswith("Reach") for prompt in prompts)
        return [len(messages) for messages in completions]

    make_agent(rewards=[turns, "numeric"], agent=use_tools, reward_weights=[2, 0]).train()
    for line in episodes(tmp_path / "run"):
        assert line["reward"] == 2 * len(line["messages"]) + line["rewards"]["agent"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"agent": lambda row: 0}, r"is called with \(base_url, row\)"),
        ({"agent": use_tools, "tools": [add]}, "cannot go with tools"),
        ({"agent": use_tools, "max_model_len": 200}, "leaves no room for a prompt"),
    ],
)
def test_what_cannot_work_is_refused_before_the_run(make_run, options, words):
    with pytest.raises(InputError, match=words):
        make_run(**options)


def test_the_text_game_holds_out_its_maps_and_trains(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "text_game.py"))
    trained, held_out = ({r for row in rows for r in row["rooms"]} for rows in example["maps"]())
    assert not trained & held_out
    example["train"](tmp_path, max_steps=1, held_out=2)
    assert logs(tmp_path / "run")["metrics.jsonl"][0]["grad_norm"] > 0
