"""The problems on which the figures of docs/learning.md rest."""

import re
import runpy
from pathlib import Path

EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parents[2] / "examples" / "learn_tool.py"))


def test_no_problem_comes_twice_and_each_has_a_whole_answer():
    sums = list(EXAMPLE["sums"](EXAMPLE["numbers"](seed=0), EXAMPLE["STORIES"], 1000))
    assert len({question for question, *_ in sums}) == 1000
    for question, a, sign, b in sums:
        assert re.findall(r"\d+", question) == [str(a), str(b)]
        answer = int(EXAMPLE["word_problem"](question, a, sign, b)["answer"])
        assert answer == {"+": a + b, "-": a - b, "*": a * b, "/": a / b}[sign]


def test_the_warm_start_shows_no_story_that_is_measured():
    assert not set(EXAMPLE["STORIES"]) & set(EXAMPLE["SHOWN_STORIES"])
