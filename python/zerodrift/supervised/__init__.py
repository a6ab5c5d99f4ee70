"""Datasets made ready for supervised training."""

from zerodrift.supervised.task import MEANS, SupervisedTask, read_examples

__all__ = ["MEANS", "SupervisedTask", "read_examples"]
