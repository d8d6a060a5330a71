"""The SDK's client, made fit for an endpoint that limits its callers.

One of the SDK's calls is many requests, and a call that started over at each refusal might never
end. So the back-off goes beneath them, and this is the one file that uses the SDK's transport.
"""

import asyncio
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any
from urllib.parse import urlsplit

import bittensor as bt
from bittensor._transport import SubstrateConnection
from bittensor._transport.errors import RpcPolicyRejection
from bittensor._transport.rpc import WsConnection, _default_connect

from grail.network.live.backoff import BackOff, BackOffs, parse_retry_after

IS_URGENT = ContextVar("is_urgent", default=False)
# Those of the endpoints that a call has asked, so that it knows whose pause it is waiting out.
MET_BACK_OFFS = ContextVar[list[BackOff]]("met_back_offs")

_SUBMIT = "author_submitAndWatchExtrinsic"
# The key of Timestamp.Now. By name it would cost two more requests, for the block's runtime.
_NOW = "0xf0c365c3cf59d671eb72da0e7a4113c49f1f0515f462cdcf84e0f1d6045dfcbb"


def host_of(url: str) -> str:
    """Return a URL's host, for messages. Providers put API keys in the rest of it."""
    return urlsplit(url).netloc.rpartition("@")[2]


class Client(bt.Client):
    """A client that follows the node's heads, and dials only once it has a request to send."""

    def __init__(self, url: str, archives: Sequence[str], back_offs: BackOffs) -> None:
        self.head, self.final = Heads(self, finalized=False), Heads(self, finalized=True)
        self.transport = _Substrate(url, archives, back_offs, lambda: self.final.number)
        super().__init__(url, substrate=self.transport)

    async def stamp(self, number: int) -> tuple[bytes, int]:
        """Return a block's hash and its Unix time."""
        block_hash = await self.transport.block_hash(number)
        now = await self.transport._read(
            lambda raw: raw.rpc_request("state_getStorageAt", [_NOW, block_hash])
        )
        milliseconds = int.from_bytes(bytes.fromhex((now or "").removeprefix("0x")), "little")
        return bytes.fromhex(block_hash.removeprefix("0x")), milliseconds // 1000


class Heads:
    """The newest or the newest finalized block, by a subscription. Any thread may read it."""

    def __init__(self, client: bt.Client, finalized: bool) -> None:
        self._client, self._finalized = client, finalized
        self.number, self._heard = -1, -math.inf
        self._task: asyncio.Task[None] | None = None
        self._first: asyncio.Future[None] | None = None

    def is_live(self, silence: float) -> bool:
        """Return whether the subscription is open, and has spoken in the last `silence` seconds."""
        return time.monotonic() - self._heard < silence

    async def follow(self, silence: float) -> int:
        """Return the number, subscribing anew unless it is live. A node sends its head at once."""
        if self.is_live(silence):
            return self.number
        if not self._first or self._first.done():
            if self._task:
                self._task.cancel()
            self._first = asyncio.get_running_loop().create_future()
            self._task = asyncio.create_task(self._listen(self._first))
        await asyncio.shield(self._first)
        return self.number

    async def _listen(self, first: asyncio.Future[None]) -> None:
        cause: Exception = ConnectionError("the subscription to heads ended")
        try:
            async for header in self._client.blocks(finalized=self._finalized):
                self.number, self._heard = header.number, time.monotonic()
                if not first.done():
                    first.set_result(None)
        except Exception as error:  # noqa: BLE001 (whoever asks next gets it, or subscribes anew)
            cause = error
        self._heard = -math.inf
        if not first.done():
            first.set_exception(cause)


class _Substrate(bt.RpcSubstrate):
    """Opens the node, and an archive if one is needed, each under its own back-off."""

    def __init__(
        self, url: str, archives: Sequence[str], back_offs: BackOffs, finalized: Callable[[], int]
    ) -> None:
        super().__init__(url, archive_endpoints=list(archives))
        self._back_offs, self._finalized = back_offs, finalized

    def _interface(self, endpoint: str, fallbacks: list[str]) -> SubstrateConnection:
        back_off = self._back_offs.node if endpoint == self.endpoint else self._back_offs.archive
        return _Socket(endpoint, fallbacks, back_off, self._finalized)


class _Socket(SubstrateConnection):
    """Sends each request in its turn, and again after a refusal, until its caller gives up."""

    def __init__(
        self, url: str, fallbacks: list[str], back_off: BackOff, finalized: Callable[[], int]
    ) -> None:
        super().__init__(url, fallback_urls=fallbacks, connect_factory=self._dial)
        self._back_off, self._finalized = back_off, finalized
        self._send = self._session.request
        self._session.request = self._request  # type: ignore[method-assign]

    async def initialize(self) -> None:
        """Leave the dial to the first request, which can wait out its refusal."""

    async def subscribe_heads(self, *, finalized: bool = False) -> Any:
        try:
            async for header in super().subscribe_heads(finalized=finalized):
                yield header
        except RpcPolicyRejection as refusal:  # a socket that was closed with nothing pending
            self._note(refusal)
            raise

    async def _known_finalized_height(self) -> int:
        return self._finalized()  # the SDK would ask for it, to know which hashes it may keep

    async def _dial(self, url: str) -> WsConnection:
        while seconds := self._back_off.pause_left:  # the SDK redials a dropped socket by itself
            await asyncio.sleep(seconds)
        try:
            return await _default_connect(url)
        except RpcPolicyRejection as refusal:
            self._note(refusal)
            raise

    async def _request(self, method: str, params: list[Any] | None = None) -> Any:
        if self._back_off not in (met := MET_BACK_OFFS.get([])):
            met.append(self._back_off)
        while True:
            while seconds := self._back_off.take_turn(IS_URGENT.get()):
                await asyncio.sleep(seconds)
            try:
                result = await self._send(method, params)
            except RpcPolicyRejection as refusal:
                self._note(refusal)
                if method == _SUBMIT and refusal.status_code:  # the socket went: it may be pooled
                    raise
            else:
                self._back_off.answered()
                return result

    def _note(self, refusal: RpcPolicyRejection) -> None:
        seconds, code = refusal.retry_after, refusal.status_code
        with suppress(KeyError, TypeError, ValueError):
            payload: Any = refusal.payload
            code, data = payload["error"]["code"], payload["error"]["data"]
            seconds = seconds or str(
                float(data.get("retry_after_ms") or data["retryAfterMs"]) / 1e3
            )
        # Without the endpoint's own words, which may quote the URL and so its key.
        cause = f"{host_of(self.current_endpoint)} refuses our requests ({code})"
        self._back_off.refused(cause, parse_retry_after(seconds))
