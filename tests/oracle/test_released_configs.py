"""The engine reads released configs, and counts their parameters as transformers does.

released_configs/ holds each model's config.json, down to the keys that we have no use for.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from tiny_models.tensors import text_config
from transformers import AutoConfig, AutoModelForCausalLM

from zerodrift import _engine

CONFIGS = sorted(Path(__file__).with_name("released_configs").glob("*.json"))


def text_parameters(config):
    # Kimi K2 names DeepSeek-V3's class, under a model type that transformers does not know.
    if config["model_type"] == "kimi_k2":
        config = config | {"model_type": "deepseek_v3"}
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**text_config(config)))
    return model.num_parameters()


@pytest.mark.parametrize("file", CONFIGS, ids=lambda file: file.stem)
def test_the_plan_counts_the_parameters_of_transformers_text_model(file, tmp_path):
    shutil.copy(file, tmp_path / "config.json")
    plan = _engine.plan(str(tmp_path), {}, 128)
    assert plan["parameters"] == text_parameters(json.loads(file.read_text()))
