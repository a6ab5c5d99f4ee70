"""From a path to its rows, whatever the format."""

import itertools
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from zerodrift import hub
from zerodrift.data.decoding import read_text
from zerodrift.data.json_file import parse_json, parse_json_lines
from zerodrift.data.rows import PlacedRow, Rows, collect
from zerodrift.data.splits import CARD, Selection, data_suffix, select_files
from zerodrift.data.table_file import parse_table
from zerodrift.errors import InputError

_STARTS_AS_JSON = re.compile(r"\s*(\{|\[\s*[\[{\]])")


def read_rows(
    path: str | os.PathLike[str], selection: Selection, expected_names: Collection[str] = ()
) -> Rows:
    """The rows of a file, or of one split of a folder or a hub dataset, as they are written."""
    path = _local_path(path, selection)
    if not path.is_dir():
        selection.check_unconfigured(str(path))
        return collect(_read_file(path, selection, expected_names), str(path))
    names = [file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file()]
    chosen = select_files(names, path / CARD, str(path), selection)
    whole = Selection(held_out=selection.held_out)
    rows = (_read_file(path / name, whole, expected_names) for name in chosen)
    return collect(itertools.chain.from_iterable(rows), str(path))


def _local_path(source: str | os.PathLike[str], selection: Selection) -> Path:
    name = os.fspath(source)
    path = Path(name).expanduser()
    if name and os.path.lexists(path):
        return path
    if not isinstance(source, str) or data_suffix(name) or not hub.is_repo_id(name):
        raise InputError(f"the dataset {name!r} does not exist")
    return hub.download_dataset(
        name, CARD, lambda files, card: select_files(files, card, name, selection)
    )


def _read_file(path: Path, selection: Selection, names: Collection[str]) -> Iterator[PlacedRow]:
    suffix = data_suffix(path.name)
    if suffix != ".json":
        selection.check_unsplit(str(path), path.name)
    if suffix == ".parquet":
        return _read_parquet(path)
    text = read_text(path)
    if text.startswith("version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
    if suffix == ".json":
        return parse_json(text, str(path), selection)
    if suffix in (".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        return parse_json_lines(text, str(path))
    return parse_table(text, str(path), names)


def _read_parquet(path: Path) -> Iterator[PlacedRow]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batches = (batch.to_pylist() for batch in file.iter_batches(batch_size=1024))
            for number, row in enumerate(itertools.chain.from_iterable(batches), 1):
                yield f"{path}, row {number}", row
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InputError(f"cannot read {path} as Parquet: {error}") from None
