"""Tiny models that write turns as each family does, under that family's real chat template.

A turn has the family's own markers, and one made-up token for each stretch of text between them.
So encoding a turn's text again would give other ids than were sampled.
"""

import itertools
import json
import math
import re
from collections import Counter, defaultdict
from importlib.resources import files
from typing import NamedTuple

from safetensors.numpy import load_file, save_file
from scripted_model import START, add_tokens, follow
from tool_templates import write_tokenizer
from transformers import AutoTokenizer

from zerodrift import toy
from zerodrift.hub import resolve_model

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
_RAMBLING, _REPLY = "and on ", "It is 3."
_CONFIG = {
    "vocab_size": 320,
    "hidden_size": 48,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    # Every token goes to both. Among so many tokens, rounding could tip a close choice of experts.
    "num_experts": 2,
    "max_position_embeddings": 4096,
    "eos_token_id": None,
}


class Family(NamedTuple):
    template: str  # the name of TRL's copy, or a hub id
    call: str  # with NAME, and either ARGUMENTS for JSON, or VALUE for the value of `n`
    stops: tuple[str, str]  # after a call, and after a reply
    turn: str = "{}"  # what stands around a turn's calls
    reply: str = _REPLY
    between: str | None = ""  # what joins two calls; None if a turn holds only one

    def calling(self, *calls):
        """Each call is a name, and a number for `n` or else the text of malformed arguments."""
        texts = [
            self.call.replace("NAME", name)
            .replace("VALUE", str(n))
            .replace("ARGUMENTS", n if isinstance(n, str) else json.dumps({"n": n}))
            for name, n in calls
        ]
        return self.turn.format((self.between or "").join(texts)) + self.stops[0]


_HM = "Hm.\n</think>\n\n"
_JSON = '{"name": "NAME", "arguments": ARGUMENTS}'
_HERMES = f"<tool_call>\n{_JSON}\n</tool_call>"
_XML = "<tool_call>\n<function=NAME>\n<parameter=n>\nVALUE\n</parameter>\n</function>\n</tool_call>"
_CHATML_STOPS = ("<|im_end|>", "<|im_end|>")

# By the name of the family's tokens in tool_templates.
FAMILIES = {
    "qwen2.5": Family("qwen2_5", _HERMES, _CHATML_STOPS),
    "qwen3": Family(
        "qwen3", _HERMES, _CHATML_STOPS, f"<think>\n{_HM}{{}}", f"<think>\n{_HM}{_REPLY}"
    ),
    "qwen3.5": Family("qwen3_5_think", _XML, _CHATML_STOPS, _HM + "{}", _HM + _REPLY),
    "llama3": Family(
        "llama3_1",
        '{"name": "NAME", "parameters": ARGUMENTS}',
        ("<|eot_id|>", "<|eot_id|>"),
        between=None,
    ),
    "glm": Family(
        "glm4moe",
        "<tool_call>NAME\n<arg_key>n</arg_key><arg_value>VALUE</arg_value></tool_call>",
        ("<|observation|>", "<|user|>"),
        "<think>Hm.</think>{}",
        f"<think>Hm.</think>{_REPLY}",
    ),
    "gpt-oss": Family(
        "gptoss",
        " to=functions.NAME<|channel|>commentary json<|message|>ARGUMENTS",
        ("<|call|>", "<|return|>"),
        reply=f"<|channel|>final<|message|>{_REPLY}",
        between=None,
    ),
    "granite3": Family(
        GRANITE, _JSON, ("<|end_of_text|>", "<|end_of_text|>"), "<|tool_call|>[{}]", between=", "
    ),
}


def chat_template(family):
    if family.template == GRANITE:
        return AutoTokenizer.from_pretrained(resolve_model(GRANITE, weights=False)).chat_template
    return (files("trl") / "chat_templates" / f"{family.template}.jinja").read_text("utf-8")


def write_model(folder, name, calls, rambles=False):
    """A model that writes turns with these calls, a reply, or text that never ends.

    Each of `calls` is the calls of a turn; those that the family cannot write are left out. The
    model knows only which token follows which, so it also recombines the turns at their markers.
    """
    family = FAMILIES[name]
    toy.write_model(folder, **_CONFIG)
    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer(folder, name, chat_template(family)))
    # The released models list their stop tokens here, and TRL needs them to.
    stops = tokenizer.convert_tokens_to_ids(list(family.stops))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": stops}))

    texts = [
        family.calling(*turn) for turn in calls if len(turn) == 1 or family.between is not None
    ]
    marker = f"({'|'.join(map(re.escape, tokenizer.get_added_vocab()))})"
    turns = [re.split(marker, text) for text in (*texts, family.reply + family.stops[1])]
    counts = defaultdict(Counter)  # by text, of the texts that follow it
    for turn in turns + [[_RAMBLING, _RAMBLING]] * rambles:
        for before, after in itertools.pairwise([START, *filter(None, turn)]):
            counts[before][after] += 1
    script = {
        state: {text: text if text in counts else START for text in following}
        for state, following in counts.items()
    }
    _tune(follow(folder, script), counts, add_tokens(folder, script))
    return folder


def _tune(folder, counts, ids):
    """Gives the script's choices about the odds of their counts, and makes gradients comparable.

    The script's marks are large terms that many tokens share. They cancel in a gradient, which
    would cost either library two of FP32's digits. So the likely logits are moved to about 0, the
    layers are kept from reading the marks, and the other dimensions are made to matter more.
    """
    weights, marks = load_file(folder / "model.safetensors"), len(counts)
    head = weights["lm_head.weight"]
    head[:, :marks] -= head[:, :marks].max(axis=0)
    head[:, :marks] *= 1.25  # Off the script, nothing keeps a probability that FP32 could notice.
    head[:, marks:] *= 5
    for column, following in enumerate(counts.values()):
        for text, count in following.items():
            head[ids[text], column] = math.log(count) / math.sqrt(head.shape[1])
    for name, values in weights.items():
        if "layernorm" in name:
            values[:marks], values[marks:] = 0, 20
        elif re.search(r"\.([qkv]_proj|gate|gate_proj|up_proj)\.", name):
            values[:, :marks] = 0
        elif re.search(r"\.(o|down)_proj\.", name):
            values[:marks] = 0
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
