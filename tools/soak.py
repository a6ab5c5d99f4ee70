"""Kills a training run with SIGKILL at random moments, and checks that it loses no bit.

After each kill the run goes on under another thread count and micro-batch size. It must end with
the unbroken run's weights, and with the same lines in its logs, timings aside.

    python tools/soak.py --kills 100
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from zerodrift import toy

LOGS = ("metrics.jsonl", "rollouts.jsonl", "experts.jsonl", "eval.jsonl")

# A life ends within about this many steps, so a run of as many per kill outlasts its kills.
STEPS_PER_KILL = 6


def is_timing(metric: str) -> bool:
    return metric.endswith(("time", "per_second"))


def read_log(path: Path) -> list[dict[str, Any]]:
    lines = (json.loads(line) for line in path.read_text().splitlines())
    return [{key: line[key] for key in line if not is_timing(key)} for line in lines]


def write_config(folder: Path, steps: int, changes: dict[str, Any]) -> Path:
    """Every part of a checkpoint is in use: a KL reference, reused batches, rollouts ahead."""
    rows = toy.rows()
    for name, part in (("train.json", rows[:40]), ("eval.json", rows[40:44])):
        (folder / name).write_text(json.dumps(part))
    config = {
        "model": str(toy.write_model(folder / "model")),
        "dataset": str(folder / "train.json"),
        "eval_dataset": str(folder / "eval.json"),
        "reward_funcs": [f"{toy.__file__}:correct", f"{toy.__file__}:ends"],
        "max_steps": steps,
        "prompts_per_step": 2,
        "max_completion_length": 12,
        "learning_rate": 1e-3,
        "beta": 0.02,
        "rollout_interval": 3,
        "rollout_ahead": 1,
        "eval_steps": 4,
        "logging_steps": 1,
        "save_steps": 2,
        "save_total_limit": 2,
    }
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder / "config.json"


def start(config: Path, run: Path, *flags: str) -> subprocess.Popen[str]:
    # A run that was killed before its first checkpoint has nothing to resume from.
    saved = any(run.glob("checkpoint-*"))
    command = [sys.executable, "-m", "zerodrift", "train", f"--config={config}"]
    command += [f"--output_dir={run}", *flags]
    command += ["--resume_from_checkpoint" if saved else "--overwrite_output_dir"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process: subprocess.Popen[str]) -> dict[str, Any]:
    output, errors = process.communicate()
    if process.returncode != 0:
        sys.exit(f"a run ended with status {process.returncode}:\n{errors}")
    result: dict[str, Any] = json.loads(output)
    return result


def is_saving(run: Path) -> bool:
    """The engine writes a checkpoint under the first name, and prunes one under the second."""
    return (run / ".staging").exists() or (run / ".removing").exists()


def kill(
    process: subprocess.Popen[str], run: Path, moment: str, step_seconds: float, rng: random.Random
) -> None:
    """Counting the steps shown, not seconds, keeps a life short on a machine of any speed."""
    assert process.stderr is not None
    if moment == "start-up":
        time.sleep(rng.uniform(0, 0.3))
    else:
        shown, wanted = 0, rng.randint(1, 3)
        while shown < wanted and (line := process.stderr.readline()):
            shown += " loss " in line
        deadline = time.monotonic() + step_seconds * (rng.random() if moment == "step" else 3)
        while time.monotonic() < deadline and not (moment == "save" and is_saving(run)):
            pass
    process.kill()
    errors = process.communicate()[1]
    if process.returncode > 0:
        sys.exit(f"a resumed run ended with status {process.returncode}:\n{errors}")


def layout(rng: random.Random) -> list[str]:
    return [
        f"--threads={rng.randint(1, 4)}",
        f"--micro_batch_tokens={rng.choice([32, 64, 96, 512])}",
    ]


def soak(folder: Path, kills: int, seed: int, **changes: Any) -> str:
    """Keywords replace entries of the run's config."""
    steps = STEPS_PER_KILL * kills + 12
    config, unbroken, broken = (
        write_config(folder, steps, changes),
        folder / "unbroken",
        folder / "broken",
    )
    expected = finish(start(config, unbroken))

    rng = random.Random(seed)
    landed = in_saves = 0
    for _ in range(kills):
        process = start(config, broken, *layout(rng))
        moment = rng.choices(["start-up", "step", "save"], weights=[1, 4, 4])[0]
        kill(process, broken, moment, expected["train_runtime"] / steps, rng)
        landed += process.returncode < 0
        in_saves += is_saving(broken) and moment != "start-up"
    actual = finish(start(config, broken, *layout(rng)))

    if actual["weights_digest"] != expected["weights_digest"]:
        sys.exit(f"the weights differ: {actual['weights_digest']}, {expected['weights_digest']}")
    for name in LOGS:
        if read_log(broken / name) != read_log(unbroken / name):
            sys.exit(f"{broken / name} differs from the unbroken run's")
    for path in (unbroken / "final").iterdir():
        if path.read_bytes() != (broken / "final" / path.name).read_bytes():
            sys.exit(f"final/{path.name} differs from the unbroken run's")
    return (
        f"{landed} kills in {steps} steps, {in_saves} of them leaving a save half done: "
        f"the weights ({actual['weights_digest']}) and the logs are the unbroken run's"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="an empty folder, to keep the runs in")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(soak(options.folder or Path(scratch), options.kills, options.seed))


if __name__ == "__main__":
    main()
