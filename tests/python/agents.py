"""A tiny model that calls tools, and tools and environments for it."""

import asyncio
import itertools
import random
import time

from scripted_model import START, follow
from soak import read_log
from tool_templates import write_tokenizer

from zerodrift import toy

END = "<|im_end|>"
DIGITS = "123"
AGENT_RUN = {"max_completion_length": 200, "max_steps": 3}
AGENT_ROWS = [{"prompt": f"Reach {goal}.", "answer": str(goal)} for goal in range(2, 8)]


def opening(name):
    return f'<tool_call>{{"name": "{name}", "arguments": '


def calling(*names):
    """A turn is one call of a tool, with a digit for `n`, or else an answer."""
    return {
        START: {opening(name): "arguments" for name in names} | {"The answer is ": "answer"},
        "arguments": {f'{{"n": {digit}}}}}</tool_call>': "end" for digit in DIGITS},
        "answer": dict.fromkeys("234567", "end"),
        "end": {END: START},
    }


def saying(text):
    """Every turn is this text."""
    return {START: {text: "end"}, "end": {END: START}}


def write_agent(folder, script, **tokenizer):
    toy.write_model(
        folder, vocab_size=320, hidden_size=32, max_position_embeddings=4096, eos_token_id=None
    )
    return follow(write_tokenizer(folder, **tokenizer), script)


def add(n: int) -> int:
    """Adds one.

    Args:
        n: A number.
    """
    return n + 1


async def double(n: int) -> int:
    """Doubles.

    Args:
        n: A number.
    """
    return 2 * n


def call(name, arguments='{"n": 1}'):
    return f"{opening(name)}{arguments}}}</tool_call>"


def episodes(run):
    return read_log(run / "rollouts.jsonl")


def results(line):
    return [message["content"] for message in line["messages"] if message["role"] == "tool"]


def as_tool(function, name="add"):
    """Gives a function of `n` what a schema needs."""
    function.__name__, function.__doc__ = name, add.__doc__
    function.__annotations__ = add.__annotations__
    return function


class Counter:
    """In a group of four, each episode has an observation of its own."""

    places = itertools.cycle(["", " Far", " Near", " Far away"])

    def reset(self, group_seed, **_):
        self.total = 0
        return f" Room {group_seed % 5}.{next(self.places)}"

    def add(self, n: int) -> int:
        """Adds to the total.

        Args:
            n: A number.
        """
        self.total += n
        return self.total

    async def double(self, n: int) -> int:
        """Adds twice the number.

        Args:
            n: A number.
        """
        self.total += 2 * n
        return self.total

    def get_reward(self):
        return self.total % 4 / 4


class SlowCounter(Counter):
    """The same results, after delays that no seed decides."""

    def add(self, n: int) -> int:
        time.sleep(random.random() / 300)
        return super().add(n)

    async def double(self, n: int) -> int:
        await asyncio.sleep(random.random() / 30)
        return await super().double(n)

    add.__doc__, double.__doc__ = Counter.add.__doc__, Counter.double.__doc__
