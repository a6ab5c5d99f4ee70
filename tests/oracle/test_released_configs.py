"""The engine reads released configs, and counts their parameters as transformers does.

released_configs/ restates each model's config.json, with the keys that we have no use for. The
files are not copies of the hub's, so the published totals below tie their shapes to the releases.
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
# Of the text model, without vision and multi-token prediction.
PUBLISHED = {
    "Qwen3.5-0.8B": 752_393_024,
    "Qwen3.5-35B-A3B": 34_660_610_688,
    "gpt-oss-20b": 20_914_757_184,
    "GLM-4.5-Air": 106_852_245_504,
    "DeepSeek-V3": 671_026_404_352,
}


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


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_config_has_the_published_number_of_parameters(name):
    (file,) = (file for file in CONFIGS if file.stem == name)
    assert text_parameters(json.loads(file.read_text())) == PUBLISHED[name]
