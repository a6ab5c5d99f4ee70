"""The families with DeepSeek's router: sigmoid scores, a bias for the choice, and groups."""

from .variant import LONG, YARN, Variant, config

EXPERTS = {"n_routed_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 11}
GROUPS = EXPERTS | {"n_routed_experts": 9, "n_group": 3, "topk_group": 2}
# Keys are 7 + 6 wide.
LATENT = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 17,
    "kv_lora_rank": 11,
    "qk_nope_head_dim": 7,
    "qk_rope_head_dim": 6,
}

DEEPSEEK_VARIANTS = {
    "glm4_moe": Variant(
        config("glm4_moe", **EXPERTS, head_dim=12, attention_bias=True, rope_theta=500.0),
        storage="BF16",
        shards=2,
    ),
    "glm4_moe-fused": Variant(
        config(
            "glm4_moe",
            **GROUPS,
            first_k_dense_replace=0,
            n_shared_experts=2,
            norm_topk_prob=False,
            routed_scaling_factor=1.7,
            use_qk_norm=True,
            head_dim=14,
            partial_rotary_factor=0.3,
            tie_word_embeddings=True,
        ),
        fused=True,
    ),
    "deepseek_v3": Variant(
        config(
            "deepseek_v3",
            **GROUPS,
            **LATENT,
            v_head_dim=9,
            num_hidden_layers=3,
            first_k_dense_replace=1,
            scoring_func="sigmoid",
            topk_method="noaux_tc",
            rope_theta=500.0,
            rope_scaling={"type": "yarn", **YARN, "mscale": 1.5, "mscale_all_dim": 0.7},
        ),
        storage="BF16",
    ),
    "deepseek_v3-long": Variant(
        config(
            "deepseek_v3",
            **EXPERTS,
            **LATENT | {"q_lora_rank": None},
            v_head_dim=19,
            first_k_dense_replace=1,
            n_group=1,
            topk_group=1,
            n_shared_experts=3,
            norm_topk_prob=False,
            routed_scaling_factor=0.6,
            rope_interleave=False,
            attention_bias=True,
        ),
        fused=True,
        lengths=LONG,
    ),
    # The norms of the two latents keep their own epsilon.
    "glm4_moe_lite": Variant(
        config(
            "glm4_moe_lite",
            **EXPERTS,
            **LATENT,
            v_head_dim=13,
            mlp_layer_types=["sparse", "dense"],
            attention_bias=True,
            rms_norm_eps=1e-3,
            rope_parameters={"rope_type": "default", "rope_theta": 500.0},
        )
    ),
}
