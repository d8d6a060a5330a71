"""JSON over HTTP, on the process's one pooled client."""

import json
import ssl
from dataclasses import dataclass, field
from functools import cache
from itertools import cycle
from typing import TypeVar

import httpx2
from pydantic import BaseModel, ValidationError

from grail.generate.engine import EngineError
from grail.protocol.errors import OutageError
from grail.protocol.schema import describe

_CONNECT_SECONDS = 10
_IDLE_SECONDS = 4  # both servers close an idle connection after 5
_MAX_REPLY_BYTES = 16 << 20
_POOLS = 128
_HEADERS = {"Content-Type": "application/json", "Accept-Encoding": "identity"}

_Reply = TypeVar("_Reply", bound=BaseModel)


class RefusedError(EngineError):
    """The server turned a request down, and would again."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class UnavailableError(OutageError):
    """The server is up, and starting or paused."""


@dataclass(frozen=True)
class Endpoint:
    """A server's address and admin key."""

    url: str
    key: str | None = field(default=None, repr=False)

    async def call(self, path: str, body: object = None, *, seconds: float) -> bytes:
        """GET a path, or POST if there is a body. `seconds` is how long the server may stay silent.

        Cancelling the call closes its connection, on which both servers abort the request.
        """
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else None
        url, data = self.url.rstrip("/") + path, bytearray()
        timeout = httpx2.Timeout(seconds, connect=_CONNECT_SECONDS)
        try:
            async with _client().stream(
                method, url, content=content, headers=headers, timeout=timeout
            ) as response:
                async for chunk in response.aiter_raw():
                    data += chunk
                    if len(data) > _MAX_REPLY_BYTES:
                        raise ConnectionResetError("the reply is too long")
        except (OSError, httpx2.HTTPError, httpx2.InvalidURL) as error:
            cause = self._masked(repr(_root_cause(error)))
            raise OutageError(f"the engine at {self.url} gave no answer: {cause}") from None
        if response.status_code != 200:
            raise self._failure(path, response.status_code, data.decode(errors="replace"))
        return bytes(data)

    def parse(self, kind: type[_Reply], data: bytes) -> _Reply:
        """Read a reply, and blame the choice of engine if it has another shape."""
        try:
            return kind.model_validate_json(data)
        except ValidationError as error:
            raise EngineError(
                f"the server at {self.url} does not answer as this engine would "
                f"({describe(error)}): check --engine and the server's release"
            ) from None

    def _failure(self, path: str, status: int, text: str) -> Exception:
        message = f"the engine at {self.url} answered {path} with {status}: {self._masked(text)}"
        if status == 503:
            return UnavailableError(message)
        if status >= 500 or status == 429:
            return OutageError(message)
        return RefusedError(message, status)

    def _masked(self, text: str) -> str:
        return (text.replace(self.key, "***") if self.key else text)[:400]


class _Transport(httpx2.AsyncBaseTransport):
    """Connections for thousands of requests at once.

    A pool looks at all its connections twice for each request, so requests take turns on many.
    """

    def __init__(self) -> None:
        tls = ssl.create_default_context()

        def pool(most_idle: int | None) -> httpx2.AsyncHTTPTransport:
            limits = httpx2.Limits(
                max_connections=None,
                max_keepalive_connections=most_idle,
                keepalive_expiry=_IDLE_SECONDS,
            )
            return httpx2.AsyncHTTPTransport(verify=tls, trust_env=False, limits=limits)

        self._pools, self._fresh = cycle([pool(None) for _ in range(_POOLS)]), pool(0)

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            return await next(self._pools).handle_async_request(request)
        except (httpx2.ReadError, httpx2.WriteError, httpx2.RemoteProtocolError):
            # The server may just have closed an idle connection. Every request can be repeated.
            return await self._fresh.handle_async_request(request)


@cache
def _client() -> httpx2.AsyncClient:
    return httpx2.AsyncClient(transport=_Transport(), headers=_HEADERS, trust_env=False)


def _root_cause(error: BaseException) -> BaseException:
    """The system's own error, such as a refused connection, which the client's errors wrap."""
    root = error
    while cause := error.__cause__ or error.__context__:
        error = cause
        root = error if isinstance(error, OSError) else root
    return root
