"""What the end-to-end tests share."""

import json
import sys
from typing import NamedTuple

from soak import LOGS, read_log

# With 6 rows an epoch is 3 steps.
SMALL_RUN = {
    "max_steps": 4,
    "prompts_per_step": 2,
    "num_generations": 4,
    "max_completion_length": 6,
    "learning_rate": 1e-3,
    "threads": 1,
}
# With 7 rows an epoch is 3 steps.
SMALL_SFT = {"max_steps": 4, "prompts_per_step": 3, "learning_rate": 1e-2, "threads": 1}
VARIETY = f"{__file__}:variety"


def variety(completion_ids, **_):
    """It differs within a group, so that every step moves the weights."""
    return [sum(ids) % 7 / 7 for ids in completion_ids]


class Finished(NamedTuple):
    status: int
    out: str
    err: str

    def records(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    def refusal(self):
        """The one line with which bad input was turned down."""
        assert (self.status, self.out) == (2, ""), self.err
        (line,) = self.err.splitlines()
        return line


def as_flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def command_line(command, **options):
    return [sys.executable, "-m", "zerodrift", command, *as_flags(options)]


def digest(trainer, **arguments):
    return trainer.train(**arguments).metrics["weights_digest"]


def logs(run):
    names = (*LOGS, "examples.jsonl", "losses.jsonl")
    return {name: read_log(run / name) for name in names if (run / name).exists()}


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def saved_steps(run):
    return sorted(int(path.name.partition("-")[2]) for path in run.glob("checkpoint-*"))
