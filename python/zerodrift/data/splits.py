"""Which files of a folder or a hub repository hold one split of one configuration."""

import fnmatch
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from zerodrift.data.decoding import read_text
from zerodrift.data.yaml_file import parse_yaml
from zerodrift.errors import InputError

CARD = "README.md"

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}

_Layout = dict[str, dict[str, list[str]]]  # files, by configuration and then by split


def data_suffix(name: str) -> str | None:
    suffix = PurePosixPath(name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in _SUFFIXES else None


def select_files(
    names: Iterable[str], card: Path, source: str, split: str | None, config_name: str | None
) -> list[str]:
    """Chooses among relative paths. The dataset card decides if it can, and else the names do."""
    files = sorted(filter(_is_data_file, names))
    layout = _layout_from_card(files, card) or _layout_from_names(files)
    if not layout:
        raise InputError(f"{source} holds no JSONL, JSON, CSV, TSV or Parquet file")
    splits = layout[choose(layout, config_name, "default", "configuration", source)]
    if split is not None and split not in splits:
        split = _SPLIT_WORDS.get(split, split)
    return splits[choose(splits, split, "train", "split", source)]


def choose(choices: Iterable[str], wanted: str | None, default: str, kind: str, source: str) -> str:
    names = list(choices)
    if wanted is None and len(names) == 1:
        return names[0]
    name = wanted or default
    if name not in names:
        problem = f"no {kind} {wanted!r}" if wanted else f"several {kind}s"
        raise InputError(f"{source} has {problem}; name one of {names}")
    return name


def _is_data_file(name: str) -> bool:
    parts = PurePosixPath(name).parts
    hidden = any(part.startswith((".", "__")) for part in parts)
    return data_suffix(name) is not None and not hidden and parts[-1] not in _METADATA


def _layout_from_names(files: list[str]) -> _Layout:
    layout: _Layout = {}
    for name in files:
        # The innermost word decides: train_data/test.csv is a test split.
        words = reversed(re.split(r"[^a-z]+", name.lower()))
        split = next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), "")
        folders = PurePosixPath(name).parts[:-1]
        config = "/".join(f for f in folders if f != "data" and f.lower() not in _SPLIT_WORDS)
        layout.setdefault(config or "default", {}).setdefault(split, []).append(name)
    for splits in layout.values():
        if "" in splits:
            splits.setdefault("train", splits.pop(""))
    return layout


def _layout_from_card(files: list[str], card: Path) -> _Layout:
    front_matter = card.is_file() and re.match(r"---\n(.*?)\n---", read_text(card), re.DOTALL)
    if not front_matter or "configs:" not in front_matter[1]:
        return {}
    layout: _Layout = {}
    try:
        for config in parse_yaml(front_matter[1], str(card)).get("configs", []):
            splits = layout[str(config.get("config_name", "default"))] = {}
            for entry in _listed(config["data_files"]):
                if isinstance(entry, str):
                    entry = {"split": "train", "path": entry}
                for pattern in _listed(entry["path"]):
                    matches = fnmatch.filter(files, pattern.replace("**/", "*"))
                    splits.setdefault(str(entry["split"]), []).extend(matches)
            if config.get("default"):
                layout["default"] = splits
    except (AttributeError, KeyError, TypeError):
        return {}  # The card does not list files in the usual way, which leaves their names.
    return layout


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
