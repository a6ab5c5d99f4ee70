"""Our built-in rewards against TRL's of the same names."""

import inspect
import itertools
import random

import pytest
import trl.rewards

from zerodrift import rewards

TEXTS = [
    r"<think>\boxed{1}</think> So \boxed{\frac{1}{3}}.",
    r"<think>a</think><think>b</think> The final answer is $\sqrt{8}$.",
    r"<think> never ends \boxed{\frac{1}{3}}",
    r" <think></think>\boxed{5 \text{ cm}}",
    "</think> 5",
    r"\boxed{(1, 2]} \boxed{",
    "",
]
SOLUTIONS = [r"\frac{1}{3}", r"$2\sqrt{2}$", "5", r"$(1, 2]$", "no mathematics here"]
FACTORY_ARGUMENTS = {
    "get_cosine_scaled_reward": (20, -2.0, -0.25, 0.75, 3.0),
    "get_repetition_penalty_reward": (2, -0.5),
    "get_soft_overlong_punishment": (20, 7),
}
NAMES = [name for name in trl.rewards.__all__ if callable(getattr(trl.rewards, name))]


def batch(logged):
    draw = random.Random(0)
    pairs = list(itertools.product(TEXTS, SOLUTIONS))
    return {
        "completions": [[{"role": "assistant", "content": text}] for text, _ in pairs],
        "solution": [solution for _, solution in pairs],
        "completion_ids": [draw.choices(range(3), k=length) for length in range(len(pairs))],
        "log_extra": logged.__setitem__,
    }


@pytest.mark.parametrize("name", NAMES)
def test_rewards_names_and_logged_columns_agree(name):
    results = []
    for library in (rewards, trl.rewards):
        function = getattr(library, name)
        if name in FACTORY_ARGUMENTS:
            function = function(*FACTORY_ARGUMENTS[name])
        logged = {}
        results.append((function.__name__, function(**batch(logged)), logged))
    assert results[0] == results[1]
    assert len(set(results[0][1])) > 1


@pytest.mark.parametrize("name", FACTORY_ARGUMENTS)
def test_factories_have_the_same_parameters_and_defaults(name):
    ours, theirs = (
        [(p.name, p.default) for p in inspect.signature(getattr(lib, name)).parameters.values()]
        for lib in (rewards, trl.rewards)
    )
    assert ours == theirs
