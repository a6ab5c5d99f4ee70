"""The calls to transformers' `AutoTokenizer`. These functions run in the worker process."""

import contextlib
import datetime
import functools
import importlib
import json
import resource
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from zerodrift.data.text_file import read_text
from zerodrift.errors import InputError
from zerodrift.text.files import read_object
from zerodrift.worker import refusing

Chat = tuple[list[dict[str, Any]], dict[str, Any]]  # messages, and the template's variables

# A prompt that held the real date would give other weights tomorrow, and could not be resumed.
FIXED_DATE = "2025-01-01"
_TEMPLATE_SECONDS = 3


class Source(NamedTuple):
    folder: Path
    model_type: str  # With the model's name, it can overrule the class that the folder declares.
    model_name: str
    key: str  # new for each load, since the files may have changed since the last


def pipeline(source: Source) -> tuple[str, str | None, bool]:
    """The `tokenizers` pipeline that transformers builds, its EOS, and `split_special_tokens`."""
    tokenizer = _load(source)
    return tokenizer.backend_tokenizer.to_str(), tokenizer.eos_token, tokenizer.split_special_tokens


class Template:
    """A tokenizer's chat template, with a clock that stands still."""

    def __init__(self, source: Source) -> None:
        self.tokenizer = _load(source)
        self.dated = False  # whether it was given FIXED_DATE
        self._folder = source.folder

    def apply(self, messages: list[dict[str, Any]], **options: Any) -> Any:
        """As `apply_chat_template`, whose keywords include the template's variables."""
        if self.tokenizer.chat_template is None and not options.get("chat_template"):
            raise InputError(
                f"the prompts are conversations, but {self._folder} has no chat template; use "
                "plain prompts and no system_prompt, an instruction-tuned model, or the option "
                "chat_template"
            )
        templates = importlib.import_module("transformers.utils.chat_template_utils")
        clock = SimpleNamespace(now=lambda: self._now(options.get("today")))
        vars(templates)["datetime"] = clock  # that of `strftime_now`
        apply = functools.partial(
            self.tokenizer.apply_chat_template, **{"return_dict": False, **options}
        )
        with refusing("the chat template refused the prompt"), _bounded(len(str(messages))):
            return apply(_with_parts(apply, messages) or messages)

    def _now(self, today: object) -> datetime.datetime:
        self.dated |= today is None
        try:
            return datetime.datetime.fromisoformat(str(FIXED_DATE if today is None else today))
        except ValueError:
            raise InputError(
                f"'today' in chat_template_kwargs must be a date such as 2025-01-31, not {today!r}"
            ) from None


def apply_template(source: Source, chats: list[Chat], tokenize: bool) -> tuple[list[Any], bool]:
    """The text or the ids of each chat, and whether the template was given FIXED_DATE."""
    template, results = Template(source), []
    for messages, variables in chats:
        opening = {"add_generation_prompt": not variables.get("continue_final_message")}
        fixed = {"return_dict": False, "tokenize": tokenize}
        results.append(template.apply(messages, **opening | variables | fixed))
    return results, template.dated


def default_setting(model_type: str, name: str) -> Any:
    """What transformers takes a key of config.json to be, where the file leaves it out."""
    from transformers import CONFIG_MAPPING

    known = model_type in CONFIG_MAPPING
    return getattr(CONFIG_MAPPING[model_type](), name, None) if known else None


def _with_parts(apply: Any, messages: list[dict[str, Any]]) -> list[dict[str, Any]] | None:
    """The messages with the lists behind their `JoinedParts`, if the template reads those.

    A template that is made for text alone fails on a list, drops it, or prints its repr.
    """
    parts = [getattr(message.get("content"), "parts", None) for message in messages]
    if not any(parts):
        return None
    listed = [m if p is None else m | {"content": p} for m, p in zip(messages, parts, strict=True)]
    with contextlib.suppress(Exception):
        text = apply(listed, tokenize=False, return_dict=False, return_assistant_tokens_mask=False)
        if all(str(p) not in text and p["text"].strip() in text for ps in parts for p in ps or ()):
            return listed
    return None


@functools.lru_cache(maxsize=2)
def _load(source: Source) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    known = source.model_type in CONFIG_MAPPING
    config = CONFIG_MAPPING[source.model_type]() if known else PreTrainedConfig()
    config.name_or_path = source.model_name
    with refusing("transformers cannot load it"), tempfile.TemporaryDirectory() as scratch:
        _spell_out(source.folder, Path(scratch))
        tokenizer = AutoTokenizer.from_pretrained(scratch, config=config, trust_remote_code=False)
        if getattr(tokenizer.backend_tokenizer.model, "dropout", None):
            tokenizer.backend_tokenizer.model.dropout = None  # It would split a prompt at random.
    if tokenizer.chat_template is None:  # where a processor keeps it
        legacy = read_object(source.folder / "chat_template.json")
        tokenizer.chat_template = legacy.get("chat_template")
    return tokenizer


def _spell_out(folder: Path, copy: Path) -> None:
    """Files that were written by hand may have a byte-order mark, or leave out a default."""
    for path in folder.iterdir():
        if path.name == "tokenizer.json":
            text = json.dumps({"added_tokens": []} | read_object(path))
        elif path.name == "tokenizer_config.json":
            config = read_object(path)
            for key, token in config.items():
                if key.endswith("_token") and isinstance(token, dict):
                    token.setdefault("__type", "AddedToken")
            text = json.dumps(config)
        elif path.name in ("special_tokens_map.json", "added_tokens.json", "chat_template.jinja"):
            text = read_text(path)
        else:
            (copy / path.name).symlink_to(path)
            continue
        (copy / path.name).write_text(text, encoding="utf-8")


@contextlib.contextmanager
def _bounded(characters: int) -> Iterator[None]:
    """A template is a program, which may never end, or may fill the machine's memory."""
    from jinja2 import TemplateSyntaxError

    seconds = _TEMPLATE_SECONDS + characters // 100_000
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    room = pages * resource.getpagesize() + (256 << 20) + 1024 * characters
    limits = soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (room if soft < 0 else min(room, soft), hard))
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    except KeyboardInterrupt:
        raise InputError(f"the chat template did not finish within {seconds} seconds") from None
    except RecursionError:
        raise InputError("the chat template is nested too deeply, or calls itself") from None
    except TemplateSyntaxError as error:
        raise InputError(f"line {error.lineno} of the chat template: {error.message}") from None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_AS, limits)
