"""When to stop starting groups, so that those under way are finished by the seal."""

import math
import time
from collections import deque
from statistics import median
from threading import Lock

from grail.network.chain import Chain
from grail.protocol.errors import OutageError

_REMEMBERED_DRAINS = 3
_AFTER_A_CUT = 1.3  # a drain that the deadline cut was longer than we saw
_FIRST_GUESS = 0.5  # of a group's latency under load, since an emptying engine speeds up
_LONGEST_LEAD = 20  # blocks
_SPARE = 0.5  # blocks, for a drain that is longer than usual: a cut loses many groups
_OLDEST_SHARE = 0.45  # of the time that is left, which is the age that a group may safely reach
_WHOLE_WINDOW = 26  # blocks

# A replica starts at this width under this limit on tokens. It narrows faster than the limit grows,
# since the longest completion alone takes more of the window.
_FIRST_WIDTH, _AT_TOKENS, _STEEPNESS = 640, 4096, 1.25
# The width halves after a cut that loses this many groups, and this share of them.
_FEW_GROUPS, _LARGE_LOSS = 4, 0.25
_NARROWEST = 1 / 16  # of the first width
_ROOMY_DRAIN, _AIMED_DRAIN = 12, 16  # blocks. Under the first, the width grows towards the second
_MOST_GROWTH = 4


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
    """Measures the drain: the time from starting a window's last group until all are finished.

    The more completions run at once, the slower each one is, and one that misses the deadline
    costs all later groups. So long completions also limit how many run: the width.
    """

    def __init__(self, clock: ChainClock) -> None:
        self._clock = clock
        self._drains: deque[float] = deque(maxlen=_REMEMBERED_DRAINS)
        self._started: dict[int, float] = {}  # the unfinished groups, oldest first
        self._lock = Lock()  # over those, which three threads use
        self._cut_block = self._groups = self._peak = 0
        self._last_start = self._latency = 0.0
        self._shape = (0, 0)
        self._width = self._first_width = math.inf
        self._time_share = 1.0  # of a whole window, which one that starts late has left

    def begin(self, cut_block: int, replicas: int = 1, max_tokens: int = 1) -> None:
        """Start a window, in which what is not finished by `cut_block` is given up."""
        self._clock.tick()
        self._cut_block = cut_block
        self._started, self._last_start, self._groups, self._peak = {}, 0.0, 0, 0
        self._time_share = min(1, (cut_block - self._clock.now()) / _WHOLE_WINDOW)
        if (replicas, max_tokens) != self._shape:  # what was measured no longer holds
            self._shape, self._latency = (replicas, max_tokens), 0.0
            each = _FIRST_WIDTH * (_AT_TOKENS / max_tokens) ** _STEEPNESS
            self._width = self._first_width = replicas * each
            self._drains.clear()

    def has_room(self, episodes: int) -> bool:
        """Return whether a group may join this many episodes now, or must wait for some to end.

        While no drain is known, the oldest group must not be slowed until it is too late.
        """
        self._peak, now = max(self._peak, episodes), self._clock.now()
        with self._lock:
            age = now - next(iter(self._started.values()), now)
        is_at_risk = not self._drains and age > _OLDEST_SHARE * (self._cut_block - now)
        return episodes < self._time_share * self._width and not is_at_risk

    def admit(self, group: int) -> bool:
        """Return whether a group can still finish, and if so note its start.

        Group 0 is always tried, or one slow window would end all measuring.
        """
        lead = median(self._drains) if self._drains else _FIRST_GUESS * self._latency
        now = self._clock.now()
        if now + (min(lead, _LONGEST_LEAD) if group else 0) >= self._cut_block - _SPARE:
            return False
        with self._lock:
            self._started[group] = self._last_start = now
        self._groups += 1
        return True

    def finish(self, group: int) -> None:
        """Note that a group is finished."""
        now = self._clock.now()
        with self._lock:
            self._latency = max(self._latency, now - self._started.pop(group, now))

    def is_over(self) -> bool:
        """Return whether the window's work must stop."""
        return self.is_past(self._cut_block)

    def is_late(self) -> bool:
        """Return whether the window's last block of work has begun. This never asks the chain."""
        return bool(self._cut_block) and self._clock.now() >= self._cut_block - 1

    def is_past(self, block: int) -> bool:
        """Ask the chain whether a block has been reached."""
        self._clock.tick()
        return self._clock.now() >= block

    def end(self) -> None:
        """Remember the drain of a window that ended without a fault."""
        if not self._last_start:
            return
        drain = self._clock.now() - self._last_start
        was_cut = self._started and self._clock.now() >= self._cut_block
        self._drains.append(drain := _AFTER_A_CUT * drain if was_cut else drain)
        lost = self._groups - min(self._started) if was_cut else 0
        if lost > max(_FEW_GROUPS, _LARGE_LOSS * self._groups):
            self._drains.clear()  # the true one may be far longer
            if drain > _LONGEST_LEAD:
                self._width = max(min(self._width, self._peak) / 2, _NARROWEST * self._first_width)
        elif not was_cut and self._peak >= self._width and drain < _ROOMY_DRAIN:
            self._width *= min(_MOST_GROWTH, _AIMED_DRAIN / max(drain, 1))
            self._drains.clear()
