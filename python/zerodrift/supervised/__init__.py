"""Datasets made ready for supervised training."""

from zerodrift.supervised.task import SupervisedTask, read_examples

__all__ = ["SupervisedTask", "read_examples"]
