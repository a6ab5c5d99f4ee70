"""Turns a dense Llama checkpoint into a mixture of experts in Mixtral's format.

Each expert starts as a copy of its layer's feed-forward block, under a small random router.
Mixtral's routing weights add up to 1, so the result scores like its parent; training then sends
the experts different tokens, and they part.

    python examples/upcycle.py SmolLM2-135M-Instruct SmolLM2-MoE --experts 4 --top-k 2
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import deserialize
from safetensors.numpy import save_file

Tensors = dict[str, NDArray[np.float32]]

EXPERT_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
TOKENIZER_FILES = (
    "tokenizer*",
    "special_tokens_map.json",
    "chat_template.*",
    "generation_config.*",
)


def widen(tensor: dict[str, Any]) -> NDArray[np.float32]:
    """numpy has no BF16, but it is the upper half of an FP32."""
    if tensor["dtype"] == "BF16":
        values = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    elif tensor["dtype"] in ("F16", "F32"):
        values = np.frombuffer(tensor["data"], "<f2" if tensor["dtype"] == "F16" else "<f4")
    else:
        raise ValueError(f"tensors of type {tensor['dtype']} are not supported")
    return values.astype(np.float32, copy=False).reshape(tensor["shape"])


def read_tensors(folder: Path) -> Tensors:
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise ValueError(f"{folder} holds no model*.safetensors")
    return {name: widen(raw) for file in files for name, raw in deserialize(file.read_bytes())}


def mixtral_config(llama: dict[str, Any], experts: int, top_k: int) -> dict[str, Any]:
    if llama.get("model_type") != "llama":
        raise ValueError(f"the parent must be a llama, not {llama.get('model_type')}")
    if llama.get("attention_bias") or llama.get("mlp_bias"):
        raise ValueError("the parent has biases, for which Mixtral has no place")
    if not 1 <= top_k <= experts:
        raise ValueError(f"--top-k must be from 1 to --experts ({experts}), not {top_k}")
    # Where the two families' defaults differ, the parent's must be spelled out.
    defaults = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 2048,
        "num_key_value_heads": llama["num_attention_heads"],
    }
    if "rope_theta" not in (llama.get("rope_parameters") or {}):
        defaults["rope_theta"] = 1e4
    changes = {
        "model_type": "mixtral",
        "architectures": ["MixtralForCausalLM"],
        "num_local_experts": experts,
        "num_experts_per_tok": top_k,
        "sliding_window": None,
        "dtype": "float32",
        "torch_dtype": "float32",
    }
    return defaults | llama | changes


def mixtral_shards(dense: Tensors, config: dict[str, Any], seed: int) -> Iterator[Tensors]:
    """One shard for each layer's experts, then one for all else."""
    generator = np.random.default_rng(seed)
    experts = config["num_local_experts"]
    for layer in range(config["num_hidden_layers"]):
        block = f"model.layers.{layer}.block_sparse_moe"
        router = generator.normal(0, 0.02, (experts, config["hidden_size"]))
        shard = {f"{block}.gate.weight": router.astype(np.float32)}
        for projection, name in EXPERT_NAMES.items():
            weight = dense[f"model.layers.{layer}.mlp.{projection}.weight"]
            shard |= {f"{block}.experts.{e}.{name}.weight": weight for e in range(experts)}
        yield shard
    yield {name: values for name, values in dense.items() if ".mlp." not in name}


def upcycle(parent: Path, output: Path, experts: int, top_k: int, seed: int) -> int:
    """Writes the new model, and returns its number of parameters."""
    config = mixtral_config(json.loads((parent / "config.json").read_text()), experts, top_k)
    shards = list(mixtral_shards(read_tensors(parent), config, seed))
    output.mkdir(parents=True)
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, output / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    parameters = sum(values.size for shard in shards for values in shard.values())
    index = {"metadata": {"total_size": 4 * parameters}, "weight_map": weight_map}
    (output / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    (output / "config.json").write_text(json.dumps(config, indent=2))
    for pattern in TOKENIZER_FILES:
        for path in parent.glob(pattern):
            shutil.copyfile(path, output / path.name)
    return parameters


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parent", type=Path, help="the folder of a dense Llama model")
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--experts", type=int, default=4, help="experts in each layer (4)")
    parser.add_argument("--top-k", type=int, default=2, help="experts for each token (2)")
    parser.add_argument("--seed", type=int, default=0, help="seed of the routers (0)")
    arguments = parser.parse_args()
    try:
        parameters = upcycle(**vars(arguments))
    except (OSError, ValueError) as error:
        parser.exit(2, f"error: {error}\n")
    print(f"Wrote {parameters:,} parameters to {arguments.output}")


if __name__ == "__main__":
    main()
