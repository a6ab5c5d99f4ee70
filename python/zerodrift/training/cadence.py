"""After which steps a run logs and evaluates."""

import math
from dataclasses import dataclass
from typing import Literal

from zerodrift.options import Settings


@dataclass(frozen=True)
class Cadence:
    settings: Settings
    total_steps: int
    epoch_steps: int

    def logs_at(self, step: int) -> bool:
        return self._is_due("logging", step) or (step == 1 and self.settings["logging_first_step"])

    def evaluates_at(self, step: int) -> bool:
        return self._is_due("eval", step) if step else bool(self.settings["eval_on_start"])

    def _is_due(self, kind: Literal["logging", "eval"], step: int) -> bool:
        """The last step is always due, so that a run shorter than the period shows its result."""
        strategy, period = self.settings[f"{kind}_strategy"], self.settings[f"{kind}_steps"]
        if strategy == "epoch":
            period = self.epoch_steps
        elif period is None:
            period = self.settings["logging_steps"]
        if strategy == "no" or period == 0:
            return False
        if period < 1:
            period = math.ceil(period * self.total_steps)
        return step % int(period) == 0 or step == self.total_steps
