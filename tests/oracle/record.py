"""Rewrites the FP64 oracle's values that tests/python/test_recorded_oracle.py reads.

PYTHONPATH=python:tests/python ~/.cache/zerodrift/oracle/bin/python tests/oracle/record.py
"""

from reference import Reference
from safetensors.numpy import save_file
from tiny_models.draws import add_stale_logprobs, random_groups, random_weights
from tiny_models.recorded import RECORDED, SEED, options_for, summary
from tiny_models.tensors import fuse
from tiny_models.variants import VARIANTS


def record(variant):
    weights, groups = random_weights(variant, SEED), random_groups(variant, SEED)
    reference = Reference(variant.config, "float64")
    reference.load(weights)
    add_stale_logprobs(groups, reference.logprobs(groups), SEED)
    return summary(reference.update(options_for(variant), groups), fuse(variant.config, weights))


if __name__ == "__main__":
    values = {
        f"{name}/{quantity}": array
        for name, variant in VARIANTS.items()
        for quantity, array in record(variant).items()
    }
    save_file(values, RECORDED)
