"""The order in which a window's miners are read, so that no bucket can hold up another's turn."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial

from grail.protocol.commitment import Commitment
from grail.protocol.episode import Group
from grail.protocol.errors import OutageError
from grail.protocol.verdict import Verdict
from grail.runtime.threads import in_background
from grail.submissions.reader import Submission

_READ_AHEAD = 32  # miners
_SLOW_READ_SECONDS = 1  # after which a read makes room for another miner's


@dataclass(eq=False)
class Miner:
    """One miner's turns, and what they have cost and given."""

    hotkey: str
    record: Commitment
    weight: float
    offset: float  # from 0 to 1, by the seed
    submission: Submission | None = None
    numbers: list[int] = field(default_factory=list)  # its groups, in the seed's order
    read: Future[tuple[Submission, Group]] | None = None  # for its next turn
    read_at: float = 0
    ahead: dict[int, Group] = field(default_factory=dict)  # an agent's next groups, replayed
    turns: int = 0
    flat: int = 0
    spoiled: int = 0
    taken: int = 0
    grading_seconds: float = 0
    verdicts: list[Verdict] = field(default_factory=list)

    def time_of(self, turn: int) -> float:
        """Return when a turn comes. By any time, it expects turns in proportion to its weight."""
        return (turn + self.offset) / self.weight

    @property
    def next_turn(self) -> float:
        return self.time_of(self.turns)

    @property
    def is_reading(self) -> bool:
        return self.read is not None and not self.read.done()

    @property
    def is_slow(self) -> bool:
        return self.is_reading and time.monotonic() - self.read_at > _SLOW_READ_SECONDS

    @property
    def is_unreadable(self) -> bool:
        read = self.read
        return read is not None and read.done() and isinstance(read.exception(), OutageError)

    @property
    def has_arrived(self) -> bool:
        return self.read is not None and self.read.done() and not self.is_unreadable


@dataclass(eq=False)
class Turns:
    """Miners that take turns as often as their weights say. A turn is one `read`."""

    miners: list[Miner]
    read: Callable[[Miner], tuple[Submission, Group]]

    def arrivals(
        self, wait_seconds: float, keep_going: Callable[[], bool], in_order: bool = True
    ) -> Iterator[Miner]:
        """Yield each miner whose turn it is, once its read has ended.

        The caller takes the turn, and removes a miner that gets no more. `wait_seconds` limits all
        the time spent waiting for buckets. Without `in_order`, none is waited for before another.
        """
        waited = 0.0
        while keep_going() and (queue := self._read_ahead()):
            eligible = _eligible(queue, waited / wait_seconds) if in_order else queue
            if miner := next((miner for miner in eligible if not miner.is_reading), None):
                if miner.has_arrived:
                    yield miner
            elif waited >= wait_seconds:
                return
            else:
                reads, started = [m.read for m in eligible if m.read], time.monotonic()
                wait(reads, _SLOW_READ_SECONDS / 4, FIRST_COMPLETED)
                waited += time.monotonic() - started

    def share(self, miner: Miner) -> float:
        """Return a miner's share of the turns, which grows as others leave or stall."""
        return miner.weight / sum(
            other.weight for other in self.miners if not (other.is_unreadable or other.is_slow)
        )

    def retry(self) -> None:
        """Start again the reads that failed, without waiting for them."""
        for miner in self.miners:
            if miner.is_unreadable:
                self._start_read(miner)

    def _read_ahead(self) -> list[Miner]:
        """Start the reads of the next turns, and return their miners in order.

        An unreadable miner is not asked for another group, or it could pick what we learn from.
        """
        queue, room = [], _READ_AHEAD
        for miner in sorted(self.miners, key=lambda miner: miner.next_turn):
            if room and not miner.is_unreadable:
                if miner.read is None:
                    self._start_read(miner)
                room -= not miner.is_slow
                queue.append(miner)
        return queue

    def _start_read(self, miner: Miner) -> None:
        miner.read, miner.read_at = in_background(partial(self.read, miner)), time.monotonic()


def _eligible(queue: list[Miner], waited: float) -> list[Miner]:
    """Return who may take the next turn, once this share of the time for waiting has gone.

    At first nobody is passed over, then only slow reads, and at last any. Were all passed over at
    once, one hanging hotkey would give the batch to whoever has the fastest bucket.
    """
    if waited < 1 / 6:
        return queue[:1]
    if waited < 1 / 2:
        return queue[: next((n + 1 for n, miner in enumerate(queue) if not miner.is_slow), None)]
    return queue
