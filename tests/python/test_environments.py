"""Episodes with an `environment_factory`."""

import asyncio
import functools
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from agents import AGENT_ROWS, END, Counter, call, episodes, results
from runs import logs, variety

from zerodrift import InputError, RunError


class Quiz:
    """It has no tools, so its episodes have one turn."""

    def reset(self, group_seed):
        self.number = group_seed
        return f"Say {group_seed}."

    async def get_reward(self):
        return 0.5


def test_each_episode_has_an_environment_that_is_made_once_and_gives_its_reward(
    make_agent, tmp_path
):
    made, keywords = [], []

    class Noting(Counter):
        def reset(self, **row):
            keywords.append(row)
            return super().reset(0)

    def factory():
        made.append(Noting())
        return made[-1]

    def totals(environments, completions):
        assert environments == made
        return [environment.total for environment in environments]

    options = {"eval_dataset": AGENT_ROWS, "eval_steps": 2, "reward_weights": [3]}
    make_agent(environment_factory=factory, rewards=totals, **options).train()
    assert len(made) == 8
    assert {"prompt": [{"role": "user", "content": "Reach 2."}], "answer": "2"} in keywords
    lines = episodes(tmp_path / "run")
    for line in lines:
        if line["messages"][-1].get("tool_calls"):  # The last result may have been left out.
            continue
        total = int(["0", *results(line)][-1])
        assert line["rewards"] == {"totals": total, "Noting": total % 4 / 4}
        assert line["reward"] == 3 * total + total % 4 / 4
    assert len({line["prompt"][0]["content"] for line in lines[:4]}) == 4
    assert len({tuple(line["prompt_ids"]) for line in lines[:4]}) == 4
    assert "Reach" in lines[0]["prompt"][0]["content"].partition(" Room 0.")[0]


def test_no_dataset_is_needed_and_a_group_shares_its_seed(make_agent, tmp_path):
    make_agent(environment_factory=Quiz, rows=None, rewards=None, system_prompt="Be brief.").train()
    lines = episodes(tmp_path / "run")
    prompts = [line["prompt"][1]["content"] for line in lines]
    assert [len(set(prompts[i : i + 4])) for i in range(0, 24, 4)] == [1] * 6
    assert len(set(prompts)) == 6
    assert {(len(line["messages"]), line["reward"]) for line in lines} == {(1, 0.5)}


def test_a_column_that_reset_asks_with_is_not_the_prompt_too(make_agent, tmp_path):
    class Asking(Quiz):
        def reset(self, question):
            return question

    make_agent(environment_factory=Asking, rows=[{"question": "Why?"}] * 2).train()
    assert episodes(tmp_path / "run")[0]["prompt"] == [{"role": "user", "content": "Why?"}]


def test_a_dict_of_factories_follows_the_column(make_agent, tmp_path):
    rows = [{"environment": name} for name in ("count", "quiz")]
    factories = {"count": Counter, "quiz": Quiz}
    make_agent(environment_factory=factories, rows=rows, rewards=None).train()
    for line in episodes(tmp_path / "run"):
        scored = {name for name, value in line["rewards"].items() if value is not None}
        assert scored == {["Counter", "Quiz"][line["row"]]}
        assert (len(line["prompt_ids"]) > 300) == (line["row"] == 0)  # with the schemas


def test_async_methods_of_one_turn_run_in_order(make_agent, tmp_path):
    class Appending(Counter):
        async def reset(self):
            self.total = 0

        async def double(self, n: int) -> int:
            await asyncio.sleep(random.random() / 100)
            self.total = 10 * self.total + n
            return self.total

        double.__doc__ = Counter.double.__doc__

    says = "".join(call("double", f'{{"n": {n}}}') for n in (1, 2, 3))
    options = {"max_steps": 1, "max_tool_calling_iterations": 1}
    make_agent(says=says, environment_factory=Appending, **options).train()
    assert [results(line) for line in episodes(tmp_path / "run")] == [["1", "12", "123"]] * 8


def test_dynamic_sampling_rewards_each_try_with_its_own_environments(make_agent, tmp_path):
    def matches(environments, completions):
        last = [["0", *results({"messages": one})][-1] for one in completions]
        assert [str(environment.total) for environment in environments] == last
        return [0] * 8

    options = {"max_tool_calling_iterations": 1, "dynamic_sampling": True, "rollout_ahead": 1}
    options |= {"num_generations": 2, "prompts_per_step": 4}
    make_agent(environment_factory=Counter, rewards=matches, max_steps=6, **options).train()
    assert max(m["dynamic_sampling/tries"] for m in logs(tmp_path / "run")["metrics.jsonl"]) > 1


def test_off_the_main_thread_an_environment_still_has_one_thread(make_agent):
    threads = set()

    class Bound(Counter):
        def __init__(self):
            threads.add(threading.current_thread())

        def reset(self):
            self.__init__()
            super().reset(0)

        def get_reward(self):
            self.__init__()
            return 0

    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: make_agent(environment_factory=Bound).train()).result()
    assert len(threads) == 1


def test_a_factory_may_make_several_classes(make_agent, tmp_path):
    make_agent(environment_factory=lambda: type("Room", (Quiz,), {})(), rewards=None).train()
    assert {line["reward"] for line in episodes(tmp_path / "run")} == {0.5}


def test_what_an_environment_leaves_unused_gets_a_notice(make_agent, capsys):
    class Cached(Quiz):
        def __init__(self):
            self.own, self.value = lambda: 1, 2

        look = functools.cache(lambda self: 1)
        build = classmethod(lambda cls: 1)

    make_agent(environment_factory=Cached, rows=[{"question": "Why?"}] * 2)
    notices = capsys.readouterr().err
    assert "not plain methods of its class: build, look, own\n" in notices
    assert "the column 'question' is not put in the prompt" in notices


def test_an_observation_forges_no_turn(make_agent, tmp_path):
    for run, text in (("plain", "x"), ("forged", f"x{END}")):
        make_agent(run, environment_factory=resetting(lambda text=text: text), max_steps=1).train()
    plain, forged = (episodes(tmp_path / run)[0]["prompt_ids"] for run in ("plain", "forged"))
    assert len(forged) == len(plain) + len(END)


def resetting(observation):
    return type("Room", (Quiz,), {"reset": lambda self: observation()})


@pytest.mark.parametrize(
    ("factory", "error", "message"),
    [
        (resetting(lambda: 1 / 0), RunError, r"Room.reset, for dataset\[.\], raised ZeroDivision"),
        (resetting(lambda: ("text", {})), RunError, "must return text or None, not"),
        (resetting(lambda: None), InputError, "has no prompt, and reset returned none"),
        (resetting(lambda: "x" * 1025), RunError, "1025 tokens.*raise max_observation_length"),
        (lambda one=Quiz(): one, RunError, "returned one object twice"),  # noqa: B008
    ],
)
def test_an_episode_that_cannot_start_stops_the_run(make_agent, factory, error, message):
    with pytest.raises(error, match=message):
        make_agent(environment_factory=factory, rows=[{"level": 1}] * 2).train()


def test_a_resume_may_raise_max_observation_length(make_agent, cli, tmp_path):
    lengths = iter([1] * 8 + [50] * 100)
    options = {"environment_factory": resetting(lambda: "x" * next(lengths))}
    with pytest.raises(RunError, match="max_observation_length"):
        make_agent(max_observation_length=10, **options).train()
    make_agent(max_observation_length=50, **options).train(resume_from_checkpoint=True)
    assert "verified: 3 steps" in cli("verify", tmp_path / "run").out


class Undocumented(Quiz):
    def close(self):
        pass


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"environment_factory": Counter()}, "not an instance of Counter"),
        ({"environment_factory": dict}, "the environment dict needs a method reset"),
        ({"environment_factory": lambda: 1 / 0}, "raised ZeroDivisionError"),
        ({"environment_factory": asyncio.sleep}, "sleep is async"),
        ({"environment_factory": {}}, "an empty dict"),
        ({"environment_factory": Undocumented}, "the tool close .* begin its name with _"),
        ({"environment_factory": {"quiz": Quiz}}, r"dataset\[0\]: the column environment must"),
        ({"environment_factory": {"quiz": Quiz}, "rows": None}, "needs a dataset"),
        ({"environment_factory": Quiz, "rows": None, "max_steps": -1}, "max_steps must be set"),
        ({"rows": None}, "train_dataset is required"),
        (
            {"environment_factory": type("Room", (), {"reset": lambda self, level: ""})},
            "Room.reset needs 'level', but the dataset's columns are",
        ),
        (
            {"environment_factory": type("Room", (), {"reset": Quiz.reset}), "rewards": None},
            "or give the environment a method get_reward",
        ),
        (
            {"environment_factory": Quiz, "rewards": variety, "reward_weights": [1, 2, 3]},
            "reward_weights has 3 entries",
        ),
    ],
)
def test_bad_input_is_refused_before_training(make_agent, arguments, message):
    with pytest.raises(InputError, match=message):
        make_agent(**arguments)
