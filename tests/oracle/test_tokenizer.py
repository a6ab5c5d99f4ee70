"""Our token ids and texts against those of transformers, on real tokenizers."""

import datetime
import json
import random
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer, LlamaTokenizer

from zerodrift.hub import resolve_model
from zerodrift.text import Tokenizer, tokenizer_folder

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"

# Whitespace before a digit is where SmolLM2's tokenizer.json and transformers disagree.
TEXTS = [
    "What is 12 + 345?",
    " leading, trailing ",
    "Steps:\n\n1.  2\t\t3",
    "naïve 数学 👩‍🔬 e\u0301",
    "<|im_end|>one <|end_of_text|> two</s>three",
]
CHATS = [[{"role": "user", "content": text}] for text in TEXTS] + [
    [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
]


def write_sentencepiece_style(folder):
    """Llama 2's kind of file, which marks spaces in its normalizer and adds a BOS."""
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), "▁", "t", "▁t"]
    vocab = {token: index for index, token in enumerate(tokens)}
    tokenizer = LlamaTokenizer(vocab=vocab, merges=[("▁", "t")], add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}t {{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)
    mark_spaces = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    stages = {"normalizer": {"type": "Sequence", "normalizers": mark_spaces}, "pre_tokenizer": None}
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | stages))
    return folder


@pytest.fixture(scope="module", params=[SMOLLM2, GRANITE, "sentencepiece"])
def pair(request, tmp_path_factory):
    if request.param == "sentencepiece":
        folder = write_sentencepiece_style(tmp_path_factory.mktemp("llama"))
    else:
        folder = resolve_model(request.param, weights=False)
    return Tokenizer.load(folder), AutoTokenizer.from_pretrained(folder)


def test_size_and_eos_agree(pair):
    ours, theirs = pair
    assert (ours.size, ours.eos_token_ids) == (len(theirs), [theirs.eos_token_id])


def test_plain_prompts_and_completions_get_the_same_ids(pair):
    ours, theirs = pair
    assert ours.encode_prompts(TEXTS) == theirs(text=TEXTS)["input_ids"]
    bare = theirs(text=TEXTS, add_special_tokens=False)["input_ids"]
    assert [ours.encode_completion(text) for text in TEXTS] == bare


def test_conversations_get_the_same_ids(pair, monkeypatch):
    ours, theirs = pair
    day = datetime.date(2031, 5, 6)
    clock = SimpleNamespace(now=lambda: day)
    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
    expected = theirs.apply_chat_template(CHATS, add_generation_prompt=True, return_dict=True)
    assert ours.encode_prompts(CHATS, {"today": day}) == expected["input_ids"]


def test_random_ids_decode_to_the_same_text(pair):
    ours, theirs = pair
    draw = random.Random(0)
    sequences = [draw.choices(range(limit), k=20) for limit in (260, ours.size) for _ in range(100)]
    assert ours.decode(sequences) == theirs.batch_decode(sequences, skip_special_tokens=True)


def test_a_tokenizer_object_keeps_the_changes_made_to_it(tmp_path):
    theirs = AutoTokenizer.from_pretrained(SMOLLM2)
    theirs.add_special_tokens({"eos_token": "<|stop|>"})
    theirs.chat_template = "{{ messages[-1].content }}{{ eos_token }}"
    ours = Tokenizer.load(tokenizer_folder(theirs, tmp_path))
    assert ours.eos_token_ids == [theirs.eos_token_id]
    assert ours.encode_prompts(CHATS) == theirs.apply_chat_template(CHATS)["input_ids"]
