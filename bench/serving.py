"""Times `zerodrift serve` beside the generator alone and llama.cpp, and then floods it.

    .venv/bin/python bench/serving.py [--llama-bench llama-batched-bench --gguf MODEL.gguf ...]

The sides take turns in each round. llama.cpp runs its own benchmark of a batch, which neither
samples nor speaks HTTP, with each file and with flash attention on and off; the fastest counts.
"""

import argparse
import asyncio
import collections
import itertools
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import harness

from zerodrift.model import Model
from zerodrift.options import resolve
from zerodrift.serving.guards import MOST_REQUESTS

REQUESTS, PROMPT_TOKENS, NEW_TOKENS = 32, 64, 128
_rng = random.Random(0)
PROMPTS = [[_rng.randrange(100, 40_000) for _ in range(PROMPT_TOKENS)] for _ in range(REQUESTS)]


async def post(port: int, body: dict[str, Any]) -> tuple[int, bytes]:
    """A client that takes next to nothing from the cores that it shares with the server."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        data = json.dumps(body).encode()
        head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
        writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        return int((await reader.readline()).split()[1]), await reader.read()
    finally:
        writer.close()


async def ask_all(port: int, **more: Any) -> None:
    body = {"max_tokens": NEW_TOKENS, "ignore_eos": True, **more}
    for status, reply in await asyncio.gather(*(post(port, body | {"prompt": p}) for p in PROMPTS)):
        if status != 200 or f'"completion_tokens":{NEW_TOKENS}'.encode() not in reply:
            sys.exit(f"a request failed: {reply[-500:]!r}")


def timed(work: Callable[[], object]) -> Callable[[], float]:
    def run() -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return run


def llama_seconds(program: str, gguf: str, flash: str) -> float:
    threads = len(os.sched_getaffinity(0))
    flags = {"-m": gguf, "-npp": PROMPT_TOKENS, "-ntg": NEW_TOKENS, "-npl": REQUESTS, "-fa": flash}
    flags |= {"-c": 256 * REQUESTS, "-t": threads, "-tb": threads, "--output-format": "jsonl"}
    words = [program, *map(str, itertools.chain(*flags.items()))]
    lines = subprocess.run(words, capture_output=True, text=True, check=True).stdout.splitlines()
    return float(json.loads(next(line for line in lines if line.startswith("{")))["t"])


def race(sides: dict[str, Callable[[], float]], rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in sides}
    for _, (name, run) in itertools.product(range(rounds + 1), sides.items()):
        times[name].append(run())
    harness.table(["Side", "Tokens/s", "The server's speed over it"])
    for name, own in times.items():
        ratios = [theirs / ours for theirs, ours in zip(own[1:], times["server"][1:], strict=True)]
        speed = REQUESTS * NEW_TOKENS / statistics.median(own[1:])
        harness.row(name, f"{speed:.0f}", f"{statistics.median(ratios):.2f}")


async def flood(port: int, process: int) -> None:
    """Fills the queue with long requests, and then sends waves of ten times as many."""

    def resident() -> str:
        return f"{int(Path(f'/proc/{process}/statm').read_text().split()[1]) / 256:.0f}"

    async def refused() -> tuple[int, float]:
        start = time.perf_counter()
        return (await post(port, body))[0], time.perf_counter() - start

    body = {"prompt": PROMPTS[0], "max_tokens": 900, "ignore_eos": True}
    held = [asyncio.ensure_future(post(port, body)) for _ in range(MOST_REQUESTS)]
    await asyncio.sleep(2)
    harness.table(
        ["Wave", "Statuses", "All answered in, s", "One alone, ms", "Resident after, MiB"]
    )
    harness.row("before", "", "", "", resident())
    for wave in range(1, 5):
        statuses, seconds = zip(
            *await asyncio.gather(*(refused() for _ in range(10 * MOST_REQUESTS))), strict=True
        )
        alone = statistics.median([(await refused())[1] for _ in range(21)])
        counts = str(dict(collections.Counter(statuses)))
        harness.row(str(wave), counts, f"{max(seconds):.1f}", f"{1000 * alone:.1f}", resident())
    for task in held:
        task.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--llama-bench", help="llama.cpp's llama-batched-bench")
    parser.add_argument("--gguf", nargs="*", default=[], help="the same model, converted")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    sampling = {"num_generations": 1, "max_completion_length": NEW_TOKENS, "ignore_eos": True}
    model = Model.find(arguments.model, resolve({"dtype": "bfloat16", **sampling}))
    policy = model.load_policy()
    flags = [f"--model={arguments.model}", "--port=0", "--dtype=bfloat16", "--max_memory=6GiB"]
    words = [sys.executable, "-m", "zerodrift", "serve", *flags]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = urlsplit(json.loads(server.stdout.readline())["base_url"]).port
            streamed = {"stream": True, "stream_options": {"include_usage": True}}
            sides = {
                "generator": timed(lambda: policy.generate(PROMPTS, model.options)),
                "server": timed(lambda: asyncio.run(ask_all(port))),
                "server, streaming": timed(lambda: asyncio.run(ask_all(port, **streamed))),
            }
            peers = {
                (gguf, flash): llama_seconds(arguments.llama_bench, gguf, flash)
                for gguf, flash in itertools.product(arguments.gguf, ["on", "off"])
            }
            if peers:
                gguf, flash = min(peers, key=peers.__getitem__)
                name = f"llama.cpp, {Path(gguf).name}, flash attention {flash}"
                sides[name] = lambda: llama_seconds(arguments.llama_bench, gguf, flash)
            print(harness.hardware())
            race(sides, arguments.rounds)
            asyncio.run(flood(port, server.pid))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
