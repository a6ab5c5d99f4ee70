"""`verify`, `diff` and `report`: the commands that read what a run wrote."""

from pathlib import Path
from typing import Any

from zerodrift import _engine
from zerodrift.cli.commands import Request
from zerodrift.hub import resolve_model
from zerodrift.model import find_base
from zerodrift.report import write_report
from zerodrift.terminal import json_line, printable, say
from zerodrift.text.files import read_object


def verify(request: Request) -> None:
    model = request.arguments.get("model")
    folder = resolve_model(model) if model else None
    # The run may have begun from an adapter, whose base may be on the hub.
    recorded = read_object(Path(request.arguments["run"], "run.json")).get("model")
    options = {name: value for name, value in request.options.items() if name != "disable_tqdm"}
    if base := find_base(folder or Path(str(recorded)), options.get("base_model")):
        options["base_model"] = str(base)
    steps = _engine.verify(
        request.arguments["run"],
        options,
        lambda step, digest: say(f"step {step}  {digest}"),
        str(folder or ""),
        request.arguments.get("checkpoint") or "",
    )
    print(f"verified: {_steps(steps)} gave the recorded weights, bit for bit")


def diff(request: Request) -> None:
    result = _engine.diff(request.arguments["first_run"], request.arguments["second_run"])
    print(json_line(result) if request.arguments.get("json") else printable(_describe(result)))


def report(request: Request) -> None:
    print(write_report(request.arguments["run"], request.arguments.get("output")))


def _steps(count: int) -> str:
    return f"{count} step" if count == 1 else f"{count} steps"


def _describe(result: dict[str, Any]) -> str:
    if result["step"] is None:
        shared = _steps(result["steps_compared"])
        lines = [f"The runs agree, bit for bit, over the {shared} that both have."]
    elif result["what"] == "fork":
        lines = [f"{result['detail'].capitalize()}."]
    else:
        lines = [
            f"The runs part at step {result['step']}, in their {result['what']}.",
            result["detail"],
        ]
    for name, (first, second) in result["options"].items():
        lines.append(f"{name} differs: {json_line(first)} and {json_line(second)}")
    if result["checkpoint_step"] is not None:
        lines.append(f"Tensors that differ in checkpoint-{result['checkpoint_step']}:")
        lines += (f"  {name}" for name in result["tensors"])
    elif result["step"] is not None and result["what"] != "fork":
        lines.append("They share no checkpoint from that step on, so no tensors are compared.")
    return "\n".join(lines)
