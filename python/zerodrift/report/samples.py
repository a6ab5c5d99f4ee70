"""The report's excerpts of the large logs: expert load and sample completions."""

import itertools
import json
from html import escape
from pathlib import Path
from typing import Any

from zerodrift.report.charts import format_number, heat_map
from zerodrift.report.records import Record, number, records_near

_MAX_CHARACTERS = 4000
_SAMPLE_POSITIONS = (0, 0.25, 0.5, 0.75, 1)


def expert_maps(path: Path) -> str:
    """The load at the run's start beside that at its end."""
    maps = {}
    for position in (0, 1):
        if records := [r for r in records_near(path, position) if _is_load(r.get("load"))]:
            first, last = records[0].get("step"), records[-1].get("step")
            title = f"Step {first}" if first == last else f"Steps {first} to {last}"
            layers = zip(*(record["load"] for record in records), strict=False)
            load = [[sum(counts) for counts in zip(*layer, strict=False)] for layer in layers]
            maps[title] = heat_map(title, load)
    return "".join(maps.values())


def sample_completions(path: Path) -> str:
    """From each stage of the run, the best and the worst completion of one group."""
    groups: dict[str, list[Record]] = {}
    for position in _SAMPLE_POSITIONS:
        records = records_near(path, position)
        near = [list(group) for _, group in itertools.groupby(records, _group_name)]
        if near:
            # A group whose rewards differ is one that the model learned from.
            candidates = reversed(near) if position == 1 else near
            group = max(candidates, key=lambda g: (len(set(map(_reward, g))) > 1, len(g)))
            groups[_group_name(group[0])] = group
    return "".join(_group_html(name, group) for name, group in groups.items())


def _is_load(load: object) -> bool:
    return (
        isinstance(load, list)
        and bool(load)
        and all(isinstance(row, list) and row and None not in map(number, row) for row in load)
    )


def _group_name(record: Record) -> str:
    return f"Step {record.get('step')}, row {record.get('row')}"


def _reward(record: Record) -> float:
    reward = number(record.get("reward"))
    return float("-inf") if reward is None else reward


def _group_html(name: str, group: list[Record]) -> str:
    best, worst = max(group, key=_reward), min(group, key=_reward)
    blocks = [_block("Prompt", best, "prompt")]
    if best.get("answer") is not None:
        blocks.append(_block("Gold answer", best, "answer"))
    for label, record in (
        [("Completion", best)] if best is worst else [("Best", best), ("Worst", worst)]
    ):
        reward = number(record.get("reward"))
        score = "no reward" if reward is None else f"reward {format_number(reward)}"
        key = "messages" if _is_conversation(record.get("messages")) else "completion"
        blocks.append(_block(f"{label}: {score}", record, key, _by_function(record)))
    return f'<article><h3>{escape(name)}</h3><div class="texts">{"".join(blocks)}</div></article>'


def _by_function(record: Record) -> str:
    if not isinstance(rewards := record.get("rewards"), dict):
        return ""
    figures = (
        f"{name} {'none' if (reward := number(value)) is None else format_number(reward)}"
        for name, value in rewards.items()
    )
    cut = "; truncated" * (record.get("finish_reason") == "length")
    return f"<p>{escape(', '.join(figures))}{cut}</p>"


def _is_conversation(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(message, dict) for message in value)


def _shortened(text: str) -> str:
    if len(text) <= _MAX_CHARACTERS:
        return text
    half = _MAX_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def _message_text(message: Record) -> str:
    """Its role, and then any reasoning, content and tool calls."""
    parts = [f"({message[key]})" for key in ("reasoning_content", "thinking") if message.get(key)]
    parts += [str(message["content"])] if message.get("content") else []
    calls = message.get("tool_calls")
    for call in calls if isinstance(calls, list) else ():
        function = call.get("function", call) if isinstance(call, dict) else call
        parts.append(f"calls {json.dumps(function, ensure_ascii=False)}")
    name = f" {message['name']}" if message.get("name") else ""
    return f"{message.get('role')}{name}: " + "\n".join(parts)


def _block(label: str, record: Record, key: str, footer: str = "") -> str:
    value: Any = record.get(key, record.get(f"{key}_ids"))  # A run from C++ has only ids.
    if _is_conversation(value):  # Every message is shown, and only a long one is cut.
        text = "\n\n".join(_shortened(_message_text(message)) for message in value)
    else:
        text = _shortened(value if isinstance(value, str) else json.dumps(value))
    # A browser drops one line break after <pre>, and the text's own must survive.
    return f"<div><h4>{label}</h4><pre>\n{escape(text)}</pre>{footer}</div>"
