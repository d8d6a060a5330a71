"""A server on loopback, through which an existing agent plays with its own vendor's client."""

import hashlib
import json
import logging
import secrets
import select
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

from grail.envs.base import EpisodeOverError
from grail.envs.dialects import DIALECTS, MODEL, Dialect, Json, OpenAi
from grail.model.chat import Reply
from grail.protocol.errors import GrailError
from grail.runtime.threads import in_background

MAX_REQUEST_BYTES = 32 << 20
_SOCKET_SECONDS = 60  # for a request to arrive, and for its response to be taken

Ask = Callable[[Any, Any], Future[Reply]]  # given messages and tools

log = logging.getLogger(__name__)


class _RefusalError(Exception):
    def __init__(self, status: HTTPStatus, kind: str, message: str) -> None:
        super().__init__(message)
        self.status, self.kind = status, kind


@dataclass(eq=False)
class _Exchange:
    """A request's calls, and the connection that waits for them."""

    replies: Sequence[Future[Reply]]
    connection: socket.socket
    is_delivered: bool = False


@dataclass
class _Session:
    """What one key opens."""

    ask: Ask
    _exchanges: dict[bytes, list[_Exchange]] = field(default_factory=dict)  # by request
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def exchange(
        self, dialect: Dialect, body: Json, is_retry: bool, connection: socket.socket
    ) -> _Exchange:
        """Start a request's calls, unless it repeats one whose client has given up on it."""
        request = dialect.read(body)
        digest = hashlib.sha256(json.dumps(request).encode()).digest()
        with self._lock:
            equal = self._exchanges.setdefault(digest, [])
            lost = [e for e in equal if not e.is_delivered and _is_closed(e.connection)]
            if stored := lost[:1] or (equal[-1:] if is_retry else []):
                stored[0].connection = connection
                return stored[0]
            replies = [self.ask(request.messages, request.tools) for _ in range(request.choices)]
            equal.append(_Exchange(replies, connection))
            return equal[-1]


_sessions: dict[str, _Session] = {}  # by key
_starting = threading.Lock()


def address() -> str:
    """Return the server's address. It starts on first use, and lasts as long as the process."""
    with _starting:
        return f"http://127.0.0.1:{_start().server_port}"


@contextmanager
def admitted(ask: Ask) -> Iterator[str]:
    """Yield a new key, whose requests go to `ask` until the block ends."""
    key = f"grail-{secrets.token_hex(16)}"
    _sessions[key] = _Session(ask)
    try:
        yield key
    finally:
        del _sessions[key]


class _Server(ThreadingHTTPServer):
    request_queue_size = 4096

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.debug("an agent's connection failed", exc_info=True)


@cache
def _start() -> _Server:
    server = _Server(("127.0.0.1", 0), _Handler)
    in_background(server.serve_forever)
    return server


class _Handler(BaseHTTPRequestHandler):
    """One request to a connection, so that no thread outlasts its call."""

    timeout = _SOCKET_SECONDS

    def do_GET(self) -> None:
        self._respond(self._list_models)

    def do_POST(self) -> None:
        self._respond(self._chat)

    def log_message(self, format: str, *args: Any) -> None:
        pass

    @property
    def _route(self) -> str:
        return urlsplit(self.path).path.rstrip("/")

    def _respond(self, handle: Callable[[], None]) -> None:
        """Every refusal has a status that no client retries."""
        try:
            return handle()
        except _RefusalError as error:
            status, kind, message = error.status, error.kind, str(error)
        except (ValueError, RecursionError, EpisodeOverError, GrailError) as error:
            status, kind, message = HTTPStatus.BAD_REQUEST, "invalid_request_error", str(error)
        body = DIALECTS.get(self._route, OpenAi()).error(kind, message)
        return self._send(status, "application/json", json.dumps(body))

    def _list_models(self) -> None:
        self._session()
        if self._route != "/v1/models":
            raise self._not_found()
        model = {"id": MODEL, "object": "model", "type": "model", "created": 0, "owned_by": "grail"}
        self._send(HTTPStatus.OK, "application/json", json.dumps({"data": [model]}))

    def _chat(self) -> None:
        data = self._read_body()  # first, or the client would see a reset and not the refusal
        session = self._session()
        if not (dialect := DIALECTS.get(self._route)):
            raise self._not_found()
        if not isinstance(body := json.loads(data), dict):
            raise ValueError("the request must be a JSON object")
        is_retry = self.headers.get("x-stainless-retry-count", "0") != "0"
        exchange = session.exchange(dialect, body, is_retry, self.connection)
        whole = dialect.whole(body, [reply.result() for reply in exchange.replies])
        exchange.is_delivered |= not _is_closed(self.connection)
        if not body.get("stream"):
            return self._send(HTTPStatus.OK, "application/json", json.dumps(whole))
        lines = (
            f"event: {name}\n" * bool(name)
            + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
            for name, data in dialect.events(body, whole)
        )
        return self._send(HTTPStatus.OK, "text/event-stream", "".join(lines))

    def _read_body(self) -> bytes:
        if not (length := self.headers.get("Content-Length", "")).isdecimal():
            message = "a request needs a Content-Length"
            raise _RefusalError(HTTPStatus.LENGTH_REQUIRED, "invalid_request_error", message)
        if int(length) > MAX_REQUEST_BYTES:
            message = f"a request has at most {MAX_REQUEST_BYTES >> 20} MiB"
            raise _RefusalError(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "request_too_large", message)
        return self.rfile.read(int(length))

    def _session(self) -> _Session:
        bearer = self.headers.get("Authorization", "").removeprefix("Bearer ")
        if session := _sessions.get(self.headers.get("x-api-key", "")) or _sessions.get(bearer):
            return session
        message = "that key opens no episode: use the agent's api_key, while its play lasts"
        raise _RefusalError(HTTPStatus.UNAUTHORIZED, "authentication_error", message)

    def _not_found(self) -> _RefusalError:
        message = f"only {' and '.join(DIALECTS)} are served"
        return _RefusalError(HTTPStatus.NOT_FOUND, "not_found_error", message)

    def _send(self, status: HTTPStatus, content_type: str, text: str) -> None:
        data = text.encode()
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)


def _is_closed(connection: socket.socket) -> bool:
    """Return whether the client has hung up. It has nothing more to send, so only that is read."""
    if connection.fileno() < 0:
        return True
    poll = select.poll()
    poll.register(connection, select.POLLIN)
    return bool(poll.poll(0))
