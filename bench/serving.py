"""Times `zerodrift serve` beside the generator alone and llama.cpp, and then floods it.

    .venv/bin/python bench/serving.py [--llama-bench llama-batched-bench --gguf MODEL.gguf ...]

The sides take turns in each round. llama.cpp's is that of generation.py, and speaks no HTTP.
"""

import asyncio
import collections
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import generation
import harness
from generation import NEW_TOKENS, timed

from zerodrift.serving.guards import MOST_REQUESTS

REQUESTS = 32
PROMPTS = generation.random_prompts(REQUESTS)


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
    arguments = generation.argument_parser(__doc__).parse_args()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    alone = generation.generator(arguments.model, REQUESTS)
    flags = [f"--model={arguments.model}", "--port=0", "--dtype=bfloat16", "--max_memory=6GiB"]
    words = [sys.executable, "-m", "zerodrift", "serve", *flags]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = urlsplit(json.loads(server.stdout.readline())["base_url"]).port
            streamed = {"stream": True, "stream_options": {"include_usage": True}}
            sides = {
                **alone,
                "server": timed(lambda: asyncio.run(ask_all(port))),
                "server, streaming": timed(lambda: asyncio.run(ask_all(port, **streamed))),
                **generation.fastest_llama(arguments, REQUESTS),
            }
            generation.race(sides, "server", REQUESTS, arguments.rounds)
            asyncio.run(flood(port, server.pid))
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
