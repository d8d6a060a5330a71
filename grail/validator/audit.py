"""One window's audit: who is sampled when, on which device, and for how long."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

from grail.network.subnet import Subnet
from grail.protocol.audit import audit_order, audit_sizes
from grail.protocol.commitment import Commitment
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.judging import window_credit
from grail.protocol.verdict import Breach
from grail.reports import MinerAudit
from grail.submissions.reader import Submission, Terms
from grail.validator.copies import Place, find_repeats
from grail.validator.fetching import fetch_in_turn
from grail.validator.sample import Fetched, Sampled, verify_sample
from grail.verify.verifier import Verifier, rejected

# An audit that starts late gets this many blocks: a third of a window, so that we catch up.
_LATE_BLOCKS = 10

log = logging.getLogger(__name__)


@dataclass
class Audit:
    subnet: Subnet
    terms: Terms
    records: Mapping[str, Commitment]  # of the miners who sealed
    verifiers: Sequence[Verifier]  # one per device
    challenge: bytes
    control_read: Callable[[], object]  # raises `OutageError` if our own reads are failing

    _partial: dict[str, Fetched] = field(default_factory=dict, init=False)
    _sampled: dict[str, Sampled] = field(default_factory=dict, init=False)
    _void: dict[str, str] = field(default_factory=dict, init=False)
    _unreadable: dict[str, OutageError] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        # From the seals alone, so that what a validator can read has no bearing on any sample.
        claims = {hotkey: record.sealed_groups for hotkey, record in self.records.items()}
        self._sizes = audit_sizes(claims, self.terms.constants)

    def run(self) -> list[MinerAudit]:
        """Miners that are not reached in time are undecided."""
        chain, constants = self.subnet.chain, self.terms.constants
        end = max(self.terms.window + constants.unreadable_offset, chain.head() + _LATE_BLOCKS)
        order = audit_order(self.challenge, self.records)
        self._try(order, lambda: chain.head() < end)
        if missed := set(order).difference(self._sampled, self._void, self._unreadable):
            log.warning(
                "window %d is out of time: %d are undecided", self.terms.window, len(missed)
            )
        # Retries have no time limit, or hiding data for a while would buy an undecided window.
        while self._unreadable:
            head = chain.wait_for(min(chain.finalized() + 1, end)).number
            self._try([hotkey for hotkey in order if hotkey in self._unreadable], lambda: True)
            if head == end:
                break

        if self._unreadable and self._reads_work():
            self._void |= {h: f"unreadable: {error}" for h, error in self._unreadable.items()}
        repeats = find_repeats(s for sampled in self._sampled.values() for s in sampled.sightings)
        return [self._result(hotkey, repeats) for hotkey in order]

    def _try(self, hotkeys: Sequence[str], has_time: Callable[[], bool]) -> None:
        idle = list(self.verifiers)
        running: dict[Future[Sampled], tuple[str, Verifier]] = {}

        def collect() -> None:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                hotkey, verifier = running.pop(future)
                idle.append(verifier)
                self._sampled[hotkey] = future.result()

        with ThreadPoolExecutor(len(idle), thread_name_prefix="audit") as threads:
            for hotkey, fetch in fetch_in_turn(hotkeys, self._fetch, has_time):
                self._unreadable.pop(hotkey, None)
                try:
                    fetched = fetch.result()
                except MalformedError as error:
                    self._void[hotkey] = str(error)
                except OutageError as error:
                    self._unreadable[hotkey] = error
                else:
                    verifier = idle.pop()
                    future = threads.submit(verify_sample, fetched, self.challenge, verifier)
                    running[future] = (hotkey, verifier)
                if not idle:
                    collect()
            while running:
                collect()

    def _fetch(self, hotkey: str) -> Fetched:
        if hotkey not in self._partial:
            record = self.records[hotkey]
            submission = Submission.open(self.subnet.store, hotkey, record, self.terms)
            self._partial[hotkey] = Fetched.draw(submission, self._sizes[hotkey], self.challenge)
        self._partial[hotkey].fetch_rest()
        return self._partial.pop(hotkey)

    def _reads_work(self) -> bool:
        try:
            self.control_read()
        except OutageError as error:
            log.error("our own reads fail, so unreadable miners stay undecided: %s", error)
            return False
        return True

    def _result(self, hotkey: str, repeats: Mapping[Place, Breach]) -> MinerAudit:
        if hotkey in self._void:
            void = Breach(check="seal", detail=self._void[hotkey][:400])
            return MinerAudit(hotkey=hotkey, credit=0.0, void=void)
        if hotkey not in self._sampled:
            return MinerAudit(hotkey=hotkey, credit=None)
        verdicts = tuple(
            rejected(v.group, v.slot, repeat)
            if (repeat := repeats.get((hotkey, v.group, v.slot)))
            else v
            for v in self._sampled[hotkey].verdicts
        )
        groups, terms = self._sampled[hotkey].groups, self.terms
        return MinerAudit(
            hotkey=hotkey,
            claimed=groups * terms.constants.group_size,
            verdicts=verdicts,
            credit=window_credit(groups, verdicts, terms.policy.sampling, terms.constants),
        )
