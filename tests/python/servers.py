"""Servers on loopback, in this process and in one of their own."""

import contextlib
import http.client
import json
import subprocess
import time
from urllib.parse import urlsplit

import openai
from runs import command_line

from zerodrift.model import Model
from zerodrift.options import resolve
from zerodrift.serving import with_service
from zerodrift.serving.endpoint import Endpoint
from zerodrift.serving.guards import Access
from zerodrift.serving.prompts import Prompts
from zerodrift.serving.server import LOOPBACK, Server, listen

QUESTION = [{"role": "user", "content": "Reach 5."}]
# It runs for minutes, unless it is aborted.
ENDLESS = {"prompt": [1], "max_tokens": 4000, "n": 128, "ignore_eos": True}


class Client:
    def __init__(self, base_url, key="none"):
        self.openai = openai.OpenAI(base_url=base_url, api_key=key, max_retries=0, timeout=60)
        self._address = urlsplit(base_url)

    def send(self, path, body=None, headers=()):
        """Returns the connection, without waiting for the reply."""
        connection = http.client.HTTPConnection(self._address.netloc, timeout=60)
        data = json.dumps(body) if isinstance(body, dict) else body
        path = self._address.path.removesuffix("/v1") + path
        connection.request("GET" if body is None else "POST", path, data, dict(headers))
        return connection

    def ask(self, path, body=None, headers=()):
        with contextlib.closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def post(self, path, **body):
        status, reply = self.ask(path, body)
        assert status == 200, reply
        return reply

    def stream(self, path, **body):
        with contextlib.closing(self.send(path, body | {"stream": True})) as connection:
            *events, last = connection.getresponse().read().decode().strip().split("\n\n")
        assert last == "data: [DONE]"
        return [json.loads(event.removeprefix("data: ")) for event in events]

    def await_choices(self, count):
        deadline = time.monotonic() + 60
        while self.ask("/health")[1]["choices"] != count:
            assert time.monotonic() < deadline
            time.sleep(0.01)


@contextlib.contextmanager
def serving(folder, key=None, **options):
    settings = resolve({"threads": 1, **options})
    model = with_service(Model.find(folder, settings), settings, in_run=False)
    endpoint = Endpoint("tiny", model.load_policy(), Prompts(model, settings), settings)
    server = Server(endpoint, listen(LOOPBACK, 0), Access(api_key=key), 1)
    with server.running():
        client = Client(f"{server.origin}/v1", key or "none")
        client.policy, client.model = endpoint.policy, model
        yield client


@contextlib.contextmanager
def serving_process(**flags):
    """Yields the process, and the line that it prints when it is ready."""
    words = command_line("serve", port=0, threads=1, **flags)
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            line = server.stdout.readline()
            assert line, server.stderr.read()
            yield server, json.loads(line)
        finally:
            server.kill()
