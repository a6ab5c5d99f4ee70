"""The precisions in which the oracle runs."""

from contextlib import contextmanager, nullcontext

import torch
from torch.overrides import TorchFunctionMode


class WithoutFloat32(TorchFunctionMode):
    """Turns each request for FP32 into FP64, and fails if an FP32 tensor appears all the same.

    A transformers model in FP64 still casts to FP32 in its norms, RoPE, softmax and routers.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        def widen(argument):
            return torch.float64 if argument is torch.float32 else argument

        if function is torch.Tensor.float:
            function = torch.Tensor.double
        keywords = {name: widen(value) for name, value in (kwargs or {}).items()}
        result = function(*map(widen, args), **keywords)
        if isinstance(result, torch.Tensor) and result.dtype is torch.float32:
            raise TypeError(f"{function} gave FP32 in an FP64 run")
        return result


@contextmanager
def float64():
    torch.set_default_dtype(torch.float64)
    try:
        with WithoutFloat32():
            yield
    finally:
        torch.set_default_dtype(torch.float32)


def forward_in(precision):
    """`bfloat16` is autocast over FP32 weights, which is what TRL's `bf16=True` does."""
    if precision == "bfloat16":
        return torch.autocast("cpu", torch.bfloat16)
    return float64() if precision == "float64" else nullcontext()
