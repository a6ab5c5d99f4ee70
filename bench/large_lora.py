"""Peak memory of a LoRA step on a random model of a released MoE's shape, beside the plan's.

    python bench/large_lora.py {olmoe,qwen3-30b,gpt-oss-20b} [--scratch FOLDER] [options of `train`]

The model is written as it is released, or in NF4, which takes up to 17 GiB in the scratch folder.
It is deleted afterwards.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import large_models
import workload


def zerodrift(command: str, flags: list[str]) -> dict:
    words = [sys.executable, "-m", "zerodrift", command, *flags]
    return dict(json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("shape", choices=large_models.MODELS)
    parser.add_argument("--scratch", help="where the model is written")
    options, overrides = parser.parse_known_args()  # The rest go to `plan` and `train`.
    large = large_models.MODELS[options.shape]

    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        model, dataset, run = (Path(scratch, name) for name in ("model", "rows.json", "run"))
        model.mkdir()
        (model / "config.json").write_text(json.dumps(large.config))
        workload.write_tokenizer(model, large.config["vocab_size"])
        dataset.write_text(json.dumps(workload.prompt_rows(model, 1)))
        flags = [
            *(f"--model={model}", f"--dataset={dataset}", f"--output_dir={run}"),
            *(f"--reward_funcs={workload.__file__}:reward", "--lora_r=16"),
            *("--max_steps=1", "--prompts_per_step=1", "--num_generations=4", "--ignore_eos"),
            *("--max_completion_length=16", *large.flags, *overrides),
        ]
        plan = zerodrift("plan", [*flags, "--json"])  # before there are any weights
        large_models.write_weights(model / "model.safetensors", large.tensors())
        start = time.perf_counter()
        zerodrift("train", flags)
        seconds = time.perf_counter() - start
        step = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        checkpoint = sum(path.stat().st_size for path in run.glob("checkpoint-*/*"))

    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"{plan['parameters']:,} frozen parameters, {plan['trained_parameters']:,} trained")
    sizes = {**plan["parts"], "planned peak": plan["peak_bytes"], "measured peak": peak}
    for name, size in {**sizes, "checkpoint": checkpoint}.items():
        print(f"{name:<16}{size / 2**30:6.2f} GiB")
    print(f"the whole command {seconds:.0f} s")
    for name in (
        "step_time",
        "grad_norm",
        "parity/tokens_checked",
        "sampling/sampling_logp_difference/max",
    ):
        print(f"{name} {step[name]:g}")


if __name__ == "__main__":
    main()
