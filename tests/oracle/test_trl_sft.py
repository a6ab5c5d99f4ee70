"""Supervised training against TRL's SFTTrainer, live: ids, labels, losses and weights."""

import itertools
import json
import shutil
from importlib.resources import files

import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from tiny_models.draws import random_weights
from tiny_models.files import write_model
from tiny_models.variants import VARIANTS, Variant
from tool_templates import write_tokenizer
from transformers import AutoTokenizer, EarlyStoppingCallback, TrainingArguments
from trl_replay import assert_same_weights

import zerodrift
from zerodrift import _engine
from zerodrift.hub import resolve_model
from zerodrift.text import Tokenizer
from zerodrift.text.conversations import Conversation

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
VARIANT = Variant(
    VARIANTS["qwen3_moe"].config | {"vocab_size": 49152, "router_aux_loss_coef": 0.05}
)
PAIRS = [
    ("What is 12 + 345?", " It is 357."),
    ("Name a colour.\n", "Green, like moss after rain."),
    ("naïve 数学", " \n yes"),
    ("The wor", "d is cut in two"),
    ("Say nothing", "<|im_end|>"),
]
TOOLS = [
    {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": {}}}
]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def turns(pairs):
    return [turn for prompt, reply in pairs for turn in (user(prompt), assistant(reply))]


CHATS = [{"messages": turns(PAIRS[first : first + 1 + first % 3])} for first in range(4)]
CHATS += [{"messages": [{"role": "system", "content": "Be brief."}, *turns(PAIRS[:2])]}]
TOOL_USE = [
    {
        "messages": [
            user(f"{prompt} And 2 + 3?"),
            assistant("", tool_calls=[CALL]),
            {"role": "tool", "content": "5"},
            assistant("Five."),
        ],
        "tools": json.dumps(TOOLS),
    }
    for prompt, _ in PAIRS
]
TEXTS = [{"text": prompt + reply} for prompt, reply in PAIRS]
COMPLETIONS = [{"prompt": prompt, "completion": reply} for prompt, reply in PAIRS]
REPLIES = [{"prompt": row["messages"][:-1], "completion": row["messages"][-1:]} for row in CHATS]
LONG_REPLIES = [
    {"prompt": row["messages"][:1], "completion": row["messages"][1:]} for row in CHATS[:4]
]
IDS = [
    {"input_ids": list(range(20, 25 + n)), "completion_mask": [0, 0, 1, 0, 1] + [1] * n}
    for n in range(5)
]
ONLY_REPLIES = {"assistant_only_loss": True}

# Rows, options, and the name of one of TRL's copies of a real template.
CASES = {
    "text": (TEXTS, {}, None),
    "text-cut": (TEXTS, {"max_length": 6}, None),
    "text-cut-from-the-end": (COMPLETIONS, {"max_length": 6, "truncation_mode": "keep_end"}, None),
    "text-own-eos": (TEXTS, {"eos_token": "<|endoftext|>"}, None),
    "completion": (COMPLETIONS, {}, None),
    "completion-and-prompt": (COMPLETIONS, {"completion_only_loss": False}, None),
    "completion-cut-away": (COMPLETIONS, {"max_length": 7}, None),
    "completion-dft": (COMPLETIONS, {"loss_type": "dft", "adam_epsilon": 1e-6}, None),
    "conversation": (CHATS, {}, None),
    "conversation-replies": (CHATS, ONLY_REPLIES, None),
    "conversation-marked": (CHATS, ONLY_REPLIES, "qwen3_training"),
    "conversation-rewritten": (CHATS, {}, "qwen3"),
    "reply": (REPLIES, {}, None),
    "reply-both-masks": (LONG_REPLIES, ONLY_REPLIES, None),
    "tools": (TOOL_USE, {}, "qwen2_5"),
    "tools-replies": (TOOL_USE, ONLY_REPLIES, "qwen2_5"),
    "ids-unmasked": (IDS, {}, None),
    "ids": (IDS, {"completion_only_loss": True}, None),
}


def template(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    write_model(folder, VARIANT, random_weights(VARIANT, seed=0))
    AutoTokenizer.from_pretrained(resolve_model(SMOLLM2, weights=False)).save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def exact_gradient_norm(monkeypatch):
    """In FP32, PyTorch's norm of a large head loses its small terms, up to 1e-4 of the whole."""

    def clip(_, parameters, limit):
        parameters = list(parameters)
        norm = torch.cat([one.grad.flatten() for one in parameters]).double().norm().float()
        torch.nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        return norm

    monkeypatch.setattr("accelerate.Accelerator.clip_grad_norm_", clip)


def with_template(base, name, folder):
    if name is None:
        return base
    shutil.copytree(base, folder / "model")
    (folder / "model" / "chat_template.jinja").write_text(template(name))
    return folder / "model"


def trainer_of(library, model, rows, folder, callbacks=None, **options):
    own = {
        "model_init_kwargs": {"dtype": "float32", "experts_implementation": "eager"},
        "use_cpu": True,
        "bf16": False,
        "gradient_checkpointing": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "train_sampling_strategy": "sequential",
    }
    dataset = Dataset.from_list(rows)
    args = library.SFTConfig(str(folder / library.__name__), **own | options)
    return library.SFTTrainer(
        str(model), args, train_dataset=dataset, eval_dataset=dataset, callbacks=callbacks
    )


def logged_rows(folder):
    lines = (folder / "zerodrift" / "examples.jsonl").read_text().splitlines()
    by_row = {line["row"]: line for line in map(json.loads, lines)}
    return [(line["input_ids"], line["labels"][1:]) for line in by_row.values()]


def rows_of(theirs):
    return [(row["input_ids"], row["labels"][1:]) for row in theirs.train_dataset]


@pytest.mark.parametrize("case", CASES)
def test_ids_labels_losses_and_weights_are_trls(case, base, tmp_path):
    rows, extra, name = CASES[case]
    model = with_template(base, name, tmp_path)
    options = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 3,
        "per_device_eval_batch_size": len(rows),
        "learning_rate": 1e-2,
        "adam_epsilon": 1e-3,
        "weight_decay": 0.1,
        **extra,
    }
    ours, theirs = (trainer_of(side, model, rows, tmp_path, **options) for side in (zerodrift, trl))
    ours.train()
    theirs.train()

    assert logged_rows(tmp_path) == rows_of(theirs)
    steps = zip(ours.state.log_history[:-1], theirs.state.log_history[:-1], strict=True)
    for line, expected in steps:
        for key in (
            "loss",
            "grad_norm",
            "learning_rate",
            "entropy",
            "mean_token_accuracy",
            "num_tokens",
            "aux_loss",
            "epoch",
        ):
            assert line[key] == pytest.approx(expected[key], rel=1e-5), key
    assert_same_weights(VARIANT, tmp_path / "zerodrift" / "final", theirs.model)


def test_accumulation_and_evaluation_are_trls_on_a_dense_model(base, tmp_path):
    model = tmp_path / "dense"
    shutil.copytree(base, model, ignore=shutil.ignore_patterns("*.safetensors", "config.json"))
    config = VARIANTS["llama"].config | {"vocab_size": 49152}
    _engine.create_model(str(model), config, 0)
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
    options |= {"learning_rate": 0.1, "adam_epsilon": 1e-5, "num_train_epochs": 6}
    ours, theirs = (
        trainer_of(side, model, COMPLETIONS, tmp_path, **options) for side in (zerodrift, trl)
    )
    assert ours.train().training_loss == pytest.approx(theirs.train().training_loss, rel=1e-4)
    measured, expected = ours.evaluate(), theirs.evaluate()
    assert 0 < expected["eval_mean_token_accuracy"] < 1
    for key in ("eval_loss", "eval_entropy", "eval_mean_token_accuracy"):
        assert measured[key] == pytest.approx(expected[key], rel=1e-3), key


def labelled_text(base, name, rows, folder, **options):
    """Our ids as text, and the text of each stretch of labels."""
    model = with_template(base, name, folder)
    trainer_of(zerodrift, model, rows, folder, max_steps=1, **options).train()
    ((ids, labels),) = logged_rows(folder)
    tokenizer = AutoTokenizer.from_pretrained(model)
    stretches = np.split(labels, np.flatnonzero(np.diff(np.array(labels) >= 0)) + 1)
    row = rows[0]
    messages = row.get("messages") or row["prompt"] + row["completion"]
    assert ids == tokenizer.apply_chat_template(messages, return_dict=False)
    return tokenizer.decode(ids), [tokenizer.decode(one) for one in stretches if one[0] >= 0]


def test_two_replies_with_reasoning_under_qwen3s_template_are_each_learned_once(
    base, tmp_path, capsys
):
    messages = turns([("A?", "<think>first</think>One."), ("B?", "<think>second</think>Two.")])
    text, labelled = labelled_text(
        base, "qwen3", [{"messages": messages}], tmp_path, **ONLY_REPLIES
    )
    assert labelled == ["One.<|im_end|>\n", "<think>\nsecond\n</think>\n\nTwo.<|im_end|>\n"]
    assert text.count("<think>") == 1
    assert "the chat template leaves out 'first'" in capsys.readouterr().err


def test_a_tool_call_that_qwen3s_template_rewrites_is_still_found(base, tmp_path):
    messages = [*TOOL_USE[0]["messages"], user("B?"), assistant("Two.")]
    messages[1] = assistant("", tool_calls=[CALL], reasoning_content="hmm")
    _, labelled = labelled_text(base, "qwen3", [{"messages": messages}], tmp_path, **ONLY_REPLIES)
    assert labelled == [
        '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call><|im_end|>\n',
        "Five.<|im_end|>\n",
        "<think>\n\n</think>\n\nTwo.<|im_end|>\n",
    ]


@pytest.mark.parametrize("options", [{}, ONLY_REPLIES], ids=["completion", "assistant"])
def test_a_reply_after_a_template_that_opens_the_think_block_gets_no_second_one(
    options, base, tmp_path
):
    rows = [{"prompt": [user("A?")], "completion": [assistant("a</think>b")]}]
    text, labelled = labelled_text(base, "qwen3_thinking_2507", rows, tmp_path, **options)
    assert labelled == ["a\n</think>\n\nb<|im_end|>\n"]
    assert text.count("<think>") == text.count("</think>") == 1


@pytest.mark.parametrize(
    ("name", "tokens", "expected"),
    [
        ("phi3", ["<|user|>", "<|assistant|>", "<|end|>"], "A1<|end|>\n"),
        ("gptoss", ["<|start|>", "<|end|>", "<|return|>"], "<|channel|>final<|message|>A1<|end|>"),
        ("llama3_2", ["<|start_header_id|>", "<|eot_id|>"], "A1<|eot_id|>"),
        ("gemma3", ["<start_of_turn>", "<end_of_turn>"], "A1<end_of_turn>\n"),
    ],
)
def test_a_reply_ends_with_its_own_turn_under_other_templates(
    name, tokens, expected, base, tmp_path
):
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.add_tokens(tokens, special_tokens=True)
    tokenizer.chat_template = template(name)
    tokenizer.save_pretrained(tmp_path)
    chat = Conversation("", [], turns([("Q1", "A1"), ("Q2", "A2")]), {})
    (row,) = Tokenizer.load(tmp_path).encode_conversations([chat], find_replies=True)
    first, _ = (
        list(run)
        for on, run in itertools.groupby(zip(row.ids, row.in_reply, strict=True), lambda p: p[1])
        if on
    )
    assert tokenizer.decode([token for token, _ in first]) == expected


@pytest.mark.parametrize("name", ["glm4moe", "glm4_7"])
def test_under_glm_a_reply_ends_with_the_next_speakers_header(name, tmp_path):
    tokenizer = Tokenizer.load(write_tokenizer(tmp_path, "glm", template(name)))
    call = assistant("", tool_calls=[CALL])
    result = {"role": "tool", "content": "5"}
    messages = [user("Q1"), call, result, assistant("A1"), user("Q2"), assistant("A2")]
    chats = [Conversation("", [], messages[:length], {}) for length in (6, 2)]
    whole, cut = tokenizer.encode_conversations(chats, find_replies=True)
    pairs = itertools.groupby(zip(whole.ids, whole.in_reply, strict=True), lambda pair: pair[1])
    replies = [[token for token, _ in run] for on, run in pairs if on]
    texts = tokenizer.decode(replies, skip_special_tokens=False)
    endings = ["</tool_call><|observation|>", "A1<|user|>", "A2<|user|>"]
    assert [text[-len(end) :] for text, end in zip(texts, endings, strict=True)] == endings
    assert tokenizer.stop_headers() == [whole.ids[-1], cut.ids[-1]]
    assert tokenizer.encode_conversations(chats, find_replies=False)[0].ids == whole.ids


def test_a_reply_keeps_a_first_character_that_the_generation_prompt_has_too(base, tmp_path):
    rows = [{"messages": turns([("A?", "<answer>1</answer>"), ("B?", "Two.")])}]
    _, labelled = labelled_text(base, "qwen3_thinking_2507", rows, tmp_path, **ONLY_REPLIES)
    assert labelled[0] == "<answer>1</answer><|im_end|>\n"


def test_transformers_own_arguments_are_understood(base, tmp_path):
    args = TrainingArguments(str(tmp_path), use_cpu=True, max_steps=3)
    ours = zerodrift.SFTTrainer(str(base), args, train_dataset=TEXTS).args
    assert (ours.max_steps, ours.learning_rate) == (3, args.learning_rate)


def test_trls_own_config_is_understood(base, tmp_path):
    args = trl.SFTConfig(str(tmp_path), use_cpu=True, max_length=64, gradient_accumulation_steps=2)
    ours = zerodrift.SFTTrainer(str(base), args, train_dataset=TEXTS).args
    assert (ours.max_length, ours.prompts_per_step, ours.learning_rate) == (64, 16, 2e-5)
    every = {
        field.name: field.default
        for field in trl.SFTConfig.__dataclass_fields__.values()
        if field.init
    }
    assert every.keys() - set(dir(ours)) == {
        name
        for name in every
        if name.startswith(("dataloader_", "ddp_", "torch_compile_", "fsdp_"))
    }


def test_transformers_early_stopping_ends_both_at_one_step_with_one_best(base, tmp_path):
    options = {
        **{
            "max_steps": 12,
            "learning_rate": 1e-2,
            "adam_epsilon": 1e-3,
            "router_aux_loss_coef": 0.0,
        },
        **{"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1},
        **{"load_best_model_at_end": True, "save_total_limit": 2},
        **{"metric_for_best_model": "loss", "greater_is_better": True},  # so the first is the best
    }
    ends = []
    for side in (zerodrift, trl):
        trainer = trainer_of(side, base, TEXTS, tmp_path, [EarlyStoppingCallback(3)], **options)
        trainer.train()
        kept = sorted(path.name for path in (tmp_path / side.__name__).glob("checkpoint-*"))
        ends.append((trainer.state.global_step, trainer.state.best_global_step, kept))
        if side is zerodrift:
            assert trainer.evaluate()["eval_loss"] == trainer.state.best_metric
    assert ends[0] == ends[1] == (4, 1, ["checkpoint-1", "checkpoint-4"])
