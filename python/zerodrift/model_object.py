"""A transformers or PEFT model that is in memory, as files that the engine can read."""

import copy
import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from typing import Any

from zerodrift.errors import InputError
from zerodrift.hub import PROCESSOR_FILES, resolve_model
from zerodrift.terminal import notice
from zerodrift.worker import refusing


def check_model_object(model: Any) -> None:
    if not callable(getattr(model, "save_pretrained", None)):
        raise InputError(
            "model must be a hub id or a folder, or a transformers or PEFT model, "
            f"not a {type(model).__name__} object"
        )
    if getattr(model, "is_quantized", False) and not getattr(model, "is_loaded_in_4bit", False):
        raise InputError(
            "of quantised model objects only bitsandbytes' 4-bit ones are trained; give its hub id "
            "or its folder"
        )


def name_of(model: Any) -> str:
    """The hub id or folder that it was loaded from, or ""."""
    return str(getattr(getattr(model, "config", None), "name_or_path", ""))


def source_folder(model: Any) -> Path:
    """The folder that it was loaded from, which has its tokenizer."""
    if not name_of(model):
        raise InputError("the model was not loaded from files, so give processing_class")
    return resolve_model(name_of(model), weights=False)


def save_model_object(model: Any, output_dir: Path) -> Path:
    """Its folder, under `output_dir`: `verify` and saved adapters need it after the run."""
    with refusing(f"cannot save the {type(model).__name__} in {output_dir}"):
        is_peft = hasattr(model, "get_base_model")
        folder = _save_peft(model, output_dir) if is_peft else _save(model, output_dir)
    notice(
        f"a copy of the model, in {folder}, is trained; the object keeps its weights. "
        "Load the result from final/, or from where save_model writes it."
    )
    return folder


def _save_peft(model: Any, output_dir: Path) -> Path:
    if len(model.peft_config) != 1:
        raise InputError(f"the model has the adapters {list(model.peft_config)}; keep only one")
    # The base is saved too, since it may have been cast or edited after it was loaded.
    base = copy.copy(model.get_base_model())
    base.hf_quantizer = None  # With one, `save_pretrained` ignores `state_dict`.
    weights = {
        name.replace(".base_layer", ""): tensor
        for name, tensor in base.state_dict().items()
        if ".lora_" not in name
    }
    base_folder = _save(base, output_dir, state_dict=weights)
    return _save(model, output_dir, base_folder, save_embedding_layers=False)


def _copy_processor(model: Any, folder: Path) -> None:
    """A multimodal model's servers need these files, which `save_pretrained` does not write."""
    try:
        source = source_folder(model)
    except InputError:
        notice("the model's own files were not found, so what is saved may lack its processor")
        return
    for name in PROCESSOR_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, folder / name)


def _save(model: Any, output_dir: Path, base: Path | None = None, **options: Any) -> Path:
    """The folder is named by its contents, so a resume finds it, and no other model replaces it."""
    output_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=output_dir) as scratch:
        staged = Path(scratch, "model")
        model.save_pretrained(str(staged), **options)
        if base is None and hasattr(getattr(model, "config", None), "vision_config"):
            _copy_processor(model, staged)
        digest = hashlib.sha256()
        if base is not None:
            path = next(staged.rglob("adapter_config.json"))  # A named adapter has a subfolder.
            config = json.loads(path.read_bytes())
            config |= {"base_model_name_or_path": str(base), "revision": None}
            # PEFT holds these as sets, whose order differs from one process to the next.
            for key in ("target_modules", "exclude_modules"):
                if isinstance(config.get(key), list):
                    config[key].sort()
            path.write_text(json.dumps(config, indent=2, sort_keys=True))
            staged = path.parent
        for path in sorted([*staged.glob("*.json"), *staged.glob("*.safetensors")]):
            with path.open("rb") as file:
                while chunk := file.read(1 << 20):
                    digest.update(chunk)
        kind = "model" if base is None else "adapter"
        folder = output_dir.absolute() / f"initial-{kind}-{digest.hexdigest()[:12]}"
        try:
            staged.rename(folder)
        except OSError:  # An earlier start, or another rank, has written the same files.
            if not folder.is_dir():
                raise
    return folder
