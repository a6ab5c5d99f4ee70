"""The figures of an audit; docs/audit.md explains each."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from zerodrift.errors import InputError, RunError
from zerodrift.status import phase

if TYPE_CHECKING:
    from zerodrift import _engine
    from zerodrift.audit.samples import Sample

Array = NDArray[Any]

_SAMPLES_AT_ONCE = 64
_WORST_LISTED = 10
_CLIP = 0.2  # the usual epsilon
_NEAR_TIES = 0.1  # the share of all tokens, by their margins, that count as nearly tied
_WORST_SHARE = 0.01
_LARGEST_EXPONENT = 600.0


def audit_samples(
    samples: Sequence[Sample], policy: _engine.Policy, options: Mapping[str, Any]
) -> dict[str, Any]:
    table = [
        (index, position, theirs, *ours[position])
        for index, ours in enumerate(_recompute(samples, policy, options))
        for position, theirs in enumerate(samples[index].logprobs)
        if theirs is not None
    ]
    if not table:
        raise InputError("no row has a log-prob to audit")
    owners, positions, theirs, exact, margins = map(np.array, zip(*table, strict=True))
    if not np.isfinite(exact).all():
        row = samples[owners[~np.isfinite(exact)][0]].row
        raise RunError(f"the model's own log-probs of row {row} are not finite")
    # A file may hold an FP32 number in fewer digits than FP64 needs for it.
    log_ratios = np.where(theirs.astype(np.float32) == exact, 0.0, exact - theirs)
    differences = np.abs(log_ratios)
    order = np.argsort(-differences, kind="stable")[: np.count_nonzero(differences)]

    def entry(at: int) -> dict[str, Any]:
        sample = samples[owners[at]]
        return {
            "row": sample.row,
            **({} if sample.choice is None else {"choice": sample.choice}),
            "position": int(positions[at]),
            "difference": float(differences[at]),
            "token": sample.completion[positions[at]],
            "logprob": float(theirs[at]),
            "exact_logprob": float(exact[at]),
            **({"route_margin": float(margins[at])} if np.isfinite(margins[at]) else {}),
        }

    return {
        **_spread(differences),
        "worst": list(map(entry, order[:_WORST_LISTED])),
        "by_position": _by_position(differences, positions),
        "ratios": _ratios(log_ratios, owners),
        "routes": _routes(margins, order),
    }


def _recompute(
    samples: Sequence[Sample], policy: _engine.Policy, options: Mapping[str, Any]
) -> list[list[tuple[float, float]]]:
    """For each token, its exact log-prob and the route margin of the position that predicts it."""
    found: list[list[tuple[float, float]]] = []
    with phase("auditing", len(samples), "completions") as progress:
        for first in range(0, len(samples), _SAMPLES_AT_ONCE):
            pairs = [(s.prompt, s.completion) for s in samples[first : first + _SAMPLES_AT_ONCE]]
            for (prompt, ids), exact in zip(pairs, policy.score(pairs, options), strict=True):
                margins = policy.route_margins(prompt + ids[:-1])[len(prompt) - 1 :]
                found.append(list(zip(exact, margins[: len(ids)], strict=True)))
                progress.done = len(found)
    return found


def _spread(differences: Array) -> dict[str, Any]:
    return {
        "tokens": len(differences),
        "differing_tokens": int(np.count_nonzero(differences)),
        "max_difference": float(differences.max()),
        "mean_difference": math.fsum(differences) / len(differences),
    }


def _by_position(differences: Array, positions: Array) -> list[dict[str, Any]]:
    """In ranges that double, from the first 16 positions on."""
    ranges, first, end = [], 0, 16
    while first <= positions.max():
        if len(own := differences[(first <= positions) & (positions < end)]):
            ranges.append({"from": first, "to": end - 1, **_spread(own)})
        first, end = end, 2 * end
    return ranges


def _ratios(log_ratios: Array, owners: Array) -> dict[str, float]:
    """Exact over theirs: what an on-policy update would see in the place of 1."""
    tokens = np.exp(np.minimum(log_ratios, _LARGEST_EXPONENT))
    sums = np.bincount(owners, log_ratios)[np.unique(owners)]
    sequences = np.exp(np.minimum(sums, _LARGEST_EXPONENT))
    return {
        "token_min": float(tokens.min()),
        "token_max": float(tokens.max()),
        "clipped_share": float(np.mean(np.abs(tokens - 1) > _CLIP)),
        "sequence_min": float(sequences.min()),
        "sequence_max": float(sequences.max()),
        "kl": float(np.mean(tokens - 1 - log_ratios)),
    }


def _routes(margins: Array, order: Array) -> dict[str, Any] | None:
    """None for a dense model, and if no token differs."""
    if not np.isfinite(margins).all() or not len(order):
        return None
    worst = margins[order[: math.ceil(_WORST_SHARE * len(margins))]]
    near_tie = float(np.quantile(margins, _NEAR_TIES))
    return {
        "near_tie_margin": near_tie,
        "near_tied_share": float(np.mean(margins <= near_tie)),
        "worst_tokens": len(worst),
        "near_tied_share_of_worst": float(np.mean(worst <= near_tie)),
        "median_margin": float(np.median(margins)),
        "median_margin_of_worst": float(np.median(worst)),
    }
