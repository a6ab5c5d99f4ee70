"""examples/marin_recipe.yaml, used as a user uses it."""

import json
from pathlib import Path

import numpy as np
from runs import VARIETY
from safetensors.numpy import load_file
from tiny_models.draws import random_weights
from tiny_models.files import write_model
from tiny_models.updates import MARIN_OPTIONS, is_frozen
from tiny_models.variants import VARIANTS

from zerodrift import GRPOConfig, toy
from zerodrift.data.yaml_file import read_yaml

RECIPE = Path(__file__).resolve().parents[2] / "examples" / "marin_recipe.yaml"
SIZES = {
    "prompts_per_step": 256,
    "num_generations": 16,
    "max_prompt_length": 1664,
    "max_completion_length": 6528,
    "pack_tokens": 32768,
}
ALGORITHM = {
    **MARIN_OPTIONS,
    "scale_rewards": "group",
    "advantage_epsilon": 1e-6,
    "reward_weights": [2],
    "epsilon": 0.2,
    "beta": 0,
    "router_aux_loss_coef": 0,
    "lr_scheduler_type": "constant",
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "dtype": "bfloat16",
}


def test_the_file_holds_marins_values():
    options = read_yaml(RECIPE)
    assert options.pop("reward_funcs") == ["numeric"]
    assert options == SIZES | ALGORITHM
    assert GRPOConfig(**options).to_dict().items() >= options.items()


def test_it_trains_all_of_a_snowball_but_the_router_bias(cli, dataset_file, tmp_path):
    model, run = tmp_path / "snowball", tmp_path / "run"
    before = random_weights(VARIANTS["grug_moe"], seed=0)
    toy.write_model(model)  # For its tokenizer.
    write_model(model, VARIANTS["grug_moe"], before)
    sizes = {"prompts_per_step": 2, "num_generations": 4, "max_prompt_length": 8}
    sizes |= {"max_completion_length": 6, "max_steps": 2}

    (result,) = cli(
        "train",
        config=RECIPE,
        model=model,
        dataset=dataset_file,
        reward_funcs=VARIETY,
        output_dir=run,
        threads=1,
        **sizes,
    ).records()

    assert result["step"] == 2
    options = json.loads((run / "run.json").read_text())["options"]
    assert options.items() >= (ALGORITHM | sizes).items()
    after = load_file(run / "final" / "model.safetensors")
    unchanged = {name for name in before if np.array_equal(before[name], after[name])}
    frozen = {name for name in before if is_frozen(VARIANTS["grug_moe"].config, name)}
    assert unchanged == frozen != set()
