"""The table of all options: the engine's, the package's own, and TRL's."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache

from zerodrift import _engine
from zerodrift.errors import InputError
from zerodrift.options import sft, trl
from zerodrift.options.option import Method, Option

COMMAND_OF: dict[Method, str] = {"grpo": "train", "sft": "sft"}

# fmt: off
_PACKAGE_OPTIONS = (
    Option("prompt_column", "str", None, role="result",
           help="Dataset column that holds the prompt. Found unaided in the usual datasets."),
    Option("answer_column", "str", None, role="result",
           help="Dataset column that rewards get as `answer`. Found unaided too."),
    Option("system_prompt", "str", None, role="result",
           help="System message to put before each prompt."),
    Option("chat_template_kwargs", "dict", None, role="result",
           help="More variables for the chat template, such as `enable_thinking`."),
    Option("chat_template", "str", None, role="result",
           help="Jinja text, or a `.jinja` file, to use and save in place of the model's own."),
    Option("dataset_config", "str", None, role="result",
           help="Configuration of a hub dataset."),
    Option("dataset_split", "str", None, role="result",
           help="Split to read, where the dataset has several. Unset means `train`."),
    Option("model_init_kwargs", "dict", None, role="result",
           help="`revision` picks a hub model's revision; `dtype` sets the option of that name."),
    Option("max_tool_calling_iterations", "int", None, role="result", minimum=0,
           help="Most turns of an episode whose tool calls are answered. Unset sets no limit."),

    Option("resume_from_checkpoint", "bool|str", None, role="layout",
           help="A checkpoint's folder, or true for the newest checkpoint in `output_dir`."),
    Option("save_strategy", "str", "steps", role="layout", choices=("steps", "epoch", "best", "no"),
           help="Save a checkpoint every `save_steps`, after each epoch, after each evaluation "
                "that is the best so far, or only on a stop."),
    Option("reward_timeout", "float", 600.0, role="layout", optional=True, minimum=0,
           help="Seconds that a reward function may take on one batch before the run stops; "
                "0 sets no limit."),
    Option("tool_timeout", "float", 600.0, role="layout", optional=True, minimum=0,
           help="Seconds that one call of a tool, or of an environment's `reset`, may take before "
                "the run stops; 0 sets no limit."),
    Option("agent_timeout", "float", 3600.0, role="layout", optional=True, minimum=0,
           help="Seconds that an agent may take over one episode, sampling included, before the "
                "run stops; 0 sets no limit."),
    Option("max_observation_length", "int", 1024, role="layout", minimum=0,
           help="Most tokens that an environment's `reset` may add to a prompt. Memory is planned "
                "for it."),

    Option("logging_strategy", "str", "steps", choices=("steps", "epoch", "no"),
           help="Log every `logging_steps`, after each epoch, or never. "
                "`metrics.jsonl` always has every step."),
    Option("logging_steps", "float", 10.0, minimum=0,
           help="Steps between log entries; below 1, a fraction of all steps."),
    Option("logging_first_step", "bool", False,
           help="Log the first step as well."),
    Option("log_completions", "bool", False,
           help="Print the newest batch's completions and rewards with each log entry."),
    Option("num_completions_to_print", "int", None, minimum=0,
           help="How many of them to print. Unset means all."),
    Option("disable_tqdm", "bool", None,
           help="Show no progress between log entries."),
    Option("report_to", "str", [], list=True,
           choices=("tensorboard", "wandb", "trackio", "all", "none"),
           help="Where else log entries go. `all` means those that are installed."),
    Option("run_name", "str", None,
           help="The run's name in Weights & Biases and Trackio."),
    Option("project", "str", "huggingface",
           help="The project in Trackio."),
    Option("trackio_space_id", "str", None,
           help="A Space to host Trackio's dashboard. Unset keeps the logs on this machine."),
    Option("trackio_bucket_id", "str", None,
           help="A bucket for that Space's data."),
    Option("logging_dir", "str", None,
           help="Folder for TensorBoard's events. Unset means `runs` under `output_dir`."),

    Option("eval_strategy", "str", None, choices=("steps", "epoch", "no"),
           help="When to evaluate during training. Unset means `steps` if `eval_steps` is given."),
    Option("eval_steps", "float", None, minimum=0,
           help="Steps between evaluations; below 1, a fraction of all steps. "
                "Unset means `logging_steps`."),
    Option("eval_on_start", "bool", False,
           help="Evaluate before the first step."),
    Option("eval_split", "str", None,
           help="`dataset_split`, for the evaluation dataset. Unset means `validation`, or else "
                "`test`."),
    Option("eval_config", "str", None,
           help="`dataset_config`, for the evaluation dataset. Unset means the same one, if both "
                "come from one source."),
    Option("num_generations_eval", "int", None, minimum=1,
           help="Completions per prompt in an evaluation. Unset means `num_generations`."),
    Option("load_best_model_at_end", "bool", False,
           help="Keep the checkpoint of the best evaluation, and end the run with its weights."),
    Option("metric_for_best_model", "str", None,
           help="The figure that decides which is best. Unset means `reward`, or in supervised "
                "training `loss`."),
    Option("greater_is_better", "bool", None,
           help="Unset means yes, unless that figure's name ends in `loss`."),
    Option("early_stopping_patience", "int", None, minimum=1,
           help="End the run after this many evaluations in a row that are not the best."),

    Option("push_to_hub", "bool", False,
           help="Upload the final model to the Hugging Face Hub."),
    Option("hub_model_id", "str", None,
           help="Repository to upload to. Unset means the name of `output_dir`."),
    Option("hub_strategy", "str", "end",
           choices=("end", "every_save", "checkpoint", "all_checkpoints"),
           help="Upload the model at each checkpoint too, and with it the newest checkpoint, or "
                "every one."),
    Option("hub_private_repo", "bool", None,
           help="Create that repository as a private one."),
    Option("hub_token", "str", None,
           help="Token for the upload. Unset means the one that `hf auth login` stored."),
)
# fmt: on


def _from_engine(spec: _engine.OptionSpec) -> Option:
    return Option(
        name=spec["name"],
        type=spec["type"],
        default=spec["default"],
        help=spec["help"],
        role="result" if spec["defines_result"] else "layout",
        optional=spec["optional"],
        list=spec["list"],
        choices=tuple(spec["choices"]),
        engine=True,
    )


@cache
def all_options(method: Method = "grpo") -> Mapping[str, Option]:
    """By name. An option that the engine gains takes the place of TRL's entry of that name."""
    schema = [s for s in _engine.option_schema() if method == "grpo" or not s["grpo_only"]]
    table: dict[str, Option] = {}
    for option in (*map(_from_engine, schema), *_PACKAGE_OPTIONS, *trl.OPTIONS):
        table.setdefault(option.name, option)
    if method == "sft":
        return sft.supervised_table(table)
    losses = tuple(name for name in table["loss_type"].choices if name not in sft.LOSSES)
    return table | {"loss_type": replace(table["loss_type"], choices=losses)}


def find_option(name: str, method: Method = "grpo", other_names: Iterable[str] = ()) -> Option:
    """Refuses an unknown name with the nearest valid one, which may be among `other_names`."""
    table = all_options(method)
    if option := table.get(name) or trl.match_family(name):
        return option
    for other, command in COMMAND_OF.items():
        if name in all_options(other):
            raise InputError(
                f"{name} is an option of {other.upper()}Config and `zerodrift {command}`, and has "
                f"no meaning in {method.upper()}"
            )
    valid = [option.name for option in table.values() if option.role != "unsupported"]
    nearest = difflib.get_close_matches(name.lower(), [*valid, *other_names], n=1)
    listing = f"`zerodrift {COMMAND_OF[method]} --help` lists them all."
    raise InputError(
        f"unknown option {name}. {f'Did you mean {nearest[0]}?' if nearest else listing}"
    )
