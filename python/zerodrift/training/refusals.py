"""What would change a run of TRL's trainer, and would change nothing here."""

import inspect
from collections.abc import Mapping
from typing import Any

from zerodrift.errors import InputError
from zerodrift.options import Method, all_options
from zerodrift.terminal import notice

_UNSUPPORTED_IN_BOTH = {
    "optimizers": "The optimizer is AdamW; set it up through the config.",
    "tokenizer": "Pass it as processing_class.",
}
_OWN_METRICS = "An evaluation gives the loss, the entropy and the token accuracy."
_UNSUPPORTED_ARGUMENTS = {
    "grpo": {
        **_UNSUPPORTED_IN_BOTH,
        "reward_processing_classes": "Call a reward model from inside a reward function.",
        "rollout_func": "The engine samples, since the learner must match it bit for bit. "
        "Give your loop as agent.",
    },
    "sft": {
        **_UNSUPPORTED_IN_BOTH,
        "optimizer_cls_and_kwargs": _UNSUPPORTED_IN_BOTH["optimizers"],
        "data_collator": "Use completion_only_loss, assistant_only_loss, or rows with labels.",
        "compute_loss_func": "Choose the loss with loss_type.",
        "compute_metrics": _OWN_METRICS,
        "preprocess_logits_for_metrics": _OWN_METRICS,
    },
}

# The way forward, and the methods of TRL's trainer that it stands in for. The engine calls none.
_METHODS = {
    "Shape the loss with loss_type or, in GRPO, with loss_func": """
        compute_loss _compute_loss compute_liger_loss training_step get_high_entropy_mask
        get_off_policy_mask get_gamma_weights _get_per_token_logps
        _get_per_token_logps_and_entropies compute_loss_context_manager _get_num_items_in_batch
        autocast_smart_context_manager""",
    "Score completions in reward_funcs, and set their advantages in advantage_func": """
        _calculate_rewards _generate_and_score_completions _prepare_inputs _prepare_input""",
    "Set temperature, top_k, top_p, min_p, system_prompt or chat_template": """
        _generate _generate_single_turn _tokenize_prompts _tool_call_loop _get_tool_suffix_ids""",
    "Order train_dataset yourself and turn shuffling off or, in GRPO, use select_prompts": """
        get_train_dataloader get_resumed_dataloader _get_dataloader _get_train_sampler
        get_batch_samples _set_signature_columns_if_needed _remove_unused_columns""",
    "Set learning_rate, lr_scheduler_type, weight_decay, max_grad_norm and the adam_ options": """
        create_optimizer create_scheduler create_optimizer_and_scheduler get_decay_parameter_names
        get_optimizer_cls_and_kwargs _clip_grad_norm _get_grad_norm _get_learning_rate""",
    "Use a callback's on_log, or a reward's log_metric and log_extra": """
        log _log_metric _log_completion_extra _maybe_log_save_evaluate""",
    "Use a callback's on_evaluate": """
        prediction_step evaluation_loop get_eval_dataloader _get_eval_sampler
        _determine_best_metric _evaluate""",
    "Use a callback's on_save or on_train_begin": """
        _save _save_checkpoint _save_optimizer_and_scheduler _load_from_checkpoint
        _load_optimizer_and_scheduler _load_best_model _save_rng_state _load_rng_state
        _push_from_checkpoint _get_output_dir _prepare_for_training _init_training_state
        set_initial_training_values create_accelerator_and_postprocess""",
    "Use a callback's on_step_begin and on_step_end": """
        _inner_training_loop _run_epoch _wrap_model""",
    "Use a callback's on_train_end": "_finalize_training",
}
_HOOKS = {name: way for way, names in _METHODS.items() for name in names.split()}
_SFT_HOOKS = {"_prepare_dataset": "Give rows that hold input_ids and labels"}
# Names that a subclass may well give a helper of its own, and the first parameter of TRL's method.
_COMMON_NAMES = {"log": "logs", "_save": "output_dir", "_generate": "prompts"}

_READ_ONLY = ("args", "processing_class")
_ARGUMENTS = (
    "model",
    "train_dataset",
    "eval_dataset",
    "reward_funcs",
    "select_prompts",
    "advantage_func",
    "loss_func",
    "formatting_func",
    "tools",
    "environment_factory",
    "agent",
)
_TORCH_OBJECTS = (
    *("ref_model", "model_wrapped", "optimizer", "lr_scheduler", "generation_config"),
    *("data_collator", "compute_metrics", "compute_loss_func", "epsilon_low", "tokenizer"),
)


def refuse_arguments(arguments: Mapping[str, Any], method: Method) -> None:
    known, prefix = _UNSUPPORTED_ARGUMENTS[method], method.upper()
    for name, value in arguments.items():
        if name not in known:
            raise InputError(
                f"{prefix}Trainer takes no argument {name}; options go in {prefix}Config"
            )
        if value not in (None, (None, None), []):
            raise InputError(f"{name} is not supported. {known[name]}")


def refuse_overrides(kind: type, method: Method) -> None:
    problems = []
    for name, way in (_HOOKS | (_SFT_HOOKS if method == "sft" else {})).items():
        if not hasattr(kind, name):
            continue
        if _is_own_helper(kind, name):
            notice(f"zerodrift's engine never calls {kind.__name__}.{name}. {way}.")
        else:
            problems.append(f"{name}. {way}.")
    if problems:
        raise InputError(
            f"{kind.__name__} overrides what zerodrift's engine never calls: {' '.join(problems)}"
        )


def _is_own_helper(kind: type, name: str) -> bool:
    """Such as `log(self, message)`, which does not take what TRL's method does."""
    if name not in _COMMON_NAMES or not inspect.isfunction(method := getattr(kind, name)):
        return False
    return inspect.getfullargspec(method).args[1:2] not in ([], [_COMMON_NAMES[name]])


def check_assignment(name: str) -> None:
    """A value gets only a notice, as a script may keep it on the trainer for its own use."""
    if name in _HOOKS:
        way = _HOOKS[name]
    elif name in (*_ARGUMENTS, *_READ_ONLY):
        way = f"Pass {name} to a new trainer"
    elif name in all_options() or name in all_options("sft") or name in _TORCH_OBJECTS:
        way = "Set the options in the config, before the trainer is built"
    else:
        return
    text = f"assigning trainer.{name} has no effect on training. {way}."
    if name in _READ_ONLY or (name in _HOOKS and name not in _COMMON_NAMES):
        raise InputError(text)
    notice(text)
