"""How each family of models writes a reply, for tokenizers that ship no `response_template`.

The format is transformers' (see "Response parsing" in its documentation). Parsing starts after the
last `start_anchor` of the prompt. Each field of the message is the text between its `open` and its
`close`; the field without an `open` takes the text that no other claims.

Every pattern here runs on whatever a model samples, so each must stay fast on a long, broken reply.
"""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

import re
from typing import Any

ResponseTemplate = dict[str, Any]
_Field = dict[str, Any]

_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


def _any_of(*markers: str) -> str:
    """A pattern for one of the markers, with the white space that follows it."""
    return rf"(?:{'|'.join(map(re.escape, markers))})\s*"


def _template(header: str, **fields: _Field) -> ResponseTemplate:
    return {"start_anchor_pattern": header, "defaults": {"role": "assistant"}, "fields": fields}


def _text(*ends: str, strip: bool = True) -> _Field:
    return {"close_pattern": _any_of(*ends), "content_args": {"strip": strip}}


def _calls(opening: str, closing: str, arguments: str | None = None) -> _Field:
    """`opening` captures the tool's name. The arguments are JSON, unless a pattern finds each.

    Those found by a pattern are text, until the parser casts them to their types in the schema.
    """
    field = {"open_pattern": opening, "close_pattern": closing, "transform": _NAMED_CALL}
    if arguments is None:
        return field | {"repeats": True, "content": "json"}
    tags = {"tag_pattern": arguments, "value_parser": {"name": "text"}}
    return field | {"repeats": True, "content": "xml-inline", "content_args": tags}


_CHATML_HEADER = r"<\|im_start\|>assistant\n"
# Granite 3 may write its `controls`, as JSON, after the role.
_GRANITE_HEADER = r"<\|start_of_role\|>assistant[^<]*<\|end_of_role\|>"
_THINK = {"open": "<think>"} | _text("</think>")
# Where the prompt may open the reasoning, reasoning is whatever stands before a </think>.
_BEFORE_END_OF_THINK = {"open_pattern": r"\G\s*+(?:<think>)?(?=.*</think>)"} | _text("</think>")
_END_OF_CALL = _any_of("</tool_call>")


def _hermes(header: str, end: str) -> ResponseTemplate:
    """<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>"""
    whole_call = {"transform": {"type": "function", "function": "{content}"}}
    calls = _calls("\n?<tool_call>", _END_OF_CALL) | whole_call
    text = _text(end, strip=False)
    return _template(header, reasoning_content=_THINK, content=text, tool_calls=calls)


# <tool_call><function=add><parameter=a>1</parameter></function></tool_call>
_QWEN_XML = _template(
    _CHATML_HEADER,
    reasoning_content=_THINK,
    content=_text("<|im_end|>"),
    tool_calls=_calls(
        r"<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        _END_OF_CALL,
        arguments=r"<parameter=(?P<key>[^>\n]+)>(?P<value>.*?)</parameter>",
    ),
)

# <tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>
# A turn has no closing token: the model stops by writing the next speaker's header.
_GLM = _template(
    r"<\|assistant\|>(?:<think></think>|<think>)?",
    reasoning_content=_BEFORE_END_OF_THINK,
    content=_text("<|observation|>", "<|user|>"),
    tool_calls=_calls(
        r"<tool_call>(?P<name>[^\s<]+)\s*",
        _END_OF_CALL,
        arguments=r"<arg_key>(?P<key>[^<]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
    ),
)

# {"name": "add", "parameters": {"a": 1}}<|eot_id|>
# The models also put a call between <|python_tag|> and <|eom_id|>.
_LLAMA_ENDS = ("<|eot_id|>", "<|eom_id|>")
_LLAMA = _template(
    r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n",
    content=_text(*_LLAMA_ENDS),
    tool_calls=_calls(
        r'(?:<\|python_tag\|>)?\{"name":\s*"(?P<name>[^"]+)",\s*"parameters":\s*',
        r"\}" + _any_of(*_LLAMA_ENDS),
    ),
)

# The chat template writes: to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>
# The models also write: <|channel|>commentary to=functions.add <|constrain|>json<|message|>...
_GPT_OSS = _template(
    r"<\|start\|>assistant",
    thinking={"open": "<|channel|>analysis<|message|>"} | _text("<|end|>"),
    content={"open": "<|channel|>final<|message|>"} | _text("<|return|>"),
    tool_calls=_calls(
        r"to=functions\.(?:(?P<name>\S+?)<\|channel\|>commentary\s+"
        r"|(?P<name>[^\s<]+)(?:<\|channel\|>commentary)?\s*<\|constrain\|>)json<\|message\|>",
        _any_of("<|call|>"),
    ),
)


def _deepseek(name: str, arguments_end: str = "") -> ResponseTemplate:
    """A turn that follows a tool's result has no header of its own."""
    begin, end = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
    return _template(
        r"(?:<｜Assistant｜>|<｜tool▁outputs?▁end｜>)(?:</think>|<think>\n?)?",
        reasoning_content=_BEFORE_END_OF_THINK,
        content=_text("<｜end▁of▁sentence｜>"),
        tool_calls=_calls(
            rf"(?:{begin})?<｜tool▁call▁begin｜>{name}",
            rf"{arguments_end}<｜tool▁call▁end｜>\s*(?:{end})?",
        ),
    )


# For chat templates that write `tool_calls`: the one that reads such a call back is the model's.
FAMILIES = {
    "Hermes (Qwen2.5, Qwen3)": _hermes(_CHATML_HEADER, "<|im_end|>"),
    "Qwen3.5": _QWEN_XML,
    "Llama 3": _LLAMA,
    "GLM": _GLM,
    "gpt-oss": _GPT_OSS,
    "DeepSeek-V3": _deepseek(r"function<｜tool▁sep｜>(?P<name>[^\n]+)\n```json\n", r"\n```"),
    "DeepSeek-V3.1": _deepseek(r"(?P<name>[^<]+)<｜tool▁sep｜>"),
    "Granite 4": _hermes(_GRANITE_HEADER, "<|end_of_text|>"),
}

# <|tool_call|>[{"name": "add", "arguments": {"a": 1}}]
# Granite 3's chat template leaves `tool_calls` out, and only tells the model to use this token.
GRANITE_3_CALL = "<|tool_call|>"
GRANITE_3 = _template(
    _GRANITE_HEADER,
    content=_text("<|end_of_text|>"),
    tool_calls={
        "open": [GRANITE_3_CALL, "<tool_call>"],  # Granite 3.1 also spells out the second.
        "close": "<|end_of_text|>",
        "content": "json",
        "transform_each": True,
        "transform": {
            "type": "function",
            "function": {"name": "{name}", "arguments": "{arguments}"},
        },
    },
)

# Tokens that end a turn wherever a tokenizer has them, though its chat template may not write them.
UNWRITTEN_STOPS = ("<|eom_id|>",)
