"""The commands, and what each one takes."""

import contextlib
import pkgutil
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from zerodrift import toy
from zerodrift.errors import InputError
from zerodrift.options import Method, Option
from zerodrift.status import displaying, phase

# fmt: off
ARGUMENTS = {argument.name: argument for argument in (
    Option("model", "str", None, "A model's or an adapter's folder or hub id."),
    Option("dataset", "str", None,
           "A JSONL, JSON, CSV, TSV or Parquet file, a folder of them, or a hub id."),
    Option("datasets", "any", None,
           "A mixture in place of `dataset`: a list of `load_dataset`'s arguments, as in TRL."),
    Option("test_split_size", "any", None, "The share, or number, of its rows to hold out."),
    Option("eval_dataset", "str", None, "Held-out rows, in the same forms."),
    Option("reward_funcs", "str", None, list=True,
           help="Built-in rewards by name, `file.py:function` or `module.function`."),
    Option("tools", "str", None, list=True,
           help="Functions that the model may call, each a `file.py:function`."),
    Option("environment_factory", "any", None,
           "A `file.py:Class` whose instances play the episodes, or a dict of those by name."),
    Option("agent", "str", None,
           "A `file.py:function` that plays an episode through `base_url`, and gives its reward."),
    Option("num_prompts", "int", 64, minimum=1,
           help="Groups of episodes to play, if an environment needs no dataset."),
    Option("select_prompts", "str", None, "A `file.py:function` that chooses each batch's rows."),
    Option("advantage_func", "str", None, "A `file.py:function` from rewards to advantages."),
    Option("loss_func", "str", None, "A `file.py:function` that gives the loss and its gradients."),
    Option("formatting_func", "str", None, "A `file.py:function` that makes the text of a row."),
    Option("prompt", "str", None,
           "Text to continue. With `--system_prompt`, even an empty one, a user's message."),
    Option("checkpoint", "str", None, "Start from this checkpoint's folder."),
    Option("ranks", "int", 1, "Plan for this many ranks.", minimum=1),
    Option("step_tokens", "int", None, minimum=1,
           help="With `ranks`: the tokens that a step learns from. Unset means the most."),
    Option("ranks_per_host", "int", 8, "With `ranks`: how many share a host.", minimum=1),
    Option("host_gb_per_s", "float", 300, "With `ranks`: a rank's link inside its host."),
    Option("network_gb_per_s", "float", 50, "With `ranks`: a rank's link to other hosts."),
    Option("tflops", "float", 400, "With `ranks`: the rate of a rank's matmuls."),
    Option("json", "bool", False, "Print the result as JSON."),
    Option("output", "str", None, "Where to write the page. Unset means `report.html` in the run."),
    Option("host", "str", "127.0.0.1", "The address to listen on. Any but loopback needs a key."),
    Option("port", "int", 8000, "The port; 0 picks a free one."),
    Option("api_key", "str", None,
           "The key that requests must bear. Unset means the variable ZERODRIFT_API_KEY."),
    Option("allow_unauthenticated", "bool", False, "Serve other hosts without a key."),
    Option("served_model_name", "str", None, "What requests call it. Unset means `model`."),
    Option("return_tokens_as_token_ids", "bool", False,
           "In log-probs, write each token as `token_id:7`, unless a request says otherwise."),
)}
# fmt: on

# The names that TRL's own command line and YAML files use.
ALIASES = {
    "model_name_or_path": "model",
    "dataset_name": "dataset",
    "dataset_train_split": "dataset_split",
    "dataset_test_split": "eval_split",
    "dataset_prompt_column": "prompt_column",
}

_QUANTIZING = ("quantize_base", "load_in_4bit", "bnb_4bit_quant_type", "use_bnb_nested_quant")
_SAMPLING = {
    *_QUANTIZING,
    *("seed", "num_generations", "max_completion_length", "ignore_eos", "eos_token_ids"),
    *("temperature", "top_k", "top_p", "min_p", "valid_vocab_size", "dtype", "bf16", "use_cpu"),
    "arithmetic",
    *("prompt_column", "system_prompt", "chat_template_kwargs", "model_init_kwargs"),
    *("chat_template", "disable_tqdm", "stop_strings"),
    *("dataset_config", "dataset_split", "model_revision", "torch_dtype"),
}
_REWARDING = {"answer_column", "reward_weights", "reward_timeout", "max_prompt_length"}
_PLAYING = {
    *("max_tool_calling_iterations", "tool_timeout", "max_observation_length"),
    *("agent_timeout", "max_model_len"),
}
_SERVING = ("serve_port", "max_model_len")
# A request brings these itself.
_NOT_SERVED = ("seed", "num_generations", "prompt_column", "system_prompt", "dataset_")
_OUTPUT = ("output_dir", "overwrite_output_dir", "stop_after_steps", "save_")
_MERGING = {
    *_QUANTIZING,
    "output_dir",
    "save_dtype",
    "base_model",
    "threads",
    "max_memory",
    "model_init_kwargs",
    "disable_tqdm",
}
_RANKS = ("sampler_", "expert_parallel")


def _any(option: Option) -> bool:
    return True


def _changes_no_bit(option: Option) -> bool:
    layout = option.engine and option.role == "layout"
    return layout and not option.name.startswith((*_OUTPUT, *_RANKS, *_SERVING, "lora_"))


def _affects_sampling(option: Option) -> bool:
    speed = _changes_no_bit(option) and option.name != "gradient_checkpointing"
    return speed or option.name in _SAMPLING


def _affects_serving(option: Option) -> bool:
    sampling = _affects_sampling(option) and not option.name.startswith(_NOT_SERVED)
    return sampling or option.name == "max_model_len"


def _affects_evaluation(option: Option) -> bool:
    return _affects_sampling(option) or option.name in (
        *_REWARDING,
        *_PLAYING,
        "eval_split",
        "eval_config",
        "output_dir",
    )


_MIXTURE = ("datasets", "test_split_size")
_TRAINING_DATA = (*_MIXTURE, "dataset", "dataset_split", "dataset_config")
_HELD_OUT_DATA = ("eval_dataset", "eval_split", "eval_config")
# A flag that names other data displaces what a training run's file says of its own.
_DISPLACED = {
    "prompt": _TRAINING_DATA,
    "dataset": (*_TRAINING_DATA, *_HELD_OUT_DATA),
    "dataset_split": _HELD_OUT_DATA,
    "dataset_config": _HELD_OUT_DATA,
    "eval_dataset": _HELD_OUT_DATA,
}


def borrow_config(name: str, config: dict[str, Any], flags: Collection[str]) -> dict[str, Any]:
    """What a training run's file says to another command, beside these flags."""
    displaced = {key for flag in flags for key in _DISPLACED.get(flag, ())}
    kept = {key: value for key, value in config.items() if key not in displaced}
    if name == "eval" and (generations := kept.pop("num_generations_eval", None)):
        kept["num_generations"] = generations
    return kept


@dataclass(frozen=True)
class Command:
    summary: str
    function: str  # imported on use, so that `--help` and a mistyped flag answer at once
    arguments: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()
    uses: Callable[[Option], bool] | None = None
    defaults: dict[str, Any] = field(default_factory=dict)  # where they are not the config's
    # Whether it takes a training run's config file, and passes over what it has no use for.
    shares_config: bool = False
    trains: bool = False
    method: Method = "grpo"  # whose table of options it reads

    @property
    def shows_progress(self) -> bool:
        """Whether it may run for long. A trainer has a display of its own."""
        return self.function.startswith(("inference:", "runs:verify"))


HOOKS = ("select_prompts", "advantage_func", "loss_func")
STEP_ASSUMPTIONS = ("step_tokens", "ranks_per_host", "host_gb_per_s", "network_gb_per_s", "tflops")
_DATA = ("model", "dataset", *_MIXTURE, "eval_dataset")
TOOLS = ("tools", "environment_factory")
_TRAINING = (*_DATA, "reward_funcs", *TOOLS, "agent", *HOOKS)
_SUPERVISED = (*_DATA, "formatting_func")

COMMANDS = {
    "demo": Command(
        "Train a tiny mixture of experts on a built-in task, with no download.",
        "demo:run",
        uses=_any,
        defaults=toy.RECIPE,
        trains=True,
    ),
    "train": Command("Train a model by GRPO.", "training:train", _TRAINING, uses=_any, trains=True),
    "sft": Command(
        "Fine-tune a model on text, on prompts with their completions, or on conversations.",
        "training:sft",
        _SUPERVISED,
        uses=_any,
        trains=True,
        method="sft",
    ),
    "generate": Command(
        "Sample completions, and print a JSON line for each.",
        "inference:generate",
        ("model", "prompt", "dataset"),
        uses=_affects_sampling,
        defaults={"num_generations": 1},
        shares_config=True,
    ),
    "score": Command(
        "Print the learner's log-probs of given completions, a JSON line for each.",
        "inference:score",
        ("model", "dataset"),
        uses=_affects_sampling,
        shares_config=True,
    ),
    "audit": Command(
        "Measure how far another engine's log-probs are from exact ones.",
        "inference:audit",
        ("model", "dataset"),
        uses=_affects_sampling,
        shares_config=True,
    ),
    "serve": Command(
        "Serve a model over OpenAI's API, with token ids and the learner's log-probs.",
        "serve:serve",
        (
            *("model", "host", "port", "api_key", "allow_unauthenticated"),
            *("served_model_name", "return_tokens_as_token_ids"),
        ),
        uses=_affects_serving,
        shares_config=True,
    ),
    "eval": Command(
        "Measure mean reward and pass@k, with their standard errors.",
        "inference:evaluate",
        (*_DATA, "reward_funcs", *TOOLS, "agent", "num_prompts"),
        uses=_affects_evaluation,
        shares_config=True,
    ),
    "merge": Command(
        "Add an adapter into a copy of its base, and write that as a plain model.",
        "inference:merge",
        ("model",),
        uses=lambda option: option.name in _MERGING,
    ),
    "plan": Command(
        "Print a run's memory, and its traffic among ranks, without loading the model.",
        "plan:plan",
        (*_TRAINING, "ranks", *STEP_ASSUMPTIONS, "json"),
        uses=_any,
    ),
    "plan sft": Command(
        "The same, for `sft`.",
        "plan:plan",
        (*_SUPERVISED, "ranks", *STEP_ASSUMPTIONS, "json"),
        uses=_any,
        method="sft",
    ),
    "verify": Command(
        "Replay a run's steps, and confirm the digest of each.",
        "runs:verify",
        ("model", "checkpoint"),
        folders=("run",),
        uses=lambda option: _changes_no_bit(option) or option.name == "disable_tqdm",
    ),
    "diff": Command(
        "Name the first step, and the tensors, at which two runs part.",
        "runs:diff",
        ("json",),
        folders=("first_run", "second_run"),
    ),
    "report": Command(
        "Write a run's curves and samples as one self-contained HTML page.",
        "runs:report",
        ("output",),
        folders=("run",),
    ),
}


@dataclass(frozen=True)
class Request:
    """A command as the user typed it: its own arguments, and options of a config."""

    name: str
    arguments: dict[str, Any]
    options: dict[str, Any]

    @property
    def command(self) -> Command:
        return COMMANDS[self.name]

    def require(self, name: str) -> Any:
        if not self.arguments.get(name):
            raise InputError(f"{self.name} needs --{name}")
        return self.arguments[name]

    def require_unless_environment(self, name: str) -> Any:
        """An environment may bring its own prompts and its own reward."""
        has_one = self.arguments.get("environment_factory") is not None
        return self.arguments.get(name) if has_one else self.require(name)

    def reward_funcs(self) -> Any:
        if self.arguments.get("agent") is not None:
            return self.arguments.get("reward_funcs")
        return self.require_unless_environment("reward_funcs")

    def run(self) -> None:
        with contextlib.ExitStack() as shown:
            if self.command.shows_progress:
                shown.enter_context(displaying(quiet=bool(self.options.get("disable_tqdm"))))
                shown.enter_context(phase(self.name))
            pkgutil.resolve_name(f"{__package__}.{self.command.function}")(self)
