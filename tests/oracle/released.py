"""Tiny checkpoints in the forms that models are released in. transformers writes them."""

import json
import re

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from zerodrift import _engine, toy

PROMPT, COMPLETION = [5, 1, 7, 3, 8, 4, 9], [3, 10, 2, 6, 7, 11]

_TEXT = {
    **{"vocab_size": 12, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 64},
    **{"bos_token_id": None, "pad_token_id": None, "eos_token_id": toy.END_ID},
}
_DENSE = _TEXT | {"head_dim": 8}
_HYBRID = _DENSE | {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_key_head_dim": 4, "linear_num_key_heads": 2},
    **{"linear_value_head_dim": 6, "linear_num_value_heads": 4},
}
_SPARSE = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_HYBRID_SPARSE = _HYBRID | _SPARSE | {"shared_expert_intermediate_size": 8}
_GROUPED = {
    **{"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    **{"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1},
}
_LATENT = {
    **{"q_lora_rank": 16, "kv_lora_rank": 8, "v_head_dim": 8},
    **{"qk_nope_head_dim": 4, "qk_rope_head_dim": 8},
}
_WINDOWED = _DENSE | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 4}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "num_position_embeddings": 4}
_GEMMA_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}

# By model_type: the class that TRL would train, and its config.
FAMILIES = {
    "qwen3_5": (
        "Qwen3_5ForConditionalGeneration",
        {
            "text_config": _HYBRID | {"tie_word_embeddings": True},
            "vision_config": _QWEN_TOWER,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        {"text_config": _HYBRID_SPARSE, "vision_config": _QWEN_TOWER},
    ),
    "gemma3": (
        "Gemma3ForConditionalGeneration",
        {"text_config": _WINDOWED, "vision_config": _GEMMA_TOWER, "mm_tokens_per_image": 4},
    ),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _HYBRID),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", _HYBRID_SPARSE),
    "gemma3_text": ("Gemma3ForCausalLM", _WINDOWED),
    "qwen3_next": ("Qwen3NextForCausalLM", _HYBRID_SPARSE),
    "gpt_oss": (
        "GptOssForCausalLM",
        _WINDOWED | {"intermediate_size": 64, "num_local_experts": 3, "num_experts_per_tok": 2},
    ),
    "glm4_moe": ("Glm4MoeForCausalLM", _DENSE | _GROUPED),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", _TEXT | _GROUPED | _LATENT),
    "deepseek_v3": ("DeepseekV3ForCausalLM", _TEXT | _GROUPED | _LATENT),
    "qwen3_moe": ("Qwen3MoeForCausalLM", _DENSE | _SPARSE),
}
WRAPPERS = [family for family, (_, config) in FAMILIES.items() if "text_config" in config]
_UNUSED = re.compile(r"visual\.|vision_tower\.|multi_modal_projector\.|^mtp\.|^model\.layers\.2\.")


def write_release(folder, family, *, original_format=True, **changes):
    """With a tokenizer, BF16 weights, and a layer for multi-token prediction where it has one."""
    toy.write_model(folder)
    name, config = FAMILIES[family]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(config | changes)))
    model = getattr(transformers, name)(config)
    for tensor in model.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=original_format)

    tensors = tensors_in(folder)
    if family.startswith(("qwen3_5", "qwen3_next", "glm", "deepseek")):
        prefix = "mtp." if family.startswith("qwen") else "model.layers.2."
        tensors[f"{prefix}eh_proj.weight"] = torch.randn(32, 64).to(torch.bfloat16)
        tensors[f"{prefix}enorm.weight"] = torch.randn(32).to(torch.float16)
        tensors[f"{prefix}steps"] = torch.tensor([2**40 + 1])
    replace_tensors(folder, tensors)
    return folder


def tensors_in(folder):
    return {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}


def replace_tensors(folder, tensors, **config):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))


def unused_tensors(folder):
    """The dtype, shape and bytes of each."""
    return {
        name: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
        for name, tensor in tensors_in(folder).items()
        if _UNUSED.search(name)
    }


def load_whole(folder, loader=None, **arguments):
    """In FP32, and by default as TRL loads it. No key may be missing or unexpected."""
    named = json.loads((folder / "config.json").read_text())["architectures"][0]
    model, report = (loader or getattr(transformers, named)).from_pretrained(
        folder, **{"dtype": torch.float32, "output_loading_info": True} | arguments
    )
    # transformers knows the extra layer only by the number that it has in the real models.
    extra = {key for key in report["unexpected_keys"] if key.startswith("model.layers.2.")}
    report["unexpected_keys"] = set(report["unexpected_keys"]) - extra
    assert not any(report.values()), report
    return model


def policy(folder, **options):
    return _engine.Policy(str(folder), {"threads": 1, **options})


def assert_scores_alike(folder, model):
    ids = torch.tensor([PROMPT + COMPLETION])
    with torch.no_grad():
        logprobs = model(input_ids=ids).logits[0, len(PROMPT) - 1 : -1].log_softmax(-1)
    expected = logprobs[range(len(COMPLETION)), COMPLETION]
    np.testing.assert_allclose(
        policy(folder).score([(PROMPT, COMPLETION)], {})[0], expected, rtol=0, atol=2e-5
    )
