"""TRL's options that are not ours: other spellings, engine tuning, and what is not supported."""

import re
from typing import Any

from zerodrift.errors import InputError
from zerodrift.options.option import Option

# fmt: off
_SPELLINGS = (
    Option("per_device_train_batch_size", "int", 8, role="spelling", minimum=1,
           help="`prompts_per_step` is this x `gradient_accumulation_steps` / `num_generations`."),
    Option("gradient_accumulation_steps", "int", 1, role="spelling", minimum=1,
           help="See `per_device_train_batch_size`. Memory is planned apart from both."),
    Option("steps_per_generation", "int", None, role="spelling", minimum=1,
           help="`rollout_slices` is this / `gradient_accumulation_steps`."),
    Option("generation_batch_size", "int", None, role="spelling", minimum=1,
           help="`rollout_slices` is this / the completions of one update."),
    Option("num_iterations", "int", 1, role="spelling", minimum=1,
           help="`rollout_interval` is this x `rollout_slices`."),
    Option("bf16", "bool", None, role="spelling",
           help="True sets `dtype` to `bfloat16`."),
    Option("use_cpu", "bool", False, role="spelling",
           help="True keeps `device` on the CPU."),
    Option("warmup_ratio", "float", None, role="spelling", minimum=0,
           help="`warmup_steps`, as a fraction."),
    Option("lr_scheduler_kwargs", "dict", None, role="spelling",
           help="transformers' keywords for `min_lr_rate` and the other `lr_` options."),
    Option("activation_checkpointing", "bool", None, role="spelling",
           help="`gradient_checkpointing`."),
    Option("data_seed", "int", None, role="spelling",
           help="`seed`, which also orders the data."),
    Option("evaluation_strategy", "str", None, role="spelling", choices=("steps", "epoch", "no"),
           help="`eval_strategy`."),
    Option("model_revision", "str", None, role="spelling",
           help="`revision` in `model_init_kwargs`."),
    Option("torch_dtype", "str", None, role="spelling",
           help="`dtype` in `model_init_kwargs`."),
    Option("use_peft", "bool", None, role="spelling",
           help="True sets `lora_r` to 16 and `lora_target_modules` to `q_proj` and `v_proj`, "
                "where they are unset."),
    Option("load_in_4bit", "bool", False, role="spelling",
           help="True sets `quantize_base` to `nf4`."),
    Option("bnb_4bit_quant_type", "str", "nf4", role="spelling", choices=("nf4", "fp4"),
           help="`fp4` runs as `nf4`, with a notice."),
    Option("use_bnb_nested_quant", "bool", False, role="spelling",
           help="Scales stay in FP32, with a notice."),
)
# fmt: on

# What PEFT adapts in these architectures when it is given no targets.
PEFT_TARGETS = ("q_proj", "v_proj")

TUNING_FAMILIES = ("vllm_", "dataloader_", "ddp_", "torch_compile_", "fsdp_")

_TUNING = """
    use_vllm use_liger_kernel use_liger_loss liger_kernel_config attn_implementation torch_compile
    tf32 use_cache cache_implementation pad_to_multiple_of torch_empty_cache_steps
    use_transformers_paged use_transformers_continuous_batching
    transformers_continuous_batching_config gradient_checkpointing_kwargs
    activation_checkpointing_kwargs fsdp deepspeed ds3_gather_for_generation accelerator_config
    parallelism_config local_rank average_tokens_across_devices full_determinism disable_dropout
    cast_lm_head_to_fp32 trust_remote_code auto_find_batch_size per_device_eval_batch_size
    eval_accumulation_steps eval_do_concat_batches eval_use_gather_object batch_eval_metrics
    prediction_loss_only bf16_full_eval fp16_full_eval label_names length_column_name do_train
    do_eval do_predict log_level log_level_replica log_on_each_node log_multimodal
    logging_nan_inf_filter include_num_input_tokens_seen skip_memory_metrics save_on_each_node
    save_safetensors enable_jit_checkpoint hub_always_push save_only_model bnb_4bit_quant_storage
"""

# The way forward, and the options it serves, each at the value that asks for nothing.
_UNSUPPORTED: dict[str, dict[str, Any]] = {
    "Use dtype bfloat16.": {"fp16": False},
    "The optimizer is AdamW.": {"optim_args": None, "optim_target_modules": None},
    "Shape the distribution with temperature, top_k, top_p and min_p.": {
        "repetition_penalty": 1.0,
        "generation_kwargs": None,
        "vllm_structured_outputs_regex": None,
        "vllm_guided_decoding_regex": None,
    },
    "It belongs to supervised training.": {
        "label_smoothing_factor": 0.0,
        "neftune_noise_alpha": None,
        "include_for_metrics": None,
    },
    "Call a reward model from inside a reward function.": {"reward_model_name_or_path": None},
    "A dataset is read whole, so that its order can be repeated.": {"dataset_streaming": False},
    "Use load_in_4bit.": {"load_in_8bit": False},
    "Adapters are plain LoRA, set by lora_r, lora_alpha and lora_target_modules.": {
        "use_dora": False,
        "use_rslora": False,
        "lora_modules_to_save": None,
        "lora_target_parameters": None,
        "lora_task_type": "CAUSAL_LM",
    },
    "Reward functions get every column; drop the others from the dataset.": {
        "remove_unused_columns": False
    },
    "Use shuffle_dataset.": {"train_sampling_strategy": "random", "group_by_length": False},
    "A resume always goes on where the data left off.": {"ignore_data_skip": False},
    "A callback can keep its own state from on_save.": {
        "restore_callback_states_from_checkpoint": False
    },
    "Set control.should_evaluate from a callback.": {"eval_delay": 0},
    "Uploads go to the main branch.": {"hub_revision": None},
    "Every completion is in rollouts.jsonl.": {
        "log_unique_prompts": False,
        "log_completions_hub_repo": None,
    },
    "Every update is checked for values that are not finite.": {"debug": None},
    "Call trackio.freeze() after training.": {"trackio_static_space_id": False},
}

# A recipe may leave these empty to ask for nothing.
_MAY_BE_LEFT_EMPTY = """
    lr_scheduler_kwargs hub_strategy project trackio_static_space_id multi_objective_aggregation
    delta off_policy_mask_threshold sapo_temperature_pos sapo_temperature_neg vespo_k_pos
    vespo_lambda_pos vespo_k_neg vespo_lambda_neg top_entropy_quantile use_adaptive_entropy
    entropy_target entropy_coef_delta entropy_coef_min entropy_coef_max sync_ref_model
    ref_model_sync_steps ref_model_mixup_alpha load_best_model_at_end metric_for_best_model
    greater_is_better load_in_4bit
"""

# Values of supported options that deserve more than a list of the valid ones.
REFUSED_VALUES = {
    ("dtype", "auto"): "Leave it unset for float32, or use bfloat16.",
}

# What TRL also accepts for an option of ours, and what it means here.
SYNONYMS: dict[str, list[tuple[Any, Any]]] = {
    "scale_rewards": [(True, "group"), (False, "none"), ("true", "group"), ("false", "none")],
    "sync_ref_model": [("0", False)],
    "load_in_4bit": [("0", False)],
    "use_adaptive_entropy": [("0", False)],
    "multi_objective_aggregation": [(word, "sum_then_normalize") for word in ("none", "null")],
    "load_best_model_at_end": [("0", False)],
    "metric_for_best_model": [("none", None), ("null", None)],
    "loss_type": [("chunked_nll", "nll")],
    "stop_strings": [(None, [])],
    "top_k": [(None, 0), (-1, 0)],
    "reward_weights": [(None, [])],
    "lora_target_modules": [(None, [])],
    "router_aux_loss_coef": [(None, 0.0)],
    "output_dir": [(None, "trainer_output")],
    "report_to": [(None, [])],
}


def _tuning(name: str) -> Option:
    return Option(name, "any", None, "", role="tuning")


OPTIONS = (
    *_SPELLINGS,
    Option("optim", "str", "adamw_torch", "", role="tuning"),
    *map(_tuning, _TUNING.split()),
    *(
        Option(name, "any", neutral, way_forward, role="unsupported")
        for way_forward, options in _UNSUPPORTED.items()
        for name, neutral in options.items()
    ),
)


def match_family(name: str) -> Option | None:
    return _tuning(name) if name.startswith(TUNING_FAMILIES) else None


def accept(option: Option, value: Any) -> Any:
    """`option.check`, widened to TRL's other values and narrowed to those that we honour."""
    name = option.name
    if isinstance(value, str) and (way_forward := REFUSED_VALUES.get((name, value))):
        raise InputError(f"{name}={value!r} is not supported. {way_forward}")
    if name in _MAY_BE_LEFT_EMPTY.split() and (_is_neutral(value, None) or value == option.default):
        return option.default
    word = value.lower() if isinstance(value, str) else value
    for theirs, ours in SYNONYMS.get(name, []):
        if type(word) is type(theirs) and word == theirs and not (word is None and option.nullable):
            value = ours
    value = option.check(value)
    if name == "optim" and not re.fullmatch(r"(paged_)?adamw(_\w+)?", value):
        raise InputError(f"optim={value!r} is not supported. The optimizer is AdamW.")
    if option.role == "unsupported" and not _is_neutral(value, option.default):
        raise InputError(f"{name}={value!r} is not supported. {option.help}")
    return value


def _is_neutral(value: Any, neutral: Any) -> bool:
    empty = isinstance(value, str | list | dict) and not value
    return value is None or bool(value == neutral) or (neutral is None and empty)
