"""Episodes whose tool is slow, and episodes that are long.

python bench/episodes.py waits long
"""

import argparse
import statistics
import tempfile
import time
from typing import Any

import agent_workload
import harness
import workload
from agent_workload import Library

from zerodrift import GRPOConfig, GRPOTrainer, _engine, worker

MIB = 2**20
QUIET = {"save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}


def waits(threads: int, dtype: str) -> None:
    """The benchmark's episodes. The tool answers at once in odd steps, and waits in even ones."""
    rounds, started, sampling, slowest = 5, [], [], []

    def select_prompts(step: int, count: int, _history: object) -> range:
        Library.longest_wait = 2.0 * (step % 2)
        started.append(time.perf_counter())
        return range(step * count, (step + 1) * count)

    def reward(environments: list[Library], **columns: Any) -> list[float]:
        sampling.append(time.perf_counter() - started[-1])
        slowest.append(max(environment.waited for environment in environments))
        return agent_workload.reward(**columns)

    steps = 2 * rounds + 2
    options = {"prompts_per_step": workload.PROMPTS_PER_STEP, "max_steps": steps, **QUIET}
    options |= {"num_generations": workload.NUM_GENERATIONS, **agent_workload.options()}
    with tempfile.TemporaryDirectory() as folder:
        GRPOTrainer(
            harness.model_folder("moe-s-agent"),
            reward,
            GRPOConfig(folder, threads=threads, dtype=dtype, max_observation_length=0, **options),
            agent_workload.prompt_rows(steps * workload.PROMPTS_PER_STEP),
            environment_factory=Library,
            select_prompts=select_prompts,
        ).train()

    harness.table(["Sampling with no waits", "The slowest episode's waits", "Sampling", "Ratio"])
    ratios = []
    for compute, waited, seconds in zip(sampling[2::2], slowest[3::2], sampling[3::2], strict=True):
        ratios.append(seconds / max(compute, waited))
        harness.row(*(f"{one:.2f} s" for one in (compute, waited, seconds)), f"{ratios[-1]:.2f}x")
    print(f"\nmedian ratio: {statistics.median(ratios):.2f}x")


def long_episodes(threads: int, dtype: str) -> None:
    turns, tokens = 30, 64_000
    Library.longest_wait = 0
    Library.result_words = -((agent_workload.episode_tokens(turns, 0) - tokens) // (turns - 1))
    options = {"max_steps": 1, "prompts_per_step": 1, "num_generations": 2, "threads": threads}
    options |= agent_workload.options(turns, Library.result_words) | QUIET
    model, seen = harness.model_folder("tiny-agent"), {}

    def reward(completions: list[Any], completion_ids: list[list[int]]) -> list[float]:
        seen.update(turns=(len(completions[0]) + 1) // 2, tokens=len(completion_ids[0]))
        return agent_workload.reward(completions, completion_ids)

    with tempfile.TemporaryDirectory() as folder:
        args = GRPOConfig(folder, dtype=dtype, max_observation_length=0, **options)
        rows = agent_workload.prompt_rows(1)
        trainer = GRPOTrainer(model, reward, args, rows, environment_factory=Library)
        inputs = trainer._inputs
        plan = _engine.plan(model, inputs.model.options, inputs.task.longest, 1, 0)
        trainer.train()
    step = trainer.state.log_history[0]

    harness.table(["Episodes", "Checked", "Drift", "Planned", "Peak resident", "Step", "Digest"])
    harness.row(
        f"2 of {seen['turns']} turns and {seen['tokens']:,} tokens",
        f"{step['parity/tokens_checked']:,.0f} tokens",
        f"{step['sampling/sampling_logp_difference/max']:g}",
        *(f"{size / MIB:,.0f} MiB" for size in (plan["peak_bytes"], workload.peak_bytes())),
        f"{step['step_time']:.0f} s",
        step["weights_digest"][:8],
    )
    print(f"\nthe tokenizer's process: {worker.call(workload.peak_bytes) / MIB:,.0f} MiB")


SECTIONS = {"waits": waits, "long": long_episodes}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="+", choices=SECTIONS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--dtype", default="float32")
    arguments = parser.parse_args()
    print(harness.hardware())
    for section in arguments.sections:
        SECTIONS[section](arguments.threads, arguments.dtype)


if __name__ == "__main__":
    main()
