"""Reads the whole submissions of the miners who passed their samples, while the audit goes on."""

import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial

from grail.network.chain import Chain
from grail.protocol.errors import OutageError
from grail.protocol.verdict import Breach
from grail.runtime.threads import in_background
from grail.submissions.delivery import Delivery
from grail.submissions.reader import Submission

# How long reads that are under way can put off the next retry of those that have failed.
PATIENCE_SECONDS = 10
_POLL_SECONDS = 1


@dataclass
class _Reader:
    delivery: Delivery
    due: int  # the last block in which it may read
    attempt: Future[None] | None = None  # None once one has failed


@dataclass
class Deliveries:
    """Gives each miner a thread of its own, so that a slow or huge one holds up nobody else."""

    chain: Chain

    _readers: dict[str, _Reader] = field(default_factory=dict, init=False)
    _results: dict[str, tuple[int, Breach | None]] = field(default_factory=dict, init=False)
    _is_stopped: bool = field(default=False, init=False)

    def start(self, submission: Submission, due: int) -> None:
        """Begin to read a submission, and go on until block `due` is over."""
        self._gather()
        reader = self._readers[submission.assignment.hotkey] = _Reader(Delivery(submission), due)
        self._attempt(reader)

    def retry(self) -> None:
        """Go on with each delivery whose last attempt has failed."""
        self._gather()
        for reader in self._readers.values():
            if not reader.attempt:
                self._attempt(reader)

    def wait_for_trouble(self, has_trouble: bool) -> bool:
        """Wait for the reads, but not for long once anything needs a retry. Return if they do."""
        patience = time.monotonic() + PATIENCE_SECONDS

        def has_failure() -> bool:
            return not all(reader.attempt for reader in self._readers.values())

        self.wait(lambda: (has_trouble or has_failure()) and time.monotonic() > patience)
        return has_failure()

    def wait(self, is_enough: Callable[[], bool] = lambda: False) -> None:
        """Wait until each read has ended or is past its last block."""
        while True:
            self._gather()
            running = [(r.attempt, r.due) for r in self._readers.values() if r.attempt]
            if not running or is_enough() or self.chain.head() > max(due for _, due in running):
                return
            wait([attempt for attempt, _ in running], _POLL_SECONDS, FIRST_COMPLETED)

    def stop(self) -> None:
        """Take what has been delivered by now as the result. A read that hangs is left behind."""
        self._is_stopped = True
        for hotkey, reader in self._readers.items():
            self._results[hotkey] = reader.delivery.work, reader.delivery.shortfall

    def unfinished(self) -> set[str]:
        """Return the miners of whom more could have been read."""
        return {h for h, reader in self._readers.items() if not reader.delivery.is_final}

    def result(self, hotkey: str) -> tuple[int, Breach | None]:
        """Return a miner's delivered work, and why that is less than it sealed."""
        return self._results.get(hotkey, (0, None))

    def _attempt(self, reader: _Reader) -> None:
        def require_time() -> None:
            if self._is_stopped or self.chain.head() > reader.due:
                raise OutageError("the time for delivery is over")

        reader.attempt = in_background(partial(reader.delivery.read, require_time))

    def _gather(self) -> None:
        """Note the attempts that have ended, and let go of the submissions that are done with."""
        for hotkey, reader in list(self._readers.items()):
            if reader.attempt and reader.attempt.done():
                try:
                    reader.attempt.result()
                except OutageError:
                    reader.attempt = None
                else:
                    self._results[hotkey] = reader.delivery.work, reader.delivery.shortfall
                    del self._readers[hotkey]
