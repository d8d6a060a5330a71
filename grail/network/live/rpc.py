"""The Bittensor SDK's asynchronous client, callable from any thread and under a deadline."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar
from urllib.parse import urlsplit

import bittensor as bt
from bittensor import settings as sdk

from grail.protocol.errors import OutageError
from grail.runtime.threads import in_background

_CLOSE_SECONDS = 2
_PRUNED = "the node has pruned that block: set BT_ARCHIVE_ENDPOINTS to an archive node"

_Result = TypeVar("_Result")
Operation = Callable[[bt.Client], Awaitable[_Result]]

log = logging.getLogger(__name__)


class NoAnswerError(OutageError):
    """The node was not reached, failed or fell silent. A write may have landed all the same."""


def public_endpoints(network: str) -> tuple[list[str], list[str]]:
    """Return the nodes and the archive nodes that the SDK knows for a network's name."""
    nodes = [sdk.NETWORKS[network], *sdk.default_fallback_endpoints(network)]
    return nodes, sdk.default_archive_endpoints(network)


def host_of(url: str) -> str:
    """Return a URL's host, for messages. Providers put API keys in the rest of it."""
    return urlsplit(url).netloc.rpartition("@")[2]


class _Session:
    """One client on an event loop of its own, so that closing it leaves no task behind."""

    def __init__(self, url: str, archives: Sequence[str]) -> None:
        self.url = url
        self._substrate = bt.RpcSubstrate(url, archive_endpoints=list(archives))
        self._client = bt.Client(url, substrate=self._substrate)
        self._connecting, self._closing = asyncio.Lock(), asyncio.Event()
        self._loop = asyncio.new_event_loop()
        # The SDK leaves failed futures behind, whose errors our callers have had already.
        self._loop.set_exception_handler(lambda _, context: log.debug(context["message"]))
        in_background(self._serve)

    def start(self, operation: Operation[_Result]) -> Future[_Result]:
        """Start an operation on the loop, connecting first if need be."""

        async def run() -> _Result:
            async with self._connecting:
                await self._substrate.connect()
            return await operation(self._client)

        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def close(self) -> None:
        """Have the loop hang up and end, without waiting for it."""
        self._loop.call_soon_threadsafe(self._closing.set)

    def _serve(self) -> None:
        async def until_closed() -> None:
            await self._closing.wait()
            with suppress(TimeoutError, OSError, bt.BittensorError):
                await asyncio.wait_for(self._substrate.close(), _CLOSE_SECONDS)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_closed())


class Connection:
    """A connection to one of several nodes. After no answer, the next call dials the next."""

    def __init__(self, endpoints: Sequence[str], archives: Sequence[str], timeout: float) -> None:
        self.timeout = timeout
        self._endpoints, self._archives = endpoints, archives
        self._lock = threading.Lock()
        self._session: _Session | None = None
        self._failures = 0

    def read(self, what: str, operation: Operation[_Result]) -> _Result:
        """Run an operation that is safe to repeat, and once more if it gets no answer."""
        try:
            return self.call(what, operation, self.timeout)
        except NoAnswerError as error:
            log.debug("%s; dialling again", error)
        return self.call(what, operation, self.timeout)

    def call(self, what: str, operation: Operation[_Result], seconds: float) -> _Result:
        """Run an operation once, within `seconds`. `what` completes "cannot ..." in errors."""
        with self._lock:
            url = self._endpoints[self._failures % len(self._endpoints)]
            session = self._session = self._session or _Session(url, self._archives)
            future = session.start(operation)
        try:
            return future.result(seconds)
        except bt.ChainError as error:
            why = self._explain(error)
            # The SDK gives this type to a failed handshake too, but then with no code.
            if why == _PRUNED or error.code != bt.ErrorCode.UNKNOWN:
                raise OutageError(f"cannot {what}: {why}") from None
        except TimeoutError:
            why = f"silent for {seconds:g} s"
        except Exception as error:  # noqa: BLE001 (a bad reply can break the SDK in any way)
            why = self._explain(error)
        self._discard(session)
        raise NoAnswerError(f"cannot {what}: no answer from {host_of(session.url)} ({why})")

    def close(self) -> None:
        """Hang up. A later call dials the next endpoint."""
        if session := self._session:
            self._discard(session)

    def _discard(self, session: _Session) -> None:
        with self._lock:
            if session is self._session:
                self._session = None
                self._failures += 1
                session.close()

    def _explain(self, error: Exception) -> str:
        text = str(error) or type(error).__name__
        if "State discarded" in text:
            return _PRUNED
        for url in (*self._endpoints, *self._archives):
            text = text.replace(url, host_of(url))
        return text[:200]
