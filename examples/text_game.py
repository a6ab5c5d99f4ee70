"""Teaches a tiny random MoE a text game, through a harness that knows only the `openai` client.

    pip install 'zerodrift[serve]' openai
    python examples/text_game.py --output_dir text-game

A map is a row of rooms. Each shows its three exits, such as "#.~", and only the floor, ".", is
safe. The player answers 1, 2 or 3, and the game ends at the first wrong move. The held-out maps
are made of rooms that training never shows.
"""

import argparse
import itertools
import json
import random
from pathlib import Path
from typing import Any

from openai import OpenAI

from zerodrift import GRPOConfig, GRPOTrainer, toy

FLOOR, HAZARDS, MOVES = ".", "#~^%&*@!", "123"
ROOMS_IN_A_MAP = 3
TEMPLATE = (
    "{% for message in messages %}{{ message.content }}"
    "{{ '>' if message.role == 'user' else ' ' }}{% endfor %}"
)

client = OpenAI(api_key="none")


def play(base_url: str, row: dict[str, Any]) -> float:
    """The harness, which would run against any server. It returns the share of rooms passed."""
    chat = client.with_options(base_url=base_url).chat.completions
    messages: list[Any] = []
    for passed, room in enumerate(row["rooms"]):
        messages.append({"role": "user", "content": room})
        reply = chat.create(model="policy", messages=messages, max_tokens=1).choices[0].message
        if reply.content != MOVES[room.index(FLOOR)]:
            return passed / len(row["rooms"])
        messages.append(reply)
    return 1.0


def maps() -> list[list[dict[str, Any]]]:
    """Those to train on, and those held out."""
    rng = random.Random(0)
    every = map("".join, itertools.product(FLOOR + HAZARDS, repeat=len(MOVES)))
    rooms = [room for room in every if room.count(FLOOR) == 1]
    rng.shuffle(rooms)
    return [
        [{"rooms": rng.choices(part, k=ROOMS_IN_A_MAP)} for _ in range(1000)]
        for part in (rooms[40:], rooms[:40])
    ]


def train(folder: Path, max_steps: int, held_out: int = 64) -> dict[str, float]:
    model = toy.write_model(folder / "model", f"{FLOOR}{HAZARDS}{MOVES}> ")
    (model / "chat_template.jinja").write_text(TEMPLATE)
    args = GRPOConfig(
        folder / "run",
        max_steps=max_steps,
        prompts_per_step=8,
        num_generations=8,
        num_generations_eval=4,
        max_completion_length=1,
        max_model_len=64,
        learning_rate=2e-3,
        entropy_coef=0.05,
        logging_steps=20,
    )
    trained, unseen = maps()
    trainer = GRPOTrainer(
        model, args=args, train_dataset=trained, eval_dataset=unseen[:held_out], agent=play
    )
    before = trainer.evaluate()["eval_reward"]
    trainer.train()
    return {"before": before, "after": trainer.evaluate()["eval_reward"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output_dir", type=Path, default=Path("text-game"))
    parser.add_argument("--max_steps", type=int, default=150)
    arguments = parser.parse_args()
    print(json.dumps(train(arguments.output_dir, arguments.max_steps)))
