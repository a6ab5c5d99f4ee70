"""The problems and the grader on which the figures of docs/learning.md rest."""

import runpy
from pathlib import Path

import pytest

EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples" / "learn_maths.py"))


def test_no_problem_is_a_rearrangement_of_another():
    rows = list(EXAMPLE["problems"](seed=0))
    lists = [EXAMPLE["numbers_in"](row["prompt"]) for row in rows[:1000]]
    assert len(rows) == 90 * 89 * 88 // 6
    assert len({frozenset(numbers) for numbers in lists}) == len(lists)
    assert [min(numbers) for numbers in lists] == [row["answer"] for row in rows[:1000]]
    assert rows[0] == {"prompt": "The smallest number in [71, 51, 25] is", "answer": 25}


@pytest.mark.parametrize(
    "text",
    [" 25.", "25", " **25**", r" $\boxed{25}$", ":\n\nAnswer: 25.0", " Twenty-five", " 25, not 51"],
)
def test_the_grader_takes_any_format(text):
    assert EXAMPLE["correct"]([text], [25]) == [1]


@pytest.mark.parametrize("text", ["", " 250.", " 125", " 25.5", " -25", " twenty", " 71, 51, 25"])
def test_the_grader_refuses_other_numbers(text):
    assert EXAMPLE["correct"]([text], [25]) == [0]
