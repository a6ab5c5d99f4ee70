"""Times a trainer of TRL's on the benchmark's workload, at its fastest settings on a CPU.

After each step it prints a JSON line and waits for a line of input; see `harness.race`.
"""

import argparse
import contextlib
import functools
import json
import os
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

import agent_workload
import workload

# glibc then keeps freed memory, which saves PyTorch a page fault on each large tensor.
MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(32 << 30)}
SGEMM_ONLY = Path(__file__).parents[1].resolve() / "build/release/bench/libsgemm_only.so"
COMPLETIONS = workload.PROMPTS_PER_STEP * workload.NUM_GENERATIONS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True, help="a folder from workload.make_model")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=3)
    divisors = [size for size in range(1, COMPLETIONS + 1) if COMPLETIONS % size == 0]
    parser.add_argument("--micro-batch", type=int, default=8, choices=divisors)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--lora-r", type=int, help="train LoRA of this rank on all linear layers")
    parser.add_argument("--blas", help="a BLAS library to use in place of PyTorch's own")
    parser.add_argument("--sgemm-only", action="store_true", help="use it for no batched product")
    parser.add_argument("--sft", action="store_true", help="a supervised step, and not GRPO's")
    parser.add_argument("--options", type=json.loads, default={}, help="more options, as JSON")
    return parser.parse_args()


def restart_with(settings: dict[str, str]) -> None:
    """glibc and OpenMP read their settings only when the process starts."""
    if any(os.environ.get(name) != value for name, value in settings.items()):
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | settings)


def trl_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.sft:
        rows, own = len(workload.ROW_TOKENS), {"train_sampling_strategy": "sequential"}
    else:
        rows = COMPLETIONS
        own = {
            "beta": 0.0,
            "num_generations": workload.NUM_GENERATIONS,
            "max_completion_length": workload.NEW_TOKENS,
            "generation_kwargs": {"min_new_tokens": workload.NEW_TOKENS},
            "shuffle_dataset": False,
        }
        if agent_workload.is_agent(arguments.model):
            own |= agent_workload.options() | {"generation_kwargs": None}
    config = json.loads((Path(arguments.model) / "config.json").read_text())
    experts = {"experts_implementation": "grouped_mm"} if "moe" in config["model_type"] else {}
    return {
        "model_init_kwargs": {"dtype": arguments.dtype, **experts},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "optim": "adamw_torch_fused",
        "router_aux_loss_coef": 0.0,
        "max_steps": arguments.steps,
        "per_device_train_batch_size": arguments.micro_batch,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "gradient_accumulation_steps": rows // arguments.micro_batch,
        **own,
        **arguments.options,
    }


def train(arguments: argparse.Namespace, output_dir: str) -> None:
    # These take seconds to import, which is wasted before the restart.
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    versions = {name: version(name) for name in ("trl", "transformers", "torch", "peft")}
    sampling: list[float] = []

    class StepTimer(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            seconds = time.perf_counter() - self.start
            workload.end_step(seconds, sampling_seconds=sum(sampling), versions=versions)
            sampling.clear()

    class TimedTrainer(GRPOTrainer):
        def _generate(self, *args: Any, **kwargs: Any) -> Any:
            start = time.perf_counter()
            result = super()._generate(*args, **kwargs)
            sampling.append(time.perf_counter() - start)
            lengths = [(len(a), len(b)) for a, b in zip(result[0], result[1], strict=True)]
            if lengths != [(workload.PROMPT_TOKENS, workload.NEW_TOKENS)] * COMPLETIONS:
                raise RuntimeError(f"TRL did not run the workload: its lengths were {lengths}")
            return result

    rank, settings = arguments.lora_r, trl_settings(arguments)
    if arguments.sft:
        rows = workload.supervised_rows(arguments.model, arguments.steps)
        make = functools.partial(SFTTrainer, args=SFTConfig(output_dir, **settings))
    elif agent_workload.is_agent(arguments.model):
        rows = agent_workload.prompt_rows(arguments.steps * workload.PROMPTS_PER_STEP)
        make = functools.partial(
            GRPOTrainer,
            reward_funcs=agent_workload.reward,
            args=GRPOConfig(output_dir, **settings),
            environment_factory=agent_workload.Library,
        )
    else:
        rows = workload.prompt_rows(arguments.model, arguments.steps * workload.PROMPTS_PER_STEP)
        args = GRPOConfig(output_dir, **settings)
        make = functools.partial(TimedTrainer, reward_funcs=workload.reward, args=args)
    make(
        model=arguments.model,
        train_dataset=Dataset.from_list(rows),
        callbacks=[StepTimer()],
        peft_config=LoraConfig(r=rank, target_modules="all-linear") if rank else None,
    ).train()


def main() -> None:
    arguments = parse_arguments()
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(arguments.threads))
    preloaded = str(SGEMM_ONLY) if arguments.sgemm_only else arguments.blas
    blas = {"LD_PRELOAD": preloaded, "PEER_BLAS": arguments.blas} if arguments.blas else {}
    restart_with(MALLOC | threads | blas)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        train(arguments, folder)


if __name__ == "__main__":
    main()
