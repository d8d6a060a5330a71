"""A model of a batching engine, in which each step gives every running request one token.

Run as a module, it serves SGLang's routes.
"""

import asyncio
import heapq
import json
import math
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from statistics import NormalDist, fmean
from typing import Any

from grail.runtime.process import end_with_parent

MAX_TOKENS = 4096
MAX_RUNNING = 512
UPDATE_SECONDS = 5
RATED_GPUS = 4
STOP, WORD = 0, 2
_MEDIAN_TOKENS = 730
_SPREAD = 0.8
_FIXED_SHARE = 0.17  # of a full step, which an empty one still takes: 7 ms at the published rate
# Parts of a full step. Four A100s read 14 GB of weights in 2.2 ms, and each samples every token.
_WEIGHTS_SHARE, _SAMPLING_SHARE = 0.054, 0.07


def length_of(seed: int) -> int:
    """Return a log-normal length. The mean is about 1,000, and one in sixty reaches the limit."""
    deviation = NormalDist().inv_cdf((seed % 2**32 + 0.5) / 2**32)
    return min(MAX_TOKENS, math.ceil(_MEDIAN_TOKENS * math.exp(_SPREAD * deviation)))


MEAN_TOKENS = fmean(length_of(n << 20) for n in range(1 << 12))


@dataclass
class Batcher:
    """One server, which serves requests in order of arrival.

    On four GPUs it makes `rate` rollouts a second when full. On fewer, each reads more of the
    weights and does more of the work, and nothing is gained from sending less between them.
    """

    rate: float
    gpus: int = RATED_GPUS
    length: Callable[[int], int] = length_of
    now: float = 0
    full_seconds: float = 0  # the time so far, weighted by how full it was
    _step: float = 0
    _waiting: deque[int] = field(default_factory=deque)
    _running: list[tuple[float, int]] = field(default_factory=list)  # last step, seed

    def add(self, seed: int) -> None:
        """Queue a request."""
        self._waiting.append(seed)
        self._fill()

    def clear(self) -> None:
        """Abort all requests."""
        self._waiting.clear()
        self._running.clear()

    def next_finish(self) -> float:
        """Return when the next request ends."""
        if not self._running:
            return math.inf
        return self.now + (self._running[0][0] - self._step) * self._step_seconds()

    def advance(self, until: float) -> list[tuple[int, float]]:
        """Move on to a time, and return the seeds that finish by then, and when."""
        finished = []
        while self._running and (when := self.next_finish()) <= until:
            self._move_to(when)
            self._step, seed = heapq.heappop(self._running)
            finished.append((seed, when))
            self._fill()
        if self._running:
            self._step += (until - self.now) / self._step_seconds()
        self._move_to(until)
        return finished

    def _move_to(self, when: float) -> None:
        self.full_seconds += (when - self.now) * len(self._running) / MAX_RUNNING
        self.now = when

    def _fill(self) -> None:
        while self._waiting and len(self._running) < MAX_RUNNING:
            seed = self._waiting.popleft()
            heapq.heappush(self._running, (self._step + self.length(seed), seed))

    def _step_seconds(self) -> float:
        full = MAX_RUNNING / (self.rate * MEAN_TOKENS)
        slower = RATED_GPUS / self.gpus
        fixed = _FIXED_SHARE + (slower - 1) * _WEIGHTS_SHARE
        batched = _SAMPLING_SHARE + slower * (1 - _FIXED_SHARE - _SAMPLING_SHARE)
        return full * (fixed + batched * len(self._running) / MAX_RUNNING)


class Server:
    """A `Batcher` behind SGLang's routes."""

    def __init__(self, batcher: Batcher, speed: float) -> None:
        self._batcher, self._speed, self._began = batcher, speed, time.monotonic()
        self._pending: dict[int, asyncio.Future[bool]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._version = "default"

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Answer a connection's requests, until the client closes it."""
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = (await reader.readuntil(b"\r\n\r\n")).decode()
                length = head.partition("Content-Length: ")[2].partition("\r")[0]
                body = json.loads(await reader.readexactly(int(length))) if length else {}
                data = json.dumps(await self._answer(head.split()[1], body)).encode()
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(data), data))

    async def _answer(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        if path == "/generate":
            return await self._generate(body["sampling_params"]["sampling_seed"])
        if path == "/pause_generation":
            self._batcher.clear()
            while self._pending:
                self._pending.popitem()[1].set_result(False)
        elif path == "/update_weights_from_disk":
            await asyncio.sleep(UPDATE_SECONDS / self._speed)
            self._version = body["weight_version"]
        self._catch_up()
        times = {"now": self._batcher.now, "full_seconds": self._batcher.full_seconds}
        return {"weight_version": self._version, **times}

    async def _generate(self, seed: int) -> dict[str, Any]:
        self._catch_up()
        self._batcher.add(seed)
        finished = self._pending[seed] = asyncio.get_running_loop().create_future()
        self._catch_up()
        length = length_of(seed) if await finished else 0
        tokens = [WORD] * length
        if 0 < length < MAX_TOKENS:
            tokens[-1] = STOP
        reason = {"type": "stop" if length else "abort"}
        return {
            "output_ids": tokens,
            "meta_info": {"finish_reason": reason, "weight_version": self._version},
        }

    def _catch_up(self) -> None:
        for seed, _ in self._batcher.advance((time.monotonic() - self._began) * self._speed):
            self._pending.pop(seed).set_result(True)
        if self._timer:
            self._timer.cancel()
        delay = min(1, (self._batcher.next_finish() - self._batcher.now) / self._speed)
        self._timer = asyncio.get_running_loop().call_later(delay, self._catch_up)


async def main(rate: float, speed: float, sizes: list[int]) -> None:
    """Print the port of a server of each size, and serve until the benchmark ends."""
    end_with_parent()
    servers = [Server(Batcher(rate, gpus), speed) for gpus in sizes]
    listeners = [await asyncio.start_server(s.serve, "127.0.0.1", 0, backlog=4096) for s in servers]
    print(*(listener.sockets[0].getsockname()[1] for listener in listeners), flush=True)
    await asyncio.gather(*(listener.serve_forever() for listener in listeners))


if __name__ == "__main__":
    asyncio.run(main(float(sys.argv[1]), float(sys.argv[2]), [*map(int, sys.argv[3:])]))
