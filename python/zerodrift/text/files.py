"""What a folder's tokenizer files say, read as transformers reads them."""

import json
from pathlib import Path
from typing import Any

from zerodrift.data.decoding import read_text
from zerodrift.errors import InputError

Json = dict[str, Any]

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_object(path: Path) -> Json:
    """A missing file is an empty object."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path} must hold a JSON object")
    return value


def read_config(folder: Path) -> Json:
    config = read_object(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in config:  # which makes the older file obsolete
        return config
    return config | read_object(folder / "special_tokens_map.json")


def special_tokens(config: Json) -> dict[str, str]:
    """The named ones, such as `eos_token`."""
    named = {key: _content(value) for key, value in config.items() if key.endswith("_token")}
    return {key: token for key, token in named.items() if isinstance(token, str)}


def read_chat_template(folder: Path, config: Json) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    template = config.get("chat_template")
    template = template or read_object(folder / "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if isinstance(template, dict):
        template = template.get("default")
    return template if isinstance(template, str) else None


def read_pipeline(folder: Path, config: Json, model_folder: Path) -> Json:
    """tokenizer.json, with the changes that transformers makes as it loads the file."""
    pipeline = read_object(folder / "tokenizer.json")
    pipeline.update(padding=None, truncation=None)
    if pipeline["model"].get("dropout"):
        pipeline["model"]["dropout"] = None  # It would split a prompt at random.
    _add_declared_tokens(pipeline, config)

    # These classes build their own first stages, whatever the file has. For the model types that
    # transformers knows to be mislabelled, it keeps to the file.
    kind = str(config.get("tokenizer_class")).removesuffix("Fast")
    if read_object(model_folder / "config.json").get("model_type", "llama") != "llama":
        return pipeline
    if kind == "GPT2Tokenizer":
        return pipeline | _gpt2_stages(config)
    if kind == "LlamaTokenizer" and pipeline["model"].get("byte_fallback"):
        return pipeline | _llama_stages(config)
    return pipeline


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _add_declared_tokens(pipeline: Json, config: Json) -> None:
    added = {token["content"]: token for token in pipeline.get("added_tokens") or []}
    for token_id, token in (config.get("added_tokens_decoder") or {}).items():
        flags = {flag: bool(token.get(flag)) for flag in _TOKEN_FLAGS}
        added[token["content"]] = {"id": int(token_id), "content": token["content"], **flags}
    vocabulary = pipeline["model"].get("vocab")
    for content in special_tokens(config).values():
        if content not in added and isinstance(vocabulary, dict) and content in vocabulary:
            flags = dict.fromkeys(_TOKEN_FLAGS, False) | {"special": True}
            added[content] = {"id": vocabulary[content], "content": content, **flags}
    pipeline["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])


def _gpt2_stages(config: Json) -> Json:
    splitter = {
        "type": "ByteLevel",
        "add_prefix_space": bool(config.get("add_prefix_space")),
        "trim_offsets": True,
        "use_regex": True,
    }
    return {"normalizer": None, "pre_tokenizer": splitter}


def _llama_stages(config: Json) -> Json:
    scheme = "always" if config.get("legacy") else "first"
    splitter = {
        "type": "Metaspace",
        "replacement": "\u2581",
        "prepend_scheme": "never" if config.get("add_prefix_space") is False else scheme,
        "split": False,
    }
    return {"normalizer": None, "pre_tokenizer": splitter}
