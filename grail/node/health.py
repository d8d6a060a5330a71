"""Whether a node that runs also does its work, and if not, why."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

from grail.node.config import Role
from grail.telemetry.events import Fields
from grail.telemetry.logs import printable

IDLE_WINDOWS = 5
_WORK = {
    "miner": ("sealed", "sealed nothing in time"),
    "validator": ("audited", "decided no audit"),
    "trainer": ("published", "published nothing"),
}
# Each event that says a validator's weights are not on chain, and the one that ends that.
_WEIGHT_FAULTS = {"weights_refused": "weights", "weights_lost": "weights_confirmed"}
_LOST = "the chain takes them, and does not show them"
_WARNING_LENGTH = 300


class WorkWatch(logging.Handler):
    """Sees a role's useful work in its events, and the cause of its lack in its warnings."""

    def __init__(self, role: Role, limit_seconds: float) -> None:
        super().__init__(logging.WARNING)
        self._event, self._lack = _WORK[role]
        self._limit_seconds = limit_seconds
        self._worked = time.monotonic()
        self._warning: str | None = None
        self._faults: dict[str, tuple[float, str]] = {}  # since when, and the last cause

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Take the node's warnings until the block ends."""
        logger = logging.getLogger("grail")
        logger.addHandler(self)
        try:
            yield
        finally:
            logger.removeHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        """Keep a warning, unless it is the supervisor's report of this very watch."""
        if not (message := record.getMessage()).startswith("unhealthy:"):
            self._warning = printable(message)[:_WARNING_LENGTH]

    def on_event(self, event: str, fields: Fields) -> None:
        """Note useful work, and what became of weights."""
        if event in _WEIGHT_FAULTS:
            since, _ = self._faults.get(event, (time.monotonic(), ""))
            self._faults = self._faults | {event: (since, str(fields.get("why", _LOST)))}
        self._faults = {f: seen for f, seen in self._faults.items() if _WEIGHT_FAULTS[f] != event}
        if event == self._event and _is_useful(event, fields):
            self._worked, self._warning = time.monotonic(), None

    def why_idle(self) -> str | None:
        """Return why the node counts as idle, if it does."""
        for since, why in self._faults.values():
            if (seconds := time.monotonic() - since) > self._limit_seconds:
                cause = printable(why)[:_WARNING_LENGTH]
                return f"its weights have not reached the chain for {seconds:.0f} s: {cause}"
        seconds = time.monotonic() - self._worked
        if seconds <= self._limit_seconds:
            return None
        cause = f"its last warning: {self._warning}" if self._warning else "it has logged no fault"
        return f"it has {self._lack} for {seconds:.0f} s, and {cause}"


def _is_useful(event: str, fields: Fields) -> bool:
    """A late seal is of no use, nor is an audit that decided nothing of what was sealed."""
    if event == "sealed":
        return isinstance(spare := fields["spare_blocks"], int) and spare >= 0
    return event != "audited" or any((fields["accepted"], fields["rejected"], not fields["miners"]))
