"""Every architecture, in the forms that released checkpoints take.

Sizes are multiples of no vector width, windows are shorter than the sequences, and a key that
a config leaves out tests its default.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    config: dict
    storage: str = "F32"
    fused: bool = False  # all of a layer's experts in one tensor
    shards: int = 1
    # Per group: the prompt's length, then each completion's.
    lengths: tuple = ((7, 1, 6, 13), (2, 11, 4, 9))

    @property
    def is_snowball(self):
        return self.config["model_type"] == "grug_moe"


def config(model_type, **keys):
    sizes = {
        "vocab_size": 53,
        "hidden_size": 36,
        "intermediate_size": 37,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 1024,
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    family = "GraniteMoe" if model_type == "granitemoe" else model_type.title().replace("_", "")
    return {"model_type": model_type, "architectures": [f"{family}ForCausalLM"], **sizes, **keys}


def snowball(**keys):
    shape = {
        "grugmoe_artifact_schema_version": 1,
        "grugmoe_attention_mode": "production",
        "hidden_size": 19,
        "head_dim": 12,
        "num_experts": 5,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 11,
        "shared_expert_intermediate_size": 13,
        "sliding_window": 5,
        "qk_mult": 1.37,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
    }
    result = config("grug_moe", **(shape | keys))
    del result["intermediate_size"]  # In Snowball it is another name for the experts' width.
    return result


QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 11}
LOCAL_EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 13}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
# With heads of 10, these put frequencies in the kept, the blended and the scaled band.
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}

VARIANTS = {
    "grug_moe": Variant(snowball(num_hidden_layers=5), fused=True),
    "grug_moe-per-expert": Variant(snowball(qk_mult_long_scale=1.21), storage="BF16", shards=2),
    "qwen3_moe": Variant(
        config(
            "qwen3_moe",
            **QWEN_EXPERTS,
            head_dim=10,
            norm_topk_prob=True,
            rope_theta=1e6,
            rope_scaling=None,
            sliding_window=5,
            use_sliding_window=False,
        ),
        storage="BF16",
        shards=3,
    ),
    "qwen3_moe-fused": Variant(
        config(
            "qwen3_moe",
            **LOCAL_EXPERTS,
            **WINDOW,
            moe_intermediate_size=11,
            num_hidden_layers=3,
            mlp_only_layers=[1],
            attention_bias=True,
            tie_word_embeddings=True,
            rope_parameters={"rope_type": "yarn", "rope_theta": 500.0, **YARN},
        ),
        fused=True,
    ),
    "qwen3_moe-long": Variant(
        config("qwen3_moe", **QWEN_EXPERTS, num_attention_heads=2, num_key_value_heads=1),
        lengths=((261, 270, 33),),
    ),
    "qwen2_moe": Variant(
        config("qwen2_moe", **QWEN_EXPERTS, shared_expert_intermediate_size=17, rope_theta=1e6)
    ),
    "qwen2_moe-mixed": Variant(
        config(
            "qwen2_moe",
            **QWEN_EXPERTS,
            **WINDOW,
            shared_expert_intermediate_size=17,
            num_hidden_layers=3,
            max_window_layers=2,
            decoder_sparse_step=2,
            norm_topk_prob=True,
            qkv_bias=False,
        ),
        fused=True,
    ),
    "mixtral": Variant(config("mixtral", **LOCAL_EXPERTS, head_dim=None), storage="F16", shards=2),
    "mixtral-fused": Variant(
        config("mixtral", **LOCAL_EXPERTS, head_dim=10, sliding_window=5), fused=True
    ),
    "olmoe": Variant(
        config("olmoe", num_experts=7, num_experts_per_tok=3, num_key_value_heads=None)
    ),
    "olmoe-fused": Variant(
        config("olmoe", **LOCAL_EXPERTS, clip_qkv=None, attention_bias=True, norm_topk_prob=True),
        fused=True,
    ),
    "granitemoe": Variant(
        config(
            "granitemoe",
            **LOCAL_EXPERTS,
            attention_multiplier=0.3,
            embedding_multiplier=12.0,
            residual_multiplier=0.22,
            logits_scaling=6.0,
            tie_word_embeddings=True,
            pad_token_id=0,
        ),
        storage="BF16",
    ),
    "granitemoe-fused": Variant(
        config("granitemoe", **LOCAL_EXPERTS, attention_bias=True), fused=True
    ),
    "llama": Variant(
        config(
            "llama",
            head_dim=10,
            rope_theta=500.0,
            rope_scaling=LLAMA3,
            tie_word_embeddings=True,
            pad_token_id=2,
        ),
        storage="BF16",
    ),
    "llama-biased": Variant(
        config(
            "llama",
            attention_bias=True,
            mlp_bias=True,
            rms_norm_eps=1e-3,
            rope_parameters={"rope_type": "linear", "factor": 2.5, "rope_theta": 500.0},
        )
    ),
    # Sums longer than one block of the matmul.
    "llama-wide": Variant(
        config("llama", vocab_size=523, hidden_size=276, intermediate_size=291, num_hidden_layers=1)
    ),
    "mistral": Variant(config("mistral", head_dim=10, sliding_window=5), storage="F16"),
    "mistral-long": Variant(
        config("mistral", sliding_window=70, num_attention_heads=2, num_key_value_heads=1),
        lengths=((150, 170, 3),),
    ),
    "qwen2": Variant(
        config(
            "qwen2",
            **WINDOW,
            max_window_layers=1,
            tie_word_embeddings=True,
            rope_theta=500.0,
            rope_scaling={"type": "yarn", **YARN},
        )
    ),
    "qwen3": Variant(
        config(
            "qwen3",
            **WINDOW,
            head_dim=14,
            layer_types=["sliding_attention", "full_attention"],
            rope_parameters={
                "rope_type": "yarn",
                "rope_theta": 500.0,
                **YARN,
                "beta_fast": 16,
                "beta_slow": 2,
                "mscale": 1.5,
                "mscale_all_dim": 0.7,
                "truncate": False,
            },
        )
    ),
}
