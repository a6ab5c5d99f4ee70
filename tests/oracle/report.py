"""Prints the tables of measured errors in docs/evidence/errors.md.

PYTHONPATH=python:tests/python ~/.cache/zerodrift/oracle/bin/python tests/oracle/report.py
"""

import numpy as np
import torch
from measure import MARIN_FIGURES, PROFILES, QUANTITIES, errors_by_seed, marin_errors, median, rms
from tiny_models import grug_tiny
from tiny_models.updates import MARIN_OPTIONS, engine_update
from tiny_models.variants import VARIANTS

HEADINGS = ("Log-probs", "Loss", "Gradients", "Updated weights")


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def start_table(*headings):
    print()
    print_row(*headings)
    print("|---" * len(headings) + "|")


def print_architectures():
    start_table("Tiny model", *HEADINGS, "BF16 log-probs", "BF16 gradients")
    by_model = []
    for label, variant in VARIANTS.items():
        errors = errors_by_seed(variant, ("float32", "bfloat16", *PROFILES))
        by_model.append(errors)
        pairs = [rms(errors["float32"][quantity]) for quantity in QUANTITIES]
        pairs += [median(errors["bfloat16"][name]) for name in ("logprobs", "gradients")]
        print_row(f"`{label}`", *(f"{ours:.1e} ({ours / theirs:.2f})" for ours, theirs in pairs))

    start_table("Arithmetic", *HEADINGS, "Worst model's log-probs", "Worst model's gradients")
    for mode in ("bfloat16", *PROFILES):
        pairs = [rms([row for one in by_model for row in one[mode][name]]) for name in QUANTITIES]
        for name in ("logprobs", "gradients"):
            medians = (median(one[mode][name]) for one in by_model)
            pairs.append(max(medians, key=lambda pair: pair[0] / pair[1]))
        label = mode if mode in PROFILES else "portable"
        print_row(f"`{label}`", *(f"{ours / theirs:.2f}" for ours, theirs in pairs))


def print_snowball():
    start_table("Largest difference", *HEADINGS)
    rows = {"Marin's published figures": MARIN_FIGURES.values()}
    pairs = ("zerodrift from PyTorch FP32", "zerodrift from FP64", "PyTorch FP32 from FP64")
    measured = np.array(list(marin_errors().values()))  # [quantity, seed, pair]
    for seed, statistic in (("median", np.median), ("worst", np.max)):
        for pair, values in zip(pairs, statistic(measured, axis=1).T, strict=True):
            rows[f"{pair}, {seed} seed"] = values
    if grug_tiny.FOLDER.is_dir():
        config, groups, expected = grug_tiny.load()
        ours = engine_update(grug_tiny.FOLDER, config, MARIN_OPTIONS, groups)
        rows["Six layers: zerodrift from Marin's PyTorch model"] = [
            np.abs(ours.flat(quantity) - expected.flat(quantity)).max() for quantity in QUANTITIES
        ]
    for label, values in rows.items():
        print_row(label, *(f"{value:.3e}" for value in values))


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_architectures()
    print_snowball()
