"""Our reading of sampled turns, and the ids of tools' results, against TRL's, live."""

import json
import random
import re
from importlib.resources import files
from types import SimpleNamespace

import pytest
from tool_templates import HERMES, write_tokenizer
from transformers import AutoTokenizer
from trl import GRPOTrainer
from trl import chat_template_utils as trl_templates

from zerodrift.chat_template import edited
from zerodrift.errors import InputError
from zerodrift.hub import resolve_model
from zerodrift.text import Tokenizer, Turn

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# TRL's copy of a real chat template, and the family whose tokens it writes.
TEMPLATES = {
    "qwen2_5": "qwen2.5",
    "qwen3": "qwen3",
    "qwen3_instruct_2507": "qwen3",
    "qwen3_thinking_2507": "qwen3",
    "qwen3_5_think": "qwen3.5",
    "qwen3_5_nothink": "qwen3.5",
    "qwen3_coder": "qwen3.5",
    "llama3_1": "llama3",
    "llama3_2": "llama3",
    "glm4moe": "glm",
    "glm4_7": "glm",
    "glm5_1": "glm",
    "gptoss": "gpt-oss",
    "deepseekv3": "deepseek",
    "deepseekv3_v5": "deepseek",
}
TYPES = {"a": "integer", "b": "number", "note": "string", "flag": "boolean", "items": "array"}
PARAMETERS = {name: {"type": kind, "description": name} for name, kind in TYPES.items()}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": {"properties": PARAMETERS}}
SCHEMAS = [{"type": "function", "function": FUNCTION}]
QUESTION = {"role": "user", "content": "What is 1 + 2?"}


def calling(*arguments, **fields):
    calls = [{"type": "function", "function": {"name": "add", "arguments": a}} for a in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


def result(content, name="add"):
    return {"role": "tool", "name": name, "content": content}


REPLIES = [
    {"role": "assistant", "content": "It is 3, naïve 数学.\n"},
    {"role": "assistant", "content": "3", "reasoning_content": "Easy.", "thinking": "Easy."},
    calling({}),
    calling({"a": 1, "b": 2.5, "note": "75001", "flag": True, "items": [1, {"c": None}]}),
    calling({"a": "1", "note": " two\nlines "}, content="Let me see."),
    calling({"a": 1}, reasoning_content="Use the tool.", thinking="Use the tool."),
]


def real_template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")


def trl_suffix(tokenizer, messages, stops, variables):
    """TRL's method, on the attributes that its trainer would have set."""
    preserving = trl_templates.is_chat_template_prefix_preserving(tokenizer)
    trainer = SimpleNamespace(
        processing_class=tokenizer,
        _tokenizer=tokenizer,
        _is_vlm=False,
        chat_template=None if preserving else trl_templates.get_training_chat_template(tokenizer),
        chat_template_kwargs=variables,
        eos_token_ids=stops,
    )
    return GRPOTrainer._get_tool_suffix_ids(trainer, messages)


class Pair:
    def __init__(self, folder, family, variables):
        self.family, self.variables = family, variables
        self.ours = Tokenizer.load(folder)
        self.theirs = trl_templates.add_response_schema(AutoTokenizer.from_pretrained(folder))
        self.format = self.ours.tool_format(variables | {"tools": SCHEMAS})

    def prompt(self, messages):
        return self.ours.encode_prompts([messages], self.variables | {"tools": SCHEMAS})[0]

    def sampled(self, reply):
        """The ids with which a model would write the reply after the question."""
        options = self.variables | {"tools": SCHEMAS}
        if self.family == "deepseek" and "tool_calls" in reply:
            arguments = (json.dumps(call["function"]["arguments"]) for call in reply["tool_calls"])
            reply = reply | {"tool_calls": calling(*arguments)["tool_calls"]}
        closed = self.ours.render([QUESTION, reply], options | {"add_generation_prompt": False})
        opened = self.ours.render([QUESTION], options)
        # The prompt may have opened or closed the reasoning in another way than this reply does.
        header = opened if closed.startswith(opened) else re.sub(r"(\s*</?think>)+\s*$", "", opened)
        assert closed.startswith(header)
        text = closed.removeprefix(header).rstrip()
        if self.family == "glm":
            text += "<|observation|>" if "tool_calls" in reply else "<|user|>"
        return self.ours.encode_completion(text)

    def assert_parsed_alike(self, turns, prefix):
        ours = self.ours.parse_turns(self.format, [Turn(ids, prefix, SCHEMAS) for ids in turns])
        for ids, message in zip(turns, ours, strict=True):
            expected = trl_templates.parse_response(self.theirs, ids, prefix, SCHEMAS)
            assert message == expected, self.theirs.decode(ids)
        return ours


@pytest.fixture(scope="module", params=TEMPLATES)
def folder_and_family(request, tmp_path_factory):
    family, folder = TEMPLATES[request.param], tmp_path_factory.mktemp(request.param)
    return write_tokenizer(folder, family, real_template(request.param)), family


@pytest.fixture(scope="module", params=[{}, {"enable_thinking": False}], ids=["default", "nothink"])
def pair(request, folder_and_family):
    return Pair(*folder_and_family, request.param)


def test_whole_and_cut_off_turns_are_read_as_trl_reads_them(pair):
    replies = REPLIES + [calling({"a": 1}, {"a": 2})] * (pair.family != "llama3")
    whole = [pair.sampled(reply) for reply in replies]
    messages = pair.assert_parsed_alike(whole, pair.prompt([QUESTION]))
    assert "tool_calls" in messages[3]
    cut = [ids[:length] for ids in whole for length in range(1, len(ids))]
    pair.assert_parsed_alike(cut, pair.prompt([QUESTION]))


def test_a_later_turn_is_read_as_trl_reads_it(pair):
    fed = pair.ours.encode_tool_results(pair.format, [result("3")], pair.variables)
    prefix = pair.prompt([QUESTION]) + (pair.sampled(REPLIES[5]) + fed) * 3
    pair.assert_parsed_alike([pair.sampled(reply) for reply in REPLIES], prefix)


@pytest.mark.parametrize("arguments", ['{"a": 1,', "[1]", "null", '"a"', ""])
def test_malformed_arguments_are_read_as_trl_reads_them(pair, arguments):
    text = pair.theirs.decode(pair.sampled(calling({"note": {"a": 1}})))
    broken = text.replace('{"note": {"a": 1}}', arguments).replace('{"a": 1}', arguments)
    assert broken != text
    pair.assert_parsed_alike([pair.ours.encode_completion(broken)], pair.prompt([QUESTION]))


def test_spliced_turns_are_read_as_trl_reads_them(pair):
    rng, whole = random.Random(0), [pair.sampled(reply) for reply in REPLIES]
    # We also read the calls that Llama and gpt-oss write with these tokens; TRL does not.
    ours_alone = ("<|eom_id|>", "<|python_tag|>", "<|constrain|>")
    markers = [i for text, i in pair.theirs.get_added_vocab().items() if text not in ours_alone]

    def spliced():
        ids = list(rng.choice(whole))
        for _ in range(rng.randint(1, 3)):
            other, at = rng.choice(whole), rng.randrange(len(ids) + 1)
            start = rng.randrange(len(other))
            pieces = [[rng.choice(markers)], [rng.randrange(256)], other[start : start + 30]]
            ids[at : at + rng.randrange(4)] = rng.choice(pieces)
        return ids

    pair.assert_parsed_alike([spliced() for _ in range(200)], pair.prompt([QUESTION]))


RESULTS = [
    [result("3")],
    [result("")],
    [result('\n\n "naïve" 数学 \\ \n')],
    [result("{'error': 'Tool sub not found.'}", "sub"), result("4")],
]


@pytest.mark.parametrize("messages", RESULTS)
def test_results_get_trls_ids(pair, messages):
    ours = pair.ours.encode_tool_results(pair.format, messages, pair.variables | {"tools": SCHEMAS})
    assert ours == trl_suffix(pair.theirs, messages, pair.format.stop_tokens, pair.variables)


def test_a_result_that_spells_control_tokens_has_trls_text_but_not_the_tokens(pair):
    special = pair.ours.special_tokens
    messages = [result("".join(special.values()))]
    ours, harmless = pair.ours.encode_tool_results_batch(
        pair.format, [messages, [result("3")]], pair.variables
    )
    theirs = trl_suffix(pair.theirs, messages, pair.format.stop_tokens, pair.variables)
    assert pair.theirs.decode(ours) == pair.theirs.decode(theirs)
    assert [i for i in ours if i in special] == [i for i in harmless if i in special]


def test_every_turn_ends_with_a_stop_token(pair):
    assert {pair.sampled(reply)[-1] for reply in REPLIES} <= set(pair.format.stop_tokens)
    assert pair.format.shows_schemas == (pair.family != "deepseek")


@pytest.mark.parametrize("name", ["smollm2", "llama3", "qwen2_5_vl"])
def test_we_refuse_the_templates_that_trl_refuses(tmp_path, name):
    write_tokenizer(tmp_path, "llama3" if name == "llama3" else "hermes", real_template(name))
    assert not trl_templates.supports_tool_calling(AutoTokenizer.from_pretrained(tmp_path))
    with pytest.raises(InputError, match="cannot call tools"):
        Tokenizer.load(tmp_path).tool_format()


@pytest.mark.parametrize("template", [HERMES, real_template("qwen3")], ids=["hermes", "qwen3"])
def test_results_get_trls_ids_under_a_real_vocabulary(template):
    ours = edited(Tokenizer.load(resolve_model(SMOLLM2, weights=False)), template, None)
    theirs, format = AutoTokenizer.from_pretrained(ours.folder), ours.tool_format()
    assert trl_templates.supports_tool_calling(theirs)
    expected = [trl_suffix(theirs, messages, format.stop_tokens, {}) for messages in RESULTS]
    assert ours.encode_tool_results_batch(format, RESULTS) == expected


def test_granite_3_calls_tools_though_trl_refuses_it():
    folder = resolve_model(GRANITE, weights=False)
    ours, theirs = Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)
    assert not trl_templates.supports_tool_calling(theirs)

    variables = {"tools": SCHEMAS}
    format, (prompt,) = ours.tool_format(variables), ours.encode_prompts([[QUESTION]], variables)
    text = '<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]'
    ids = ours.encode_completion(text + "<|end_of_text|>")
    assert ours.parse_turn(format, ids, prompt, SCHEMAS) == calling({"a": 1})
    fed = ours.encode_tool_results(format, [result("3")], variables)
    conversation = [QUESTION, {"role": "assistant", "content": text}, result("3")]
    assert [prompt + ids + fed] == ours.encode_prompts([conversation], variables)
    assert fed == trl_suffix(theirs, [result("3")], format.stop_tokens, {})
