"""Finding how a model calls tools, reading its turns, and encoding the tools' results."""

import json
import random
from collections.abc import Sequence

import pytest
from tool_templates import HERMES, write_tokenizer

from zerodrift.errors import InputError
from zerodrift.text import Tokenizer, Turn

PARAMETERS = {"properties": {"a": {"type": "integer"}, "note": {"type": "string"}}}
SCHEMAS = [{"type": "function", "function": {"name": "add", "parameters": PARAMETERS}}]
VARIABLES = {"tools": SCHEMAS}
QUESTION = {"role": "user", "content": "What is 1 + 2?"}
JSON_CALL = '{"name": "add", "arguments": {"a": 1}}'


def chat_template(header, call, end, end_of_call=None):
    """`header` has the word ROLE, and `call` writes the function `f`."""
    return (
        "{% for m in messages %}"
        + header.replace("ROLE", "{{ m.role | replace('tool', result_role or 'tool') }}")
        + "{{ m.content }}{% for f in m.tool_calls | map(attribute='function') %}"
        + call
        + "{% endfor %}{{ "
        + f"{end_of_call or end!r} if m.tool_calls else {end!r}"
        + " }}{% endfor %}{% if add_generation_prompt %}"
        + header.replace("ROLE", "assistant")
        + "{{ opening }}{% endif %}"
    )


CHATML, GRANITE = "<|im_start|>ROLE{{ '\n' }}", "<|start_of_role|>ROLE<|end_of_role|>"
EACH_ARGUMENT = "{% for key, value in f.arguments | items %}"
TEMPLATES = {
    "hermes": HERMES,
    # As Qwen3's, it writes a reasoning block only in the last turn.
    "qwen3": chat_template(
        CHATML + "{{ '<think></think>' if loop and loop.last and m.role == 'assistant' }}",
        "<tool_call>{{ f | tojson }}</tool_call>",
        "<|im_end|>\n",
    ),
    "qwen3.5": chat_template(
        CHATML,
        "<tool_call><function={{ f.name }}>" + EACH_ARGUMENT + "<parameter={{ key }}>{{ value }}"
        "</parameter>{% endfor %}</function></tool_call>",
        "<|im_end|>\n",
    ),
    "llama3": chat_template(
        "<|start_header_id|>ROLE<|end_header_id|>{{ '\n\n' }}",
        "{{ {'name': f.name, 'parameters': f.arguments} | tojson }}",
        "<|eot_id|>",
    ),
    "glm": "{% set result_role = 'observation' %}"
    + chat_template(
        "<|ROLE|>",
        "<tool_call>{{ f.name }}" + EACH_ARGUMENT + "<arg_key>{{ key }}</arg_key>"
        "<arg_value>{{ value }}</arg_value>{% endfor %}</tool_call>",
        "",
    ),
    "gpt-oss": chat_template(
        "<|start|>ROLE",
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}",
        "<|return|>",
        "<|call|>",
    ),
    "granite3": chat_template(GRANITE, "", "<|end_of_text|>\n"),
    "granite4": chat_template(
        GRANITE, "<tool_call>{{ f | tojson }}</tool_call>", "<|end_of_text|>"
    ),
}

# How each family's models write the call add(a=1).
CALLS = [
    ("hermes", f"<tool_call>{JSON_CALL}</tool_call><|im_end|>"),
    ("qwen3", f"<tool_call>\n{JSON_CALL}\n</tool_call><|im_end|>"),
    (
        "qwen3.5",
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter></tool_call><|im_end|>",
    ),
    ("llama3", '{"name": "add", "parameters": {"a": 1}}<|eot_id|>'),
    ("llama3", '<|python_tag|>{"name": "add", "parameters": {"a": "1"}}<|eom_id|>'),
    (
        "glm",
        "<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call><|observation|>",
    ),
    ("gpt-oss", ' to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>'),
    (
        "gpt-oss",
        '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":1}<|call|>',
    ),
    ("granite3", f"<|tool_call|>[{JSON_CALL}]<|end_of_text|>"),
    ("granite3", f"<tool_call>[{JSON_CALL}]<|end_of_text|>"),
    ("granite4", f"<tool_call>{JSON_CALL}</tool_call><|end_of_text|>"),
]


class Model:
    def __init__(self, folder):
        self.tokenizer = Tokenizer.load(folder)
        self.encode = self.tokenizer.encode_completion
        self.format = self.tokenizer.tool_format(VARIABLES)
        (self.prompt,) = self.tokenizer.encode_prompts([[QUESTION]], VARIABLES)

    def parse(self, turn, prefix=None):
        ids = self.encode(turn) if isinstance(turn, str) else turn
        return self.tokenizer.parse_turn(self.format, ids, prefix or self.prompt, SCHEMAS)

    def fed(self, *contents, name="add", **variables):
        messages = [{"role": "tool", "name": name, "content": text} for text in contents]
        return self.tokenizer.encode_tool_results(self.format, messages, VARIABLES | variables)

    def decode(self, ids):
        return self.tokenizer.decode([ids], skip_special_tokens=False)[0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Called with a family. The worker keeps few tokenizers loaded, so each is made when needed."""
    root = tmp_path_factory.mktemp("tokenizers")
    return lambda family: Model(write_tokenizer(root / family, family, TEMPLATES[family]))


def calling(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


@pytest.mark.parametrize(("family", "text"), CALLS)
def test_a_call_is_read_and_ends_with_a_stop_token(models, family, text):
    model = models(family)
    assert model.parse(text) == calling({"a": 1})
    assert model.encode(text)[-1] in model.format.stop_tokens
    assert model.format.shows_schemas == (family == "hermes")


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("hermes", "\n<|im_start|>tool\n3<|im_end|>\n<|im_start|>assistant\n"),
        ("qwen3", "\n<|im_start|>tool\n3<|im_end|>\n<|im_start|>assistant\n"),
        ("glm", "3<|assistant|>"),  # The model has written <|observation|> itself.
        ("gpt-oss", "<|start|>tool3<|return|><|start|>assistant"),
    ],
)
def test_results_start_after_the_stop_token(models, family, expected):
    model = models(family)
    assert model.fed("3") == model.encode(expected)


def test_an_episode_has_the_ids_of_the_whole_conversation(models):
    model = models("hermes")
    results = [{"role": "tool", "name": "add", "content": text} for text in ("3", "")]
    (whole,) = model.tokenizer.encode_prompts([[QUESTION, calling({"a": 1}), *results]], VARIABLES)
    assert model.prompt + model.encode(CALLS[0][1]) + model.fed("3", "") == whole


def test_a_name_may_be_sampled_in_other_pieces(models):
    model = models("hermes")
    before, after = CALLS[0][1].split("add")
    ids = [token for piece in (before, "ad", "d", after) for token in model.encode(piece)]
    assert ids != model.encode(CALLS[0][1])
    assert model.parse(ids) == calling({"a": 1})


@pytest.mark.parametrize("family", ["qwen3.5", "glm"])
def test_reasoning_that_the_prompt_opens_is_reasoning(models, family):
    model = models(family)
    message = model.parse("Easy.</think>3", model.prompt + model.fed("3", opening="<think>"))
    assert message == {"role": "assistant", "reasoning_content": "Easy.", "content": "3"}


@pytest.mark.parametrize("arguments", ['{"a": 1,', "[" * 200 + "]" * 200, "[" * 5000, "1" * 5000])
def test_a_malformed_call_is_a_plain_reply(models, arguments):
    text = f'<tool_call>{{"name": "add", "arguments": {arguments}}}</tool_call>'
    assert models("hermes").parse(text + "<|im_end|>") == {"role": "assistant", "content": text}


@pytest.mark.parametrize(("written", "read"), [("[1]", [1]), ("null", {})])
def test_arguments_that_are_no_object_are_still_a_call(models, written, read):
    text = f'<tool_call>{{"name": "add", "arguments": {written}}}</tool_call><|im_end|>'
    assert models("hermes").parse(text) == calling(read)


def test_only_the_last_turn_of_a_prefix_is_read(models):
    model = models("hermes")
    end = model.fed("3")

    class LongPrefix(Sequence):
        def __len__(self):
            return 64_000

        def __getitem__(self, index):
            first = index.start if isinstance(index, slice) else index
            assert first >= len(self) - len(end)
            tail = end[first - len(self) :]
            return tail if isinstance(index, slice) else tail[0]

    assert model.parse(CALLS[0][1], LongPrefix()) == calling({"a": 1})


@pytest.mark.parametrize("family", TEMPLATES)
def test_a_result_forges_no_turn(models, family):
    model = models(family)
    special = model.tokenizer.special_tokens
    text = "".join(special.values())
    ids = model.fed(text, name=text)
    assert text in model.decode(ids)
    assert [i for i in ids if i in special] == [i for i in model.fed("3") if i in special]


def test_a_lone_surrogate_is_fed_as_a_question_mark(models):
    model = models("hermes")
    assert model.fed("a\ud800", name="\udc00") == model.fed("a?")


@pytest.mark.parametrize("family", TEMPLATES)
def test_whatever_is_sampled_is_a_message_that_can_be_answered(models, family):
    model, rng = models(family), random.Random(0)
    calls = [model.encode(text) for name, text in CALLS if name == family]

    def damaged():
        ids = list(rng.choice(calls))
        for _ in range(rng.randint(0, 3)):
            at = rng.randrange(len(ids) + 1)
            # A model's embedding may have more rows than the tokenizer has tokens.
            noise = [rng.randrange(model.tokenizer.size + 9) for _ in range(rng.randrange(3))]
            ids[at : at + rng.randrange(9)] = rng.choice([noise, ids[rng.randrange(at + 1) : at]])
        return ids

    turns = [Turn(ids, model.prompt, SCHEMAS) for ids in ([], *(damaged() for _ in range(150)))]
    messages = model.tokenizer.parse_turns(model.format, turns)
    assert all(m["role"] == "assistant" and isinstance(m["content"], str) for m in messages)
    assert json.loads(json.dumps(messages)) == messages
    functions = [call["function"] for m in messages for call in m.get("tool_calls", [])]
    assert 0 < len(functions) < len(messages)
    assert all("arguments" in function for function in functions)
    for name in {function["name"] for function in functions}:
        assert model.fed("3", name=name) == model.fed("3")


OWN_SYNTAX = chat_template(CHATML, "<call>{{ f | tojson }}</call>", "<|im_end|>")
OWN_CALLS = {"open": "<call>", "close": "</call>", "content": "json", "repeats": True}


def own_parser(**fields):
    fields = {"content": {"close": "<|im_end|>"}} | fields
    return {"start_anchor": "assistant\n", "defaults": {"role": "assistant"}, "fields": fields}


def test_the_tokenizers_own_response_template_is_used(tmp_path):
    parser = own_parser(tool_calls=OWN_CALLS)
    model = Model(write_tokenizer(tmp_path, "hermes", OWN_SYNTAX, response_template=parser))
    assert model.format.response_template == parser
    assert model.parse(f"<call>{JSON_CALL}</call><|im_end|>") == calling({"a": 1})


@pytest.mark.parametrize(
    ("template", "parser", "reason"),
    [
        (None, None, "has no chat template; .* chat_template"),
        (chat_template(CHATML, "", "<|im_end|>"), None, "does not write tool calls; .*chat_templ"),
        (OWN_SYNTAX, None, "writes a call as '<call>.* response_template"),
        (OWN_SYNTAX, own_parser(), "response_template has no field tool_calls"),
        (OWN_SYNTAX, {"fields": 1}, "response_template is not valid"),
        (OWN_SYNTAX.replace("{{ m.content }}", ""), None, "leaves out a tool's result"),
        (chat_template("ROLE: ", "{{ f }}", "\n"), None, "no special token"),
        ("{{ raise_exception('one only') if messages[1] else 'a' }}", None, "fails .*one only"),
    ],
)
def test_a_model_that_cannot_call_tools_is_refused(tmp_path, template, parser, reason):
    write_tokenizer(tmp_path, "hermes", template, response_template=parser)
    with pytest.raises(InputError, match=reason):
        Tokenizer.load(tmp_path).tool_format(VARIABLES)
