"""Models and datasets from the Hugging Face Hub, and models to it."""

import contextlib
import importlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from zerodrift.errors import InputError, RunError

_REPO_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_SNAPSHOT = re.compile(r".*/models--([^/]+)/snapshots/(\w+)")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
    "adapter_config.json",
    "adapter_model.safetensors",  # Its tensors say what is adapted, so a plan needs it too.
    "base_model.json",
]
_WEIGHT_FILES = ["*.safetensors", "model.safetensors.index.json"]
# Subfolders and consolidated files hold second copies of the weights, for other programs.
_UNWANTED_FILES = ["*/*", "consolidated*"]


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

    from huggingface_hub import snapshot_download

    with _download_errors(name, "model", revision), _bars_on_a_terminal_only():
        snapshot = snapshot_download(
            name,
            revision=revision,
            allow_patterns=_SMALL_FILES + _WEIGHT_FILES * weights,
            ignore_patterns=_UNWANTED_FILES,
        )
    if weights and not any(Path(snapshot).glob("*.safetensors")):
        raise _no_safetensors(name)
    return Path(snapshot)


def download_dataset(
    repo_id: str, card: str, select: Callable[[list[str], Path], list[str]]
) -> Path:
    """Downloads the card, then the files that `select(names, card_path)` picks."""
    from huggingface_hub import HfApi, constants, hf_hub_download, snapshot_download

    with _download_errors(repo_id, "dataset", None), _bars_on_a_terminal_only():
        folder = Path(snapshot_download(repo_id, repo_type="dataset", allow_patterns=[card]))
        commit = folder.name
        # The list is kept, since offline a partly filled cache would pass for the whole dataset.
        listing = Path(constants.HF_ASSETS_CACHE, "zerodrift", "listings", f"{commit}.json")
        try:
            names = json.loads(listing.read_bytes())
        except (OSError, ValueError):
            names = HfApi().list_repo_files(repo_id, repo_type="dataset", revision=commit)
            listing.parent.mkdir(parents=True, exist_ok=True)
            listing.write_text(json.dumps(names))
        for name in select(names, folder / card):
            hf_hub_download(repo_id, name, repo_type="dataset", revision=commit)
    return folder


def name_base_by_hub_id(adapter: Path) -> None:
    """Makes an adapter whose base is in the hub's cache name it in a way that others can use."""
    if not (path := adapter / "adapter_config.json").exists():
        return
    config = json.loads(path.read_bytes())
    if cached := _SNAPSHOT.fullmatch(config["base_model_name_or_path"]):
        config |= {"base_model_name_or_path": cached[1].replace("--", "/"), "revision": cached[2]}
        staged = path.with_suffix(".partial")
        staged.write_text(json.dumps(config, indent=2) + "\n")
        staged.replace(path)


def push_folder(
    folder: str | os.PathLike[str],
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | None = None,
) -> str:
    """Uploads a model's folder in one commit, and returns the repository's address."""
    check_repo_id(repo_id)
    if not Path(folder).is_dir():
        raise InputError(f"the model folder {os.fspath(folder)!r} does not exist")

    from huggingface_hub import HfApi

    api = HfApi(token=token)
    try:
        repo = api.create_repo(repo_id, private=private, exist_ok=True)
        api.upload_folder(
            repo_id=repo.repo_id, folder_path=Path(folder), commit_message="Train with zerodrift"
        )
    except Exception as error:  # The client's transport, and so its errors, vary by version.
        raise RunError(
            f"could not push to {repo_id}: {_reason(error)}. The model is safe in {folder}"
        ) from None
    return str(repo)


@contextlib.contextmanager
def _bars_on_a_terminal_only() -> Iterator[None]:
    bars = importlib.import_module("huggingface_hub.utils")  # It has no list of exports.
    with contextlib.ExitStack() as restore:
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
    status = getattr(getattr(error, "response", None), "status_code", None)
    if status in (401, 403):
        return f"access was refused (HTTP {status}); check the name, and run `hf auth login`"
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__


def _no_safetensors(name: str) -> InputError:
    return InputError(
        f"{name} has no safetensors weights, and pickled .bin weights are not read; "
        "load the model in transformers and call save_pretrained to convert it"
    )
