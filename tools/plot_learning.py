"""Draws the held-out accuracy of a run of examples/learn_maths.py, as SVG on standard output.

python tools/plot_learning.py learn-maths > docs/learning.svg
"""

import argparse
import json
from pathlib import Path

WIDTH, HEIGHT = 640, 300
LEFT, RIGHT, TOP, BOTTOM = 56, 612, 72, 252
INK, MUTED, GRID, LINE = "#1f2328", "#59636e", "#d8dee4", "#0969da"
TITLE = "SmolLM2-135M-Instruct learns to find the smallest of three numbers"
SUBTITLE = "Accuracy on 200 held-out problems, sampled at temperature 0.7"


def text(x: float, y: float, content: str, anchor: str = "middle", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{style}>{content}</text>'


def draw(curve: list[tuple[int, float]]) -> str:
    def x(step: int) -> float:
        return LEFT + (RIGHT - LEFT) * step / curve[-1][0]

    def y(accuracy: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * accuracy

    def rule(accuracy: float, style: str) -> str:
        return f'<path d="M{LEFT} {y(accuracy):.1f}H{RIGHT}" {style}/>'

    bold = f' fill="{INK}" font-weight="bold"'
    points = " ".join(f"{x(step):.1f},{y(accuracy):.1f}" for step, accuracy in curve)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" role="img"'
        f' viewBox="0 0 {WIDTH} {HEIGHT}" font-family="sans-serif" font-size="12" fill="{MUTED}">',
        f"<title>{TITLE}</title>",
        # Opaque, so that it reads on a dark page too.
        f'<rect width="{WIDTH}" height="{HEIGHT}" rx="6" fill="white"/>',
        text(16, 26, TITLE, "start", f'{bold} font-size="14"'),
        text(16, 44, SUBTITLE, "start"),
    ]
    for level in (0, 0.25, 0.5, 0.75, 1):
        parts.append(rule(level, f'stroke="{GRID}"'))
        parts.append(text(LEFT - 10, y(level) + 4, f"{level:.0%}", "end"))
    parts += [
        rule(1 / 3, f'stroke="{MUTED}" stroke-dasharray="4 4"'),
        text(RIGHT, y(1 / 3) - 6, "picking one of the three at random", "end"),
        f'<polyline points="{points}" fill="none" stroke="{LINE}" stroke-width="2"/>',
    ]
    for step, accuracy in curve:
        parts.append(f'<circle cx="{x(step):.1f}" cy="{y(accuracy):.1f}" r="3.5" fill="{LINE}"/>')
        parts.append(text(x(step), BOTTOM + 18, str(step)))
    first, last = curve[0][1], curve[-1][1]
    parts += [
        text(LEFT + 8, y(first) + 14, f"{first:.1%}", "start", bold),
        text(RIGHT, y(last) - 10, f"{last:.1%}", "middle", bold),
        text((LEFT + RIGHT) / 2, BOTTOM + 36, "GRPO updates"),
        "</svg>",
    ]
    return "\n".join(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run's output_dir")
    lines = (parser.parse_args().run / "eval.jsonl").read_text().splitlines()
    entries = map(json.loads, lines)
    print(draw([(entry["step"], entry["eval_rewards/correct/mean"]) for entry in entries]))


if __name__ == "__main__":
    main()
