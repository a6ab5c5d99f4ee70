"""What becomes of each kind of supervised row. tests/oracle holds the same to TRL's results."""

import csv
import json

import pytest
from runs import logs

from zerodrift import InputError, toy
from zerodrift.text import Tokenizer

CHAT = [
    {"role": "user", "content": "ab"},
    {"role": "assistant", "content": "cd"},
    {"role": "user", "content": "e"},
    {"role": "assistant", "content": "f"},
]
SHAREGPT = [
    {"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]}
    for turn in CHAT
]
ONLY_REPLIES = {"assistant_only_loss": True}


@pytest.fixture
def learned(make_sft, model, tmp_path):
    """Trains, and returns each row as text: its labels in capitals, and the EOS as a full stop."""
    tokenizer = Tokenizer.load(model)

    def spell(token, label):
        text = "." if token == toy.END_ID else tokenizer.decode([[token]])[0]
        return text.upper() if label >= 0 else text

    def train(rows, **options):
        order = {"train_sampling_strategy": "sequential", "overwrite_output_dir": True}
        make_sft(rows=rows, max_steps=1, **order, **options).train()
        lines = logs(tmp_path / "run")["examples.jsonl"]
        return ["".join(map(spell, line["input_ids"], line["labels"])) for line in lines]

    return train


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"text": "abc"}, {}, "aBC."),
        ({"text": f"abc{toy.END}"}, {}, "aBC."),
        ({"Text": "abcdef"}, {"max_length": 3}, "aBC"),
        ({"text": "abcdef"}, {"max_length": 3, "truncation_mode": "keep_end"}, "eF."),
        ({"body": "abc", "messages": CHAT}, {"dataset_text_field": "body"}, "aBC."),
        ({"q": "a", "n": 2}, {"formatting_func": lambda row: row["q"] * row["n"]}, "aA."),
        ({"prompt": "ab", "completion": "cd"}, {}, "abCD."),
        ({"prompt": "ab", "completion": "cd"}, {"completion_only_loss": False}, "aBCD."),
        ({"prompt": "a", "completion": '[{"role": "b"}]'}, {}, "a[ROLE B]."),
        ({"input_ids": [11, 12, 13], "completion_mask": [0, 0, 1]}, {}, "aBC"),
        ({"q": "ab", "a": "cd"}, {"prompt_column": "q", "answer_column": "a"}, "abCD."),
        (
            {"prompt": "a", "completion": "b"},
            {"system_prompt": "s"},
            "[system]s[user]a[assistant]B",
        ),
        ({"prompt": CHAT[:1], "completion": "cd"}, {}, "[user]ab[assistant]CD"),
        (
            {"prompt": CHAT[:3], "completion": CHAT[3:]},
            {},
            "[user]ab[assistant]cd[user]e[assistant]F",
        ),
        ({"messages": CHAT[:2], "prompt": "ab"}, {}, "[USER]AB[ASSISTANT]CD"),
        ({"messages": CHAT}, ONLY_REPLIES, "[user]ab[assistant]CD[user]e[assistant]F"),
        ({"conversations": SHAREGPT}, ONLY_REPLIES, "[user]ab[assistant]CD[user]e[assistant]F"),
        ({"messages": CHAT[1:]}, ONLY_REPLIES, "[assistant]CD[user]e[assistant]F"),
        ({"input_ids": [11, 12, 13], "labels": [11, -100, 13]}, {}, "abC"),
        ({"input_ids": [11, 12, 13], "assistant_masks": [0, 1, 0]}, {}, "aBc"),
    ],
)
def test_a_row_gives_its_ids_and_labels(learned, row, options, expected):
    assert learned([row], **options) == [expected]


def test_conversations_in_a_spreadsheet_are_conversations(learned, tmp_path):
    with (tmp_path / "rows.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["Messages"], [json.dumps(CHAT)], [repr(CHAT)]])
    assert learned(tmp_path / "rows.csv") == learned([{"messages": CHAT}] * 2)


def test_a_row_whose_prompt_fills_the_limit_is_skipped_and_counted(learned, make_sft, capsys):
    long, short = ({"prompt": "a" * length, "completion": "b"} for length in (40, 2))
    assert learned([long, short, long], max_length=32) == ["aaB."]
    assert "2 of 3 rows have no token to learn from" in capsys.readouterr().err
    figures = make_sft("other", max_length=32).evaluate([long, short])
    assert (figures["eval_rows"], figures["eval_skipped_rows"], figures["eval_num_labels"]) == (
        1,
        1,
        2,
    )
    with pytest.raises(
        InputError, match=r"no row has a token to learn from within max_length \(32"
    ):
        learned([long], max_length=32)


def test_two_rows_in_one_pack_have_the_losses_that_they_have_alone(make_sft, tmp_path):
    rows = [{"text": "ab"}, {"text": "cdef"}]  # 3 and 5 tokens, and so 2 and 4 labels
    trainer = make_sft(rows=rows, max_steps=1, router_aux_loss_coef=0)
    short, long = (trainer.evaluate([row]) for row in rows)
    assert (short["eval_num_labels"], long["eval_num_labels"]) == (2, 4)
    expected = (2 * short["eval_loss"] + 4 * long["eval_loss"]) / 6
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-14)


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([{"question": "a"}], {}, r"dataset\[0\]: found nothing to learn from"),
        ([{"text": "a"}, {"txt": "b"}], {}, r"dataset\[1\]: the row has no 'text'"),
        ([{"text": "a"}, {"text": None}], {}, r"dataset\[1\]: text must be text"),
        ([{"prompt": "a", "completion": 7}], {}, "completion must be text; found 7"),
        ([{"messages": "hello"}], {}, "messages must be a list"),
        ([{"messages": CHAT, "images": ["a.png"]}], {}, "images are not supported"),
        ([{"prompt": p, "completion": "a"} for p in ("a", CHAT[:1])], {}, "are mixed"),
        ([{"text": "a"}], ONLY_REPLIES, "assistant_only_loss needs conversations"),
        ([{"messages": m} for m in (CHAT, CHAT[:1])], ONLY_REPLIES, r"\[1\]: .* finds no reply"),
        (
            [{"messages": CHAT}],
            {"chat_template": "{{ raise_exception('no') }}"},
            r"\[0\]: the chat",
        ),
        ([{"text": "a"}], {"formatting_func": lambda row: row["b"]}, "raised KeyError: 'b'"),
        ([{"text": "a"}], {"formatting_func": lambda row: ["a"]}, "returns must be text"),
        ([{"input_ids": [1, 999]}], {}, "holds the token 999"),
        ([{"input_ids": [1, -1]}], {}, "holds -1"),
        ([{"input_ids": [1, 2], "labels": [2, -100]}], {}, "its own token, unshifted"),
        ([{"input_ids": [1, 2], "assistant_masks": [1]}], {}, "but 1 in assistant_masks"),
        ([{"input_ids": [1, 2], "labels": x} for x in ([1, 2], None)], {}, r"\[1\]: labels must"),
        ([{"input_ids": [1, 2], "seq_lengths": [1, 1]}], {}, "padded or packed"),
        ([{"input_ids": [1, 2], "position_ids": [0, 0]}], {}, "padded or packed"),
        ([{"input_ids": [1, 2], "attention_mask": [1, 0]}], {}, "the row is padded"),
    ],
)
def test_a_bad_row_is_refused_with_its_place(make_sft, rows, options, message):
    with pytest.raises(InputError, match=message):
        make_sft(rows=rows, **options)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        ({"messages": CHAT, "text": "a"}, {}, "does not see ['text']"),
        ({"messages": CHAT}, {"completion_only_loss": True}, "see assistant_only_loss"),
        ({"text": "ab"}, {"system_prompt": "s"}, "have no effect: system_prompt"),
        ({"input_ids": [1, 2]}, {"formatting_func": str}, "have no effect: formatting_func"),
        ({"messages": CHAT, "system": "a"}, {}, "does not see ['system']"),
        ({"input_ids": [1, 2], "completion_mask": [0, 1]}, {}, "needs completion_only_loss"),
        (
            {"messages": [*CHAT, {"role": "function_call", "content": "a"}]},
            ONLY_REPLIES,
            "not learned",
        ),
        (
            {"messages": [{**CHAT[1], "tool_calls": [{"name": "add", "arguments": '{"a": 1}'}]}]},
            {"chat_template": "{{ messages | tojson }}"},
            "give them as an object",
        ),
        ({"text": "abcd"}, {"max_length": 3}, "1 of 1 rows are cut"),
        ({"messages": [{**CHAT[1], "tool_calls": [{"name": "add"}]}]}, {}, "leaves out 'add'"),
        (
            {"prompt": CHAT[:1], "completion": CHAT[1:2]},
            {"chat_template_kwargs": {"opening": "x"}},
            "the prompt's end, 'x', has other tokens",
        ),
    ],
)
def test_what_the_model_will_not_see_is_announced(make_sft, capsys, row, options, message):
    make_sft(rows=[row], **options)
    assert message in capsys.readouterr().err
