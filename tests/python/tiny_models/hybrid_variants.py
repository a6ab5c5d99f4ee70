"""The families that mix recurrent layers (the gated delta rule) with attention."""

from .variant import LONG, MOST_EXPERTS, QWEN_EXPERTS, YARN, Variant, config, wrapped

LINEAR, FULL = "linear_attention", "full_attention"
EXPERTS = QWEN_EXPERTS | {"shared_expert_intermediate_size": 17}
MROPE = {
    "rope_type": "default",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.25,
    "mrope_interleaved": True,
    "mrope_section": [1, 1, 0],
}


def recurrent(*, keys, values):
    """Each is a number of heads and their width."""
    return {
        "linear_num_key_heads": keys[0],
        "linear_key_head_dim": keys[1],
        "linear_num_value_heads": values[0],
        "linear_value_head_dim": values[1],
    }


HYBRID_VARIANTS = {
    # A quarter of 18 rounds down to 4.
    "qwen3_5": Variant(
        wrapped(
            "qwen3_5_text",
            **recurrent(keys=(3, 37), values=(3, 13)),
            num_hidden_layers=4,
            head_dim=18,
            rope_parameters=MROPE,
            tie_word_embeddings=True,
        ),
        storage="BF16",
        shards=2,
    ),
    "qwen3_5_text-long": Variant(
        config(
            "qwen3_5_text",
            **recurrent(keys=(1, 19), values=(3, 37)),
            linear_conv_kernel_dim=2,
            full_attention_interval=2,
            head_dim=20,
            partial_rotary_factor=0.5,
            attention_bias=True,
            rms_norm_eps=1e-3,
            rope_parameters={"rope_type": "yarn", "rope_theta": 500.0, **YARN},
        ),
        lengths=LONG,
    ),
    "qwen3_5_moe": Variant(
        wrapped(
            "qwen3_5_moe_text",
            **EXPERTS | MOST_EXPERTS,
            **recurrent(keys=(2, 35), values=(4, 19)),
            layer_types=[FULL, LINEAR],
            head_dim=18,
            rope_parameters=MROPE,
        ),
        fused=True,
        lengths=LONG,
    ),
    # No layer attends.
    "qwen3_5_moe_text": Variant(
        config(
            "qwen3_5_moe_text",
            **EXPERTS,
            **recurrent(keys=(2, 41), values=(4, 11)),
            linear_conv_kernel_dim=5,
        )
    ),
    "qwen3_next": Variant(
        config(
            "qwen3_next",
            **EXPERTS,
            **recurrent(keys=(2, 39), values=(6, 15)),
            num_hidden_layers=3,
            full_attention_interval=3,
            mlp_only_layers=[1],
            head_dim=18,
            rope_theta=500.0,
        ),
        storage="BF16",
    ),
    "qwen3_next-fused": Variant(
        config(
            "qwen3_next",
            **EXPERTS,
            **recurrent(keys=(3, 33), values=(3, 43)),
            linear_conv_kernel_dim=3,
            layer_types=[LINEAR, FULL],
            decoder_sparse_step=2,
            norm_topk_prob=False,
            head_dim=10,
            partial_rotary_factor=1.0,
            tie_word_embeddings=True,
        ),
        fused=True,
    ),
}
