"""TensorBoard, Weights & Biases and Trackio, through their own packages and with no PyTorch."""

import importlib.util
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from zerodrift.config import TrainingConfig
from zerodrift.errors import InputError, RunError
from zerodrift.training.history import Entry
from zerodrift.training.progress import as_text


class Sink(Protocol):
    def write(self, entry: Entry, samples: Sequence[dict[str, Any]]) -> None: ...
    def close(self) -> None: ...


def _scalars(entry: Entry) -> dict[str, float]:
    """Under the tags that transformers uses, so that runs of both share their charts."""
    return {
        f"eval/{name.removeprefix('eval_')}" if name.startswith("eval_") else f"train/{name}": value
        for name, value in entry.items()
        if isinstance(value, int | float) and name != "step"
    }


def _table(samples: Sequence[dict[str, Any]]) -> dict[str, Any]:
    columns = list(samples[0])
    data = [[as_text(sample.get(column)) for column in columns] for sample in samples]
    return {"columns": columns, "data": data}


class _TensorBoard:
    def __init__(self, args: TrainingConfig, folder: Path, first_step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(str(Path(args.logging_dir or folder / "runs").absolute()))
        # This makes TensorBoard drop what an earlier process wrote for the steps now made again.
        self._add(first_step and first_step + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, entry: Entry, samples: Sequence[dict[str, Any]]) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(entry).items()]
        self._add(entry["step"], summary={"value": values})
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), step=step, **content))


class _WeightsAndBiases:
    def __init__(self, args: TrainingConfig, folder: Path, first_step: int) -> None:
        self._wandb = importlib.import_module("wandb")
        # A run that the script started itself is used, and left for the script to finish.
        self._owned = self._wandb.run is None
        try:
            self._run = self._wandb.run or self._wandb.init(
                project=os.environ.get("WANDB_PROJECT", "zerodrift"),
                name=args.run_name,
                dir=os.environ.get("WANDB_DIR", str(folder)),
            )
        except self._wandb.Error as error:
            raise RunError(f"Weights & Biases did not start: {error}") from None
        self._run.config.update(args.to_dict(), allow_val_change=True)
        self._run.define_metric("train/global_step")
        self._run.define_metric("*", step_metric="train/global_step")

    def write(self, entry: Entry, samples: Sequence[dict[str, Any]]) -> None:
        record: dict[str, Any] = {**_scalars(entry), "train/global_step": entry["step"]}
        if samples:
            record["completions"] = self._wandb.Table(**_table(samples))
        self._run.log(record)

    def close(self) -> None:
        if self._owned:
            self._run.finish()


class _Trackio:
    def __init__(self, args: TrainingConfig, folder: Path, first_step: int) -> None:
        self._trackio = importlib.import_module("trackio")
        try:
            self._run = self._trackio.init(
                project=args.project,
                name=args.run_name,
                space_id=args.trackio_space_id,
                bucket_id=args.trackio_bucket_id,
                private=args.hub_private_repo,
                config=args.to_dict(),
                resume="allow",
            )
        except Exception as error:  # It passes on whatever its hub client raises.
            raise RunError(f"Trackio did not start: {error}") from None

    def write(self, entry: Entry, samples: Sequence[dict[str, Any]]) -> None:
        record: dict[str, Any] = {**_scalars(entry), "train/global_step": entry["step"]}
        if samples:
            record["completions"] = self._trackio.Table(**_table(samples))
        self._run.log(record, step=entry["step"])

    def close(self) -> None:
        self._trackio.finish()


OpenSink = Callable[[TrainingConfig, Path, int], Sink]

_SINKS: dict[str, OpenSink] = {
    "tensorboard": _TensorBoard,
    "wandb": _WeightsAndBiases,
    "trackio": _Trackio,
}


def choose_sinks(report_to: Sequence[str]) -> list[OpenSink]:
    """Refuses a sink whose package is missing before any work is done."""
    chosen = []
    for name, sink in _SINKS.items():
        if name not in report_to and "all" not in report_to:
            continue
        # A folder of logs called wandb/ is found too, as a package that has no file.
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            chosen.append(sink)
        elif name in report_to:
            raise InputError(f"report_to names {name}, which is not installed: pip install {name}")
    return chosen
