"""One miner's part of an audit: fetch the sampled groups, and verify the sampled slots."""

import logging
import time
from dataclasses import dataclass, field

from grail.protocol.audit import audit_sample
from grail.protocol.episode import Group
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.verdict import Breach, Outcome, Verdict
from grail.submissions.reader import BrokenSealError, Submission
from grail.validator.copies import Sighting, sightings_in
from grail.verify.verifier import Verifier, rejected

# For one attempt at one miner. The next attempt goes on from what has arrived.
FETCH_SECONDS = 60
# After this long on one miner its answers are no longer graded, or slow ones could stall the audit.
GRADING_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampled:
    groups: int  # that can earn credit
    verdicts: list[Verdict]
    sightings: list[Sighting]  # under v5 only


@dataclass
class Fetched:
    """A miner's sample, as far as it has arrived. It is whole before any forward pass is spent."""

    submission: Submission
    slots: dict[int, list[int]]  # by group
    groups: dict[int, Group | Breach] = field(default_factory=dict)
    uploaded: dict[int, float] = field(default_factory=dict)  # under v5 only

    @classmethod
    def draw(cls, submission: Submission, size: int, challenge: bytes) -> "Fetched":
        hotkey, groups = submission.assignment.hotkey, submission.credited_groups
        constants = submission.terms.constants
        return cls(submission, audit_sample(challenge, hotkey, groups, size, constants))

    def fetch_rest(self) -> None:
        """Raises `OutageError` or `BrokenSealError` if a sampled group cannot be had in time."""
        deadline = time.monotonic() + FETCH_SECONDS
        for number in self.slots.keys() - self.groups.keys():
            if time.monotonic() > deadline:
                raise OutageError(f"{len(self.groups)} of {len(self.slots)} groups came in time")
            group = _fetch(self.submission, number)
            if self.submission.assignment.proof == "v5" and isinstance(group, Group):
                self.uploaded[number] = self.submission.uploaded(number)
            self.groups[number] = group


def verify_sample(fetched: Fetched, challenge: bytes, verifier: Verifier) -> Sampled:
    submission, deadline = fetched.submission, time.monotonic() + GRADING_SECONDS
    result = Sampled(submission.credited_groups, [], [])
    for number, slots in fetched.slots.items():
        group = fetched.groups[number]
        if isinstance(group, Breach):
            result.verdicts.extend(rejected(number, slot, group) for slot in slots)
            continue
        verdicts = _verify(submission, group, slots, challenge, verifier, deadline)
        result.verdicts.extend(verdicts)
        if submission.assignment.proof == "v5":
            accepted = [v.slot for v in verdicts if v.tokens and not v.breaches]
            hotkey, uploaded = submission.assignment.hotkey, fetched.uploaded[number]
            result.sightings.extend(sightings_in(hotkey, group, accepted, uploaded))
    return result


def _fetch(submission: Submission, number: int) -> Group | Breach:
    try:
        return submission.group(number)
    except BrokenSealError:
        raise
    except MalformedError as error:  # these are the very bytes that the miner sealed
        return Breach(check="format", detail=str(error), conclusive=True)


def _verify(
    submission: Submission,
    group: Group,
    slots: list[int],
    challenge: bytes,
    verifier: Verifier,
    deadline: float,
) -> list[Verdict]:
    try:
        results = verifier.verify(
            submission.assignment, group, slots, challenge, time.monotonic() < deadline
        )
    except Exception:  # our device failed, in any way: that is nobody's fault
        log.exception("cannot verify group %d of %s", group.number, submission.assignment.hotkey)
        return [Verdict(group=group.number, slot=s, outcome=Outcome.UNDECIDED) for s in slots]
    return [result.verdict for result in results]
