"""What TRL's and transformers' ways to ask for 4 bits mean here: `quantize_base nf4`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from zerodrift.errors import InputError

if TYPE_CHECKING:
    from zerodrift.options.resolve import Settings

# The keywords of `model_init_kwargs` that this module reads.
MODEL_KEYWORDS = ("quantization_config", "load_in_4bit")
_FLAGS = ("bnb_4bit_quant_type", "use_bnb_nested_quant")
_FIELDS = {
    *("quant_method", "load_in_4bit", "load_in_8bit", "_load_in_4bit", "_load_in_8bit"),
    *("bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "bnb_4bit_compute_dtype"),
    *("bnb_4bit_quant_storage", "llm_int8_skip_modules", "llm_int8_threshold"),
    *("llm_int8_enable_fp32_cpu_offload", "llm_int8_has_fp16_weight"),
}


def translate_quantization(settings: Settings) -> None:
    keywords = settings["model_init_kwargs"] or {}
    if (config := keywords.get("quantization_config")) is not None:
        apply_quantization_config(config, settings)
    if (asked := keywords.get("load_in_4bit")) not in (None, False):
        apply_quantization_config({"load_in_4bit": asked}, settings)
    if settings["load_in_4bit"]:
        _ask_for_nf4(settings, "load_in_4bit", *(settings[name] for name in _FLAGS))
    elif settings["bnb_4bit_quant_type"] != "nf4" or settings["use_bnb_nested_quant"]:
        settings.notices.append(f"{' and '.join(_FLAGS)} have no effect without load_in_4bit")


def apply_quantization_config(config: Any, settings: Settings) -> None:
    """It is one of transformers' configs, or a dict of the fields of one."""

    def field(name: str) -> Any:
        return config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)

    if field("dequantize") is True:
        settings.notices.append(
            "dequantize has no effect: a quantised file gives the same values, widened or not"
        )
        return
    if field("load_in_4bit") is not True or field("load_in_8bit"):
        raise InputError(
            f"this quantization_config is not supported: {config!r}. Give a BitsAndBytesConfig "
            "with load_in_4bit=True, or none: files in MXFP4, FP8 or NF4 need no config."
        )
    if isinstance(config, Mapping) and (unknown := config.keys() - _FIELDS):
        raise InputError(f"quantization_config has no field {', '.join(sorted(unknown))}")
    if skipped := set(field("llm_int8_skip_modules") or ()) - {"lm_head"}:
        raise InputError(
            f"quantization_config skips {', '.join(sorted(skipped))}, but every projection is "
            "quantised. To choose, save the 4-bit model with transformers, and train that."
        )
    # FP4 is the default of BitsAndBytesConfig, though not of TRL's scripts.
    kind, nested = field("bnb_4bit_quant_type") or "fp4", field("bnb_4bit_use_double_quant")
    _ask_for_nf4(settings, "quantization_config", kind, nested)
    dtype = str(field("bnb_4bit_compute_dtype") or "float32").removeprefix("torch.")
    if dtype == "bfloat16":
        settings.derive("dtype", dtype, "bnb_4bit_compute_dtype")
    elif dtype != "float32":  # That is its default, so it says nothing.
        raise InputError(f"bnb_4bit_compute_dtype must be float32 or bfloat16, not {dtype}")


def _ask_for_nf4(settings: Settings, source: str, kind: str, nested: bool | None) -> None:
    settings.derive("quantize_base", "nf4", source)
    if kind not in ("nf4", "fp4"):
        raise InputError(f"bnb_4bit_quant_type must be nf4 or fp4, not {kind!r}")
    if kind != "nf4":
        settings.notices.append(
            f"{source} asks for {kind}, but the base is quantised to NF4. Load the adapter onto a "
            'model with bnb_4bit_quant_type="nf4".'
        )
    if nested:
        settings.notices.append(
            f"{source} asks for double quantisation, but the scales stay in FP32, which takes 4.5 "
            "bits a weight in place of 4.13"
        )
