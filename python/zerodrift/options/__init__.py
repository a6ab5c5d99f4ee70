"""Every option: its declaration, its check, and its translation for the engine."""

from zerodrift.options.option import Method, Option
from zerodrift.options.peft import apply_peft_config
from zerodrift.options.quantization import apply_quantization_config
from zerodrift.options.resolve import Settings, accept_all, resolve
from zerodrift.options.table import all_options, find_option

__all__ = [
    "Method",
    "Option",
    "Settings",
    "accept_all",
    "all_options",
    "apply_peft_config",
    "apply_quantization_config",
    "find_option",
    "resolve",
]
