"""Taking one window's groups from its miners, by their shares and within their budgets.

Nothing that a miner claims is used unverified. Unless a bucket is slow, the chain's seed fixes
which groups are taken.
"""

import logging
import math
import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

from grail.envs.base import Grade
from grail.generate.diagnosis import EXAMINED_GROUPS
from grail.generate.graded import GradedGroup
from grail.network.subnet import Subnet
from grail.protocol.commitment import Commitment
from grail.protocol.episode import Episode, Group
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.hashing import shuffled, tagged_hash, tagged_int
from grail.protocol.revision import Tally
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Outcome, Verdict
from grail.rl.advantages import is_useful
from grail.rl.buffer import BufferedGroup
from grail.rl.config import Estimator
from grail.runtime.threads import in_background
from grail.submissions.reader import BrokenSealError, Submission
from grail.verifier import Verification, Verifier
from grail.window import WindowContext

# What a sealed group that no recent credit covers counts for, beside one that it does.
_UNAUDITED_WEIGHT = 0.1
# A miner's reads, for each group of its share. Flat groups use them up.
_READS_PER_GROUP = 64
# How many more of a miner's groups may be spoiled than were taken. It bounds the wasted tokens.
_STRIKES = 2
_FLAT_CHECK_EVERY = 8  # of a miner's flat groups, one in this many has a slot verified

_READ_AHEAD = 32  # miners
_SLOW_READ_SECONDS = 1  # after which a read makes room for another miner's
# Limits on all the time that we wait for buckets. Verifying does not count, or a slow machine
# would lose its batch.
_WAIT_SECONDS = 60
_LATE_WAIT_SECONDS = 3

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Miner:
    """One miner's turns, and what they have cost and given."""

    hotkey: str
    record: Commitment
    weight: float
    offset: float  # from 0 to 1, by the seed
    submission: Submission | None = None
    numbers: list[int] = field(default_factory=list)  # its groups, in the seed's order
    read: Future[tuple[Submission, Group]] | None = None  # for its next turn
    read_at: float = 0
    turns: int = 0
    flat: int = 0
    spoiled: int = 0
    taken: int = 0
    verdicts: list[Verdict] = field(default_factory=list)

    def time_of(self, turn: int) -> float:
        """Return when a turn comes. By any time, it expects turns in proportion to its weight."""
        return (turn + self.offset) / self.weight

    @property
    def next_turn(self) -> float:
        return self.time_of(self.turns)

    @property
    def is_reading(self) -> bool:
        return self.read is not None and not self.read.done()

    @property
    def is_slow(self) -> bool:
        return self.is_reading and time.monotonic() - self.read_at > _SLOW_READ_SECONDS

    @property
    def is_unreadable(self) -> bool:
        read = self.read
        return read is not None and read.done() and isinstance(read.exception(), OutageError)

    @property
    def has_arrived(self) -> bool:
        return self.read is not None and self.read.done() and not self.is_unreadable


class Intake:
    """One sealed window's miners, who take turns as often as their recent `credit` says.

    A turn is one read. The turns of a miner that is slow or unreadable go to others, and stay
    owed to it: a later `take` gives just those.
    """

    def __init__(
        self,
        subnet: Subnet,
        context: WindowContext,
        estimator: Estimator,
        credit: Mapping[str, float],
    ) -> None:
        self._subnet, self.context, self._estimator = subnet, context, estimator
        self.convicted: set[str] = set()  # by evidence on which a validator would fail them
        # The first groups that were read, for as long as none has claimed a reward.
        self.unrewarded: list[GradedGroup] | None = []
        self._owed_until: float | None = None  # the last turn of the first `take`
        constants = context.constants
        self._seed = subnet.chain.wait_for(context.window + constants.seal_offset).hash
        self._miners: list[_Miner] = []
        for hotkey, record in subnet.sealed_miners(context.window).items():
            if sealed := min(record.sealed_groups, constants.group_cap):
                audited = min(sealed, credit.get(hotkey, 0) / constants.group_size)
                weight = audited + _UNAUDITED_WEIGHT * (sealed - audited)
                offset = int.from_bytes(tagged_hash("train-order", self._seed, hotkey)) / 2**256
                self._miners.append(_Miner(hotkey, record, weight, offset))

    def take(self, verifier: Verifier, size: int, left_out: Collection[str]) -> list[BufferedGroup]:
        """Return up to `size` verified groups that are useful to the estimator.

        Any beginning of the list follows the miners' shares.
        """
        self._miners = [miner for miner in self._miners if miner.hotkey not in left_out]
        limit = _WAIT_SECONDS if self._owed_until is None else _LATE_WAIT_SECONDS
        deadline = self._subnet.chain.head() + self.context.constants.window_blocks
        taken: list[tuple[float, BufferedGroup]] = []
        waited, last_turn = 0.0, 0.0
        while len(taken) < size and (queue := self._read_ahead()):
            eligible = _eligible(queue, waited / limit)
            miner = next((miner for miner in eligible if not miner.is_reading), None)
            if self._is_past(deadline) or (miner is None and waited >= limit):
                log.warning(
                    "window %d is out of time, with %d groups", self.context.window, len(taken)
                )
                break
            if miner is None:
                reads, started = [m.read for m in eligible if m.read], time.monotonic()
                wait(reads, _SLOW_READ_SECONDS / 4, FIRST_COMPLETED)
                waited += time.monotonic() - started
            elif miner.has_arrived:
                last_turn = max(last_turn, miner.next_turn)
                if group := self._take_turn(miner, verifier):
                    taken.append((miner.time_of(miner.taken), group))
                    miner.taken += 1
                if miner.hotkey in self.convicted:
                    taken = [pair for pair in taken if pair[1].hotkey != miner.hotkey]
                if not self._may_go_on(miner, size):
                    self._miners.remove(miner)
        if self._owed_until is None:
            self._keep_owed(last_turn if len(taken) == size else math.inf)
        return [group for _, group in sorted(taken, key=lambda pair: pair[0])]

    def retry(self) -> None:
        """Start again the reads that failed, without waiting for them."""
        for miner in self._miners:
            if miner.is_unreadable:
                self._start_read(miner)

    def has_late_arrivals(self) -> bool:
        """Try the owed turns once more, and return whether `take` now has one to verify."""
        self.retry()
        wait([miner.read for miner in self._miners if miner.read], _LATE_WAIT_SECONDS)
        return any(miner.has_arrived for miner in self._miners)

    def _keep_owed(self, until: float) -> None:
        """Keep only the miners whose turn had come by `until`, and whose group had not."""
        owed = (m for m in self._miners if m.is_reading or m.is_unreadable)
        self._miners, self._owed_until = [m for m in owed if m.next_turn < until], until
        for miner in self._miners:
            why = miner.read.exception() if miner.read and miner.read.done() else "it is slow"
            log.info("%s missed its turn, and is tried again: %s", miner.hotkey, why)

    def _is_past(self, block: int) -> bool:
        with suppress(OutageError):  # what we hold is worth more than knowing the time
            return self._subnet.chain.head() >= block
        return False

    def _read_ahead(self) -> list[_Miner]:
        """Start the reads of the next turns, and return their miners in order.

        An unreadable miner is not asked for another group, or it could pick what we learn from.
        """
        queue, room = [], _READ_AHEAD
        for miner in sorted(self._miners, key=lambda miner: miner.next_turn):
            if room and not miner.is_unreadable:
                if miner.read is None:
                    self._start_read(miner)
                room -= not miner.is_slow
                queue.append(miner)
        return queue

    def _start_read(self, miner: _Miner) -> None:
        miner.read, miner.read_at = in_background(partial(self._read, miner)), time.monotonic()

    def _read(self, miner: _Miner) -> tuple[Submission, Group]:
        if miner.submission is None:
            opened = Submission.open(self._subnet.store, miner.hotkey, miner.record, self.context)
            order = tagged_hash("train-groups", self._seed, miner.hotkey)
            miner.submission, miner.numbers = opened, list(shuffled(opened.credited_groups, order))
        return miner.submission, miner.submission.group(miner.numbers[miner.turns])

    def _may_go_on(self, miner: _Miner, size: int) -> bool:
        """Return whether a miner has groups and budget left. Others' leaving adds to its share."""
        share = miner.weight / sum(m.weight for m in self._miners if not m.is_unreadable)
        return (
            miner.turns < min(len(miner.numbers), _READS_PER_GROUP * math.ceil(share * size))
            and miner.spoiled < _STRIKES + miner.taken
            and miner.hotkey not in self.convicted
            and (self._owed_until is None or miner.next_turn < self._owed_until)
        )

    def _take_turn(self, miner: _Miner, verifier: Verifier) -> BufferedGroup | None:
        read, miner.read, miner.turns = miner.read, None, miner.turns + 1
        try:
            return self._verified(miner, verifier, *read.result()) if read else None
        except BrokenSealError as error:
            # Or it could veto groups after the seal, when it knows which ones we will read.
            log.info("taking no more groups of %s: %s", miner.hotkey, error)
            miner.numbers = []
        except (MalformedError, OutageError) as error:
            log.info("not training on a group of %s: %s", miner.hotkey, error)
        except Exception:  # our device or a grader failed, in any way: other groups may be fine
            log.exception("cannot verify a group of %s", miner.hotkey)
        miner.spoiled += 1
        return None

    def _verified(
        self, miner: _Miner, verifier: Verifier, submission: Submission, claimed: Group
    ) -> BufferedGroup | None:
        """Return a group with our own rewards and logprobs, or None if it claims to be useless."""
        context, assignment, number = self.context, submission.assignment, claimed.number
        slots = range(len(claimed.episodes))
        # This slot is verified first, and is the group's trial in the count of rejections.
        first = tagged_int("train-slot", self._seed, miner.hotkey, number) % len(slots)
        # No one else has to repeat these checks, so their challenge can be private.
        verify = partial(verifier.verify, assignment, claimed, challenge=secrets.token_bytes(32))

        exact = verifier.check_exact(assignment, claimed, slots)
        breaches = ((slot, b) for slot, found in exact.items() for b in found.values() if b)
        self._judge(miner, [Verdict.rejected(number, *breach) for breach in breaches], keep=False)
        self._note_if_unrewarded(assignment, claimed)
        # A miner who lies about equal rewards only withholds its data, and validators see that.
        is_flat = not is_useful(self._estimator, claimed.rewards)
        miner.flat += is_flat
        is_doubted = bool(miner.spoiled or not miner.taken)
        if miner.flat % _FLAT_CHECK_EVERY == 0 if is_flat else is_doubted:
            self._judge(miner, [verify([first], may_grade=False)[0].verdict], keep=False)
        if is_flat:
            return None

        results = verify(slots)
        verdicts = sorted((result.verdict for result in results), key=lambda v: v.slot != first)
        self._judge(miner, verdicts, keep=True)
        if any(verdict.outcome == Outcome.UNDECIDED for verdict in verdicts):
            raise OutageError("our grader failed")
        group = _with_own_scores(claimed, results)
        if not is_useful(self._estimator, group.rewards):
            # It is spoiled, or such claims would have us verify every group.
            raise MalformedError("its true rewards are all equal")
        return BufferedGroup(
            group,
            window=context.window,
            hotkey=miner.hotkey,
            step=context.checkpoint.manifest.step,
            env=context.task.assigned_prompt(assignment, number).env,
            temperature=context.policy.sampling.temperature,
            max_tokens=context.policy.sampling.max_tokens,
        )

    def _note_if_unrewarded(self, assignment: Assignment, claimed: Group) -> None:
        if any(claimed.rewards):
            self.unrewarded = None
        elif self.unrewarded is not None and len(self.unrewarded) < EXAMINED_GROUPS:
            task, zeros = self.context.task, [Grade(0, False)] * len(claimed.episodes)
            prompt = task.assigned_prompt(assignment, claimed.number)
            self.unrewarded.append(GradedGroup(task, prompt, claimed, zeros))

    def _judge(self, miner: _Miner, verdicts: list[Verdict], keep: bool) -> None:
        """Raise `MalformedError` if these spoil their group, or with its others fail the miner."""
        pooled = miner.verdicts + verdicts
        if keep:
            miner.verdicts = pooled
        if failure := self.context.find_failure(pooled, Tally()):
            self.convicted.add(miner.hotkey)
            raise MalformedError(f"{failure}, so none of its groups is used")
        # A miner must not pick which of its episodes we learn from, so one bad slot spoils the
        # group. Only a check that honest episodes often fail costs no more than its slot.
        for verdict in verdicts:
            for breach in verdict.breaches:
                if breach.check not in self.context.proof.unreliable_checks:
                    raise MalformedError(f"group {verdict.group}, slot {verdict.slot}, {breach}")


def _eligible(queue: list[_Miner], waited: float) -> list[_Miner]:
    """Return who may take the next turn, once this share of the time for waiting has gone.

    At first nobody is passed over, then only slow reads, and at last any. Were all passed over at
    once, one hanging hotkey would give the batch to whoever has the fastest bucket.
    """
    if waited < 1 / 6:
        return queue[:1]
    if waited < 1 / 2:
        return queue[: next((n + 1 for n, miner in enumerate(queue) if not miner.is_slow), None)]
    return queue


def _with_own_scores(claimed: Group, results: Sequence[Verification]) -> Group:
    """Return the accepted episodes, with the verifier's rewards and logprobs."""
    episodes = []
    for episode, result in zip(claimed.episodes, results, strict=True):
        if result.verdict.outcome == Outcome.ACCEPTED and result.scores:
            call = replace(episode.call, logprobs=result.scores.logprobs.numpy())
            episodes.append(Episode((call,), result.verdict.reward))
    return Group(claimed.number, tuple(episodes))
