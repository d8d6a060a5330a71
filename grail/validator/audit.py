"""One window's audit: draw each miner's sample, fetch it, and verify it on a free device."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from functools import partial

from grail.network.store import Bucket
from grail.network.subnet import Subnet
from grail.protocol.commitment import Commitment
from grail.protocol.episode import Group
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.revision import Tally
from grail.protocol.verdict import Breach, Outcome, Verdict
from grail.reports import MinerAudit
from grail.runtime.threads import in_background, release_cpu_workers
from grail.submissions.reader import BrokenSealError, Submission
from grail.validator.copies import Fingerprint, SlotKey, find_copies, fingerprints
from grail.validator.deliveries import Deliveries
from grail.verifier import Verifier
from grail.window import WindowContext

# For one attempt at one miner. The next attempt goes on from what has arrived.
FETCH_SECONDS = 60
# A fetch that takes longer is passed over until it ends.
SLOW_FETCH_SECONDS = 10
# After this long on one miner its answers are no longer graded, or slow ones could stall the audit.
GRADING_SECONDS = 30

_PREFETCHED = 32
# An audit that starts late gets this many blocks: a third of a window, so that we catch up.
_LATE_BLOCKS = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleResult:
    """What is kept of a verified sample, once its groups have been let go."""

    credited_groups: int
    work: int  # as sealed
    verdicts: list[Verdict]
    fingerprints: list[Fingerprint]  # if the proof rejects copies


@dataclass
class Sample:
    """One miner's audited slots. All of them are fetched before any forward pass is spent."""

    submission: Submission
    challenge: bytes
    points: dict[int, list[int]]  # by group

    # Encoded, since a hostile group can be far larger once it is decoded.
    _groups: dict[int, bytes | Breach] = field(default_factory=dict, init=False)
    _upload_times: dict[int, float] = field(default_factory=dict, init=False)

    @classmethod
    def draw(cls, submission: Submission, challenge: bytes, size: int) -> "Sample":
        """Draw a sample of this size from a submission."""
        hotkey, context = submission.assignment.hotkey, submission.context
        points = context.revision.audit_sample(
            challenge, hotkey, submission.work, size, context.policy
        )
        return cls(submission, challenge, points)

    def fetch(self) -> None:
        """Fetch the groups that have not arrived yet.

        Where the others will not be read, it also sees that they are uploaded.
        Raises `OutageError` or `BrokenSealError` if one cannot be had in time.
        """
        deadline = time.monotonic() + FETCH_SECONDS

        def require_time() -> None:
            if time.monotonic() > deadline:
                arrived = f"{len(self._groups)} of {len(self.points)} sampled groups"
                raise OutageError(f"the bucket is too slow, with {arrived} fetched")

        for number in self.points.keys() - self._groups.keys():
            require_time()
            group = self._fetch_group(number)
            if self.submission.context.proof.rejects_copies and isinstance(group, bytes):
                self._upload_times[number] = self.submission.uploaded(number)
            self._groups[number] = group
        if not self.submission.context.revision.pays_for_delivery:
            self.submission.require_delivered(require_time)

    def verify(self, verifier: Verifier) -> SampleResult:
        """Verify every slot of the fetched sample."""
        hotkey, deadline = self.submission.assignment.hotkey, time.monotonic() + GRADING_SECONDS
        result = SampleResult(self.submission.credited_groups, sum(self.submission.work), [], [])
        for number, points in self.points.items():
            group = self._decode(number)
            if isinstance(group, Breach):
                result.verdicts.extend(Verdict.rejected(number, slot, group) for slot in points)
                continue
            verdicts = self._verify_group(verifier, group, time.monotonic() < deadline)
            result.verdicts.extend(verdicts)
            if verifier.proof.rejects_copies:
                passed = [v.slot for v in verdicts if v.tokens and not v.breaches]
                uploaded = self._upload_times[number]
                result.fingerprints.extend(fingerprints(hotkey, group, passed, uploaded))
        return result

    def _fetch_group(self, number: int) -> bytes | Breach:
        try:
            data = self.submission.group_bytes(number)
            self.submission.require_work(number, data)  # which bounds the size of a sample
        except BrokenSealError:
            raise
        except MalformedError as error:  # these are the very bytes that the miner sealed
            return Breach(check="format", detail=str(error), conclusive=True)
        return data

    def _decode(self, number: int) -> Group | Breach:
        if isinstance(data := self._groups[number], Breach):
            return data
        try:
            return self.submission.decode(number, data)
        except MalformedError as error:
            return Breach(check="format", detail=str(error), conclusive=True)

    def _verify_group(self, verifier: Verifier, group: Group, may_grade: bool) -> list[Verdict]:
        assignment, context = self.submission.assignment, self.submission.context
        slots = context.revision.slots_at(group, self.points[group.number], context.policy)
        distinct = list(dict.fromkeys(slots))
        try:
            results = verifier.verify(assignment, group, distinct, self.challenge, may_grade)
        except Exception:  # our device failed, in any way: that is nobody's fault
            log.exception("cannot verify group %d of %s", group.number, assignment.hotkey)
            return [Verdict(group=group.number, slot=s, outcome=Outcome.UNDECIDED) for s in slots]
        return [results[distinct.index(slot)].verdict for slot in slots]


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
        return [self._miner_audit(hotkey, copies) for hotkey in order]

    def _audit(self, order: Sequence[str]) -> None:
        chain, window, deliveries = self.subnet.chain, self.context.window, self._deliveries
        end = max(window + self.context.constants.unreadable_offset, chain.head() + _LATE_BLOCKS)
        # A miner that had to wait for our devices still gets time to deliver.
        self._attempt(
            order, lambda: chain.head() < end, lambda: max(end, chain.head() + _LATE_BLOCKS)
        )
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
            self._attempt(retried, lambda: True, lambda: end)
        deliveries.wait()

    def _attempt(
        self, hotkeys: Sequence[str], has_time: Callable[[], bool], due: Callable[[], int]
    ) -> None:
        """Try each of these miners once, with every device kept busy.

        `due` gives the last block for the delivery of a miner that has just passed its sample.
        """
        release_cpu_workers()
        idle = list(self.verifiers)
        running: dict[Future[SampleResult], tuple[str, Sample, Verifier]] = {}

        def collect() -> None:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                hotkey, sample, verifier = running.pop(future)
                idle.append(verifier)
                result = self._verified[hotkey] = future.result()
                if self.context.revision.pays_for_delivery and self._passes(result):
                    self._deliveries.start(sample.submission, due())

        try:
            for hotkey, fetch in prefetch(hotkeys, self._fetch, has_time):
                self._unreadable.pop(hotkey, None)
                try:
                    sample = fetch.result()
                except MalformedError as error:
                    self._void[hotkey] = str(error)
                except OutageError as error:
                    self._unreadable[hotkey] = error
                else:
                    verifier = idle.pop()
                    verifying = in_background(partial(sample.verify, verifier))
                    running[verifying] = (hotkey, sample, verifier)
                if not idle:
                    collect()
            while running:
                collect()
        finally:
            wait(running)  # after an error, the next attempt loads and uses the same models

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

    def _miner_audit(self, hotkey: str, copies: Mapping[SlotKey, Breach]) -> MinerAudit:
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
            for v in result.verdicts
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
    hotkeys: Sequence[str], fetch: Callable[[str], Sample], has_time: Callable[[], bool]
) -> Iterator[tuple[str, Future[Sample]]]:
    """Fetch ahead of the devices, and yield the finished fetches in order until time runs out.

    A slow one is passed over, so that it holds up nobody. It is yielded when it ends, even out of
    time, or being slow would buy an undecided window.
    """
    waiting = deque(hotkeys)
    ahead: deque[tuple[str, Future[Sample], float]] = deque()
    slow: dict[Future[Sample], str] = {}

    def first_slow() -> tuple[str, Future[Sample]]:
        future = wait(slow, return_when=FIRST_COMPLETED).done.pop()
        return slow.pop(future), future

    while (waiting or ahead) and has_time():
        while waiting and len(ahead) + len(slow) < _PREFETCHED:
            hotkey = waiting.popleft()
            due = time.monotonic() + SLOW_FETCH_SECONDS
            ahead.append((hotkey, in_background(partial(fetch, hotkey)), due))
        if not ahead or any(future.done() for future in slow):
            yield first_slow()
            continue
        hotkey, future, due = ahead.popleft()
        if wait([future], max(0, due - time.monotonic())).done:
            yield hotkey, future
        else:
            slow[future] = hotkey
    while slow:
        yield first_slow()
