"""uvicorn, on a thread of its own."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future

import uvicorn

from zerodrift.errors import InputError
from zerodrift.relay import settle
from zerodrift.serving.endpoint import Endpoint
from zerodrift.serving.guards import Access, Guards
from zerodrift.serving.routes import make_app

LOOPBACK = "127.0.0.1"
STALL_SECONDS = 60
_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 60  # longer than clients keep a connection, so that they never race its end


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot listen on {host}, port {port}: {error}") from None
    # Its connections inherit both. The second ends one whose client has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * STALL_SECONDS)
    return listener


class Server:
    """It closes `listener`. Requests under way at its end get `drain_seconds`, or None for all."""

    def __init__(
        self, endpoint: Endpoint, listener: socket.socket, access: Access, drain_seconds: int | None
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.origin = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.ended: Future[None] = Future()
        self._endpoint = endpoint
        self._listener = listener
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(
                Guards(make_app(endpoint), access),
                lifespan="off",
                ws="none",
                log_config=None,
                log_level="critical",  # A path may hold an episode's secret, so none is logged.
                proxy_headers=False,
                server_header=False,
                backlog=_BACKLOG,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=drain_seconds,
            )
        )

    def stop(self) -> None:
        """Takes no more requests. A second call gives up those under way. Safe in a handler."""
        self._uvicorn.force_exit = self._uvicorn.should_exit
        self._uvicorn.should_exit = True

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        run = [self.ended, lambda: asyncio.run(self._serve())]
        threading.Thread(target=settle, args=run, name="zerodrift-server").start()
        try:
            yield
        finally:
            self._uvicorn.should_exit = True
            self.ended.result()

    async def _serve(self) -> None:
        delivering = self._endpoint.sampler.delivering_to(asyncio.get_running_loop())
        with self._listener, self._endpoint.text_thread, delivering:
            await self._uvicorn.serve([self._listener])
