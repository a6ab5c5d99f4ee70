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


def expert_count(config):
    return config.get("num_experts", config.get("num_local_experts", 0))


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
    output_bias = config.get("attention_bias", False)
    bias = config.get("qkv_bias", True) if kind.startswith("qwen2") else output_bias
    shapes = linear("o_proj", hidden, queries, output_bias)
    for name, rows in (("q_proj", queries), ("k_proj", keys), ("v_proj", keys)):
        shapes |= linear(name, rows, hidden, bias)
    if kind.startswith("qwen3"):
        shapes |= {"q_norm.weight": (head,), "k_norm.weight": (head,)}
    elif kind == "olmoe":
        shapes |= {"q_norm.weight": (queries,), "k_norm.weight": (keys,)}
    elif kind == "grug_moe":
        shapes |= linear("attn_gate", heads, hidden)
    return {f"self_attn.{name}": shape for name, shape in shapes.items()}


def mlp(config, layer):
    kind, hidden, experts = config["model_type"], config["hidden_size"], expert_count(config)
    skipped = (layer + 1) % config.get("decoder_sparse_step", 1) != 0
    if not experts or skipped or layer in config.get("mlp_only_layers", []):
        return feed_forward("mlp", hidden, config["intermediate_size"], config.get("mlp_bias"))
    width = config.get("moe_intermediate_size") or config["intermediate_size"]
    if kind == "granitemoe":
        return {
            "block_sparse_moe.router.layer.weight": (experts, hidden),
            "block_sparse_moe.input_linear.weight": (experts, 2 * width, hidden),
            "block_sparse_moe.output_linear.weight": (experts, hidden, width),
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
    if kind == "qwen2_moe":
        shapes |= feed_forward("mlp.shared_expert", hidden, shared)
        shapes |= linear("mlp.shared_expert_gate", 1, hidden)
    return shapes | linear(f"{block}.gate", experts, hidden)


def tensor_shapes(config):
    """As released checkpoints have them, and with Snowball's experts one by one."""
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    shapes = linear("model.embed_tokens", vocabulary, hidden) | {"model.norm.weight": (hidden,)}
    if not config.get("tie_word_embeddings"):
        shapes |= linear("lm_head", vocabulary, hidden)
    norms = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    if config["model_type"] == "grug_moe":
        shapes["model.embed_norm.weight"] = (hidden,)
        shapes |= gated_norm("model.embed_gated_norm", hidden)
        shapes |= gated_norm("model.final_gated_norm", hidden)
        norms |= gated_norm("attn_gated_norm", hidden) | gated_norm("mlp_gated_norm", hidden)
    for layer in range(config["num_hidden_layers"]):
        block = norms | attention(config) | mlp(config, layer)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    return shapes


def fuse(config, tensors):
    """Tensors of any layout, in the one that transformers (for Snowball, Marin) holds in memory."""
    fused, slices = {}, {}
    for name, values in tensors.items():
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
