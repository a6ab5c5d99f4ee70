"""The options of supervised training, where they are not GRPO's."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from zerodrift.errors import InputError
from zerodrift.options.option import Option

if TYPE_CHECKING:
    from zerodrift.options.resolve import Settings

LOSSES = ("nll", "dft")

# fmt: off
_OWN = (
    Option("dataset_text_field", "str", "text", role="result",
           help="Dataset column that holds plain text."),
    Option("max_length", "int", 1024, role="result", optional=True, minimum=2,
           help="A longer row is cut. One that then has no label left is skipped and counted."),
    Option("truncation_mode", "str", "keep_start", role="result",
           choices=("keep_start", "keep_end"), help="Which end of such a row is kept."),
    Option("completion_only_loss", "bool", None, role="result",
           help="Leave prompts out of the loss. Unset means yes, if rows have a prompt."),
    Option("assistant_only_loss", "bool", False, role="result",
           help="Learn only from the assistant's messages, their tool calls included."),
    Option("eos_token", "str", None, role="result",
           help="The token that ends a plain row, saved as the tokenizer's EOS."),
    Option("packing", "bool", False, role="result",
           help="Count the batch size in sequences of `max_length` tokens, and not in rows."),
    Option("train_sampling_strategy", "str", "random", role="result",
           choices=("random", "sequential"),
           help="Visit the rows in a new random order each epoch, or as they are written."),
    Option("chat_template_path", "str", None, role="spelling",
           help="A `.jinja` file for `chat_template`."),
    Option("packing_strategy", "any", "bfd", role="unsupported",
           help="A row is never split or joined to another; cut long texts into rows first."),
    Option("dataset_kwargs", "any", None, role="unsupported",
           help="Rows that hold input_ids are taken as they are."),
    *(Option(name, "any", None, "", role="tuning") for name in (
        "padding_free", "eval_packing", "pad_token", "dataset_num_proc", "activation_offloading",
        "remove_unused_columns", "group_by_length")),
    *(Option(name, "any", neutral, "The loss is plain cross-entropy, or dft.", role="unsupported")
      for name, neutral in (("label_smoothing_factor", 0.0), ("neftune_noise_alpha", None))),
    Option("include_for_metrics", "any", None, role="unsupported",
           help="An evaluation gives the loss, the entropy and the token accuracy."),
)

# What differs in the options that both methods have.
_CHANGES: dict[str, dict[str, Any]] = {
    "loss_type": {"default": "nll", "choices": LOSSES,
                  "help": "Cross-entropy, or `dft`, which weights each token by its probability."},
    "learning_rate": {"default": 2e-5},
    "pack_tokens": {"default": 2048},
    "prompts_per_step": {"default": 8, "help": "Rows per update, over all ranks."},
    "num_train_epochs": {"help": "Passes over the dataset. An epoch's last batch may be smaller."},
    "shuffle_dataset": {"default": False,
                        "help": "Shuffle even if `train_sampling_strategy` is `sequential`."},
    "router_aux_loss_coef": {"default": None,
                             "help": "Weight of the experts' balance loss, pooled per pack. Unset "
                                     "means the value in the model's config."},
    "eos_token_ids": {"help": "More tokens for the saved model to stop at."},
    "prompt_column": {"help": "Dataset column that holds the prompt. Unset means `prompt`."},
    "answer_column": {"help": "The same for the completion. Unset means `completion`."},
    "system_prompt": {"help": "System message for each row that has none. It makes a plain prompt "
                              "and its completion a conversation."},
    "per_device_train_batch_size": {
        "help": "`prompts_per_step` is this x `gradient_accumulation_steps`."},
}
# fmt: on

# Beside the engine's, which its schema marks.
_GRPO_ONLY = """
    reward_timeout log_completions num_completions_to_print num_generations_eval
    steps_per_generation generation_batch_size num_iterations repetition_penalty generation_kwargs
    vllm_structured_outputs_regex vllm_guided_decoding_regex reward_model_name_or_path
    max_tool_calling_iterations tool_timeout max_observation_length agent_timeout
    log_unique_prompts log_completions_hub_repo
"""


def supervised_table(shared: dict[str, Option]) -> dict[str, Option]:
    """From GRPO's table, less the engine's options for GRPO alone."""
    table = {
        name: replace(option, **_CHANGES.get(name, {}))
        for name, option in shared.items()
        if name not in _GRPO_ONLY.split()
    }
    return table | {option.name: option for option in _OWN}


def translate_supervised(settings: Settings) -> None:
    """Spells out, for the engine, whatever differs from its own defaults."""
    values = settings.values
    for name in ("loss_type", "learning_rate", "pack_tokens"):
        values[name] = settings[name]
    at_random = settings["train_sampling_strategy"] == "random"
    if at_random and values.get("shuffle_dataset") is False:
        settings.notices.append(
            "as in TRL, shuffle_dataset=False still visits the rows in a random order; "
            "train_sampling_strategy='sequential' keeps theirs"
        )
    values["shuffle_dataset"] = at_random or settings["shuffle_dataset"]
    _translate_batch(settings)
    if (path := settings["chat_template_path"]) is not None:
        if not path.endswith((".jinja", ".j2")):
            raise InputError(
                f"chat_template_path must be a .jinja file, not {path!r}: another model's template "
                "may need tokens that this one lacks, and none are added"
            )
        settings.derive("chat_template", path, "chat_template_path")


def _translate_batch(settings: Settings) -> None:
    sizes = ("per_device_train_batch_size", "gradient_accumulation_steps")
    rows = settings[sizes[0]] * settings[sizes[1]]
    if settings["packing"] and settings["max_length"] is None:
        raise InputError("packing needs max_length")
    if settings.values.keys() & sizes or "prompts_per_step" not in settings.values:
        settings.derive("prompts_per_step", rows, " x ".join(sizes))
