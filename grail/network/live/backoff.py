"""The pause after an endpoint's refusal, which all requests and dials to it share."""

import logging
import math
import threading
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from grail.protocol.errors import OutageError

MAX_PAUSE_SECONDS = 3600
_DOUBLINGS = 6
_MAX_GAP_SECONDS = 1.0  # public endpoints allow about a request a second
_PACED_GAPS = 10
_LOG_SECONDS = 60
_UNIX_TIME = 10**9  # X-RateLimit-Reset may be a time, where Retry-After is a duration

log = logging.getLogger(__name__)


class ThrottledError(OutageError):
    """The endpoint is up and refuses our traffic, so dialling again would only add to it."""

    def __init__(self, message: str, retry_after: float | None) -> None:
        super().__init__(message)
        self.retry_after = retry_after  # the seconds that are left, if the endpoint named a time


class BackOff:
    """Says when a request may go. After a pause urgent ones go first, and the others one by one."""

    def __init__(self, first_pause: float) -> None:
        self._first_pause, self._lock = first_pause, threading.Lock()
        self._pause_ends = self._paced_until = self._logged = -math.inf
        self._gap, self._unexplained, self._is_named, self._cause = 0.0, 0, False, ""
        self.reads_resume = -math.inf  # on the monotonic clock

    @property
    def pause_left(self) -> float:
        return max(0.0, self._pause_ends - time.monotonic())

    def take_turn(self, is_urgent: bool) -> float:
        """Return 0 if a request may go now, or else the seconds after which to ask again."""
        with self._lock:
            now, due = time.monotonic(), self._pause_ends if is_urgent else self.reads_resume
            if now < due:
                return due - now
            if now < self._paced_until:
                self.reads_resume = now + self._gap
            return 0

    def refused(self, cause: str, retry_after: float | None) -> None:
        """Pause as the endpoint asks. If it names no time, each pause is twice the last."""
        with self._lock:
            now = time.monotonic()
            if not retry_after and now < self._pause_ends:  # it was sent before the pause
                return
            pause = retry_after or self._first_pause * 2 ** min(self._unexplained, _DOUBLINGS)
            self._unexplained += not retry_after
            self._cause, self._is_named = cause, bool(retry_after)
            self._pause_ends = max(self._pause_ends, now + pause)
            self._gap = min(pause, _MAX_GAP_SECONDS)
            self.reads_resume = self._pause_ends + self._gap
            self._paced_until = self._pause_ends + _PACED_GAPS * self._gap
            if now - self._logged > _LOG_SECONDS:
                self._logged = now
                log.warning("%s; pausing for %.3g s", cause, pause)

    def answered(self) -> None:
        """Note that a request got through."""
        self._unexplained = 0

    def error(self, what: str) -> ThrottledError:
        """Return the error for a call that cannot wait any longer."""
        return ThrottledError(
            f"cannot {what}: {self._cause}. If this goes on, set BT_CHAIN_ENDPOINT to a node "
            "that admits this host",
            self.pause_left if self._is_named else None,
        )


class BackOffs(NamedTuple):
    """An archive has its own, or its refusal of an old block would hold up a seal."""

    node: BackOff
    archive: BackOff


def parse_retry_after(text: str | None) -> float | None:
    """Return the seconds to wait, given as such, as a Unix time or as an HTTP date."""
    seconds = math.nan
    try:
        seconds = float(text or "nan")
        seconds -= time.time() if seconds > _UNIX_TIME else 0
    except ValueError:
        with suppress(ValueError, OverflowError):
            seconds = parsedate_to_datetime(str(text)).timestamp() - time.time()
    return min(seconds, MAX_PAUSE_SECONDS) if seconds > 0 else None
