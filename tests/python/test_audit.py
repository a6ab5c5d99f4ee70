"""`audit`, on log-probs whose errors are known."""

import json
import math

import pytest
from runs import write_rows
from servers import serving

from zerodrift import _engine


@pytest.fixture
def rows(cli, model):
    flags = {"num_generations": 4, "max_completion_length": 40, "ignore_eos": True}
    return cli("generate", model=model, prompt="12=", **flags).records()


@pytest.fixture
def audit(cli, model, tmp_path):
    return lambda rows: cli("audit", model=model, dataset=write_rows(tmp_path / "in.jsonl", rows))


def test_our_own_log_probs_do_not_differ_even_in_nine_digits(audit, rows):
    short = [row | {"logprobs": [float(f"{v:.9g}") for v in row["logprobs"]]} for row in rows]
    (found,) = audit(short).records()
    assert (found["tokens"], found["differing_tokens"], found["max_difference"]) == (160, 0, 0)
    assert found["worst"] == [] and found["routes"] is None
    assert found["ratios"]["sequence_min"] == found["ratios"]["token_max"] == 1


def test_planted_errors_are_found_and_measured(audit, rows):
    rows[2]["logprobs"][20] -= 0.5
    rows[0]["logprobs"][3] += 0.125
    rows[1]["logprobs"][0] = None
    rows[3] |= {"logprobs": [-9.0, *rows[3]["logprobs"][1:]], "completion_mask": [0] + [1] * 39}
    (found,) = audit(rows).records()
    worst = [(one["row"], one["position"], one["difference"]) for one in found["worst"]]
    assert worst == [(2, 20, 0.5), (0, 3, 0.125)]
    assert (found["tokens"], found["differing_tokens"]) == (158, 2)
    assert (found["max_difference"], found["mean_difference"]) == (0.5, 0.625 / 158)
    ranges = [(r["from"], r["tokens"], r["max_difference"]) for r in found["by_position"]]
    assert ranges == [(0, 62, 0.125), (16, 64, 0.5), (32, 32, 0)]
    assert found["ratios"]["token_max"] == pytest.approx(math.exp(0.5))
    assert found["ratios"]["sequence_min"] == pytest.approx(math.exp(-0.125))
    assert found["ratios"]["clipped_share"] == 1 / 158


def test_errors_on_the_nearest_ties_show_as_such(audit, rows, model):
    policy = _engine.Policy(str(model), {})
    margins = [policy.route_margins(r["prompt_ids"] + r["completion_ids"])[2:-1] for r in rows]
    ranked = sorted((m, i, t) for i, own in enumerate(margins) for t, m in enumerate(own))
    for (_, row, position), error in zip([ranked[0], ranked[-1]], [2.0, 1.0], strict=True):
        rows[row]["logprobs"][position] -= error
    (found,) = audit(rows).records()
    assert [one["route_margin"] for one in found["worst"]] == [ranked[0][0], ranked[-1][0]]
    assert (found["routes"]["worst_tokens"], found["routes"]["near_tied_share_of_worst"]) == (
        2,
        0.5,
    )


def test_saved_replies_are_read_in_each_shape(audit, cli, model, tmp_path):
    asked = {"n": 2, "max_tokens": 5, "ignore_eos": True}
    with serving(model) as client:
        messages, ids = [{"role": "user", "content": "hi"}], {"return_token_ids": True}
        chat = client.post("/v1/chat/completions", messages=messages, logprobs=True, **asked, **ids)
        plain = client.post("/v1/completions", prompt=["1", "2"], logprobs=1, **asked, **ids)
        sampling = asked | {"logprobs": 0}
        named = client.post("/inference/v1/generate", token_ids=[1], sampling_params=sampling)
        greedy = client.post("/v1/completions", prompt="1", logprobs=0, temperature=0, **ids)
        bare = client.post("/v1/completions", prompt="1", logprobs=1)
    for choice in named["choices"]:
        del choice["token_ids"]
    chat["choices"][1]["logprobs"]["content"][4]["logprob"] -= 1
    (found,) = audit([plain, {"response": {"body": chat}}, named]).records()
    assert (found["tokens"], found["differing_tokens"]) == (40, 1)
    assert [found["worst"][0][key] for key in ("row", "choice", "position")] == [1, 1, 4]
    (path := tmp_path / "reply.json").write_text(json.dumps(chat, indent=2))
    assert cli("audit", model=model, dataset=path).records()[0]["tokens"] == 10
    path.write_text(json.dumps(greedy))
    (found,) = cli("audit", model=model, dataset=path, temperature=0).records()
    assert found["differing_tokens"] == 0
    assert "ask the server for return_token_ids" in audit([bare]).refusal()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"logprobs": None}, "in.jsonl:2: a row to audit needs logprobs"),
        ({"logprobs": [-1.0]}, "1 logprobs for 40 tokens"),
        ({"logprobs": [0.5] * 40}, "holds 0.5 at position 0"),
        ({"logprobs": ["-1"] * 40}, "holds '-1' at position 0"),
        ({"completion_ids": [999] * 40}, "completion_ids holds the token 999"),
        ({"prompt_ids": []}, "prompt_ids is empty"),
        ({"completion_mask": [1]}, "completion_mask must have an entry for each token"),
    ],
)
def test_a_bad_row_is_named(audit, rows, changes, words):
    assert words in audit([rows[0], rows[1] | changes]).refusal()
