"""The Bittensor SDK's asynchronous client, callable from any thread and under a deadline."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import TypeVar
from urllib.parse import urlsplit

import bittensor as bt
from bittensor import settings as sdk

from grail.network.live.backoff import BackOff, BackOffs, ThrottledError
from grail.network.live.client import IS_URGENT, MET_BACK_OFFS, Client, host_of
from grail.protocol.errors import OutageError
from grail.runtime.threads import in_background

_CLOSE_SECONDS = 2
_CHECK_SECONDS = 0.1
_REFUSED_TIMEOUTS = 4  # how long a call waits for an endpoint that refuses it
_PAUSES_PER_TIMEOUT = 15  # so by default the first pause is 1 s, if the endpoint names none
_PRUNED = "the node has pruned that block: set BT_ARCHIVE_ENDPOINTS to an archive node"

_Result = TypeVar("_Result")
Operation = Callable[[Client], Awaitable[_Result]]

log = logging.getLogger(__name__)


class NoAnswerError(OutageError):
    """The node was not reached, failed or fell silent. A write may have landed all the same."""


def public_endpoints(network: str) -> tuple[list[str], list[str]]:
    """Return the nodes and the archive nodes that the SDK knows for a network's name."""
    nodes = [sdk.NETWORKS[network], *sdk.default_fallback_endpoints(network)]
    return nodes, sdk.default_archive_endpoints(network)


def is_public(url: str) -> bool:
    """Return whether a URL is of a node that everybody shares."""
    known = [public_endpoints(network) for network in sdk.NETWORKS if network != "local"]
    hosts = {urlsplit(public).hostname for nodes, archives in known for public in nodes + archives}
    return urlsplit(url).hostname in hosts


@contextmanager
def urgently() -> Iterator[None]:
    """Let this thread's requests go before all others after a refusal."""
    token = IS_URGENT.set(True)
    try:
        yield
    finally:
        IS_URGENT.reset(token)


class _Session:
    """One client on an event loop of its own, so that closing it leaves no task behind."""

    def __init__(self, url: str, archives: Sequence[str], back_offs: BackOffs) -> None:
        self.url, self.client = url, Client(url, archives, back_offs)
        self._closing = asyncio.Event()
        self._loop = asyncio.new_event_loop()
        # The SDK leaves failed futures behind, whose errors our callers have had already.
        self._loop.set_exception_handler(lambda _, context: log.debug(context["message"]))
        in_background(self._serve)

    def start(self, operation: Operation[_Result], met: list[BackOff]) -> Future[_Result]:
        """Start an operation on the loop. `met` gets the back-off of each endpoint that it asks."""

        async def run() -> _Result:
            MET_BACK_OFFS.set(met)
            await self.client.transport.connect()
            return await operation(self.client)

        return asyncio.run_coroutine_threadsafe(run(), self._loop)

    def close(self) -> None:
        """Have the loop hang up and end, without waiting for it."""
        self._loop.call_soon_threadsafe(self._closing.set)

    def _serve(self) -> None:
        async def until_closed() -> None:
            await self._closing.wait()
            with suppress(TimeoutError, OSError, bt.BittensorError):
                await asyncio.wait_for(self.client.close(), _CLOSE_SECONDS)

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(until_closed())


class Connection:
    """A connection to one of several nodes. After no answer, the next call dials the next.

    A refusal is an answer: the socket stays, and all calls wait for as long as the node asks.
    """

    def __init__(self, endpoints: Sequence[str], archives: Sequence[str], timeout: float) -> None:
        self.timeout = timeout
        self._endpoints, self._archives = endpoints, archives
        self._lock = threading.Lock()
        self._session: _Session | None = None
        self._failures = 0
        first_pause = timeout / _PAUSES_PER_TIMEOUT
        self._back_offs = BackOffs(BackOff(first_pause), BackOff(first_pause))
        self.block_seconds = 12.0  # until the chain has said

    def heights(self) -> tuple[int, int]:
        """Return the newest and the newest finalized block. While they move, that is no request."""

        async def follow(client: Client) -> tuple[int, int]:
            self.block_seconds = await client.block_time()
            silence = self.block_seconds + self.timeout
            finalized = await client.final.follow(silence)
            return await client.head.follow(silence), finalized

        if session := self._session:
            head, final = session.client.head, session.client.final
            if all(heads.is_live(self.block_seconds + self.timeout) for heads in (head, final)):
                return head.number, final.number
        return self.read("read the head", follow)

    def read(self, what: str, operation: Operation[_Result]) -> _Result:
        """Run an operation that is safe to repeat, and once more if it gets no answer."""
        try:
            return self.call(what, operation, self.timeout)
        except NoAnswerError as error:
            log.debug("%s; dialling again", error)
        return self.call(what, operation, self.timeout)

    def call(self, what: str, operation: Operation[_Result], seconds: float) -> _Result:
        """Run an operation once. `what` completes "cannot ..." in errors.

        It has `seconds`, which count from the end of the back-off.
        """
        met = [self._back_offs.node]
        with self._lock:
            url = self._endpoints[self._failures % len(self._endpoints)]
            session = self._session or _Session(url, self._archives, self._back_offs)
            self._session = session
            future = session.start(operation, met)
        try:
            return self._await(what, future, seconds, met)
        except ThrottledError:
            raise
        except bt.RpcPolicyError:
            raise _longest(met).error(what) from None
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

    def _await(
        self, what: str, future: Future[_Result], seconds: float, met: list[BackOff]
    ) -> _Result:
        started = time.monotonic()
        while not wait([future], _CHECK_SECONDS).done and not future.cancelled():
            resumed = max(started, _longest(met).reads_resume)
            if resumed - started > _REFUSED_TIMEOUTS * self.timeout:
                future.cancel()
                raise _longest(met).error(what)
            if time.monotonic() - resumed > seconds:
                raise TimeoutError
        return future.result()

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


def _longest(back_offs: Sequence[BackOff]) -> BackOff:
    return max(back_offs, key=lambda back_off: back_off.reads_resume)
