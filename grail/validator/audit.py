"""One window's audit: draw each miner's sample, fetch it, and have it verified."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import cast

from grail.network.store import Bucket
from grail.network.subnet import Subnet
from grail.protocol.commitment import Commitment
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.revision import Tally
from grail.protocol.verdict import Breach, Verdict
from grail.reports import MinerAudit
from grail.runtime.threads import in_background, release_cpu_workers
from grail.submissions.reader import Submission
from grail.validator.batcher import Batcher
from grail.validator.copies import SlotKey, find_copies
from grail.validator.deliveries import Deliveries
from grail.validator.sample import Sample, SampleResult, broken_envs
from grail.verifier import Verifier
from grail.window import WindowContext

# A fetch that takes longer is passed over until it ends.
SLOW_FETCH_SECONDS = 10

_PREFETCHED = 32
_LINGER_SECONDS = 1  # how long a batch that has room waits for the next fetch
# An audit that starts late gets this many blocks: a third of a window, so that we catch up.
_LATE_BLOCKS = 10

log = logging.getLogger(__name__)


@dataclass
class Audit:
    """Audits the miners who sealed a window, in the challenge's order, until time runs out."""

    subnet: Subnet
    context: WindowContext
    records: Mapping[str, Commitment]  # of the miners who sealed
    verifiers: Sequence[Verifier]  # one per device
    challenge: bytes
    # Raises `OutageError` if our own reads are failing.
    control_read: Callable[[], object] = lambda: None
    copy: Bucket | None = None  # the trainer's bucket, to fall back on

    _fetching: dict[str, Sample] = field(default_factory=dict, init=False)
    _verified: dict[str, SampleResult] = field(default_factory=dict, init=False)
    _void: dict[str, str] = field(default_factory=dict, init=False)
    _unreadable: dict[str, OutageError] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        # From the seals alone, so that what a validator can read has no bearing on any sample.
        claims = {hotkey: record.sealed_groups for hotkey, record in self.records.items()}
        self._sizes = self.context.revision.audit_sizes(claims, self.context.policy)
        self._deliveries = Deliveries(self.subnet.chain)

    def run(self) -> list[MinerAudit]:
        """Return each miner's audit. Those who are not reached in time are undecided."""
        order = self.context.revision.audit_order(self.challenge, self.records)
        try:
            self._audit(order)
        finally:
            self._deliveries.stop()

        short = self._deliveries.unfinished()
        if self._unreadable or short:
            if self._reads_work():
                self._void |= {h: f"unreadable: {error}" for h, error in self._unreadable.items()}
            else:
                self._verified = {h: r for h, r in self._verified.items() if h not in short}
        copies = find_copies(f for result in self._verified.values() for f in result.fingerprints)
        broken = broken_envs(self._verified.values())
        return [self._miner_audit(hotkey, copies, broken) for hotkey in order]

    def _audit(self, order: Sequence[str]) -> None:
        chain, window, deliveries = self.subnet.chain, self.context.window, self._deliveries
        end = max(window + self.context.constants.unreadable_offset, chain.head() + _LATE_BLOCKS)

        def has_time() -> bool:
            return chain.head() < end

        # A miner that had to wait for our devices still gets time to deliver.
        self._attempt(order, has_time, lambda: max(end, chain.head() + _LATE_BLOCKS))
        if missed := set(order).difference(self._verified, self._void, self._unreadable):
            log.warning("window %d is out of time: %d are undecided", window, len(missed))
        # Retries have no time limit, or hiding data for a while would buy an undecided window.
        head = None
        while head != end and (
            deliveries.wait_for_trouble(bool(self._unreadable)) or self._unreadable
        ):
            head = chain.wait_for(min(chain.finalized() + 1, end)).number
            deliveries.retry()
            retried = [hotkey for hotkey in order if hotkey in self._unreadable]
            self._attempt(retried, has_time, lambda: end, is_retry=True)
        deliveries.wait()

    def _attempt(
        self,
        hotkeys: Sequence[str],
        has_time: Callable[[], bool],
        due: Callable[[], int],
        is_retry: bool = False,
    ) -> None:
        """Try each of these miners once, with every device kept busy.

        `due` gives the last block for the delivery of a miner that has just passed its sample.
        """
        release_cpu_workers()

        def take(sample: Sample, result: SampleResult) -> None:
            self._verified[sample.submission.assignment.hotkey] = result
            if self.context.revision.pays_for_delivery and self._passes(result):
                self._deliveries.start(sample.submission, due())

        with closing(Batcher(self.verifiers, has_time, take)) as batcher:
            fetches = prefetch(hotkeys, self._fetch, lambda: is_retry or has_time(), batcher.poll)
            for hotkey, fetch, was_awaited in fetches:
                self._unreadable.pop(hotkey, None)
                try:
                    sample = fetch.result()
                except MalformedError as error:
                    self._void[hotkey] = str(error)
                except OutageError as error:
                    self._unreadable[hotkey] = error
                else:
                    sample.was_late = is_retry or was_awaited
                    batcher.add(sample)
            batcher.finish()

    def _passes(self, result: SampleResult) -> bool:
        """Return whether a miner's work would earn anything, and so is worth reading."""
        context, verdicts = self.context, result.verdicts
        credit = context.revision.window_credit(result.work, verdicts, context.policy)
        return bool(credit) and not context.find_failure(verdicts, Tally())

    def _fetch(self, hotkey: str) -> Sample:
        if hotkey not in self._fetching:
            store, record = self.subnet.store, self.records[hotkey]
            submission = Submission.open(store, hotkey, record, self.context, self.copy)
            self._fetching[hotkey] = Sample.draw(submission, self.challenge, self._sizes[hotkey])
        self._fetching[hotkey].fetch()
        return self._fetching.pop(hotkey)

    def _reads_work(self) -> bool:
        try:
            self.control_read()
        except OutageError as error:
            log.error("our own reads fail, so unreadable miners stay undecided: %s", error)
            return False
        return True

    def _miner_audit(
        self, hotkey: str, copies: Mapping[SlotKey, Breach], broken: Collection[str]
    ) -> MinerAudit:
        if hotkey in self._void:
            void = Breach(check="seal", detail=self._void[hotkey][:400])
            return MinerAudit(hotkey=hotkey, credit=0.0, void=void)
        if hotkey not in self._verified:
            return MinerAudit(hotkey=hotkey, credit=None)
        context, result = self.context, self._verified[hotkey]
        groups = result.credited_groups
        verdicts = tuple(
            Verdict.rejected(v.group, v.slot, breach)
            if (breach := copies.get((hotkey, v.group, v.slot)))
            else v
            for v in result.without_outages(broken)
        )
        work, shortfall = self._deliveries.result(hotkey)
        paid = work if context.revision.pays_for_delivery else result.work
        return MinerAudit(
            hotkey=hotkey,
            claimed=groups * context.constants.group_size,
            verdicts=verdicts,
            credit=context.revision.window_credit(paid, verdicts, context.policy),
            work=work if context.revision.pays_for_delivery else None,
            shortfall=shortfall,
        )


def prefetch(
    hotkeys: Sequence[str],
    fetch: Callable[[str], Sample],
    has_time: Callable[[], bool],
    meanwhile: Callable[[], object],
) -> Iterator[tuple[str, Future[Sample], bool]]:
    """Fetch ahead of the devices, and yield the finished fetches in order until time runs out.

    A slow one is passed over, so that it holds up nobody. It is yielded when it ends, even out of
    time, or being slow would buy an undecided window. With each comes whether it kept us waiting.
    A long wait calls `meanwhile` again and again.
    """
    waiting = deque(hotkeys)
    ahead: deque[tuple[str, Future[Sample], float]] = deque()
    slow: dict[Future[Sample], str] = {}

    def first_done(futures: Collection[Future[Sample]], due: float) -> Future[Sample] | None:
        while True:
            left = max(0, due - time.monotonic())
            if done := wait(futures, min(left, _LINGER_SECONDS), FIRST_COMPLETED).done:
                return done.pop()
            if not left:
                return None
            meanwhile()

    def first_slow() -> tuple[str, Future[Sample], bool]:
        future = cast(Future[Sample], first_done(slow, math.inf))
        return slow.pop(future), future, True

    while (waiting or ahead) and has_time():
        while waiting and len(ahead) + len(slow) < _PREFETCHED:
            hotkey = waiting.popleft()
            due = time.monotonic() + SLOW_FETCH_SECONDS
            ahead.append((hotkey, in_background(partial(fetch, hotkey)), due))
        if not ahead or any(future.done() for future in slow):
            yield first_slow()
            continue
        hotkey, future, due = ahead.popleft()
        is_awaited = not future.done()
        if first_done([future], due):
            yield hotkey, future, is_awaited
        else:
            slow[future] = hotkey
    while slow:
        yield first_slow()
