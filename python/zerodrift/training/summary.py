"""The lines that open a run: its model, what is trained, its batch and its memory."""

from collections.abc import Mapping
from typing import Any

from zerodrift import _engine
from zerodrift.errors import InputError
from zerodrift.options import Settings
from zerodrift.terminal import notice
from zerodrift.training.ranks import is_first_rank


def _count(number: int) -> str:
    for suffix, size in (("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if number >= size:
            return f"{number / size:,.1f}{suffix}"
    return str(number)


def _size(number_of_bytes: int) -> str:
    mebibytes = number_of_bytes / 2**20
    return f"{mebibytes / 1024:,.1f} GiB" if mebibytes >= 1024 else f"{mebibytes:,.0f} MiB"


class Summary:
    def __init__(
        self,
        name: str,
        folder: str,
        options: Mapping[str, Any],
        # Of the longest prompt and of an episode's observation, and whether an agent plays.
        lengths: tuple[int, int | None, bool],
        batch: str,
        settings: Settings,
    ) -> None:
        self._unshown: list[str] = []
        if not is_first_rank():
            return
        ranks = _engine.launched_ranks()
        try:
            plan = _engine.plan(folder, options, lengths[0], ranks, *lengths[1:])
        except InputError:
            return  # The engine is about to refuse the run, on every rank.
        total, trained = plan["parameters"], plan["trained_parameters"]
        self._unshown = [
            f"model    {name}: {_count(total)} parameters, "
            f"in {settings['dtype']} on {settings['device']}",
            f"trained  {_count(trained)} parameters ({100 * trained / total:.3g}%)",
            f"batch    {batch}",
            f"memory   {_size(plan['peak_bytes'])} planned, of {_size(plan['limit_bytes'])}"
            + f", on the largest of {ranks} ranks" * (ranks > 1),
        ]
        if not plan["expert_slices"]:
            self._unshown += [
                f"{option} is {options[option]}, but the model has no experts to split"
                for option in ("expert_parallel", "sampler_expert_parallel")
                if (options.get(option) or 1) > 1
            ]

    def show(self) -> None:
        """Only the first call does."""
        lines, self._unshown = self._unshown, []
        for line in lines:
            notice(line)
