import json
from html.parser import HTMLParser

import pytest

from zerodrift.errors import InputError
from zerodrift.report import write_report

MARKUP = '</pre><script>alert("x")</script><img src="x"> &amp;'
DRIFT = "sampling/sampling_logp_difference/max"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def find(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))


@pytest.fixture
def run(tmp_path):
    steps = range(1, 41)
    constant = {"entropy": 1, "completions/mean_length": 9, "policy_lag": 0, DRIFT: 0, "kl": None}
    write_lines(
        tmp_path / "metrics.jsonl",
        [{"step": n, "reward": n / 40, f"rewards/{MARKUP}/mean": 1} | constant for n in steps],
    )
    write_lines(
        tmp_path / "rollouts.jsonl",
        [
            {"step": n, "row": 0, "prompt": "Q", "completion": text, "reward": reward}
            for n in steps
            for text, reward in [("middling", 0.5), (MARKUP, 1), ("worst", 0)]
        ],
    )
    write_lines(tmp_path / "experts.jsonl", [{"step": n, "load": [[0, 9], [5, 5]]} for n in steps])
    write_lines(tmp_path / "eval.jsonl", [{"step": 40, "eval_reward": 0.875}])
    (tmp_path / "run.json").write_text(json.dumps({"options": {MARKUP: MARKUP}}))
    return tmp_path


def test_the_page_has_a_chart_for_each_logged_metric(run):
    page = Page(write_report(run))
    assert [svg["aria-label"] for svg in page.find("svg")][:6] == [
        "Reward",
        "Reward by function",
        "Completion length",
        "Entropy",
        "Drift between sampler and learner",
        "Policy lag",
    ]
    assert {"eval_reward", "0.875"} <= set(page.texts)


def test_the_heat_maps_tell_idle_even_and_busy_experts_apart(run):
    classes = [cell["class"] for cell in Page(write_report(run)).find("rect")]
    assert classes == ["h0", "h6", "h4", "h4"] * 2


def test_model_text_stays_text_and_nothing_is_fetched(run):
    page = Page(write_report(run, run / "out" / "page.html"))
    assert {MARKUP, "worst"} <= set(page.texts) and "middling" not in page.texts
    assert not page.find("script")
    assert not any({"src", "href"} & set(attributes) for _, attributes in page.elements)


def test_torn_last_lines_change_nothing(run):
    whole = Page(write_report(run)).find("polyline")
    for path in run.glob("*.jsonl"):
        path.write_bytes(path.read_bytes() + b'{"step": 41, "completion": "\xc3')
    assert Page(write_report(run)).find("polyline") == whole


def test_a_long_run_makes_a_small_page_that_keeps_its_spikes(tmp_path):
    records = ({"step": n, "grad_norm": 100 if n == 777 else 1} for n in range(20_000))
    write_lines(tmp_path / "metrics.jsonl", records)
    path = write_report(tmp_path)
    assert path.stat().st_size < 30_000
    assert "100" in Page(path).texts


@pytest.mark.parametrize(
    ("metrics", "message"),
    [(None, "no metrics.jsonl"), ("", "no finished step"), ('{"st\n{}\n', "metrics.jsonl:1")],
)
def test_a_folder_without_a_readable_run_is_refused(tmp_path, metrics, message):
    if metrics is not None:
        (tmp_path / "metrics.jsonl").write_text(metrics)
    with pytest.raises(InputError, match=message):
        write_report(tmp_path)
