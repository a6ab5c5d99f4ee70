"""The model card: a README.md in the form that the Hugging Face Hub reads."""

from collections.abc import Sequence
from pathlib import Path

from zerodrift.hub import is_repo_id
from zerodrift.terminal import notice

_SIGNATURES = {
    "grpo": "by GRPO with zerodrift.",
    "sft": "by supervised fine-tuning with zerodrift.",
}


def write_model_card(
    folder: Path,
    name: str,
    base: str,
    dataset: str | None,
    tags: str | Sequence[str] | None,
    method: str,
) -> Path:
    """Returns the file. A README.md that is no earlier card stays as it is."""
    from huggingface_hub import ModelCard, ModelCardData

    def on_hub(source: str | None) -> str | None:
        return source if source and is_repo_id(source) and not Path(source).exists() else None

    more = [tags] if isinstance(tags, str) else list(tags or ())
    data = ModelCardData(
        base_model=on_hub(base),
        datasets=on_hub(dataset),
        model_name=name,
        tags=list(dict.fromkeys(["zerodrift", method, *more])),
    )
    origin = f"`{on_hub(base) or Path(base).name}`"
    rows = f" on `{on_hub(dataset) or Path(dataset).name}`" if dataset else ""
    text = f"# {name}\n\nThis is {origin}, trained{rows} {_SIGNATURES[method]}\n"
    path = folder / "README.md"
    endings = tuple(signature.encode() for signature in _SIGNATURES.values())
    if path.exists() and not path.read_bytes().rstrip().endswith(endings):
        notice(f"{path} is someone's own writing, so the model card goes to MODEL_CARD.md")
        path = folder / "MODEL_CARD.md"
    ModelCard(f"---\n{data.to_yaml()}\n---\n\n{text}").save(path)
    return path
