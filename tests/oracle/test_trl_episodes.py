"""Given the same sampled turns, whole episodes, their loss and their gradients are TRL's, live."""

import asyncio
import itertools
import json

import pytest
from scripted_families import FAMILIES, write_model
from trl.trainer import grpo_trainer
from trl_episodes import assert_same_step

from zerodrift.text.response_templates import GRANITE_3

ROWS = [{"prompt": [{"role": "user", "content": f"Reach {n}."}], "answer": n} for n in (3, 12)]
LIMIT = 320


def add(n: int) -> str:
    """Adds.

    Args:
        n: A number.
    """
    return "9" * LIMIT if n == 9 else f"added {2 // n}"


async def double(n: int) -> dict:
    """Doubles.

    Args:
        n: A number.
    """
    await asyncio.sleep(0)
    if n == 0:
        raise ValueError("no zeros")
    return {"doubled": 4 * n}


def tools():
    return {"tools": [add, double]}


class Counter:
    def __init__(self, room):
        self.room = room

    def reset(self, answer=0, **_):
        self.total = answer
        return None if self.room == 1 else f" You are in room {self.room**3}."

    def add(self, n: int) -> int:
        """Adds.

        Args:
            n: A number.
        """
        self.total += n
        return self.total

    def get_reward(self):
        return self.total % 4 / 4


class Doubler:
    def reset(self, **columns):
        self.total, self.columns = 1, columns

    async def double(self, n: int) -> int:
        """Doubles, and adds.

        Args:
            n: A number.
        """
        self.total = 2 * self.total + n
        return self.total

    async def get_reward(self):
        return self.total % 8 / 8


def counters():
    """A factory whose environments each give another observation, and one of them none."""
    rooms = itertools.count()
    return lambda: Counter(next(rooms))


def results(episode):
    return [message["content"] for message in episode["messages"] if message["role"] == "tool"]


def ends_at_a_call(episode):
    return "tool_calls" in episode["messages"][-1]


@pytest.fixture(params=FAMILIES)
def family(request, monkeypatch):
    if request.param == "granite3":
        # TRL refuses Granite 3, whose template writes no `tool_calls`, and has no parser for it.
        # So its check is lifted, and it gets our response template. All the rest is its own.
        def add_response_schema(tokenizer):
            tokenizer.response_template = GRANITE_3
            return tokenizer

        monkeypatch.setattr(grpo_trainer, "supports_tool_calling", lambda _: True)
        monkeypatch.setattr(grpo_trainer, "add_response_schema", add_response_schema)
    return request.param


def test_tools_and_their_faults_under_each_familys_template(family, tmp_path):
    malformed = ['{"a": 1,', "[1]"]
    calls = [[(name, n)] for name in ("add", "double") for n in (0, 1, 0)]
    calls += [[("add", n)] for n in (9, 9, 9, *malformed, *malformed)] + [[("sub", 1)]] * 2
    calls += [[("double", 1), ("add", 1)]] * 5
    model = write_model(tmp_path, family, calls, rambles=True)

    episodes, step = assert_same_step(
        model,
        ROWS,
        tools,
        max_completion_length=LIMIT,
        mask_truncated_completions=True,
        num_generations=16,
        per_device_train_batch_size=32,
        seed=1,  # With it, every case occurs under every template.
    )

    assert all(any(text in episode["completion"] for episode in episodes) for text in malformed)
    assert {text for episode in episodes for text in results(episode)} >= {
        "added 2",
        "{'doubled': 4}",
        "{'error': 'integer division or modulo by zero'}",
        "{'error': 'no zeros'}",
        "{'error': 'Tool sub not found.'}",
    }
    if FAMILIES[family].between is not None:  # TRL puts plain tools' results before async ones'.
        assert (["double", "add"], "add") in [
            ([call["function"]["name"] for call in turn.get("tool_calls", ())], after.get("name"))
            for episode in episodes
            for turn, after in itertools.pairwise(episode["messages"])
        ]
    last_calls = [call for e in episodes for call in e["messages"][-1].get("tool_calls", ())]
    assert {"name": "add", "arguments": {"n": 9}} in [call["function"] for call in last_calls]
    assert step.metrics["tools/overlong_frequency"] > 0
    assert any(results(e) and e["finish_reason"] == "length" for e in episodes)


PLAIN_CALLS = [[("add", 1)], [("add", 2)], [("double", 1)], [("double", 0), ("double", 1)]]


def test_an_environment_under_each_familys_template(family, tmp_path):
    model = write_model(
        tmp_path, family, [[("add", 1)], [("add", 2)], [("add", 1), ("add", 3)]] * 2
    )

    episodes, step = assert_same_step(
        model,
        ROWS,
        lambda: {"environment_factory": counters()},
        max_completion_length=2 * LIMIT,
        max_tool_calling_iterations=2,
        num_generations=6,
        per_device_train_batch_size=12,
    )

    assert len({json.dumps(prompt) for prompt in step.seen["prompts"]}) == len(episodes)
    assert len(set(step.rewards["Counter"])) > 1
    assert [state["room"] for _, state in step.seen["environments"]] == list(range(len(episodes)))
    assert step.metrics["tools/overlong_frequency"] == 0
    assert any(map(ends_at_a_call, episodes))


def test_a_dict_of_factories_routes_each_row(tmp_path):
    model = write_model(tmp_path, "qwen3", PLAIN_CALLS)
    rows = [row | {"environment": name} for row, name in zip(ROWS, ("count", "twice"), strict=True)]

    def agent():
        return {"environment_factory": {"count": counters(), "twice": Doubler}}

    episodes, step = assert_same_step(model, rows, agent, max_completion_length=LIMIT)

    for rewards in (step.rewards["Counter"], step.rewards["Doubler"]):
        assert rewards.count(None) == len(episodes) / 2 and len(set(rewards)) > 2
    fed = {result for episode in episodes for result in results(episode)}
    assert fed >= {f"{{'error': 'Tool {name} not found.'}}" for name in ("add", "double")}


def test_an_environment_and_a_tool_need_no_dataset(tmp_path):
    class Room(Counter):
        def reset(self, **_):
            self.total = 0
            return f"You are in room {self.room}."

    def agent():
        rooms = itertools.count()
        return {"environment_factory": lambda: Room(next(rooms)), "tools": [double]}

    model = write_model(tmp_path, "qwen2.5", PLAIN_CALLS)
    episodes, step = assert_same_step(model, None, agent, max_completion_length=LIMIT)

    assert step.seen["prompts"][5] == [{"role": "user", "content": "You are in room 5."}]
    assert {"2", "{'doubled': 4}"} <= {text for episode in episodes for text in results(episode)}


@pytest.mark.parametrize("loss_type", ["grpo", "dr_grpo"])
def test_fed_tokens_count_in_no_objectives_divisor(loss_type, tmp_path):
    model = write_model(tmp_path, "qwen2.5", PLAIN_CALLS, rambles=True)
    options = {"importance_sampling_level": "sequence", "entropy_coef": 0.05}
    episodes, _ = assert_same_step(
        model, ROWS, tools, max_completion_length=LIMIT, loss_type=loss_type, **options
    )
    assert any(results(e) and e["finish_reason"] == "length" for e in episodes)


# Tokens, under Qwen2.5's template: of a call with its stop token, and of what is fed after it.
CALL, RESULT = 4, 58


@pytest.mark.parametrize(
    ("room", "last_role", "finish_reason"),
    [(-1, "assistant", "stop"), (0, "tool", "length"), (CALL - 1, "assistant", "length")],
    ids=["a-token-short", "the-result-just-fits", "a-call-with-no-stop-token"],
)
def test_episodes_end_alike_at_the_limit(room, last_role, finish_reason, tmp_path):
    model = write_model(tmp_path, "qwen2.5", [[("add", 1)], [("add", 2)]])
    episodes, _ = assert_same_step(model, ROWS, tools, max_completion_length=CALL + RESULT + room)

    endings = {(e["messages"][-1]["role"], ends_at_a_call(e), e["finish_reason"]) for e in episodes}
    assert (last_role, last_role == "assistant", finish_reason) in endings
    assert any(map(results, episodes)) == (room >= 0)
