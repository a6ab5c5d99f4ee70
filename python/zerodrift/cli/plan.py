"""`plan`."""

from typing import Any

from zerodrift import _engine, serving
from zerodrift.cli.commands import STEP_ASSUMPTIONS, Request
from zerodrift.cli.inference import settings_of, toolbox_of, with_mixture
from zerodrift.episodes.agent import Agent
from zerodrift.episodes.dialect import Dialect
from zerodrift.episodes.player import observation_length
from zerodrift.episodes.toolbox import Toolbox
from zerodrift.errors import InputError
from zerodrift.model import Model
from zerodrift.options import Settings
from zerodrift.supervised import SupervisedTask, read_examples
from zerodrift.task import (
    blank_rows,
    encode_prompts,
    memory_limit,
    read_dataset,
    training_part,
    usable_rows,
)
from zerodrift.terminal import json_line


def plan(request: Request) -> None:
    ranks = request.arguments.get("ranks", 1)
    given = ((name, request.arguments.get(name)) for name in STEP_ASSUMPTIONS)
    assumed = {name: value for name, value in given if value is not None}
    if assumed and ranks == 1:
        raise InputError(f"--{next(iter(assumed))} is for a step among ranks: give --ranks too")
    settings = settings_of(request)
    model = Model.find(request.require("model"), settings, weights=False)
    request, options = with_mixture(request), model.options
    observation = agent = None
    if settings.method == "grpo":
        toolbox, worker_bytes = toolbox_of(request), 0
        agent = Agent.of(request.arguments.get("agent"), toolbox)
        if agent or settings["serve_port"] is not None:
            options = serving.with_service(model, settings, in_run=True).options
            if model.tokenizer is not None:
                worker_bytes = serving.worker_bytes(model, settings)
        if toolbox is not None:
            observation = observation_length(toolbox, settings)
            worker_bytes = Dialect(toolbox, model.require_tokenizer(), settings).worker_bytes
        if worker_bytes and (limit := memory_limit(settings).limit) is not None:
            options = options | {"max_memory": max(1, limit - worker_bytes)}
        length = 1 if agent else _longest_prompt(request, model, settings, toolbox)
    elif (source := request.arguments.get("dataset")) is not None:
        formatting_func = request.arguments.get("formatting_func")
        rows, layout = read_examples(source, training_part(settings), settings, formatting_func)
        task = SupervisedTask(rows, layout, model, settings)
        length, options = task.longest, options | task.engine_options()
    elif (length := settings["max_length"]) is None or settings["packing"]:
        raise InputError("plan needs the rows' lengths: give --dataset")
    result = _engine.plan(
        str(model.folder), options, length, ranks, observation, agent is not None, assumed
    )
    print(json_line(result) if request.arguments.get("json") else _describe(result))


def _longest_prompt(
    request: Request, model: Model, settings: Settings, toolbox: Toolbox | None
) -> int:
    limit: int | None = settings["max_prompt_length"]
    source = request.arguments.get("dataset")
    if source is None and toolbox is not None and toolbox.has_environments and limit is None:
        source = blank_rows(toolbox, 1)
    if source is None:
        if limit is None:
            raise InputError(
                "plan needs the prompts' length: give --max_prompt_length or --dataset"
            )
        return limit
    dataset = read_dataset(source, settings, toolbox=toolbox)
    prompts = encode_prompts(dataset, model, settings, toolbox)
    return max(len(prompts[row]) for row in usable_rows(prompts, limit))


def _describe(plan: dict[str, Any]) -> str:
    sizes = {**plan["parts"], "peak": plan["peak_bytes"], "limit": plan["limit_bytes"]}
    counts = ["parameters", "trained_parameters", "expert_slices"]
    counts += ["largest_rank"] if "step" in plan else []
    sections = (
        {name: f"{plan[name]:,}" for name in counts},
        {name: f"{size / 2**20:,.1f} MiB" for name, size in sizes.items()},
        {
            name: json_line(value)
            for name, value in {**plan["choices"], "fits": plan["fits"]}.items()
        },
    )
    tables = [
        "\n".join(f"{name:<26}{text:>18}" for name, text in section.items()) for section in sections
    ]
    return "\n\n".join(tables + ([_describe_step(plan["step"])] if "step" in plan else []))


def _describe_step(step: dict[str, Any]) -> str:
    def line(name: str, kinds: list[dict[str, float]], seconds: float) -> str:
        sizes = (
            f"{sum(kind[key] for kind in kinds) / 1e9:,.3f} GB" if kinds else ""
            for key in ("bytes_inside_hosts", "bytes_between_hosts")
        )
        return f"{name:<26}" + "".join(f"{size:>18}" for size in sizes) + f"{seconds:>14,.2f} s"

    traffic = step["traffic"]
    assumed = step["assumed"] | {"packs": step["packs"]}
    return "\n".join((
        *(f"{name:<26}{value:>18,.15g}" for name, value in assumed.items()),
        "",
        "{:<26}{:>18}{:>18}{:>16}".format(
            "an estimate of one step", "inside hosts", "between hosts", "learners' time"
        ),
        *(line(name, [kind], kind["seconds"]) for name, kind in traffic.items()),
        line("compute", [], step["compute_seconds"]),
        line("in all", list(traffic.values()), step["seconds"]),
    ))  # fmt: skip
