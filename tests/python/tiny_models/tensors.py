"""The names and shapes of a model's tensors, and the fused layout in which results are compared."""

import re

import numpy as np

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
MIXTRAL_PROJECTIONS = ("w1", "w3", "w2")
FUSED_NAMES = {
    "block_sparse_moe.gate.": "mlp.gate.",
    "router.layer.": "router.",
    "input_linear.weight": "experts.gate_up_proj",
    "output_linear.weight": "experts.down_proj",
}
HYBRIDS = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
# What a wrapper's files have in the place of "model." and of "lm_head.".
PREFIXES = {
    "qwen3_5": ("model.language_model.", "lm_head."),
    "qwen3_5_moe": ("model.language_model.", "lm_head."),
    "gemma3": ("language_model.model.", "language_model.lm_head."),
}
TEXT_PREFIXES = ("model.", "lm_head.")


def text_config(config):
    return config.get("text_config", config)


def expert_count(config):
    keys = ("num_experts", "num_local_experts", "n_routed_experts")
    return max(text_config(config).get(key, 0) for key in keys)


def under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def linear(name, rows, columns, bias=False):
    return {f"{name}.weight": (rows, columns)} | ({f"{name}.bias": (rows,)} if bias else {})


def feed_forward(name, hidden, width, bias=False, projections=PROJECTIONS):
    gate, up, down = (f"{name}.{projection}" for projection in projections)
    inward = linear(gate, width, hidden, bias) | linear(up, width, hidden, bias)
    return inward | linear(down, hidden, width, bias)


def gated_norm(name, hidden):
    return linear(f"{name}.down_proj", 128, hidden) | linear(f"{name}.up_proj", hidden, 128)


def attention(config):
    kind, hidden, heads = config["model_type"], config["hidden_size"], config["num_attention_heads"]
    head = config.get("head_dim") or hidden // heads
    queries, keys = heads * head, (config["num_key_value_heads"] or heads) * head
    output_bias = config.get("attention_bias", kind == "gpt_oss")
    bias = config.get("qkv_bias", True) if kind.startswith("qwen2") else output_bias
    shapes = linear("o_proj", hidden, queries, output_bias and kind != "glm4_moe")
    gates = queries if kind in HYBRIDS else 0
    for name, rows in (("q_proj", queries + gates), ("k_proj", keys), ("v_proj", keys)):
        shapes |= linear(name, rows, hidden, bias)
    if kind.startswith(("qwen3", "gemma3")) or config.get("use_qk_norm"):
        shapes |= {"q_norm.weight": (head,), "k_norm.weight": (head,)}
    elif kind == "olmoe":
        shapes |= {"q_norm.weight": (queries,), "k_norm.weight": (keys,)}
    elif kind == "grug_moe":
        shapes |= linear("attn_gate", heads, hidden)
    elif kind == "gpt_oss":
        shapes["sinks"] = (heads,)
    return shapes


def latent_attention(config):
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotary, value = (config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v"))
    latent, bias = config["kv_lora_rank"], config.get("attention_bias")
    shapes = linear("kv_a_proj_with_mqa", latent + rotary, hidden, bias)
    shapes["kv_a_layernorm.weight"] = (latent,)
    shapes |= linear("kv_b_proj", heads * (plain + value), latent)
    shapes |= linear("o_proj", hidden, heads * value, bias)
    if (rank := config["q_lora_rank"]) is None:
        return shapes | linear("q_proj", heads * (plain + rotary), hidden)
    shapes |= linear("q_a_proj", rank, hidden, bias) | {"q_a_layernorm.weight": (rank,)}
    return shapes | linear("q_b_proj", heads * (plain + rotary), rank)


def gated_delta_net(config):
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    inputs = {"qkv": channels, "z": values, "b": heads, "a": heads}
    if config["model_type"] == "qwen3_next":
        inputs = {"qkvz": channels + values, "ba": 2 * heads}
    return {
        **{f"in_proj_{name}.weight": (rows, hidden) for name, rows in inputs.items()},
        "conv1d.weight": (channels, 1, config.get("linear_conv_kernel_dim", 4)),
        "A_log": (heads,),
        "dt_bias": (heads,),
        "norm.weight": (config["linear_value_head_dim"],),
        "out_proj.weight": (hidden, values),
    }


def is_recurrent(config, layer):
    if "layer_types" in config:
        return config["layer_types"][layer] == "linear_attention"
    interval = config.get("full_attention_interval", 4)
    return config["model_type"] in HYBRIDS and (layer + 1) % interval != 0


def mixer(config, layer):
    if is_recurrent(config, layer):
        return under("linear_attn", gated_delta_net(config))
    return under("self_attn", (latent_attention if "kv_lora_rank" in config else attention)(config))


def is_sparse(config, layer):
    if "mlp_layer_types" in config:
        return config["mlp_layer_types"][layer] == "sparse"
    if "n_routed_experts" in config:
        return layer >= config.get("first_k_dense_replace", 1)
    skipped = (layer + 1) % config.get("decoder_sparse_step", 1) != 0
    return expert_count(config) and not skipped and layer not in config.get("mlp_only_layers", [])


def mlp(config, layer):
    kind, hidden, experts = config["model_type"], config["hidden_size"], expert_count(config)
    if not is_sparse(config, layer):
        return feed_forward("mlp", hidden, config["intermediate_size"], config.get("mlp_bias"))
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    if kind == "granitemoe":
        return {
            "block_sparse_moe.router.layer.weight": (experts, hidden),
            "block_sparse_moe.input_linear.weight": (experts, 2 * width, hidden),
            "block_sparse_moe.output_linear.weight": (experts, hidden, width),
        }
    if kind == "gpt_oss":
        return linear("mlp.router", experts, hidden, bias=True) | {
            "mlp.experts.gate_up_proj": (experts, hidden, 2 * width),
            "mlp.experts.gate_up_proj_bias": (experts, 2 * width),
            "mlp.experts.down_proj": (experts, width, hidden),
            "mlp.experts.down_proj_bias": (experts, hidden),
        }
    block, names = "mlp", PROJECTIONS
    if kind == "mixtral":
        block, names = "block_sparse_moe", MIXTRAL_PROJECTIONS
    shapes = {}
    for expert in range(experts):
        shapes |= feed_forward(f"{block}.experts.{expert}", hidden, width, projections=names)
    shared = config.get("shared_expert_intermediate_size")
    if kind == "grug_moe":
        shapes |= feed_forward("shared_expert", hidden, shared)
        return shapes | linear("mlp.router", experts, hidden, bias=True)
    if "n_routed_experts" in config:
        shared = width * config.get("n_shared_experts", 1)
        shapes |= feed_forward("mlp.shared_experts", hidden, shared)
        shapes["mlp.gate.e_score_correction_bias"] = (experts,)
    elif shared:
        shapes |= feed_forward("mlp.shared_expert", hidden, shared)
        shapes |= linear("mlp.shared_expert_gate", 1, hidden)
    return shapes | linear(f"{block}.gate", experts, hidden)


def tensor_shapes(config):
    """Of a text model, as released checkpoints have them but with the experts one by one."""
    gemma = config["model_type"] == "gemma3_text"
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    shapes = linear("model.embed_tokens", vocabulary, hidden) | {"model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings", gemma):
        shapes |= linear("lm_head", vocabulary, hidden)
    norms = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if gemma:
        norms |= {f"{place}_feedforward_layernorm.weight": (hidden,) for place in ("pre", "post")}
    if config["model_type"] == "grug_moe":
        shapes["model.embed_norm.weight"] = (hidden,)
        shapes |= gated_norm("model.embed_gated_norm", hidden)
        shapes |= gated_norm("model.final_gated_norm", hidden)
        norms |= gated_norm("attn_gated_norm", hidden) | gated_norm("mlp_gated_norm", hidden)
    for layer in range(config["num_hidden_layers"]):
        shapes |= under(f"model.layers.{layer}", norms | mixer(config, layer) | mlp(config, layer))
    return shapes


def with_prefixes(tensors, old, new):
    def renamed(name):
        for before, after in zip(old, new, strict=True):
            if name.startswith(before):
                return after + name.removeprefix(before)
        return name

    return {renamed(name): values for name, values in tensors.items()}


def wrap(config, tensors):
    """A text model's tensors, under the names that they have in the files of `config`."""
    return with_prefixes(tensors, TEXT_PREFIXES, PREFIXES.get(config["model_type"], TEXT_PREFIXES))


def unwrap(config, tensors):
    return with_prefixes(tensors, PREFIXES.get(config["model_type"], TEXT_PREFIXES), TEXT_PREFIXES)


def fuse(config, tensors):
    """Tensors of any layout, as transformers' text model (or Marin's) holds them in memory."""
    fused, slices = {}, {}
    for name, values in unwrap(config, tensors).items():
        if match := re.fullmatch(r"(.*)\.\w+\.experts\.(\d+)\.(\w+)\.weight", name):
            layer, expert, projection = match.groups()
            slices.setdefault(layer, {}).setdefault(projection, {})[int(expert)] = values
            continue
        for released, current in FUSED_NAMES.items():
            name = name.replace(released, current)
        fused[name] = values
    for layer, found in slices.items():
        names = PROJECTIONS if PROJECTIONS[0] in found else MIXTRAL_PROJECTIONS
        gate, up, down = (np.stack([found[n][e] for e in sorted(found[n])]) for n in names)
        if config["model_type"] == "grug_moe":
            stacks = {"gate_proj.weight": gate, "up_proj.weight": up, "down_proj.weight": down}
        else:
            stacks = {"gate_up_proj": np.concatenate([gate, up], axis=1), "down_proj": down}
        fused |= {f"{layer}.mlp.experts.{name}": values for name, values in stacks.items()}
    return fused
