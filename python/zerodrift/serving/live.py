"""`serve_port`: the policy of a run, for requests from outside it."""

import contextlib
import os
from collections.abc import Iterator

from zerodrift import _engine
from zerodrift.model import Model
from zerodrift.options import Settings
from zerodrift.serving import KEY_VARIABLE
from zerodrift.serving.endpoint import Endpoint
from zerodrift.serving.guards import Access
from zerodrift.serving.prompts import Prompts
from zerodrift.serving.server import LOOPBACK, Server, listen
from zerodrift.terminal import notice

_DRAIN_SECONDS = 30


@contextlib.contextmanager
def serving(name: str, policy: _engine.Policy, model: Model, settings: Settings) -> Iterator[str]:
    """Yields the base URL."""
    endpoint = Endpoint(name, policy, Prompts(model, settings), settings)
    access = Access(api_key=os.environ.get(KEY_VARIABLE) or None)
    server = Server(endpoint, listen(LOOPBACK, settings["serve_port"]), access, _DRAIN_SECONDS)
    with server.running():
        notice(f"serving the live policy at {server.origin}/v1")
        yield f"{server.origin}/v1"
