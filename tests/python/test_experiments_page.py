"""docs/experiments.md, run as a reader would."""

import os
import re
import subprocess
import sys
from pathlib import Path

from runs import logs

PAGE = (Path(__file__).parents[2] / "docs" / "experiments.md").read_text()


def test_its_commands_work_and_print_what_it_shows(tmp_path):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.S | re.M)
    script = "".join(text for language, text in blocks if language == "sh")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=tmp_path,
        env=os.environ | {"PATH": path},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    (shown,) = (text for language, text in blocks if not language)
    assert shown in done.stdout

    lines = logs(tmp_path / "idea")["rollouts.jsonl"]
    groups = (lines[first : first + 8] for first in range(0, len(lines), 8))
    nearly_solved = next(group for group in groups if sum(one["reward"] for one in group) == 7)
    assert {(one["step"], one["advantage"]) for one in nearly_solved} == {(5, 0)}
