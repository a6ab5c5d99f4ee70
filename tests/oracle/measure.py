"""The engine's errors against an FP64 run of the oracle, beside PyTorch's own."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
from reference import Reference
from tiny_models.draws import add_stale_logprobs, random_groups, random_weights
from tiny_models.files import write_model
from tiny_models.tensors import tensor_shapes
from tiny_models.updates import MARIN_OPTIONS, OPTIONS, engine_update
from tiny_models.variants import Variant, snowball

SEEDS = 20
QUANTITIES = ("logprobs", "loss", "gradients", "updated")

MARIN_FIGURES = dict(zip(QUANTITIES, (2.384e-7, 4.470e-8, 8.941e-8, 1.192e-7), strict=True))
MARIN_MODEL = Variant(
    snowball(
        vocab_size=24,
        hidden_size=12,
        moe_intermediate_size=16,
        shared_expert_intermediate_size=12,
        num_experts=4,
        num_experts_per_tok=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        sliding_window=4,
    )
)


PROFILES = ("hopper", "ampere")


def engine_options(mode):
    """A mode is a dtype, or a tensor-core arithmetic, whose yardstick is autocast too."""
    return {"dtype": "bfloat16", "arithmetic": mode} if mode in PROFILES else {"dtype": mode}


def trials(variant, options, modes, draw_weights=random_weights, seeds=SEEDS):
    """For each seed: the FP64 update, the engine's by mode, and PyTorch's by dtype."""
    dtypes = {engine_options(mode)["dtype"] for mode in modes}
    references = {name: Reference(variant.config, name) for name in ("float64", *sorted(dtypes))}
    with tempfile.TemporaryDirectory() as folder:
        for seed in range(seeds):
            weights, groups = draw_weights(variant, seed), random_groups(variant, seed)
            write_model(Path(folder), variant, weights)
            for reference in references.values():
                reference.load(weights)
            add_stale_logprobs(groups, references["float64"].logprobs(groups), seed)
            theirs = {name: model.update(options, groups) for name, model in references.items()}
            ours = {
                mode: engine_update(folder, variant.config, options | engine_options(mode), groups)
                for mode in modes
            }
            yield theirs["float64"], ours, theirs


def errors_by_seed(variant, modes=("float32",), seeds=SEEDS, **options):
    """By mode and quantity, RMS errors: a row for each seed, of ours and PyTorch's."""
    errors = {mode: {quantity: [] for quantity in QUANTITIES} for mode in modes}
    for exact, ours, theirs in trials(variant, OPTIONS | options, modes, seeds=seeds):
        for mode, quantity in itertools.product(modes, QUANTITIES):
            sides = (ours[mode], theirs[engine_options(mode)["dtype"]])
            values = np.stack([side.flat(quantity) for side in sides], axis=1)
            errors[mode][quantity].append(rms(values - exact.flat(quantity)[:, None]))
    return errors


def rms(rows):
    return np.sqrt(np.square(rows).mean(axis=0))


def median(rows):
    return np.median(rows, axis=0)


def marin_weights(variant, seed):
    """Snowball's own initialisation."""
    generator = np.random.default_rng(seed)
    weights = {}
    for name, shape in tensor_shapes(variant.config).items():
        if name.endswith(("router.bias", "attn_gate.weight")):
            values = np.zeros(shape)
        else:
            values = np.ones(shape) if len(shape) == 1 else generator.normal(0, 0.02, shape)
        weights[name] = values.astype(np.float32)
    return weights


def marin_errors():
    """By quantity, the largest differences.

    A row for each seed holds ours from PyTorch's FP32, ours from FP64, and PyTorch's from FP64.
    """
    largest = {quantity: [] for quantity in QUANTITIES}
    for exact, ours, theirs in trials(MARIN_MODEL, MARIN_OPTIONS, ["float32"], marin_weights):
        for quantity, rows in largest.items():
            a, b, truth = (u.flat(quantity) for u in (ours["float32"], theirs["float32"], exact))
            rows.append(np.abs([a - b, a - truth, b - truth]).max(axis=1))
    return largest
