"""When to stop starting groups, so that those under way are finished by the seal."""

import time
from collections import deque
from statistics import median

from grail.network.chain import Chain
from grail.protocol.errors import OutageError

_REMEMBERED_DRAINS = 3
_AFTER_A_CUT = 1.3  # a drain that the deadline cut was longer than we saw
_FIRST_GUESS = 0.5  # of a group's latency under load, since an emptying engine speeds up
_LONGEST_LEAD = 20  # blocks
_SPARE = 0.5  # blocks, for a drain that is longer than usual: a cut loses many groups


class ChainClock:
    """The chain's time in fractional blocks. Only `tick` asks the chain."""

    def __init__(self, chain: Chain, block_seconds: float) -> None:
        self._chain = chain
        self._block_seconds = block_seconds
        self._seen = (0, time.monotonic())  # the head, and since when
        self._is_blind = False

    def tick(self) -> None:
        """Ask the chain for its head."""
        try:
            head = self._chain.head()
        except OutageError:
            if not self._seen[0]:
                raise
            self._is_blind = True
        else:
            self._is_blind = False
            if head != self._seen[0]:
                self._seen = (head, time.monotonic())

    def now(self) -> float:
        """Return the time, which waits for a late block and runs on through an outage."""
        head, since = self._seen
        elapsed = (time.monotonic() - since) / self._block_seconds
        return head + (elapsed if self._is_blind else min(elapsed, 0.999))


class Pace:
    """Measures the drain: the time from starting a window's last group until all are proved."""

    def __init__(self, clock: ChainClock) -> None:
        self._clock = clock
        self._drains: deque[float] = deque(maxlen=_REMEMBERED_DRAINS)
        self._started: dict[int, float] = {}  # the unfinished groups
        self._cut_block = 0
        self._last_start = self._latency = 0.0

    def begin(self, cut_block: int) -> None:
        """Start a window, in which what is not proved by `cut_block` is given up."""
        self._clock.tick()
        self._cut_block = cut_block
        self._started, self._last_start = {}, 0.0

    def admit(self, group: int) -> bool:
        """Return whether a group can still finish, and if so note its start.

        Group 0 is always tried, or one slow window would end all measuring.
        """
        lead = median(self._drains) if self._drains else _FIRST_GUESS * self._latency
        now = self._clock.now()
        if now + (min(lead, _LONGEST_LEAD) if group else 0) >= self._cut_block - _SPARE:
            return False
        self._started[group] = self._last_start = now
        return True

    def finish(self, group: int) -> None:
        """Note that a group is proved."""
        now = self._clock.now()
        self._latency = max(self._latency, now - self._started.pop(group, now))

    def is_over(self) -> bool:
        """Return whether the window's work must stop."""
        return self.is_past(self._cut_block)

    def is_past(self, block: int) -> bool:
        """Ask the chain whether a block has been reached."""
        self._clock.tick()
        return self._clock.now() >= block

    def end(self) -> None:
        """Remember the drain of a window that ended without a fault."""
        if self._last_start:
            drain = self._clock.now() - self._last_start
            was_cut = self._started and self._clock.now() >= self._cut_block
            self._drains.append(_AFTER_A_CUT * drain if was_cut else drain)
