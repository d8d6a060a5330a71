"""A JSON-RPC node on loopback, for the unmodified SDK, which fails when it is told to."""

import itertools
import json
import logging
import math
import socket
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import serve

from tests.support.live.runtime import SPEC_VERSION, metadata_with
from tests.support.live.subtensor import FIRST_BLOCK, NETUID, PoolError, block_hash

SUBMIT = "author_submitAndWatchExtrinsic"
_SUBSCRIBE = ("chain_subscribeNewHeads", "chain_subscribeFinalizedHeads")
_QUIET = logging.Logger("node", logging.CRITICAL)


@dataclass
class Fault:
    """Strikes the next call of `method` on a URL that ends in `client`."""

    method: str
    kind: str  # "silent": the socket stays open and never answers again; "drop": it is cut
    client: str = ""
    lands_after: int | None = None  # a write reaches the pool anyway, and waits this many blocks


@dataclass(frozen=True)
class Seen:
    """A request, or with the method "dial" a handshake."""

    time: float
    block: int
    client: str  # the last part of its URL
    method: str
    retry_after: float | None  # if it was refused


class Limiter:
    """A bucket of tokens that all clients share, as those of one host do."""

    def __init__(self, per_second, burst):
        self.per_second, self.burst = per_second, burst
        self.tokens, self._filled, self.closed_until = burst, time.monotonic(), -math.inf

    def retry_after(self):
        """None if a request may pass."""
        now = time.monotonic()
        self.tokens = min(self.burst, self.tokens + (now - self._filled) * self.per_second)
        self._filled = now
        if now < self.closed_until or self.tokens < 1:
            return max(self.closed_until - now, 1 / self.per_second)
        self.tokens -= 1
        return None


class Node:
    def __init__(self, chain, block_seconds=0.25):
        self.chain, self.faults, self.counts = chain, [], Counter()
        self.block_seconds, self.limiter, self.seen = block_seconds, None, []
        self._subscriptions = {}  # by id: the socket, whether to finalized heads, and the last sent
        chain.on_block.append(self._announce)
        self.instant = True  # make a block for each write. Otherwise somebody else makes them
        self.refusal = None  # an HTTP status, for every handshake
        self.pruned_below = 0
        self._sockets, self._ids = set(), itertools.count()
        self._server = serve(
            self._handle,
            "127.0.0.1",
            0,
            process_request=self._admit,
            logger=_QUIET,
            compression=None,
        )
        self.url = f"ws://127.0.0.1:{self._server.socket.getsockname()[1]}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def go_down(self, status):
        self.refusal = status
        for connection in list(self._sockets):
            _cut(connection)

    def close(self):
        self.go_down(503)
        self._server.shutdown()

    def hang_up(self, code):
        for connection in list(self._sockets):
            connection.close(code)

    def forget_subscriptions(self):
        with self.chain.lock:
            self._subscriptions.clear()

    def flush(self):
        """Wait until the subscribers have received all that was sent."""
        for connection in {entry[0] for entry in list(self._subscriptions.values())}:
            with suppress(ConnectionClosed):
                connection.ping().wait(1)

    def early_dials(self):
        """Those that came before the time that their client had been told."""
        told, early = {}, []
        for seen in list(self.seen):
            if seen.method == "dial" and seen.time < told.get(seen.client, -math.inf):
                early.append(seen)
            if seen.retry_after:
                told[seen.client] = seen.time + seen.retry_after
        return early

    def _limit(self, path, method):
        client = path.rpartition("/")[2]
        with self.chain.lock:
            now, is_limited = time.monotonic(), self.limiter and client != "reader"
            retry_after = self.limiter.retry_after() if is_limited else None
            self.seen.append(Seen(now, self.chain.head, client, method, retry_after))
        return retry_after

    def _admit(self, connection, request):
        if retry_after := self._limit(request.path, "dial"):
            response = connection.respond(429, f"too many requests for {request.path}")
            response.headers["Retry-After"] = str(retry_after)
            return response
        return connection.respond(self.refusal, "not now") if self.refusal else None

    def _announce(self):
        for key, (connection, is_final, last) in list(self._subscriptions.items()):
            number = self.chain.finalized if is_final else self.chain.head
            if number != last:
                self._subscriptions[key] = connection, is_final, number
                header = self.chain_getHeader(block_hash(number))
                _send(connection, params={"subscription": key, "result": header})

    def _unsubscribe(self, connection):
        with self.chain.lock:
            kept = self._subscriptions.items()
            self._subscriptions = {key: entry for key, entry in kept if entry[0] is not connection}

    def _handle(self, connection):
        self._sockets.add(connection)
        with suppress(ConnectionClosed):
            for message in connection:
                request = json.loads(message)
                self.counts[request["method"]] += 1
                if retry_after := self._limit(connection.request.path, request["method"]):
                    error = {"code": -32005, "message": "", "data": {"retry_after": retry_after}}
                    _send(connection, id=request["id"], error=error)
                elif self._strike(connection, request):
                    self._unsubscribe(connection)
                    for _ in connection:
                        pass
                else:
                    self._reply(connection, request)
        self._unsubscribe(connection)
        self._sockets.discard(connection)

    def _strike(self, connection, request):
        with self.chain.lock:
            path, method = connection.request.path, request["method"]
            faults = (f for f in self.faults if f.method == method and path.endswith(f.client))
            if not (fault := next(faults, None)):
                return False
            self.faults.remove(fault)
            if fault.lands_after is not None:
                self.chain.accept(request["params"][0], fault.lands_after)
        if fault.lands_after == 0 and self.instant:
            self.chain.make_block()
        if fault.kind == "drop":
            _cut(connection)
        return True

    def _reply(self, connection, request):
        send, method, params = partial(_send, connection), request["method"], request["params"]
        if method in _SUBSCRIBE:
            with self.chain.lock:
                send(id=request["id"], result=(key := str(next(self._ids))))
                self._subscriptions[key] = connection, "Finalized" in method, None
                self._announce()
            return
        try:
            with self.chain.lock:
                if method == SUBMIT:
                    result = str(next(self._ids))
                    self.chain.accept(params[0]).watchers.append(
                        lambda status: send(params={"subscription": result, "result": status})
                    )
                else:
                    result = getattr(self, method)(*params)
        except PoolError as error:
            send(id=request["id"], error={"code": error.args[0], "message": error.args[1]})
            return
        send(id=request["id"], result=result)
        if method == SUBMIT and self.instant:
            self.chain.make_block()

    def _number(self, at):
        return self.chain.head if at is None else int(at[-8:], 16)

    def _state(self, at):
        if self._number(at) < self.pruned_below:
            raise PoolError(4003, f"Client error: State already discarded for {at}")
        return max(FIRST_BLOCK, self._number(at))

    def chain_getBlockHash(self, number):
        return block_hash(number) if number <= self.chain.head else None

    def chain_getHead(self):
        return block_hash(self.chain.head)

    def chain_getFinalizedHead(self):
        return block_hash(self.chain.finalized)

    def chain_getHeader(self, at):
        return {"number": hex(self._number(at)), "parentHash": block_hash(self._number(at) - 1)}

    def chain_getBlock(self, at):
        block = self.chain.blocks[max(FIRST_BLOCK, self._number(at))]
        return {"block": {"header": self.chain_getHeader(at), "extrinsics": block.extrinsics}}

    def state_getRuntimeVersion(self, _):
        return {"specName": "node-subtensor", "specVersion": SPEC_VERSION, "transactionVersion": 1}

    def state_getStorageAt(self, key, at):
        return self.chain.blocks[self._state(at)].storage.get(key)

    def state_queryStorageAt(self, keys, at):
        return [{"block": at, "changes": [[key, self.state_getStorageAt(key, at)] for key in keys]}]

    def state_call(self, name, data, at):
        if name == "Metadata_metadata_at_version":
            metadata = metadata_with(self.block_seconds)
            return "0x01" + (len(metadata) << 2 | 2).to_bytes(4, "little").hex() + metadata.hex()
        if name == "TransactionPaymentApi_query_info":
            return "0x" + "00" * 11
        assert name == "SubnetInfoRuntimeApi_get_metagraph"
        netuid = int.from_bytes(bytes.fromhex(data.removeprefix("0x")), "little")
        return self.chain.metagraph(self._state(at)) if netuid == NETUID else "0x00"

    def account_nextIndex(self, hotkey):
        return self.chain.next_nonce(hotkey)

    def author_unwatchExtrinsic(self, _):
        return True

    def chain_unsubscribeNewHeads(self, key):
        return bool(self._subscriptions.pop(key, None))

    chain_unsubscribeFinalizedHeads = chain_unsubscribeNewHeads


def _send(connection, **message):
    with suppress(ConnectionClosed):
        connection.send(json.dumps({"jsonrpc": "2.0", **message}))


def _cut(connection):
    with suppress(OSError):
        connection.socket.shutdown(socket.SHUT_RDWR)
