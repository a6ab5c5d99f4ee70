"""Random models with the shapes of released MoEs, written without ever holding a large tensor."""

import json
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import workload

POOL = 2**22
DTYPES = {"<u2": "BF16", "<f4": "F32", "|u1": "U8"}
# fmt: off
NF4_LEVELS = np.array([
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
    -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
    0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941,
    0.7229568362236023, 1.0,
], np.float32)
# fmt: on

Shape = tuple[int, ...]
# By name: a shape, and the pool of values that it is cut from.
Tensors = dict[str, tuple[Shape, np.ndarray]]


def bfloat16(values: np.ndarray) -> np.ndarray:
    return (values.astype(np.float32).view(np.uint32) >> 16).astype("<u2")


_random = np.random.default_rng(0)
NORMAL = bfloat16(_random.normal(0, 0.02, 2 * POOL))
ONES = bfloat16(np.ones(2**16))
CODES = _random.integers(256, size=2 * POOL, dtype=np.uint8)
NF4_SCALES = _random.uniform(0.03, 0.05, POOL).astype(np.float32)
MXFP4_SCALES = _random.integers(119, 121, POOL, dtype=np.uint8)


def plain(name: str, *shape: int) -> Tensors:
    return {name: (shape, ONES if "norm" in name else NORMAL)}


def nf4(name: str, *shape: int) -> Tensors:
    """As bitsandbytes saves it."""
    state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": shape}
    text = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return {
        name: ((math.prod(shape) // 2, 1), CODES),
        f"{name}.absmax": ((math.prod(shape) // 64,), NF4_SCALES),
        f"{name}.quant_map": ((16,), NF4_LEVELS),
        f"{name}.quant_state.bitsandbytes__nf4": (text.shape, text),
    }


def mxfp4(name: str, experts: int, outputs: int, inputs: int) -> Tensors:
    groups = (experts, outputs, inputs // 32)
    return {f"{name}_blocks": ((*groups, 16), CODES), f"{name}_scales": (groups, MXFP4_SCALES)}


def attention(config: dict[str, Any], matrix: Callable[..., Tensors]) -> Tensors:
    hidden, width = config["hidden_size"], config["head_dim"]
    queries, keys = width * config["num_attention_heads"], width * config["num_key_value_heads"]
    shapes = {
        "q": (queries, hidden),
        "k": (keys, hidden),
        "v": (keys, hidden),
        "o": (hidden, queries),
    }
    tensors: Tensors = {}
    for name, shape in shapes.items():
        tensors |= matrix(f"self_attn.{name}_proj.weight", *shape)
        if config.get("attention_bias"):
            tensors |= plain(f"self_attn.{name}_proj.bias", shape[0])
    return tensors


def olmoe_layer(config: dict[str, Any]) -> Tensors:
    hidden, width, experts = (
        config[k] for k in ("hidden_size", "intermediate_size", "num_experts")
    )
    return {
        **attention(config, plain),
        **plain("self_attn.q_norm.weight", hidden),
        **plain("self_attn.k_norm.weight", hidden),
        **plain("mlp.gate.weight", experts, hidden),
        **plain("mlp.experts.gate_up_proj", experts, 2 * width, hidden),
        **plain("mlp.experts.down_proj", experts, hidden, width),
    }


def qwen3_layer(config: dict[str, Any]) -> Tensors:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    tensors = {
        **attention(config, nf4),
        **plain("self_attn.q_norm.weight", config["head_dim"]),
        **plain("self_attn.k_norm.weight", config["head_dim"]),
        **plain("mlp.gate.weight", config["num_experts"], hidden),
    }
    for expert in range(config["num_experts"]):
        tensors |= nf4(f"mlp.experts.{expert}.gate_proj.weight", width, hidden)
        tensors |= nf4(f"mlp.experts.{expert}.up_proj.weight", width, hidden)
        tensors |= nf4(f"mlp.experts.{expert}.down_proj.weight", hidden, width)
    return tensors


def gpt_oss_layer(config: dict[str, Any]) -> Tensors:
    hidden, width = config["hidden_size"], config["intermediate_size"]
    experts = config["num_local_experts"]
    return {
        **attention(config, plain),
        **plain("self_attn.sinks", config["num_attention_heads"]),
        **plain("mlp.router.weight", experts, hidden),
        **plain("mlp.router.bias", experts),
        **mxfp4("mlp.experts.gate_up_proj", experts, 2 * width, hidden),
        **plain("mlp.experts.gate_up_proj_bias", experts, 2 * width),
        **mxfp4("mlp.experts.down_proj", experts, hidden, width),
        **plain("mlp.experts.down_proj_bias", experts, hidden),
    }


@dataclass
class LargeModel:
    config: dict[str, Any]
    layer: Callable[[dict[str, Any]], Tensors]
    flags: tuple[str, ...]

    def tensors(self) -> Tensors:
        hidden, vocabulary = self.config["hidden_size"], self.config["vocab_size"]
        layer = {
            **self.layer(self.config),
            **plain("input_layernorm.weight", hidden),
            **plain("post_attention_layernorm.weight", hidden),
        }
        layers = range(self.config["num_hidden_layers"])
        return {
            **plain("model.embed_tokens.weight", vocabulary, hidden),
            **{f"model.layers.{n}.{name}": one for n in layers for name, one in layer.items()},
            **plain("model.norm.weight", hidden),
            **plain("lm_head.weight", vocabulary, hidden),
        }


_COMMON = workload.COMMON | {"dtype": "bfloat16", "tie_word_embeddings": False}
_QUANTIZED = (
    *("--max_memory=20GiB", "--dtype=bfloat16"),
    *("--lora_target_modules", "q_proj", "k_proj", "v_proj", "o_proj"),
)
# fmt: off
MODELS = {
    "olmoe": LargeModel(_COMMON | {
        "model_type": "olmoe", "vocab_size": 50304, "hidden_size": 2048, "num_hidden_layers": 16,
        "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 128,
        "num_experts": 64, "num_experts_per_tok": 8, "intermediate_size": 1024,
    }, olmoe_layer, ("--max_memory=18GiB",)),
    "qwen3-30b": LargeModel(_COMMON | {
        "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048,
        "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4,
        "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True,
        "moe_intermediate_size": 768, "intermediate_size": 6144,
        "quantization_config": {
            "quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4",
        },
    }, qwen3_layer, _QUANTIZED),
    "gpt-oss-20b": LargeModel(_COMMON | {
        "model_type": "gpt_oss", "vocab_size": 201088, "hidden_size": 2880,
        "num_hidden_layers": 24, "num_attention_heads": 64, "num_key_value_heads": 8,
        "head_dim": 64, "attention_bias": True, "sliding_window": 128, "num_local_experts": 32,
        "num_experts_per_tok": 4, "intermediate_size": 2880,
        "quantization_config": {"quant_method": "mxfp4"},
    }, gpt_oss_layer, _QUANTIZED),
}
# fmt: on


def write_weights(path: Path, tensors: Tensors) -> None:
    """Each is random stretches of its pool, since drawing billions of values takes minutes."""
    header, end = {}, 0
    for name, (shape, pool) in tensors.items():
        start, end = end, end + pool.itemsize * math.prod(shape)
        header[name] = {
            "dtype": DTYPES[pool.dtype.str],
            "shape": shape,
            "data_offsets": [start, end],
        }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for shape, pool in tensors.values():
            for left in range(math.prod(shape), 0, -POOL):
                count = min(left, POOL)
                file.write(pool[_random.integers(len(pool) - count + 1) :][:count].data)
