"""Models and datasets from the Hugging Face Hub, and models to it."""

import contextlib
import importlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from zerodrift import status
from zerodrift.errors import InputError, RunError
from zerodrift.terminal import notice

_Result = TypeVar("_Result")

_REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/(\w+)")
_RETRY_SECONDS = (1, 4, 15)
_PASSING_STATUSES = (429, 500, 502, 503, 504)

# The files of a model or an adapter, as patterns within its folder.
TOKENIZER_FILES = [
    *("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
]
PROCESSOR_FILES = [
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
]
_SMALL_FILES = [
    *TOKENIZER_FILES,
    *PROCESSOR_FILES,
    *("config.json", "generation_config.json", "adapter_config.json", "base_model.json"),
    "adapter_model.safetensors",  # Its tensors say what is adapted, so a plan needs it too.
]
_INDEX = "model.safetensors.index.json"
_SHARDS = "model-[0-9][0-9][0-9][0-9][0-9]*-of-[0-9][0-9][0-9][0-9]*[0-9].safetensors"
_SAVED_FILES = [*_SMALL_FILES, "model.safetensors", _INDEX, _SHARDS]
# Subfolders and consolidated files hold second copies of the weights, for other programs.
_UNWANTED_FILES = ["*/*.safetensors", "consolidated*"]


def is_repo_id(name: str) -> bool:
    return _REPO_ID.fullmatch(name) is not None


def check_repo_id(name: str) -> None:
    if not is_repo_id(name):
        raise InputError(f"{name!r} is not a hub id such as 'user/model'; set hub_model_id")


def resolve_model(
    name_or_path: str | os.PathLike[str], *, revision: str | None = None, weights: bool = True
) -> Path:
    """The folder of a local model or, after a download to the hub's cache, of a hub model."""
    name = os.fspath(name_or_path)
    folder = Path(name).expanduser()
    if name and os.path.isdir(folder):  # noqa: PTH112 (Path.is_dir raises on an overlong name)
        pickled = any(folder.glob("pytorch_model*.bin")) or (folder / "adapter_model.bin").exists()
        if weights and pickled and not any(folder.glob("*.safetensors")):
            raise _no_safetensors(name)
        return folder
    if os.path.lexists(folder):
        raise InputError(f"{name} is not a folder; give the one that holds the model's config.json")
    if not isinstance(name_or_path, str) or not is_repo_id(name):
        raise InputError(f"the model folder {name!r} does not exist")

    from huggingface_hub import errors, snapshot_download

    wanted = _SMALL_FILES + ["*.safetensors", _INDEX] * weights
    download = partial(snapshot_download, allow_patterns=wanted, ignore_patterns=_UNWANTED_FILES)
    with _download_errors(name, "model", revision), _bars_on_a_terminal_only():
        try:
            snapshot = Path(_retrying(lambda: download(name, revision=revision)))
        except errors.IncompleteSnapshotError as error:
            # Offline. transformers fetches fewer files than we ask for, but all that it needs.
            snapshot = Path(error.snapshot_path)
            if weights and not any(snapshot.glob("*.safetensors")):
                raise
            notice(f"the hub is out of reach, so {name} is read from those files that are cached")
    if weights and not any(snapshot.glob("*.safetensors")):
        raise _no_safetensors(name)
    return snapshot


def cached_model(folder: str | os.PathLike[str]) -> tuple[str, str] | None:
    """The hub id and revision of a folder in the hub's cache."""
    cached = _SNAPSHOT.fullmatch(os.fspath(folder))
    return (cached[1].replace("--", "/"), cached[2]) if cached else None


@contextlib.contextmanager
def dataset_outline(repo_id: str, card: str) -> Iterator[tuple[Path, str]]:
    """A folder with the dataset's card and an empty file for each other one; and its commit.

    With it, `datasets` can choose a split's files before any is downloaded, and also offline.
    """
    from huggingface_hub import errors, get_cached_repo_tree, snapshot_download

    download = partial(snapshot_download, repo_id, repo_type="dataset", allow_patterns=[card])
    with _download_errors(repo_id, "dataset", None), _bars_on_a_terminal_only():
        folder = Path(_retrying(download))
        try:
            tree = get_cached_repo_tree(repo_id, repo_type="dataset", revision=folder.name)
            names = [file.path for file in tree]
        except errors.CachedRepoTreeNotFoundError:
            names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
            notice(
                f"the hub is out of reach, so the splits of {repo_id} are made of those files that "
                f"are cached in {folder}"
            )
    with tempfile.TemporaryDirectory(prefix="zerodrift-") as scratch:
        outline = Path(scratch).resolve()
        for path in (outline / name for name in names):
            if path.resolve().is_relative_to(outline):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes((folder / card).read_bytes() if path == outline / card else b"")
        yield outline, folder.name


def download_dataset(repo_id: str, commit: str, names: list[str]) -> Path:
    """The folder in the hub's cache that then has these files."""
    from huggingface_hub import hf_hub_download

    download = partial(hf_hub_download, repo_id, repo_type="dataset", revision=commit)
    with _download_errors(repo_id, "dataset", None), _bars_on_a_terminal_only():
        paths = [_retrying(partial(download, name)) for name in names]
    return Path(paths[0]).parents[names[0].count("/")]


def check_push(repo_id: str, *, private: bool | None = None, token: str | None = None) -> None:
    """Creates the repository, so that a bad name or token fails before any training."""
    check_repo_id(repo_id)

    from huggingface_hub import HfApi

    try:
        _retrying(lambda: HfApi(token=token).create_repo(repo_id, private=private, exist_ok=True))
    except Exception as error:  # The client's transport, and so its errors, vary by version.
        raise InputError(f"push_to_hub cannot write to {repo_id}: {_reason(error)}") from None


def push_folder(
    folder: str | os.PathLike[str],
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | None = None,
) -> str:
    """Uploads a model's folder in one commit, and returns the repository's address.

    The files of an earlier model or adapter go, since transformers might load them instead.
    """
    return _upload(Path(folder), repo_id, private, token, delete_patterns=_SAVED_FILES)


def push_checkpoint(
    folder: str | os.PathLike[str],
    repo_id: str,
    strategy: str,
    *,
    private: bool | None = None,
    token: str | None = None,
) -> None:
    """Uploads what `hub_strategy` asks for after a save. A failure does not end the run."""
    if strategy == "end":
        return
    upload = partial(_upload, Path(folder), repo_id, private, token)
    subfolder = {"checkpoint": "last-checkpoint", "all_checkpoints": Path(folder).name}
    try:
        upload(allow_patterns=_SAVED_FILES, delete_patterns=_SAVED_FILES)
        if strategy in subfolder:
            upload(path_in_repo=subfolder[strategy], delete_patterns=["*"])
    except RunError as error:
        notice(f"{error}, and training goes on")


def _upload(
    folder: Path, repo_id: str, private: bool | None, token: str | None, **options: Any
) -> str:
    check_repo_id(repo_id)
    if not folder.is_dir():
        raise InputError(f"the model folder {str(folder)!r} does not exist")

    from huggingface_hub import HfApi

    api = HfApi(token=token)
    upload = partial(api.upload_folder, commit_message="Train with zerodrift", **options)
    try:
        with _bars_on_a_terminal_only():
            repo = _retrying(lambda: api.create_repo(repo_id, private=private, exist_ok=True))
            _retrying(lambda: upload(repo_id=repo.repo_id, folder_path=folder))
    except Exception as error:  # The client's transport, and so its errors, vary by version.
        raise RunError(
            f"could not push to {repo_id}: {_reason(error)}. The model is safe in {folder}"
        ) from None
    return str(repo)


def _retrying(request: Callable[[], _Result]) -> _Result:
    """The client retries the transfer of a file, but not a request about a repository."""
    for seconds in _RETRY_SECONDS:
        try:
            return request()
        except Exception as error:
            if (code := _status(error) or _status(error.__cause__)) not in _PASSING_STATUSES:
                raise
            notice(f"the hub answered HTTP {code}; trying again in {seconds} s")
            time.sleep(seconds)
    return request()


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextlib.contextmanager
def _bars_on_a_terminal_only() -> Iterator[None]:
    bars = importlib.import_module("huggingface_hub.utils")  # It has no list of exports.
    with status.paused(), contextlib.ExitStack() as restore:
        # The variable overrides these calls, with a warning.
        chosen = "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ or bars.are_progress_bars_disabled()
        if not (chosen or sys.stderr.isatty()):
            bars.disable_progress_bars()
            restore.callback(bars.enable_progress_bars)
        yield


@contextlib.contextmanager
def _download_errors(name: str, kind: str, revision: str | None) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError:
        raise InputError(
            f"the {kind} {name!r} is gated; accept its terms on the hub, then run `hf auth login`"
        ) from None
    except errors.RevisionNotFoundError:
        raise InputError(f"the {kind} {name!r} has no revision {revision!r}") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise InputError(
            f"the {kind} {name!r} is neither a local path nor on the hub; "
            "if it is private, run `hf auth login`"
        ) from None
    except Exception as error:  # The client's transport, and so its errors, vary by version.
        raise InputError(
            f"the {kind} {name!r} is not a local path, and could not be downloaded from the hub: "
            f"{_reason(error.__cause__ or error)}"
        ) from None


def _reason(error: BaseException) -> str:
    if (code := _status(error)) in (401, 403):
        return f"access was refused (HTTP {code}); check the name, and run `hf auth login`"
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _no_safetensors(name: str) -> InputError:
    return InputError(
        f"{name} has no safetensors weights, and pickled .bin weights are not read; "
        "load the model in transformers and call save_pretrained to convert it"
    )
