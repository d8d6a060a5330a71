"""Why training stops: a number of steps, a time limit or a signal. Never inside a step."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from signal import Signals

from grail.protocol.errors import ConfigError
from grail.runtime import signals
from grail.runtime.threads import in_background

_HEADROOM = 1.5
_UNMEASURED_SAVE = 0.05  # of the time limit
_REPEAT_SECONDS = 1  # a signal that comes just before a wait does not end it
_OUT_OF_TIME = "--must-save-by leaves no time for another step"

_UNITS = {"d": 86_400, "h": 3600, "m": 60, "s": 1}
_PART = (
    r"(\d{1,9}(?:\.\d+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"
)


class Stop(BaseException):
    """Ends training. Like `KeyboardInterrupt`, it is no error, and no handler may swallow it."""

    is_finished = False  # no clock is running, so there is time for more than a save


class Limits:
    """A run's limits on steps and time, and the signals that it has received."""

    def __init__(
        self, max_steps: int | None = None, seconds: float | None = None, began: float | None = None
    ) -> None:
        self._max_steps, self._seconds = max_steps, seconds
        self._began = time.monotonic() if began is None else began
        self._longest: dict[str, float] = {}  # seconds, by kind of work
        self._holds = 0
        self._reason: str | None = None
        # Wakes the watcher. Unlike an event, it has no lock that a signal could leave held.
        self._changes = SimpleQueue[None]()

    def request_stop(self, reason: str) -> None:
        """Stop as soon as no work is held, from any thread. The first reason stands."""
        self._reason = self._reason or reason
        self._changes.put(None)

    def check(self, steps: int) -> None:
        """Raise `Stop` if a limit is reached after `steps` steps, or a stop is waiting."""
        self._check_time()
        if self._reason or (self._max_steps is not None and steps >= self._max_steps):
            self._holds += 1  # for good: nothing may interrupt the last save
            stop = Stop(self._reason or f"--max-steps {self._max_steps} is reached")
            stop.is_finished = not self._reason
            raise stop

    @contextmanager
    def holding(self, work: str) -> Iterator[None]:
        """Put off any stop until the block has ended, and time the work."""
        self._holds += 1
        started = time.monotonic()
        try:
            yield
        finally:
            self._longest[work] = max(self._longest.get(work, 0), time.monotonic() - started)
            self._release()

    def run(self, work: Callable[[], object], finish: Callable[[Stop], object]) -> None:
        """Do `work` until `Stop`, and then `finish`, which nothing interrupts.

        A signal or the time limit raises `Stop` in the main thread, wherever that waits.
        """
        is_running = True

        def watch() -> None:
            while is_running:
                left = self._check_time()
                if self._reason and not self._holds:
                    signals.interrupt_main_thread()
                with suppress(Empty):
                    self._changes.get(timeout=_REPEAT_SECONDS if self._reason else left)

        self._holds += 1  # until a stop can be caught
        with signals.handling(self._on_signal, *signals.STOP_SIGNALS):
            watcher = in_background(watch)
            try:
                self._release()
                work()
            except Stop as why:
                finish(why)
            finally:
                self._holds += 1
                is_running = False
                self._changes.put(None)
                watcher.result()

    def _release(self) -> None:
        self._holds -= 1
        self._changes.put(None)

    def _on_signal(self, number: Signals) -> None:
        self._reason = self._reason or f"{number.name} was received"
        if not self._holds:
            self._holds += 1
            raise Stop(self._reason)

    def _check_time(self) -> float | None:
        """Return the seconds until there is just time for a step and a save, and stop at 0."""
        if self._seconds is None:
            return None
        save = self._longest.get("save", _UNMEASURED_SAVE * self._seconds)
        needed = _HEADROOM * (self._longest.get("step", 0) + save)
        if (left := self._began + self._seconds - needed - time.monotonic()) <= 0:
            self._reason = self._reason or _OUT_OF_TIME
        return left


def parse_duration(text: str) -> float:
    """Read a length of time, in seconds. A bare number or `1:30` could mean two things."""
    plain, seconds = text.strip().lower(), 0.0
    if clock := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,4}):([0-5]\d):([0-5]\d)", plain):  # as in Slurm
        seconds = sum(
            int(n or 0) * unit for n, unit in zip(clock.groups(), _UNITS.values(), strict=True)
        )
    elif re.fullmatch(f"(?:{_PART})+", plain):
        seconds = sum(float(n) * _UNITS[unit[0]] for n, unit in re.findall(_PART, plain))
    if not seconds:
        raise ConfigError(f"{text!r} is not a duration: write it like 90s, 3h50m or 3:50:00")
    return seconds
