"""Weights and batches from a generator of our own, since numpy's streams may change."""

import math
import zlib

import numpy as np

from .tensors import HYBRIDS, fuse, tensor_shapes, wrap


def uniform(key, *shape):
    """Values in [-1, 1) that depend only on the text `key`: SplitMix64 of a counter."""
    start = np.uint64(zlib.crc32(key.encode()) << 32)
    x = (start + np.arange(1, math.prod(shape) + 1, dtype=np.uint64)) * np.uint64(
        0x9E3779B97F4A7C15
    )
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((x >> np.uint64(40)) / 2.0**23 - 1).reshape(shape)


def storable(values, storage):
    """FP32 values that the storage type holds exactly."""
    if storage == "BF16":
        return (values.astype(np.float32).view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
    return values.astype(np.float16 if storage == "F16" else np.float32).astype(np.float32)


def to_scale(model_type, name, values):
    """Moves uniform `values` to where the tensor of this name has an effect."""
    if name.endswith("A_log"):
        # The first head remembers for a hundred tokens, and the last forgets within one.
        return np.linspace(-4.5, 2.5, len(values)) + values / 4
    if name.endswith("conv1d.weight"):
        # SiLU then leaves queries and keys mostly positive. Where q.k is near 0, the norm of the
        # head's output magnifies every rounding, and one such token would decide an RMS error.
        return values * 8 * math.sqrt(3 / values.shape[-1])
    if name.endswith(("sinks", "dt_bias")):
        return 2 * values
    if name.endswith("e_score_correction_bias"):
        return values / 4  # About as far as the sigmoids that it is added to lie apart.
    if name.endswith("bias"):
        return values / 2
    if values.ndim > 1:
        transposed = model_type == "gpt_oss" and values.ndim == 3
        return values * math.sqrt(3 / values.shape[-2 if transposed else -1])
    adds_one = model_type in (*HYBRIDS, "gemma3_text") and "linear_attn.norm" not in name
    return values / 2 + (0 if adds_one else 1)


def random_weights(variant, seed):
    """No gain is 1 and no bias 0, and matrices keep activations near unit size."""
    weights = {}
    for name, shape in tensor_shapes(variant.text).items():
        values = to_scale(variant.text["model_type"], name, uniform(f"{seed}/{name}", *shape))
        weights[name] = storable(values, variant.storage)
    return wrap(variant.config, fuse(variant.text, weights) if variant.fused else weights)


def random_groups(variant, seed):
    """Prompt groups as `probe_update` takes them."""

    def tokens(key, count):
        draws = (uniform(f"{seed}/{key}", count) + 1) / 2
        return (draws * variant.text["vocab_size"]).astype(int).tolist()

    groups = []
    for index, (prompt_length, *lengths) in enumerate(variant.lengths):
        advantages = (2 * uniform(f"{seed}/advantages/{index}", len(lengths))).tolist()
        completions = [
            {"ids": tokens(f"completion/{index}/{sample}", length), "advantage": advantages[sample]}
            for sample, length in enumerate(lengths)
        ]
        prompt = tokens(f"prompt/{index}", prompt_length)
        # transformers gives the padding token's embedding no gradient, so it must occur.
        prompt[1] = variant.text.get("pad_token_id", 1)
        groups.append({"prompt_ids": prompt, "completions": completions})
    return groups


def completions_of(groups):
    return [completion for group in groups for completion in group["completions"]]


def add_stale_logprobs(groups, logprobs, seed, key="logprobs", spread=0.4):
    """Gives each completion log-probs near the flat `logprobs`, and by default some clip."""
    offsets = spread * uniform(f"{seed}/{key}", len(logprobs))
    stale = (logprobs + offsets).astype(np.float32).tolist()
    for completion in completions_of(groups):
        length = len(completion["ids"])
        completion[key], stale = stale[:length], stale[length:]
