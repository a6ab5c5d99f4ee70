"""Every architecture, in the forms that released checkpoints take.

Sizes are multiples of no vector width, windows are shorter than the sequences, and a key that
a config leaves out tests its default.
"""

from .deepseek_variants import DEEPSEEK_VARIANTS
from .hybrid_variants import HYBRID_VARIANTS
from .variant import LOCAL_EXPERTS, LONG, MOST_EXPERTS, QWEN_EXPERTS, YARN, Variant, config, wrapped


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


WINDOW = {"use_sliding_window": True, "sliding_window": 5}
# With heads of 10, these put frequencies in the kept, the blended and the scaled band.
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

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
    **HYBRID_VARIANTS,
    # The limit clamps a fifth of the gates, and two fifths of the linear terms.
    "gpt_oss": Variant(
        config(
            "gpt_oss",
            **LOCAL_EXPERTS | MOST_EXPERTS,
            head_dim=10,
            sliding_window=5,
            swiglu_limit=0.9,
            rope_theta=500.0,
            rope_scaling={"rope_type": "yarn", **YARN, "truncate": False},
        ),
        storage="BF16",
        shards=2,
    ),
    # Its default RoPE is YaRN.
    "gpt_oss-long": Variant(
        config(
            "gpt_oss",
            **LOCAL_EXPERTS | MOST_EXPERTS,
            head_dim=14,
            layer_types=["full_attention", "sliding_attention"],
            sliding_window=37,
            swiglu_alpha=1.3,
            attention_bias=False,
        ),
        lengths=LONG,
    ),
    **DEEPSEEK_VARIANTS,
    "gemma3_text": Variant(
        config(
            "gemma3_text",
            hidden_size=42,  # Its root, which scales the embedding, rounds.
            num_hidden_layers=3,
            head_dim=10,
            query_pre_attn_scalar=7,
            sliding_window=5,
            sliding_window_pattern=2,
            rope_theta=500.0,
            rope_local_base_freq=30.0,
            rope_scaling={"rope_type": "linear", "factor": 2.5},
            final_logit_softcapping=1.7,
        )
    ),
    "gemma3": Variant(
        wrapped(
            "gemma3_text",
            head_dim=14,
            attention_bias=True,
            layer_types=["full_attention", "sliding_attention"],
            sliding_window=37,
            rope_parameters={
                "full_attention": {"rope_type": "yarn", "rope_theta": 500.0, **YARN},
                "sliding_attention": {"rope_type": "default", "rope_theta": 30.0},
            },
        ),
        storage="BF16",
        lengths=LONG,
    ),
}
