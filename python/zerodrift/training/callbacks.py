"""Callbacks in the style of transformers' `TrainerCallback`, recognised by their methods."""

from collections.abc import Callable
from typing import Any

from zerodrift.errors import InputError
from zerodrift.training.state import TrainerControl, TrainerState

EVENTS = (
    "on_init_end",
    "on_train_begin",
    "on_epoch_begin",
    "on_step_begin",
    "on_step_end",
    "on_log",
    "on_evaluate",
    "on_epoch_end",
    "on_save",
    "on_train_end",
)
_EVENTS_INSIDE_THE_ENGINE = (
    "on_substep_end",
    "on_pre_optimizer_step",
    "on_optimizer_step",
    "on_prediction_step",
)


def _hook(callback: object, event: str) -> Callable[..., Any] | None:
    """The callback's method for `event`, unless it is the base class's empty one."""
    method = getattr(callback, event, None)
    inherited = getattr(method, "__qualname__", "") == f"TrainerCallback.{event}"
    return method if callable(method) and not inherited else None


class Callbacks:
    def __init__(self, args: object, state: TrainerState, processing_class: object) -> None:
        self.control = TrainerControl()
        self._args = args
        self._state = state
        self._processing_class = processing_class
        self._early_stoppers: list[Any] = []
        self._hooks: dict[str, list[Callable[..., Any]]] = {event: [] for event in EVENTS}

    def add(self, callback: object) -> None:
        if isinstance(callback, type):
            callback = callback()
        name = type(callback).__name__
        for event in _EVENTS_INSIDE_THE_ENGINE:
            if _hook(callback, event):
                raise InputError(
                    f"callback {name} defines {event}, which is not supported: a step runs whole "
                    "inside the engine. Use on_step_end or on_evaluate."
                )
        if not any(hasattr(callback, event) for event in EVENTS):
            raise InputError(f"callback {name} has none of the methods {', '.join(EVENTS)}")
        if hasattr(callback, "early_stopping_patience_counter"):  # transformers' own
            self._early_stoppers.append(callback)
        for event, hooks in self._hooks.items():
            if hook := _hook(callback, event):
                hooks.append(hook)

    def begin_run(self) -> None:
        self.control = TrainerControl()
        for callback in self._early_stoppers:
            callback.early_stopping_patience_counter = 0

    def recall_evaluation(self, metrics: dict[str, Any]) -> None:
        """Lets early stopping count those before a resume, so that it stops at the same step."""
        for callback in self._early_stoppers:
            callback.on_evaluate(self._args, self._state, self.control, metrics=metrics)

    @property
    def patience_is_spent(self) -> bool:
        stoppers = self._early_stoppers
        return self.control.should_training_stop and any(
            one.early_stopping_patience_counter >= one.early_stopping_patience for one in stoppers
        )

    def listen_to(self, event: str) -> bool:
        return bool(self._hooks[event])

    def fire(self, event: str, **details: Any) -> None:
        details["processing_class"] = self._processing_class
        for hook in self._hooks[event]:
            returned = hook(self._args, self._state, self.control, **details)
            if hasattr(returned, "should_training_stop"):
                self.control = returned
        if self.control.should_epoch_stop:
            self.control.should_epoch_stop = False
            raise InputError(
                f"a callback set should_epoch_stop in {event}, which is not supported: the data "
                "order is fixed by the options. Use should_training_stop."
            )
