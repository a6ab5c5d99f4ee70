"""Each field of transformers' config classes is implemented, or else refused by name.

A field is given another value, and then left out. Whenever the engine takes the config, it must
score as transformers does with it.
"""

import copy
import dataclasses
import json

import numpy as np
import pytest
import torch
from reference import Reference, stored_tensors
from tiny_models.adapters import flat_scores
from tiny_models.draws import random_groups, to_scale, uniform
from tiny_models.files import write_safetensors
from tiny_models.variant import YARN, Variant
from tiny_models.variants import VARIANTS
from transformers import AutoConfig, PreTrainedConfig

from zerodrift import InputError, _engine

# For each family a variant, in which every layer that it can have occurs.
BASES = {
    "qwen3_5_text": VARIANTS["qwen3_5_text-long"].config,
    "qwen3_5_moe_text": VARIANTS["qwen3_5_moe_text"].config
    | {"full_attention_interval": 2, "head_dim": 18},
    "qwen3_next": VARIANTS["qwen3_next"].config,
    "gpt_oss": VARIANTS["gpt_oss"].config,
    "glm4_moe": VARIANTS["glm4_moe-fused"].config | {"first_k_dense_replace": 1},
    "deepseek_v3": VARIANTS["deepseek_v3"].config | {"num_hidden_layers": 2},
    "glm4_moe_lite": VARIANTS["deepseek_v3"].config | {"model_type": "glm4_moe_lite"},
    "gemma3_text": VARIANTS["gemma3_text"].config,
}
# Keys that the classes read without declaring them.
UNDECLARED = {
    "rope_theta": 77.0,
    "full_attention_interval": 1,
    "sliding_window_pattern": 3,
    "rope_local_base_freq": 77.0,
    "partial_rotary_factor": 1.0,
}
# Where the opposite of a flag, or twice a number, will not do.
OTHER_VALUES = {
    "hidden_act": "relu",
    "hidden_activation": "relu",
    "attention_dropout": 0.1,
    "rms_norm_eps": 0.01,
    "bos_token_id": 3,
    "pad_token_id": 3,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 1,
    "linear_conv_kernel_dim": 1,
    "n_group": 2,
    "topk_group": 1,
    "mlp_only_layers": [0],
    "swiglu_limit": 0.5,
    "attn_logit_softcapping": 0.5,
}
REFUSED = {
    "qwen3_5_text": {"hidden_act", "linear_conv_kernel_dim"},
    # A quarter of twice their head_dim is odd.
    "qwen3_5_moe_text": {"hidden_act", "linear_conv_kernel_dim", "head_dim"},
    "qwen3_next": {"hidden_act", "linear_conv_kernel_dim", "head_dim"},
    "gpt_oss": {"hidden_act"},
    "glm4_moe": {"hidden_act"},
    "deepseek_v3": {"hidden_act", "num_key_value_heads"},
    "glm4_moe_lite": {"hidden_act", "num_key_value_heads"},
    "gemma3_text": {"hidden_activation", "use_bidirectional_attention", "attn_logit_softcapping"},
}
# With its default for these, transformers cannot run the tiny model.
NO_DEFAULT = {
    "deepseek_v3": {"num_key_value_heads"},
    "glm4_moe_lite": {"num_key_value_heads"},
    "gemma3_text": {"num_attention_heads"},
}


def declared_fields(config):
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    settings = AutoConfig.for_model(**copy.deepcopy(config))
    names = [field.name for field in dataclasses.fields(settings) if field.name not in inherited]
    return {name: getattr(settings, name) for name in names}


def with_other_value(config, name, value):
    if name in OTHER_VALUES:
        change = {name: OTHER_VALUES[name]}
    elif name.endswith("layer_types"):
        change = {name: value[1:] + value[:1]}
    elif name == "rope_parameters":
        rope = {"rope_type": "yarn", "rope_theta": 77.0, **YARN, "mscale_all_dim": 0.4}
        by_layer = {kind: rope for kind in value if kind.endswith("_attention")}
        change = {name: by_layer or rope, "rope_scaling": None}
    else:
        change = {name: not value if isinstance(value, bool) else 2 * value}
    # Sizes that transformers needs to change together.
    if name == "num_attention_heads":
        change |= {key: 2 * config[key] for key in ("hidden_size", "num_key_value_heads")}
    elif name == "linear_num_key_heads":
        change["linear_num_value_heads"] = 2 * config["linear_num_value_heads"]
    elif name == "n_group":
        change |= {"n_routed_experts": 8, "topk_group": 1}
    return config | change


def refusal(config, folder):
    """The engine's reason, if it does not take the config."""
    (folder / "config.json").write_text(json.dumps(config))
    try:
        _engine.plan(str(folder), {}, 8)
    except InputError as error:
        return str(error).replace(str(folder), "")
    return None


def assert_scores_as_transformers(config, folder, case):
    reference, weights = Reference(config, "float32"), {}
    reference.model.eval()
    for name, tensor in stored_tensors(reference.model).items():
        values = to_scale(config["model_type"], name, uniform(name, *tensor.shape))
        tensor.detach().copy_(torch.tensor(values))
        weights[name] = tensor.detach().numpy()
    write_safetensors(folder / "model.safetensors", weights, "F32")
    groups = random_groups(Variant({"vocab_size": 53}, lengths=((2, 21),)), 0)
    expected = reference.logprobs(groups)
    np.testing.assert_allclose(flat_scores(folder, groups), expected, atol=1e-4, err_msg=case)


@pytest.mark.parametrize("family", BASES)
def test_another_value_of_a_field_is_implemented_or_refused_by_name(family, tmp_path):
    base = BASES[family]
    fields = declared_fields(base)
    cases = {name: with_other_value(base, name, value) for name, value in fields.items()}
    cases |= {name: base | {name: value} for name, value in UNDECLARED.items() if name in base}
    refused = set()
    for name, config in cases.items():
        if reason := refusal(config, tmp_path):
            assert name in reason
            refused.add(name)
        else:
            assert_scores_as_transformers(config, tmp_path, name)
    assert refused == REFUSED[family]


@pytest.mark.parametrize("family", BASES)
def test_a_field_that_is_left_out_has_transformers_default_or_is_asked_for(family, tmp_path):
    base = BASES[family]
    for name in base.keys() - {"model_type", *NO_DEFAULT.get(family, ())}:
        config = {key: value for key, value in base.items() if key != name}
        if reason := refusal(config, tmp_path):
            assert name in reason
        else:
            assert_scores_as_transformers(config, tmp_path, name)
