"""Small chat templates that call tools, and byte-level tokenizers with each family's tokens."""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

import json
from pathlib import Path
from typing import NamedTuple

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

# It needs only <|im_start|> and <|im_end|> to be tokens, as in SmolLM2's tokenizer.
HERMES = r"""
{%- if tools %}
    {{- '<|im_start|>system\nTools:' }}
    {%- for tool in tools %}{{ '\n' + (tool.function | default(tool)) | tojson }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {%- set written = {'name': call.function.name, 'arguments': call.function.arguments} %}
        {{- '<tool_call>' + written | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
""".strip()


class Tokens(NamedTuple):
    special: str  # separated by spaces: the EOS, the padding, and then the others
    plain: str = ""  # added tokens that are not special, so that decoding never skips them
    bos: str | None = None


_TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
_CHATML = "<|im_end|> <|endoftext|> <|im_start|>"
_GRANITE = "<|end_of_text|> <|pad|> <|start_of_role|> <|end_of_role|>"
FAMILIES = {
    "hermes": Tokens(_CHATML),
    "qwen2.5": Tokens(_CHATML, "<tool_call> </tool_call>"),
    "qwen3": Tokens(_CHATML, _TAGS),
    "qwen3.5": Tokens(_CHATML, _TAGS),
    "llama3": Tokens(
        "<|eot_id|> <|end_of_text|> <|begin_of_text|> <|start_header_id|> <|end_header_id|> "
        "<|eom_id|> <|python_tag|>",
        bos="<|begin_of_text|>",
    ),
    "glm": Tokens(
        "<|endoftext|> <|pad|> [gMASK] <sop> <|system|> <|user|> <|assistant|> <|observation|>",
        f"{_TAGS} <arg_key> </arg_key> <arg_value> </arg_value>",
    ),
    "gpt-oss": Tokens(
        "<|return|> <|endoftext|> <|start|> <|end|> <|message|> <|channel|> <|constrain|> <|call|>"
    ),
    "deepseek": Tokens(
        "<｜end▁of▁sentence｜> <｜▁pad▁｜> <｜begin▁of▁sentence｜>",
        "<｜User｜> <｜Assistant｜> <think> </think> <｜tool▁sep｜> "
        + " ".join(
            f"<｜tool▁{part}▁{edge}｜>"
            for part in ("call", "calls", "output", "outputs")
            for edge in ("begin", "end")
        ),
        bos="<｜begin▁of▁sentence｜>",
    ),
    "granite3": Tokens(f"{_GRANITE} <|tool_call|>"),
    "granite4": Tokens(_GRANITE, _TAGS),
}

# "add" is a token that a model can also sample as "ad" + "d". "Ċ" is the byte of a line break.
_MERGES = [("a", "d"), ("ad", "d"), ("Ċ", "Ċ")]


def write_tokenizer(folder, family="hermes", template=HERMES, **config):
    """Writes a tokenizer of fewer than 288 tokens. Keywords go into tokenizer_config.json."""
    tokens, folder = FAMILIES[family], Path(folder)
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in _MERGES]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, _MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens.special.split())
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in tokens.plain.split()])

    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    eos, pad, *_ = tokens.special.split()
    named = {"eos_token": eos, "pad_token": pad, "bos_token": tokens.bos}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **named, **config}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if template is not None:
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder
