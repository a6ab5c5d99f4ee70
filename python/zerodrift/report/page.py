"""The report's layout."""

import json
import os
import re
from collections.abc import Iterator
from html import escape
from importlib import resources
from pathlib import Path

from zerodrift.errors import InputError
from zerodrift.report.charts import curve, format_number
from zerodrift.report.records import Log, Record, Series, read_description, read_log
from zerodrift.report.samples import expert_maps, sample_completions

_DRIFT = "sampling/sampling_logp_difference/max"

# Each chart's title, and a pattern for its metrics. A group in the pattern is the line's label.
_TRAINING_CHARTS = {
    "Reward": "reward|eval_reward",
    "Reward by function": "rewards/(.*)/mean",
    "Reward spread": "reward_std",
    "Completion length": "completions/(mean_length|max_length)",
    "Share of completions truncated": "completions/(clipped_ratio)",
    "Share of groups without signal": "(frac_reward_zero_std)",
    "Entropy": "entropy",
    "Drift between sampler and learner": "sampling/sampling_logp_difference/(max)",
    "Policy lag": "policy_lag",
    "KL to the reference": "kl",
    "Loss": "loss|eval_loss",
    "Token accuracy": "(?:eval_)?mean_token_accuracy",
    "Batches sampled to fill one": "dynamic_sampling/(tries)",
    "Gradient norm": "grad_norm",
    "Learning rate": "learning_rate",
    "Seconds per step": "step_time",
}
_ROUTER_CHARTS = {
    "Router entropy": "router/(entropy)",
    "Load imbalance": "router/(load_imbalance)",
    "Dead experts": "router/(dead_experts)",
}

# All text is escaped; the policy also stops anything from running or loading if some were not.
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{name}: zerodrift report</title><style>{style}</style></head>
<body><main><h1>{name}</h1>{body}</main></body></html>
"""


def write_report(
    run_folder: str | os.PathLike[str], output: str | os.PathLike[str] | None = None
) -> Path:
    """Writes the page, by default to report.html in the run's folder. The run may be unfinished."""
    folder = Path(run_folder)
    path = folder / "report.html" if output is None else Path(output)
    try:
        page = _PAGE.format(
            name=escape(folder.resolve().name),
            style=(resources.files(__package__) / "style.css").read_text(encoding="utf-8"),
            body=_body(folder),
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"cannot make the report: {error.filename}: {error.strerror}") from None
    return path


def _body(folder: Path) -> str:
    if not (folder / "metrics.jsonl").is_file():
        raise InputError(f"{folder} is not a run's output_dir: it has no metrics.jsonl")
    log = read_log(folder / "metrics.jsonl")
    if not log.series:
        raise InputError(f"{folder} has no finished step to report yet")
    series = log.series | {
        key: values
        for key, values in read_log(folder / "eval.jsonl").series.items()
        if key.startswith("eval_")
    }
    long_run = "Over many steps, a line is a local mean, and its band spans the extremes."
    even_share = "Tokens per expert, as a multiple of an even share of its layer's."
    return "".join(
        [
            _summary(log, series),
            _section("Training", "charts", _charts(_TRAINING_CHARTS, series), long_run),
            _section("Router", "charts", _charts(_ROUTER_CHARTS, series)),
            _section("Expert load", "maps", expert_maps(folder / "experts.jsonl"), even_share),
            _section("Samples", "samples", sample_completions(folder / "rollouts.jsonl")),
            _section(
                "Held-out samples", "samples", sample_completions(folder / "eval_rollouts.jsonl")
            ),
            _settings(read_description(folder / "run.json")),
        ]
    )


def _section(title: str, kind: str, content: str, note: str = "") -> str:
    heading = f"<h2>{title}</h2>" + (f"<p>{note}</p>" if note else "")
    return f'{heading}<section class="{kind}">{content}</section>' if content else ""


def _charts(charts: dict[str, str], series: dict[str, Series]) -> str:
    figures = []
    for title, pattern in charts.items():
        matches = filter(None, (re.fullmatch(pattern, key) for key in series))
        if lines := {match[match.lastindex or 0]: series[match[0]] for match in matches}:
            figures.append(curve(title, lines))
    return "".join(figures)


def _summary(log: Log, series: dict[str, Series]) -> str:
    facts = {"Steps": f"{log.series['step'].values[-1]:,.0f}"}
    name = "reward" if "reward" in series else "loss"
    if training := series.get(name):
        count = max(len(training.values) // 10, 1)
        start, end = sum(training.values[:count]) / count, sum(training.values[-count:]) / count
        facts[f"{name.capitalize()}, first and last tenth"] = _change(start, end)
    if held_out := series.get(f"eval_{name}"):
        facts[f"Held-out {name}"] = _change(held_out.values[0], held_out.values[-1])
    if drift := log.series.get(_DRIFT):
        facts["Largest drift"] = format_number(max(drift.values))
    if seconds := log.series.get("step_time"):
        facts["Time in steps"] = _duration(sum(seconds.values))
    tiles = "".join(f"<div><dt>{name}</dt><dd>{value}</dd></div>" for name, value in facts.items())
    digest = escape(str(log.last.get("weights_digest", "unknown")))
    return f"<p>Weights digest <code>{digest}</code></p><dl>{tiles}</dl>"


def _change(start: float, end: float) -> str:
    return f"{start:.3g} &rarr; {end:.3g}"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.3g} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _settings(description: Record) -> str:
    rows = "".join(
        f"<tr><th>{escape(name)}</th><td>{escape(value)}</td></tr>"
        for name, value in _flatten(description)
    )
    return f"<details><summary>Settings</summary><table>{rows}</table></details>" if rows else ""


def _flatten(record: Record, prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if key == "token_texts":  # a table for the engine, which follows from stop_strings
            continue
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value if isinstance(value, str) else json.dumps(value)
