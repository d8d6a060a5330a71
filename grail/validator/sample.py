"""One miner's audited slots, from the draw to their verdicts."""

import logging
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from grail.model.batch import packed_length
from grail.proof.base import Claim
from grail.protocol.episode import Episode, Group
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
    # Of environments that play their own episodes:
    replayed: set[str] = field(default_factory=set)
    broken_off: dict[tuple[int, int], str] = field(default_factory=dict)  # by group and slot

    def without_outages(self, broken_envs: Collection[str]) -> list[Verdict]:
        """Return the verdicts, with those undecided whose one fault is that of our environment."""
        return [
            Verdict(group=v.group, slot=v.slot, outcome=Outcome.UNDECIDED)
            if self.broken_off.get((v.group, v.slot)) in broken_envs
            else v
            for v in self.verdicts
        ]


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
    # By group: the slots that were drawn, and their replays, or None if we could not make them.
    _replays: dict[int, tuple[list[int], Group | None]] = field(default_factory=dict, init=False)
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
        """Fetch the groups that have not arrived yet, and replay those of agents.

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
        if self.submission.context.policy.episode:
            self._replay()

    def examine(self, verifier: Verifier) -> None:
        """Run the exact checks on the fetched groups, and keep only their sampled slots."""
        self._examined = [self._examine(verifier, number) for number in self.points]
        for group in self._examined:
            claims = group.examined.claims.values() if isinstance(group.examined, Examined) else ()
            for index, claim in enumerate(claims):
                shared = len(claim.calls[0].prompt) if index else 0  # with the group's other slots
                self.claims.append(claim)
                self.lengths.append(packed_length(claim.calls) - shared)

    def conclude(self, verifier: Verifier, checked: Mapping[Claim, Checked]) -> SampleResult:
        """Grade the sample, and give each slot its verdict. The grader's clock starts here."""
        deadline = time.monotonic() + GRADING_SECONDS
        result = SampleResult(self.submission.credited_groups, sum(self.submission.work), [], [])
        for group in self._examined:
            verdicts = self._conclude(verifier, group, checked, time.monotonic() < deadline)
            result.verdicts.extend(verdicts)
            passed = {v.slot for v in verdicts if v.tokens and not v.breaches}
            result.fingerprints.extend(f for f in group.fingerprints if f.key[2] in passed)
            if isinstance(group.examined, Examined):
                _note_replays(result, group.examined, verdicts)
        return result

    def _replay(self) -> None:
        """Run the sampled episodes' tools here, where a slow one holds up no other miner."""
        context, groups = self.submission.context, []
        for number, data in self._groups.items():
            slots, group = self._decode(number, data)
            if isinstance(group, Group):
                episodes = (e if s in slots else Episode(()) for s, e in enumerate(group.episodes))
                groups.append((Group(number, tuple(episodes)), slots))
        self._replays = {group.number: (slots, None) for group, slots in groups}
        try:
            replayed = context.task.replayed(self.submission.assignment, groups)
        except Exception:  # our task failed, in any way: that is nobody's fault
            log.exception("cannot replay the episodes of %s", self.submission.assignment.hotkey)
        else:
            self._replays = {g.number: (self._replays[g.number][0], g) for g in replayed}

    def _fetch_group(self, number: int) -> bytes | Breach:
        try:
            data = self.submission.group_bytes(number)
            self.submission.require_work(number, data)  # which bounds the size of a sample
        except BrokenSealError:
            raise
        except MalformedError as error:  # these are the very bytes that the miner sealed
            return Breach(check="format", detail=str(error), conclusive=True)
        return data

    def _decode(self, number: int, data: bytes | Breach) -> tuple[list[int], Group | Breach]:
        """Return the slots that were drawn, and their group or what is wrong with it."""
        points, context = self.points[number], self.submission.context
        if isinstance(data, Breach):
            return points, data
        try:
            group = self.submission.decode(number, data)
        except MalformedError as error:
            return points, Breach(check="format", detail=str(error), conclusive=True)
        return context.revision.slots_at(group, points, context.policy), group

    def _examine(self, verifier: Verifier, number: int) -> _SampledGroup:
        assignment, context = self.submission.assignment, self.submission.context
        data = self._groups.pop(number)
        slots, group = self._replays.pop(number, None) or self._decode(number, data)
        if not isinstance(group, Group):
            return _SampledGroup(number, slots, group)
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


def broken_envs(results: Collection[SampleResult]) -> set[str]:
    """Return the environments whose replays broke off for most miners, which is our own fault.

    That they do for one miner may be its doing, unless it is the only one.
    """
    tried = Counter(env for result in results for env in result.replayed)
    broken = Counter(env for result in results for env in set(result.broken_off.values()))
    return {
        e
        for e, miners in broken.items()
        if miners >= min(2, len(results)) and 2 * miners > tried[e]
    }


def _note_replays(result: SampleResult, examined: Examined, verdicts: Sequence[Verdict]) -> None:
    for verdict in verdicts:
        checks = [breach.check for breach in verdict.breaches]
        if examined.prompt and examined.prompt.stage and checks in ([], ["replay"]):
            result.replayed.add(examined.prompt.env)
            if checks:
                result.broken_off[verdict.group, verdict.slot] = examined.prompt.env
