"""Peak memory of a LoRA step on a random BF16 model of OLMoE-1B-7B's shape, beside the plan's.

    python bench/lora_olmoe.py [--scratch FOLDER]

The model takes 13 GiB in the scratch folder, and is deleted afterwards.
"""

import argparse
import json
import math
import resource
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import workload

HIDDEN, WIDTH, LAYERS, EXPERTS, VOCABULARY = 2048, 1024, 16, 64, 50304
CONFIG = workload.COMMON | {
    "model_type": "olmoe",
    "architectures": ["OlmoeForCausalLM"],
    "dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 8,
    "tie_word_embeddings": False,
}
LAYER = {
    **{f"self_attn.{name}_proj.weight": (HIDDEN, HIDDEN) for name in "qkvo"},
    **{f"self_attn.{name}_norm.weight": (HIDDEN,) for name in "qk"},
    "input_layernorm.weight": (HIDDEN,),
    "post_attention_layernorm.weight": (HIDDEN,),
    "mlp.gate.weight": (EXPERTS, HIDDEN),
    "mlp.experts.gate_up_proj": (EXPERTS, 2 * WIDTH, HIDDEN),
    "mlp.experts.down_proj": (EXPERTS, HIDDEN, WIDTH),
}
SHAPES = {
    "model.embed_tokens.weight": (VOCABULARY, HIDDEN),
    **{f"model.layers.{n}.{name}": shape for n in range(LAYERS) for name, shape in LAYER.items()},
    "model.norm.weight": (HIDDEN,),
    "lm_head.weight": (VOCABULARY, HIDDEN),
}
POOL = 2**22


def bfloat16(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype("<u2")


def write_weights(path: Path) -> None:
    """Matrices are random stretches of one pool, since drawing 7 billion values takes minutes."""
    generator = np.random.default_rng(0)
    pool = bfloat16(generator.normal(0, 0.02, 2 * POOL))
    header, end = {}, 0
    for name, shape in SHAPES.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape in SHAPES.values():
            if len(shape) == 1:
                file.write(bfloat16(np.ones(shape)).data)
                continue
            for left in range(math.prod(shape), 0, -POOL):
                file.write(pool[generator.integers(POOL) :][: min(left, POOL)].data)


def zerodrift(command: str, flags: list[str]) -> dict:
    words = [sys.executable, "-m", "zerodrift", command, *flags]
    return dict(json.loads(subprocess.run(words, stdout=subprocess.PIPE, check=True).stdout))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--scratch", help="where the model is written")
    options, overrides = parser.parse_known_args()  # The rest go to `plan` and `train`.

    with tempfile.TemporaryDirectory(dir=options.scratch) as scratch:
        model, dataset, run = (Path(scratch, name) for name in ("model", "rows.json", "run"))
        model.mkdir()
        (model / "config.json").write_text(json.dumps(CONFIG))
        workload.write_tokenizer(model, VOCABULARY)
        dataset.write_text(json.dumps(workload.prompt_rows(model, 1)))
        flags = [
            *(f"--model={model}", f"--dataset={dataset}", f"--output_dir={run}"),
            *(f"--reward_funcs={workload.__file__}:reward", "--lora_r=16", "--max_memory=18GiB"),
            *("--max_steps=1", "--prompts_per_step=1", "--num_generations=4", "--ignore_eos"),
            *("--max_completion_length=16", *overrides),
        ]
        plan = zerodrift("plan", [*flags, "--json"])  # before there are any weights
        write_weights(model / "model.safetensors")
        zerodrift("train", flags)
        step = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        checkpoint = sum(path.stat().st_size for path in run.glob("checkpoint-*/*"))

    peak = 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"{plan['parameters']:,} frozen parameters, {plan['trained_parameters']:,} trained")
    sizes = {**plan["parts"], "planned peak": plan["peak_bytes"], "measured peak": peak}
    for name, size in {**sizes, "checkpoint": checkpoint}.items():
        print(f"{name:<16}{size / 2**30:6.2f} GiB")
    for name in ("step_time", "grad_norm", "sampling/sampling_logp_difference/max"):
        print(f"{name} {step[name]:g}")


if __name__ == "__main__":
    main()
