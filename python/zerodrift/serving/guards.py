"""What a request must pass before a route sees it: who is asking, and how much."""

import asyncio
import contextlib
import hashlib
import hmac
import ipaddress
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import pydantic_core
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from zerodrift.data.rows import check_nesting
from zerodrift.errors import InputError
from zerodrift.serving.history import Episodes
from zerodrift.serving.refusal import Refusal

MOST_REQUESTS = 256  # that are being read, wait or run
MOST_BODY_BYTES = 4 << 20
MOST_HELD_BYTES = 32 << 20  # in the bodies of all those requests
BODY_SECONDS = 30


@dataclass(frozen=True, repr=False)
class Access:
    on_loopback: bool = True
    api_key: str | None = None
    episodes: Episodes | None = None  # If set, the server answers only under their paths.


def is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


class _Left(Exception):
    """The client has closed the connection."""


class Guards:
    """A route finds `episode` in the request's state, and `cleanup`, an `ExitStack`."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app = app
        self._access = access
        self._requests = 0
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.ExitStack() as cleanup, contextlib.suppress(_Left):
            scope = {**scope, "state": {"cleanup": cleanup, "episode": None}}
            headers, body = Headers(scope=scope), b""
            try:
                self._check_origin(headers)
                self._identify(scope, headers)
                if scope["method"] == "POST":
                    cleanup.enter_context(self._holding(requests=1))
                    body = await self._read_json(headers, receive, cleanup)
            except Refusal as refusal:
                return await refusal.response()(scope, receive, send)
            # The body is JSON whatever the client calls it, as `curl -d` does not say.
            scope["headers"] = [(b"content-type", b"application/json")]
            await self._answer(scope, body, receive, send)

    def _check_origin(self, headers: Headers) -> None:
        """A web page can reach loopback too, under a name of its own or from its own origin."""
        host = headers.get("host", "")
        name = None
        with contextlib.suppress(ValueError):
            name = urlsplit(f"//{host}").hostname
        if self._access.on_loopback and not is_loopback(name):
            raise Refusal("the Host header must name localhost or a loopback address", status=403)
        if "origin" in headers and headers["origin"].partition("://")[2] != host:
            raise Refusal("requests from another origin are not served", status=403)

    def _identify(self, scope: Scope, headers: Headers) -> None:
        if (episodes := self._access.episodes) is not None:
            secret, _, rest = scope["path"].removeprefix("/episodes/").partition("/")
            if (episode := episodes.find(secret)) is None:
                raise Refusal("no episode has this base_url; it may have ended", status=404)
            scope["state"]["episode"], scope["path"] = episode, f"/{rest}"
        elif (key := self._access.api_key) is not None and scope["path"] != "/health":
            scheme, _, given = headers.get("authorization", "").partition(" ")
            # Digests have one length, so the time taken says nothing of the key's.
            ours, theirs = map(hashlib.sha256, (key.encode(), given.strip().encode("latin-1")))
            if (
                not hmac.compare_digest(ours.digest(), theirs.digest())
                or scheme.lower() != "bearer"
            ):
                raise Refusal("the API key is missing or wrong", status=401, code="invalid_api_key")

    @contextlib.contextmanager
    def _holding(self, requests: int = 0, size: int = 0) -> Iterator[None]:
        """An episode is never turned away, since the run would then depend on timing."""
        if self._access.episodes is None:
            if self._requests + requests > MOST_REQUESTS:
                raise Refusal(f"the queue is full, at {MOST_REQUESTS} requests", status=429)
            if self._held_bytes + size > MOST_HELD_BYTES:
                raise Refusal(f"the queue is full, at {MOST_HELD_BYTES >> 20} MiB", status=429)
        self._requests += requests
        self._held_bytes += size
        try:
            yield
        finally:
            self._requests -= requests
            self._held_bytes -= size

    async def _read_json(
        self, headers: Headers, receive: Receive, cleanup: contextlib.ExitStack
    ) -> bytes:
        def check_size(size: int) -> None:
            if size > MOST_BODY_BYTES:
                raise Refusal(f"the body is larger than {MOST_BODY_BYTES >> 20} MiB", status=413)

        async def read() -> None:
            while (message := await receive())["type"] == "http.request":
                check_size(len(body) + len(message["body"]))
                cleanup.enter_context(self._holding(size=len(message["body"])))
                body.extend(message["body"])
                if not message.get("more_body"):
                    return
            raise _Left

        body = bytearray()
        check_size(int(headers.get("content-length", 0)))
        try:
            await asyncio.wait_for(read(), BODY_SECONDS)
            check_nesting(pydantic_core.from_json(body, allow_inf_nan=False), "the body")
        except asyncio.TimeoutError:
            raise Refusal(f"the body took more than {BODY_SECONDS} seconds", status=408) from None
        except InputError as error:
            raise Refusal(str(error)) from None
        except ValueError as error:
            raise Refusal(f"the body is not valid JSON: {error}") from None
        return bytes(body)

    async def _answer(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """The route is cancelled as soon as its client leaves."""
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})

        async def until_left() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        route: asyncio.Future[Any] = asyncio.ensure_future(self._app(scope, messages.get, send))
        watch = asyncio.ensure_future(until_left())
        try:
            await asyncio.wait([route, watch], return_when=asyncio.FIRST_COMPLETED)
            if route.done():
                route.result()
        finally:
            route.cancel()
            watch.cancel()
