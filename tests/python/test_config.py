"""GRPOConfig: our options, TRL's spellings of them, and what is refused."""

import copy
import enum
import json
import pickle
from pathlib import Path

import generate_options
import numpy as np
import pytest

from zerodrift import GRPOConfig, InputError, _engine
from zerodrift.options import all_options, resolve


class Scheduler(str, enum.Enum):
    COSINE = "cosine"


@pytest.mark.parametrize(("path", "text"), generate_options.files().items(), ids=["page", "stub"])
def test_generated_files_are_current(path, text):
    assert path.read_text() == text, "run tools/generate_options.py"


def test_every_engine_option_is_a_field_with_the_engines_default():
    config = GRPOConfig()
    for spec in _engine.option_schema():
        assert getattr(config, spec["name"]) == spec["default"]
        assert all_options()[spec["name"]].engine


def test_every_option_accepts_its_own_default():
    defaults = {name: option.default for name, option in all_options().items()}
    one_pass = GRPOConfig(rollout_interval=1)  # which is what num_iterations=1 spells out
    assert GRPOConfig(**defaults).to_dict() == one_pass.to_dict()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 6},
            {"prompts_per_step": 3, "rollout_slices": 1},
        ),
        ({"num_generations": 2}, {"prompts_per_step": 4}),
        ({"num_generations": 16}, {"prompts_per_step": 1}),
        ({"num_generations": 2, "prompts_per_step": 7}, {"prompts_per_step": 7}),
        (
            {"gradient_accumulation_steps": 2, "steps_per_generation": 6, "num_iterations": 2},
            {"prompts_per_step": 2, "rollout_slices": 3, "rollout_interval": 6},
        ),
        ({"prompts_per_step": 2, "generation_batch_size": 64}, {"rollout_slices": 4}),
        ({"bf16": True}, {"dtype": "bfloat16"}),
        ({"bf16": False}, {"dtype": "float32"}),
        ({"model_init_kwargs": {"torch_dtype": "torch.bfloat16"}}, {"dtype": "bfloat16"}),
        ({"model_init_kwargs": {"dtype": "float32"}, "bf16": True}, {"dtype": "bfloat16"}),
        ({"use_cpu": True}, {"device": "cpu"}),
        ({"warmup_ratio": 0.1, "warmup_steps": 0}, {"warmup_steps": 0.1}),
        ({"scale_rewards": False}, {"scale_rewards": "none"}),
        ({"scale_rewards": True}, {"scale_rewards": "group"}),
        ({"top_k": None, "reward_weights": None}, {"top_k": 0, "reward_weights": []}),
        ({"activation_checkpointing": True}, {"gradient_checkpointing": True}),
        ({"loss_type": "cispo"}, {"epsilon_high": 5.0}),
        ({"lr_scheduler_type": Scheduler.COSINE}, {"lr_scheduler_type": "cosine"}),
        ({"max_steps": np.int64(3), "seed": 1e3}, {"max_steps": 3, "seed": 1000}),
        ({"reward_weights": np.array([1, 2])}, {"reward_weights": [1.0, 2.0]}),
        ({"output_dir": Path("a/b")}, {"output_dir": "a/b"}),
        ({"eval_steps": 5}, {"eval_strategy": "steps"}),
    ],
)
def test_trl_spellings_are_translated(theirs, ours):
    in_force = GRPOConfig(**theirs).to_dict()
    assert {name: in_force[name] for name in ours} == ours


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learning_rat": 1}, "unknown option learning_rat. Did you mean learning_rate?"),
        ({"loss_type": "ppo"}, "one of dapo, grpo"),
        ({"fp16": True}, "fp16=True is not supported. Use dtype bfloat16"),
        ({"repetition_penalty": 1.1}, "repetition_penalty=1.1 is not supported"),
        ({"vllm_structured_outputs_regex": "a+"}, "vllm_structured_outputs_regex"),
        ({"optim": "galore_adamw"}, "optim='galore_adamw' is not supported"),
        ({"optim": "adafactor"}, "optim='adafactor' is not supported"),
        ({"model_init_kwargs": {"load_in_8bit": True}}, "as its files define it"),
        ({"model_init_kwargs": {"dtype": "float16"}}, "float32 or bfloat16"),
        ({"per_device_train_batch_size": 3}, "multiple of num_generations (8)"),
        ({"per_device_train_batch_size": 16, "prompts_per_step": 5}, "prompts_per_step is 5"),
        ({"lr_scheduler_kwargs": {"power": 2}}, "power, but the linear schedule takes none"),
        ({"lr_scheduler_type": "cosine_with_min_lr"}, "min_lr or min_lr_rate in lr_scheduler_kw"),
        ({"steps_per_generation": 2, "generation_batch_size": 16}, "not both"),
        ({"bf16": True, "dtype": "float32"}, "bf16 means 'bfloat16'"),
        ({"data_seed": 1}, "data_seed"),
        ({"max_steps": "3"}, "max_steps must be an integer, not '3'"),
        ({"max_steps": 2.5}, "max_steps must be an integer"),
        ({"max_steps": True}, "max_steps must be an integer"),
        ({"learning_rate": float("nan")}, "learning_rate must be a finite number"),
        ({"top_p": 1.5}, "top_p"),
        ({"max_memory": "lots"}, "max_memory"),
        ({"logging_steps": 2.5}, "logging_steps must be whole"),
        ({"report_to": "mlflow"}, "report_to must be one of tensorboard, wandb"),
    ],
)
def test_a_bad_option_is_refused_by_name(options, message):
    with pytest.raises(InputError) as refusal:
        GRPOConfig(**options)
    assert message in str(refusal.value)


def test_options_that_tune_trls_engine_share_one_notice_and_reach_no_further():
    tuning = {"use_vllm": True, "vllm_mode": "server", "dataloader_num_workers": 4}
    config = GRPOConfig(**tuning, model_init_kwargs={"attn_implementation": "sdpa"})
    settings = resolve(vars(config))
    (notice,) = settings.notices
    assert all(name in notice for name in [*tuning, "attn_implementation"])
    assert settings.engine_options() == resolve({}).engine_options()


@pytest.mark.parametrize("optim", ["adamw_8bit", "adamw_torch_8bit", "paged_adamw_32bit"])
def test_every_adamw_runs_as_the_plain_one_with_a_notice(optim):
    settings = resolve(vars(GRPOConfig(optim=optim)))
    assert settings.notices == [f"optim={optim!r} runs as plain AdamW, with FP32 moments"]
    assert settings.engine_options() == resolve({}).engine_options()


@pytest.mark.parametrize(
    ("micro_batch", "accumulation", "sampled", "shape", "rounded"),
    [
        (4, 1, {"steps_per_generation": 4}, (1, 2), ["from 4 completions to 8"]),
        (3, 4, {"generation_batch_size": 48}, (2, 3), ["from 12 completions to 16"]),
        (8, 2, {"steps_per_generation": 3}, (2, 2), ["from 24 completions to 32"]),
        (8, 4, {"steps_per_generation": 1}, (4, 1), ["from 8 completions to 32"]),
        (6, 2, {"steps_per_generation": 4}, (2, 2), ["12 completions to 16", "24 completions to"]),
    ],
)
def test_a_batch_that_splits_a_group_or_an_update_is_rounded_up_with_a_notice(
    micro_batch, accumulation, sampled, shape, rounded
):
    given = {
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": accumulation,
    }
    settings = resolve(vars(GRPOConfig(**given, **sampled)))
    assert (settings["prompts_per_step"], settings["rollout_slices"]) == shape
    assert all(part in text for part, text in zip(rounded, settings.notices, strict=True))


def test_an_objectives_option_that_is_left_empty_has_its_default():
    config = GRPOConfig(sync_ref_model=None, sapo_temperature_neg=None, delta="")
    assert (config.sync_ref_model, config.sapo_temperature_neg, config.delta) == (False, 1.05, None)
    for zero in (0, "0"):  # as YAML and as a flag give it
        config = GRPOConfig(use_adaptive_entropy=zero, multi_objective_aggregation="None")
        assert config.to_dict() == GRPOConfig().to_dict()


def test_one_message_lists_every_refused_option(cli, tmp_path):
    recipe = {"fp16": True, "eval_delay": 2, "use_rslora": True, "use_dora": True, "nonsense": 1}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    with pytest.raises(InputError) as refusal:
        GRPOConfig(**recipe)
    for message in (str(refusal.value), cli("train", config=tmp_path / "recipe.yaml").refusal()):
        assert "5 options are refused" in message
        assert all(name in message for name in recipe)
    assert "2 options are refused" in cli("train", fp16=True, eval_delay=2).refusal()
    assert "2 options are refused" in cli("train", nonsense=1, twaddle=2).refusal()


def test_a_period_that_its_strategy_overrides_gets_a_notice():
    notices = resolve(vars(GRPOConfig(save_strategy="no", save_steps=5))).notices
    assert notices == ["save_steps has no effect: save_strategy is 'no'"]


def test_fields_are_assignable_and_checked():
    config = GRPOConfig("out")
    config.per_device_train_batch_size = 6
    assert config.seed == 42  # readable although 6 is no multiple of 8
    config.num_generations = 3
    assert (config.output_dir, config.prompts_per_step) == ("out", 2)
    with pytest.raises(InputError, match="Did you mean beta"):
        config.betta = 0.1


def test_a_config_survives_copying_and_pickling():
    config = GRPOConfig("out", beta=0.1, reward_weights=[1, 2])
    assert copy.deepcopy(config) == config == pickle.loads(pickle.dumps(config))


def test_the_hub_token_is_never_shown():
    config = GRPOConfig(hub_token="hf_secret")
    assert config.hub_token == "hf_secret"
    assert "hf_secret" not in f"{config} {config.to_dict()}"


def test_a_contradiction_between_some_fields_leaves_the_others_true():
    config = GRPOConfig(bf16=True, per_device_train_batch_size=16)
    config.num_generations = 6
    assert config.dtype == "bfloat16"


def test_the_model_keys_of_trls_yaml_files_are_understood():
    settings = resolve(vars(GRPOConfig(model_revision="v2", torch_dtype="bfloat16")))
    assert (settings["model_init_kwargs"]["revision"], settings["dtype"]) == ("v2", "bfloat16")


def test_a_tilde_in_an_output_path_is_the_home_folder():
    assert GRPOConfig("~/run").output_dir == str(Path.home() / "run")
