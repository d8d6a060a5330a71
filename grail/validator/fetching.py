"""Fetching miners' samples ahead of the devices, so that a slow bucket holds up nobody else."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from grail.runtime.threads import in_background
from grail.validator.sample import Fetched

_AHEAD = 32
# A fetch that takes longer is slow, and is passed over until it ends.
PROMPT_SECONDS = 10


def fetch_in_turn(
    hotkeys: Sequence[str], fetch: Callable[[str], Fetched], has_time: Callable[[], bool]
) -> Iterator[tuple[str, Future[Fetched]]]:
    """Finished fetches, in order, until time runs out.

    One that was passed over comes out even then, or being slow would buy an undecided window.
    """
    waiting = deque(hotkeys)
    ahead: deque[tuple[str, Future[Fetched], float]] = deque()
    slow: dict[Future[Fetched], str] = {}
    while (waiting or ahead) and has_time():
        while waiting and len(ahead) + len(slow) < _AHEAD:
            hotkey = waiting.popleft()
            due = time.monotonic() + PROMPT_SECONDS
            ahead.append((hotkey, in_background(partial(fetch, hotkey)), due))
        if not ahead or any(future.done() for future in slow):
            yield _first_done(slow)
            continue
        hotkey, future, due = ahead.popleft()
        if wait([future], max(0, due - time.monotonic())).done:
            yield hotkey, future
        else:
            slow[future] = hotkey
    while slow:
        yield _first_done(slow)


def _first_done(fetches: dict[Future[Fetched], str]) -> tuple[str, Future[Fetched]]:
    future = wait(fetches, return_when=FIRST_COMPLETED).done.pop()
    return fetches.pop(future), future
