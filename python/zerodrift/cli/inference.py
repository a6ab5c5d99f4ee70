"""`generate`, `score`, `audit`, `eval` and `merge`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from zerodrift import _engine, evaluation
from zerodrift.audit.figures import audit_samples
from zerodrift.audit.samples import read_samples
from zerodrift.cli.commands import ARGUMENTS, TOOLS, Request
from zerodrift.data import Dataset, Rows, read_rows
from zerodrift.episodes.agent import Agent
from zerodrift.episodes.toolbox import Toolbox
from zerodrift.errors import InputError
from zerodrift.memory import advising
from zerodrift.mixture import DatasetMixtureConfig, get_dataset
from zerodrift.model import Model
from zerodrift.options import Settings, resolve
from zerodrift.rewards.diagnosis import notice_empty_completions
from zerodrift.task import (
    Task,
    blank_rows,
    encode_prompts,
    held_out_part,
    memory_limit,
    notice_idle_options,
    path_of,
    read_dataset,
    training_part,
    warn_past_context,
)
from zerodrift.terminal import json_line, notice
from zerodrift.training.evaluations import ROLLOUTS_FILE, replacing
from zerodrift.training.state import TrainerState

_ROWS_PER_SCORE = 64


def settings_of(request: Request) -> Settings:
    settings = resolve(request.options, request.command.method)
    _engine.check_options(settings.engine_options())
    for text in settings.notices:
        notice(text)
    return settings


def with_mixture(request: Request) -> Request:
    """Loads a recipe's `datasets` as its dataset, and what it holds out as its eval_dataset."""
    arguments = dict(request.arguments)
    entries, held_out = arguments.get("datasets"), arguments.get("test_split_size")
    if entries is None:
        if held_out is not None:
            raise InputError("test_split_size splits a mixture; list the dataset under datasets")
        return request
    if not isinstance(entries, list) or "dataset" in arguments:
        raise InputError("datasets must be a list, and be given in place of dataset")
    arguments["dataset"] = splits = get_dataset(DatasetMixtureConfig(entries, False, held_out))
    if held_out is not None and not request.options.get("eval_split"):
        arguments.setdefault("eval_dataset", splits["test"])
    return dataclasses.replace(request, arguments=arguments)


def generate(request: Request) -> None:
    if ("prompt" in request.arguments) == ("dataset" in request.arguments):
        raise InputError("generate needs either --prompt or --dataset")
    settings = settings_of(request)
    model = Model.find(request.require("model"), settings)
    if "dataset" in request.arguments:
        rows = _raw_rows(request.require("dataset"), settings)
    else:
        rows = Rows([{"prompt": request.require("prompt")}], ["--prompt"])
    prompts = _given_prompt_ids(rows, model)
    may_end_at_once = False
    if prompts is None:
        dataset = read_dataset(rows, settings)
        may_end_at_once = isinstance(dataset.rows[0]["prompt"], str)
        model = model.for_prompts(dataset, settings)
        prompts = encode_prompts(dataset, model, settings)
    warn_past_context(prompts, model, settings)

    for rollout in evaluation.sample_in_batches(model.load_policy(), prompts, model.options):
        if may_end_at_once:
            tokenizer = model.require_tokenizer()
            sampled = [one["ids"] for group in rollout["groups"] for one in group["completions"]]
            may_end_at_once = not notice_empty_completions(tokenizer.decode(sampled), tokenizer)
        for record in evaluation.completion_records(rollout, model):
            print(json_line(record), flush=True)


def score(request: Request) -> None:
    settings = settings_of(request)
    source = request.require("dataset")
    model = Model.find(request.require("model"), settings)
    rows = _raw_rows(source, settings)
    prompts = _given_prompt_ids(rows, model)
    if prompts is None:
        rows = read_dataset(rows, settings)
        prompts = encode_prompts(rows, model, settings)
    pairs = [(ids, _completion_ids(rows, index, model)) for index, ids in enumerate(prompts)]
    policy = model.load_policy()
    for first in range(0, len(pairs), _ROWS_PER_SCORE):
        for logprobs in policy.score(pairs[first : first + _ROWS_PER_SCORE], model.options):
            print(json_line({"logprobs": logprobs}), flush=True)


def audit(request: Request) -> None:
    settings = settings_of(request)
    rows = _raw_rows(request.require("dataset"), settings)
    model = Model.find(request.require("model"), settings)
    samples = list(read_samples(rows, model))
    options = model.options
    if settings["temperature"] == 0:  # A server then reports the model's own log-probs.
        options = options | {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": None}
    print(json_line(audit_samples(samples, model.load_policy(), options)))


def evaluate(request: Request) -> None:
    request = with_mixture(request)
    settings = settings_of(request)
    # Greedy samples of one prompt are all the same.
    group_size = 1 if settings["temperature"] == 0 else settings["num_generations"]
    settings.values.setdefault("num_generations", group_size)
    toolbox = toolbox_of(request)
    agent = Agent.of(request.arguments.get("agent"), toolbox)
    notice_idle_options(toolbox, agent, settings)
    dataset = _rows_to_evaluate(request, settings, toolbox, agent)
    model = Model.find(request.require("model"), settings)
    rewards = request.reward_funcs()
    task = Task(dataset, rewards, model, settings, toolbox, agent)
    model, at_once = task.model, settings["max_running_sequences"]
    if toolbox or agent:
        model = dataclasses.replace(model, options=model.options | task.memory_options())
    with advising(memory_limit(settings), model.options):
        policy = model.load_policy()
    with _rollouts_file(request.options.get("output_dir")) as keep:
        figures = evaluation.evaluate(policy, task, model.options, TrainerState(), keep, at_once)
    print(json_line(figures))


def toolbox_of(request: Request) -> Toolbox | None:
    return Toolbox.of(*map(request.arguments.get, TOOLS))


def _rows_to_evaluate(
    request: Request, settings: Settings, toolbox: Toolbox | None, agent: Agent | None
) -> Dataset:
    arguments, part = request.arguments, None
    if arguments.get("eval_dataset") or settings["eval_split"] or settings["eval_config"]:
        source = arguments.get("eval_dataset") or request.require("dataset")
        part = held_out_part(source, settings, path_of(arguments.get("dataset")))
    elif (source := request.require_unless_environment("dataset")) is None:
        assert toolbox is not None
        count = arguments.get("num_prompts", ARGUMENTS["num_prompts"].default)
        return read_dataset(blank_rows(toolbox, count), settings, toolbox=toolbox)
    if "num_prompts" in arguments:
        raise InputError("num_prompts is for an environment with no dataset")
    return read_dataset(source, settings, part, toolbox, agent)


@contextlib.contextmanager
def _rollouts_file(output_dir: str | None) -> Iterator[Callable[[dict[str, Any]], object] | None]:
    if output_dir is not None and Path(output_dir, "run.json").exists():
        notice(f"{output_dir} holds a training run; to keep completions, choose another output_dir")
        output_dir = None
    if output_dir is None:
        yield None
        return
    folder = Path(output_dir).absolute()
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / ROLLOUTS_FILE) as file:
        yield lambda record: file.write(json_line(record) + "\n")


def merge(request: Request) -> None:
    if "output_dir" not in request.options:
        raise InputError("merge needs --output_dir")
    settings = settings_of(request)
    model = Model.find(request.require("model"), settings)
    if "base_model" not in model.options:
        raise InputError(f"{model.folder} holds no adapter: it has no adapter_config.json")
    output = Path(settings["output_dir"])
    if (output / "config.json").exists():
        raise InputError(f"{output} already holds a model; choose another output_dir")
    model.load_policy().save(str(output), settings["save_dtype"], merge=True)
    model.note_what_merging_loses()
    print(output)


def _raw_rows(source: str, settings: Settings) -> Rows:
    """A dataset as it is written, since rows of ids need have no `prompt`."""
    names = ["prompt_ids", "completion_ids", "completion", settings["prompt_column"] or "prompt"]
    return read_rows(
        source,
        training_part(settings),
        names,
        memory_limit(settings),
    )


def _given_prompt_ids(rows: Rows, model: Model) -> list[list[int]] | None:
    if "prompt_ids" not in rows.rows[0]:
        return None
    return [_ids(rows, index, "prompt_ids", model) for index in range(len(rows))]


def _completion_ids(rows: Rows, index: int, model: Model) -> list[int]:
    row = rows.rows[index]
    if row.get("completion_ids") is not None:
        return _ids(rows, index, "completion_ids", model)
    text = row.get("completion")
    if isinstance(text, list) and len(text) == 1 and isinstance(text[0], dict):
        text = text[0].get("content")
    if not isinstance(text, str):
        raise InputError(
            f"{rows.locate(index)}: a row to score needs completion_ids, or a completion that is "
            f"text; found the keys {', '.join(row)}"
        )
    return model.require_tokenizer().encode_completion(text)


def _ids(rows: Rows, index: int, column: str, model: Model) -> list[int]:
    return model.checked_ids(rows.rows[index].get(column), rows.locate(index), column)
