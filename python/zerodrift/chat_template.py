"""The chat template that a run uses, and the token with which it ends a reply."""

import json
import shutil
import tempfile
import weakref
from pathlib import Path
from typing import Any

from zerodrift.data.text_file import read_text
from zerodrift.errors import InputError
from zerodrift.hub import TOKENIZER_FILES
from zerodrift.options import Settings
from zerodrift.text import Tokenizer
from zerodrift.text.files import read_object


def chosen_template(settings: Settings) -> str | None:
    """The Jinja text of a template that an option puts in the place of the tokenizer's own."""
    given = settings.values.get("chat_template")
    variable = (settings["chat_template_kwargs"] or {}).get("chat_template")
    if given and variable:
        raise InputError("give chat_template or chat_template_kwargs['chat_template'], not both")
    if not (text := given or variable):
        return None
    if "{" in str(text):
        return str(text)
    if variable:
        raise InputError(
            f"chat_template_kwargs['chat_template'] must be Jinja text, not {variable!r}; "
            "the option chat_template also takes a file"
        )
    return read_text(Path(text).expanduser())


def edited(tokenizer: Tokenizer, template: str | None, eos_token: str | None) -> Tokenizer:
    """A copy of its files with this template alone, or this EOS. The copy is what gets saved."""
    if eos_token is not None and tokenizer.token_id(eos_token) is None:
        raise InputError(f"eos_token is {eos_token!r}, which is no token of the tokenizer")
    folder = Path(tempfile.mkdtemp(prefix="zerodrift-"))
    for name in TOKENIZER_FILES:
        if not (template and "chat_template" in name) and (tokenizer.folder / name).exists():
            shutil.copyfile(tokenizer.folder / name, folder / name)
    for path in (folder / "tokenizer_config.json", folder / "special_tokens_map.json"):
        config = read_object(path)
        changed = {k: v for k, v in config.items() if not (template and k == "chat_template")}
        if eos_token is not None:
            changed["eos_token"] = eos_token
        if changed != config:
            path.write_text(json.dumps(changed, indent=2))
    if template:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    copy = Tokenizer(folder, tokenizer.model_folder)
    weakref.finalize(copy, shutil.rmtree, folder, ignore_errors=True)
    return copy


def end_of_turn(tokenizer: Tokenizer, variables: dict[str, Any]) -> list[int]:
    """The special token that the template writes after a reply, if it writes one."""
    turns = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "REPLY"}]
    try:
        closed = {"add_generation_prompt": False, "continue_final_message": False}
        text = tokenizer.render(turns, variables | closed)
    except InputError:  # If the dataset's own prompts fail too, they say so.
        return []
    first = tokenizer.encode_completion(text.partition("REPLY")[2].lstrip())[:1]
    return first if tokenizer.decode([first]) == [""] else []
