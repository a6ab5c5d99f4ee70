"""Which files of a folder or a hub repository hold one split of one configuration."""

import fnmatch
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from zerodrift.data.decoding import read_text
from zerodrift.data.yaml_file import parse_yaml
from zerodrift.errors import InputError
from zerodrift.terminal import notice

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


@dataclass(frozen=True)
class Selection:
    """The part of a source to read. A `held_out` one has its own options, and its own default."""

    split: str | None = None
    config_name: str | None = None
    held_out: bool = False

    def split_among(self, names: Collection[str], source: str) -> str:
        wanted = self.split
        if wanted is not None and wanted not in names:
            wanted = _SPLIT_WORDS.get(wanted, wanted)
        defaults = ("validation", "test") if self.held_out else ("train",)
        return _choose(names, wanted, defaults, source, "split", self._option("split"))

    def config_among(self, names: Collection[str], source: str) -> str:
        option = self._option("config")
        return _choose(names, self.config_name, ("default",), source, "configuration", option)

    def check_unsplit(self, source: str, file_name: str = "") -> None:
        """A source with no splits is a training split, and also the one that its name says."""
        split = _SPLIT_WORDS.get(self.split or "", self.split)
        if split in (None, _split_in(file_name)) or (split == "train" and not self.held_out):
            return
        raise InputError(
            f"{source} has no splits, so {self._option('split')} {self.split!r} names nothing"
        )

    def check_unconfigured(self, source: str) -> None:
        if self.config_name not in (None, "default"):
            raise InputError(
                f"{source} has no configurations, so {self._option('config')} "
                f"{self.config_name!r} names nothing"
            )

    def _option(self, kind: str) -> str:
        return f"{'eval' if self.held_out else 'dataset'}_{kind}"


def select_files(names: Iterable[str], card: Path, source: str, selection: Selection) -> list[str]:
    """Chooses among relative paths. The dataset card decides if it can, and else the names do."""
    files = sorted(filter(_is_data_file, names))
    layout = _layout_from_card(files, card) or _layout_from_names(files)
    if not layout:
        raise InputError(f"{source} holds no JSONL, JSON, CSV, TSV or Parquet file")
    splits = layout[selection.config_among(layout, source)]
    if unnamed := splits.pop("", None):
        notice(f"in {source}, these files name no split and are not read: {', '.join(unnamed)}")
    return splits[selection.split_among(splits, source)]


def _choose(
    names: Collection[str],
    wanted: str | None,
    defaults: Iterable[str],
    source: str,
    kind: str,
    option: str,
) -> str:
    if wanted is None and len(names) == 1:
        return next(iter(names))
    for name in defaults if wanted is None else [wanted]:
        if name in names:
            return name
    problem = f"no {kind} {wanted!r}" if wanted else f"several {kind}s"
    raise InputError(f"{source} has {problem}; set {option} to one of {list(names)}")


def _split_in(path: str) -> str:
    """The innermost word decides: train_data/test.csv is a test split."""
    words = reversed(re.split(r"[^a-z]+", path.lower()))
    return next((_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS), "")


def _is_data_file(name: str) -> bool:
    parts = PurePosixPath(name).parts
    hidden = any(part.startswith((".", "__")) for part in parts)
    return data_suffix(name) is not None and not hidden and parts[-1] not in _METADATA


def _layout_from_names(files: list[str]) -> _Layout:
    layout: _Layout = {}
    for name in files:
        folders = PurePosixPath(name).parts[:-1]
        config = "/".join(f for f in folders if f != "data" and f.lower() not in _SPLIT_WORDS)
        layout.setdefault(config or "default", {}).setdefault(_split_in(name), []).append(name)
    for splits in layout.values():
        if "" in splits and "train" not in splits:
            splits["train"] = splits.pop("")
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
