"""Trains a model, with LoRA, on a TextArena game that an OpenEnv server runs on this machine.

    pip install openenv==0.10.0 textarena==0.7.4
    python examples/openenv_textarena.py --output_dir textarena

The script starts the server in a process of its own, on a free port of 127.0.0.1, and stops it at
the end. Each episode of a batch has a session there, over a WebSocket.
"""

import argparse
import contextlib
import multiprocessing
import socket
import threading
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import textarena
import uvicorn
from openenv.core import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

from zerodrift import GRPOConfig, GRPOTrainer

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
GAME = "GuessTheNumber-v0-raw"  # "raw" gives each message once, and not the whole history.
HOST = "127.0.0.1"
PROMPTS_PER_STEP, NUM_GENERATIONS = 2, 4


# The server.


class Move(Action):
    text: str


class Messages(Observation):
    text: str


class TextArenaGame(Environment):
    """A game for one player, behind OpenEnv's interface."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    # TextArena seeds Python's global generator and then draws from it, so resets take turns.
    _resetting = threading.Lock()

    def reset(self, seed: int | None = None, **_: Any) -> Messages:
        with self._resetting:
            self._game = textarena.make(GAME)
            self._game.reset(num_players=1, seed=seed)
        return Messages(text=self._news())

    def step(self, action: Move, **_: Any) -> Messages:
        done, _info = self._game.step(action.text)
        if not done:
            return Messages(text=self._news())
        rewards, outcomes = self._game.close()
        return Messages(text=outcomes[0]["reason"], done=True, reward=rewards[0])

    @property
    def state(self) -> State:
        return State(step_count=self._game.state.turn)

    def _news(self) -> str:
        _, messages = self._game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender == textarena.GAME_ID)


def serve(parent: Connection) -> None:
    """Sends the parent its port, and serves until the parent closes the pipe or dies."""
    sessions = PROMPTS_PER_STEP * NUM_GENERATIONS
    app = create_fastapi_app(TextArenaGame, Move, Messages, max_concurrent_envs=sessions)
    # No pings: a session may be idle for as long as a training step takes.
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws_ping_interval=None))

    def stop_with_parent() -> None:
        parent.poll(None)
        server.should_exit = True

    with socket.create_server((HOST, 0)) as listener:
        parent.send(listener.getsockname()[1])
        threading.Thread(target=stop_with_parent, daemon=True).start()
        server.run([listener])


@contextlib.contextmanager
def running_server() -> Iterator[str]:
    """Gives the server's address, once it is listening."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(theirs,))
    process.start()
    theirs.close()
    try:
        yield f"http://{HOST}:{ours.recv()}"
    finally:
        ours.close()
        process.join(10)
        process.kill()


# The trainer's side.


class Player:
    """One session with the server. The trainer resets it for each episode."""

    def __init__(self, client: Any) -> None:
        self._client = client

    def reset(self, group_seed: int, **_: Any) -> str:
        """The episodes of a group get one seed, so they are compared on the same secret number."""
        self._last = self._client.reset(seed=group_seed)
        self._moves = 0
        # The rest of the rules ask for guesses in square brackets, which the tool writes instead.
        goal = self._last.observation["text"].splitlines()[1]
        return f"{goal} Call the tool guess to try a number, and keep calling it until you win."

    def guess(self, number: int) -> str:
        """Tries a number, and returns the game's hint.

        Args:
            number: The number to try.
        """
        if self._last.done:
            raise ValueError("The game is over.")
        self._last = self._client.step({"text": f"[{number}]"})
        self._moves += 1
        return self._last.observation["text"]

    def get_reward(self) -> float:
        """The game gives its reward only at its end. Until then, playing on is worth a little."""
        return self._last.reward if self._last.done else self._moves / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder")
    parser.add_argument("--output_dir", default="textarena")
    parser.add_argument("--max_steps", type=int, default=20)
    arguments = parser.parse_args()

    args = GRPOConfig(
        arguments.output_dir,
        max_steps=arguments.max_steps,
        prompts_per_step=PROMPTS_PER_STEP,
        num_generations=NUM_GENERATIONS,
        max_completion_length=512,
        max_tool_calling_iterations=10,
        learning_rate=1e-4,
        logging_steps=1,
        dtype="bfloat16",
    )
    with running_server() as address, contextlib.ExitStack() as sessions:

        def new_player() -> Player:
            return Player(sessions.enter_context(GenericEnvClient(base_url=address).sync()))

        # With no dataset, each prompt is what `reset` returns.
        GRPOTrainer(
            arguments.model, args=args, environment_factory=new_player, peft_config={"r": 8}
        ).train()


if __name__ == "__main__":
    main()
