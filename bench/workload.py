"""The steps that both sides of the benchmark run: models, rows and reward."""

import json
import random
import re
import sys
from pathlib import Path
from typing import Any

PROMPTS_PER_STEP = 4
NUM_GENERATIONS = 8
PROMPT_TOKENS = 128
NEW_TOKENS = 64
# The rows of a supervised step, from 32 to 512 tokens in equal ratios. They are in order of length,
# which spares a trainer that pads its micro-batches as much as any grouping could.
ROW_TOKENS = [round(32 * 16 ** (index / 31)) for index in range(32)]

SPECIAL_TOKENS = ["<pad>", "<unk>", "</s>"]
COMMON = {
    "hidden_act": "silu",
    "max_position_embeddings": 32768,
    "initializer_range": 0.02,
    "pad_token_id": 0,
    "eos_token_id": 2,
}
MOE = COMMON | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "vocab_size": 32768,
    "hidden_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "intermediate_size": 1024,  # No layer is dense, so it sizes nothing.
    "norm_topk_prob": True,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}
# The mixers of Qwen3.5-35B-A3B, with a quarter of its width and of its heads.
MIXERS = COMMON | {
    "hidden_size": 512,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_theta": 1e7,
}
HYBRID = MIXERS | {
    "model_type": "qwen3_5_moe_text",
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "vocab_size": 32768,
    "num_hidden_layers": 8,
    "full_attention_interval": 4,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}
# Its MLP and its head are so small that the mixer is nearly all of the work.
ONE_LAYER = MIXERS | {
    "model_type": "qwen3_5_text",
    "architectures": ["Qwen3_5ForCausalLM"],
    "vocab_size": 64,
    "num_hidden_layers": 1,
    "intermediate_size": 16,
}
SHAPES: dict[str, dict[str, Any]] = {
    "moe-s": MOE,
    "hybrid-s": HYBRID,
    "recurrent-layer": ONE_LAYER | {"layer_types": ["linear_attention"]},
    "attention-layer": ONE_LAYER | {"layer_types": ["full_attention"]},
    # SmolLM2-135M's shape.
    "dense-135m": COMMON
    | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 49152,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e5,
        "tie_word_embeddings": True,
    },
    # For checking the benchmark itself.
    "tiny": MOE
    | {
        "vocab_size": 64,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "head_dim": 4,
        "num_experts": 8,
        "moe_intermediate_size": 8,
    },
}


def make_model(name: str, folder: str | Path) -> None:
    """Writes a model of one of `SHAPES`, with random weights and a tokenizer."""
    # Imported here so that the peer's side runs where zerodrift is not installed.
    from zerodrift import _engine

    Path(folder).mkdir(parents=True, exist_ok=True)
    _engine.create_model(str(folder), SHAPES[name], 0)
    write_tokenizer(Path(folder), SHAPES[name]["vocab_size"])
    if SHAPES[name]["model_type"].startswith("qwen3_5"):
        add_words_as_tokens(Path(folder))


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """One token per word, in which the word `w7` has id 7."""
    words = SPECIAL_TOKENS + [f"w{index}" for index in range(len(SPECIAL_TOKENS), vocab_size)]
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": index, "content": token, "special": True, **plain}
            for index, token in enumerate(SPECIAL_TOKENS)
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {
            "type": "WordLevel",
            "vocab": {word: index for index, word in enumerate(words)},
            "unk_token": "<unk>",
        },
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "chat_template": "{% for message in messages %}{{ message.content }} {% endfor %}",
        **dict(zip(("pad_token", "unk_token", "eos_token"), SPECIAL_TOKENS, strict=True)),
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def add_words_as_tokens(folder: Path) -> None:
    """transformers rebuilds any tokenizer of Qwen3.5 as BPE, and keeps only added tokens whole."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    spaced = {"single_word": False, "lstrip": True, "rstrip": True, "normalized": False}
    tokenizer["added_tokens"] += [
        {"id": index, "content": word, "special": False, **spaced}
        for word, index in tokenizer["model"]["vocab"].items()
        if word not in SPECIAL_TOKENS
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def random_texts(model: str | Path, lengths: list[int]) -> list[str]:
    """A text of each of these numbers of tokens."""
    vocab_size = json.loads((Path(model) / "config.json").read_text())["vocab_size"]
    ids, generator = range(len(SPECIAL_TOKENS), vocab_size), random.Random(0)
    return [" ".join(f"w{index}" for index in generator.choices(ids, k=k)) for k in lengths]


def pack_tokens(groups: int) -> int:
    """What puts this many groups in a pack. A completion's last token takes no row."""
    return groups * (PROMPT_TOKENS + NUM_GENERATIONS * (NEW_TOKENS - 1))


def prompt_rows(model: str | Path, count: int) -> list[dict[str, str]]:
    return [{"prompt": text} for text in random_texts(model, [PROMPT_TOKENS] * count)]


def supervised_rows(model: str | Path, steps: int) -> list[dict[str, str]]:
    """A quarter of each row is its prompt. The trainer adds the last token, an EOS."""
    parts = [k for size in ROW_TOKENS * steps for k in (size // 4, size - size // 4 - 1)]
    texts = random_texts(model, parts)
    pairs = zip(texts[::2], texts[1::2], strict=True)
    return [{"prompt": prompt, "completion": f" {completion}"} for prompt, completion in pairs]


def reward(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """Costs nothing, and differs between completions, so that no advantage is zero."""
    return [sum(ids) % 997 / 997 for ids in completion_ids]


def peak_bytes() -> int:
    """Linux's high-water mark, which unlike `ru_maxrss` owes nothing to the parent process."""
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def end_step(seconds: float, **fields: Any) -> None:
    """Prints a JSON line on the step, and waits for a line of input, or for its end."""
    line = json.dumps({"seconds": seconds, "peak_bytes": peak_bytes(), **fields})
    print(line, file=sys.__stdout__, flush=True)
    sys.stdin.readline()
