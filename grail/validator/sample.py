"""One miner's audited slots, from the draw to their verdicts."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from grail.proof.base import Claim
from grail.protocol.episode import Group
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.verdict import Breach, Outcome, Verdict
from grail.submissions.reader import BrokenSealError, Submission
from grail.validator.copies import Fingerprint, fingerprints
from grail.verifier import Checked, Examined, Verifier

# For one attempt at one miner. The next attempt goes on from what has arrived.
FETCH_SECONDS = 60
# Once a miner has taken the grader this long, the rest goes ungraded, or it could stall the audit.
GRADING_SECONDS = 30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SampleResult:
    """What is kept of a verified sample, once its groups have been let go."""

    credited_groups: int
    work: int  # as sealed
    verdicts: list[Verdict]
    fingerprints: list[Fingerprint]  # if the proof rejects copies


@dataclass(frozen=True)
class _SampledGroup:
    """What is kept of a group while its claims wait for a device."""

    number: int
    slots: list[int]  # as drawn, so one may repeat
    examined: Examined | Breach | None  # None if we failed to examine it
    fingerprints: list[Fingerprint] = field(default_factory=list)


@dataclass
class Sample:
    """One miner's audited slots. All of them are fetched before any forward pass is spent."""

    submission: Submission
    challenge: bytes
    points: dict[int, list[int]]  # by group
    # Its data kept us waiting. It is verified even out of time, or that would buy it "undecided".
    was_late: bool = False

    # From `examine`: what needs the model, and how many tokens each adds to a pass.
    claims: list[Claim] = field(default_factory=list, init=False)
    lengths: list[int] = field(default_factory=list, init=False)

    # Encoded, since a hostile group can be far larger once it is decoded.
    _groups: dict[int, bytes | Breach] = field(default_factory=dict, init=False)
    _upload_times: dict[int, float] = field(default_factory=dict, init=False)
    _examined: list[_SampledGroup] = field(default_factory=list, init=False)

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

    def examine(self, verifier: Verifier) -> None:
        """Run the exact checks on the fetched groups, and keep only their sampled slots."""
        self._examined = [self._examine(verifier, number) for number in self.points]
        for group in self._examined:
            claims = group.examined.claims.values() if isinstance(group.examined, Examined) else ()
            for index, claim in enumerate(claims):
                prompt = 0 if index else len(claim.call.prompt)  # a group's slots share it
                self.claims.append(claim)
                self.lengths.append(prompt + len(claim.call.completion))

    def conclude(self, verifier: Verifier, checked: Mapping[Claim, Checked]) -> SampleResult:
        """Grade the sample, and give each slot its verdict. The grader's clock starts here."""
        deadline = time.monotonic() + GRADING_SECONDS
        result = SampleResult(self.submission.credited_groups, sum(self.submission.work), [], [])
        for group in self._examined:
            verdicts = self._conclude(verifier, group, checked, time.monotonic() < deadline)
            result.verdicts.extend(verdicts)
            passed = {v.slot for v in verdicts if v.tokens and not v.breaches}
            result.fingerprints.extend(f for f in group.fingerprints if f.key[2] in passed)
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
        if isinstance(data := self._groups.pop(number), Breach):
            return data
        try:
            return self.submission.decode(number, data)
        except MalformedError as error:
            return Breach(check="format", detail=str(error), conclusive=True)

    def _examine(self, verifier: Verifier, number: int) -> _SampledGroup:
        assignment, context = self.submission.assignment, self.submission.context
        if isinstance(group := self._decode(number), Breach):
            return _SampledGroup(number, self.points[number], group)
        slots = context.revision.slots_at(group, self.points[number], context.policy)
        try:
            examined = verifier.examine(assignment, group, [*dict.fromkeys(slots)], self.challenge)
        except Exception:  # our task failed, in any way: that is nobody's fault
            log.exception("cannot verify group %d of %s", number, assignment.hotkey)
            return _SampledGroup(number, slots, None)
        if not context.proof.rejects_copies:
            return _SampledGroup(number, slots, examined)
        hashed = fingerprints(assignment.hotkey, group, slots, self._upload_times[number])
        return _SampledGroup(number, slots, examined, hashed)

    def _conclude(
        self,
        verifier: Verifier,
        group: _SampledGroup,
        checked: Mapping[Claim, Checked],
        may_grade: bool,
    ) -> list[Verdict]:
        number, examined = group.number, group.examined
        if isinstance(examined, Breach):
            return [Verdict.rejected(number, slot, examined) for slot in group.slots]
        if examined and all(claim in checked for claim in examined.claims.values()):
            try:
                results = verifier.conclude(examined, checked, may_grade)
            except Exception:  # our grader failed, in any way
                hotkey = self.submission.assignment.hotkey
                log.exception("cannot verify group %d of %s", number, hotkey)
            else:
                verdicts = {result.verdict.slot: result.verdict for result in results}
                return [verdicts[slot] for slot in group.slots]
        return [Verdict(group=number, slot=s, outcome=Outcome.UNDECIDED) for s in group.slots]
