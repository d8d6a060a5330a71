"""Copying a window's submissions to our bucket, for as long as validators would pay for them."""

import logging
from collections.abc import Collection, Mapping
from concurrent.futures import Future, wait
from functools import partial

from grail.network.store import Store
from grail.protocol.commitment import Commitment
from grail.protocol.errors import MalformedError, OutageError
from grail.runtime.threads import in_background
from grail.submissions.copy import Copy
from grail.submissions.reader import Submission
from grail.window import WindowContext

# A larger submission is copied once one of its slots has passed. Junk costs its miner nothing, need
# not fail it, and could fill our bucket with gigabytes a window.
UNVERIFIED_BYTES = 16 << 20

log = logging.getLogger(__name__)


class Copier:
    """Copies each miner on a thread of its own. It knows of the chain only through `on_block`."""

    def __init__(self, store: Store, context: WindowContext) -> None:
        self._store, self._context = store, context
        self._records: dict[str, Commitment] = {}
        self._copies: dict[str, Copy] = {}
        self._jobs: dict[str, Future[None]] = {}
        self._has_passed: dict[str, bool] = {}  # of the miners that have had a verdict
        self._block = 0

    @property
    def work(self) -> int:
        """The work that the copy holds so far, less that of dropped or wholly rejected miners."""
        counted = (h for h in self._records if h in self._copies and self._has_passed.get(h, True))
        return sum(self._copies[hotkey].work for hotkey in counted)

    def start(self, records: Mapping[str, Commitment], failed: Collection[str]) -> None:
        """Start on each of these miners that has not failed."""
        self._records = {h: r for h, r in records.items() if r.sealed_groups and h not in failed}
        self._jobs = {hotkey: self._attempt(hotkey) for hotkey in self._records}

    def on_verdict(self, hotkey: str, has_passed: bool) -> None:
        """Note how one of a miner's groups fared. The first that passes lets all be copied."""
        if not self._has_passed.get(hotkey):
            self._has_passed[hotkey] = has_passed
            if has_passed and hotkey in self._records:
                self._retry(hotkey)

    def drop(self, hotkey: str) -> None:
        """Copy no more of a miner."""
        self._records.pop(hotkey, None)

    def on_block(self, block: int) -> None:
        """Note the time, and once a block try again what could not be read or written."""
        if block > self._block:
            self._block = block
            for hotkey in self._records:
                self._retry(hotkey)

    def rests_within(self, seconds: float) -> bool:
        """Return whether every attempt that is under way has ended."""
        return not wait([self._jobs[hotkey] for hotkey in self._records], seconds).not_done

    def _has_time(self) -> bool:
        return self._block < self._context.window + self._context.constants.unreadable_offset

    def _retry(self, hotkey: str) -> None:
        job = self._jobs[hotkey]
        if self._has_time() and job.done() and isinstance(job.exception(), OutageError):
            self._jobs[hotkey] = self._attempt(hotkey)

    def _attempt(self, hotkey: str) -> Future[None]:
        return in_background(
            partial(self._copy, hotkey, self._records[hotkey], hotkey in self._jobs)
        )

    def _copy(self, hotkey: str, record: Commitment, is_repeat: bool) -> None:
        def keep_going() -> None:
            if hotkey not in self._records or not self._has_time():
                raise OutageError("its time is over")

        store = self._store
        try:
            if hotkey not in self._copies:
                submission = Submission.open(store, hotkey, record, self._context, store)
                self._copies[hotkey] = Copy(submission, store)
            copy = self._copies[hotkey]
            size = int(copy.submission.places["length"].sum())
            if size > UNVERIFIED_BYTES and not self._has_passed.get(hotkey):
                raise OutageError(f"its {size:,} bytes wait until one of its slots has passed")
            copy.read(keep_going)
        except (OutageError, MalformedError) as error:
            level = logging.DEBUG if is_repeat else logging.INFO
            log.log(level, "our copy of %s is not whole: %s", hotkey, error)
            raise
        except Exception:
            log.exception("cannot copy the work of %s", hotkey)
            raise
