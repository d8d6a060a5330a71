"""Taking one window's groups from its miners, by their shares and within their budgets.

Nothing that a miner claims is used unverified. Unless a bucket is slow, the chain's seed fixes
which groups are taken.
"""

import logging
import math
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace

from grail.envs.base import Grade
from grail.envs.task import Prompt, Task
from grail.generate.diagnosis import EXAMINED_GROUPS
from grail.generate.graded import GradedGroup
from grail.network.subnet import Subnet
from grail.protocol.episode import Group
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.hashing import shuffled, tagged_hash, tagged_int
from grail.protocol.revision import Tally
from grail.protocol.verdict import Outcome, Verdict
from grail.rl.advantages import is_useful, is_useful_by_role
from grail.rl.buffer import BufferedGroup
from grail.rl.config import Estimator
from grail.submissions.reader import BrokenSealError, Submission
from grail.trainer.copier import Copier
from grail.trainer.grades import MAX_GRADED_EPISODES
from grail.trainer.results import Results
from grail.trainer.turns import Miner, Turns
from grail.verifier import Verification, Verifier
from grail.window import WindowContext

# What a sealed group that no recent credit covers counts for, beside one that it does.
_UNAUDITED_WEIGHT = 0.1
# A miner's reads, for each group of its share. Flat groups use them up.
_READS_PER_GROUP = 64
# How many more of a miner's groups may be spoiled than were taken. It bounds the wasted tokens.
_STRIKES = 2
_FLAT_CHECK_EVERY = 8  # of a miner's groups that claim to be flat, one in this many is checked
_POOLED_VERDICTS = 1024  # a miner's newest
_REPLAYED_GROUPS = 32  # of agents, at once among all miners, or else one of each

# Limits on all the time that we wait for buckets. Verifying does not count, or a slow machine
# would lose its batch.
_WAIT_SECONDS = 60
_LATE_WAIT_SECONDS = 3
# The surplus's time for waiting, and the time for grading that miners share.
_WINDOW_SECONDS = 360

log = logging.getLogger(__name__)


class Intake:
    """One sealed window's miners, who take turns as often as their recent `credit` says.

    `credit` is in groups. The turns of a miner that is slow or unreadable go to others, and stay
    owed to it: a later `take` gives just those.
    """

    def __init__(
        self,
        subnet: Subnet,
        context: WindowContext,
        estimator: Estimator | None,
        credit: Mapping[str, float],
    ) -> None:
        self._subnet, self.context, self._estimator = subnet, context, estimator
        self.convicted: set[str] = set()  # by evidence on which a validator would fail them
        self.results = Results(context)  # of our own grading
        self.copier = Copier(subnet.store, context)  # idle unless it is started
        # The first groups that were read, for as long as none has had a reward.
        self.unrewarded: list[GradedGroup] | None = []
        self.verifying_seconds = 0.0  # for the groups that were taken
        self._owed_until: float | None = None  # the last turn of the first `take`
        constants = context.constants
        self._seed = subnet.chain.wait_for(context.window + constants.seal_offset).hash
        self.records = subnet.sealed_miners(context.window)
        self._sealed: list[Miner] = []
        for hotkey, record in self.records.items():
            if sealed := min(record.sealed_groups, constants.group_cap):
                audited = min(sealed, credit.get(hotkey, 0))
                weight = audited + _UNAUDITED_WEIGHT * (sealed - audited)
                offset = int.from_bytes(tagged_hash("train-order", self._seed, hotkey)) / 2**256
                self._sealed.append(Miner(hotkey, record, weight, offset))
        self._turns = Turns(list(self._sealed), self._read)

    def take(self, verifier: Verifier, size: int, left_out: Collection[str]) -> list[BufferedGroup]:
        """Return up to `size` verified groups that are useful to the estimator.

        Any beginning of the list follows the miners' shares.
        """
        turns = self._turns
        turns.miners = [miner for miner in turns.miners if miner.hotkey not in left_out]
        tools = limits.tool_seconds if (limits := self.context.policy.episode) else 0
        limit = _WAIT_SECONDS + tools if self._owed_until is None else _LATE_WAIT_SECONDS
        deadline = self._subnet.chain.head() + self.context.constants.window_blocks
        taken: list[tuple[float, BufferedGroup]] = []
        last_turn = 0.0
        for miner in turns.arrivals(limit, lambda: len(taken) < size and self._is_before(deadline)):
            last_turn = max(last_turn, miner.next_turn)
            if group := self._take_turn(miner, verifier, is_surplus=False):
                taken.append((miner.time_of(miner.taken), group))
                miner.taken += 1
            if miner.hotkey in self.convicted:
                taken[:] = [pair for pair in taken if pair[1].hotkey != miner.hotkey]
            share = turns.share(miner)
            if not (
                self._may_go_on(miner, share)
                and miner.turns < _READS_PER_GROUP * math.ceil(share * size)
                and (self._owed_until is None or miner.next_turn < self._owed_until)
            ):
                turns.miners.remove(miner)
        if len(taken) < size and not all(miner.is_unreadable for miner in turns.miners):
            log.warning("window %d is out of time, with %d groups", self.context.window, len(taken))
        if self._owed_until is None:
            self._keep_owed(last_turn if len(taken) == size else math.inf)
        return [group for _, group in sorted(taken, key=lambda pair: pair[0])]

    def grade_surplus(
        self, verifier: Verifier, failed: Collection[str], keep_going: Callable[[], bool]
    ) -> None:
        """Take the turns that `take` left, and wait for the copy, until the next seal.

        One slot of each group is verified. A turn that is owed stays so.
        """
        constants = self.context.constants
        deadline = self.context.window + constants.window_blocks + constants.seal_offset
        most = MAX_GRADED_EPISODES // constants.group_size
        rest = (m for m in self._sealed if m.hotkey not in failed and self._may_go_on(m, 1))
        turns = Turns(
            [replace(m, read=m.read if m.has_arrived else None) for m in rest], self._read
        )

        def has_time() -> bool:
            return keep_going() and self._is_before(deadline)

        def has_room() -> bool:
            return len(self.results) < most and has_time()

        for miner in turns.arrivals(_WINDOW_SECONDS, has_room, in_order=False):
            spoiled = miner.spoiled
            self._take_turn(miner, verifier, is_surplus=True)
            miner.taken += miner.spoiled == spoiled
            if not self._may_go_on(miner, turns.share(miner)):
                turns.miners.remove(miner)
        for _ in range(_WINDOW_SECONDS):
            if self.copier.rests_within(1) or not has_time():
                break

    def retry(self) -> None:
        """Start again the reads that failed, without waiting for them."""
        self._turns.retry()

    def has_late_arrivals(self) -> bool:
        """Try the owed turns once more, and return whether `take` now has one to verify."""
        self.retry()
        wait([miner.read for miner in self._turns.miners if miner.read], _LATE_WAIT_SECONDS)
        return any(miner.has_arrived for miner in self._turns.miners)

    def _keep_owed(self, until: float) -> None:
        """Keep only the miners whose turn had come by `until`, and whose group had not."""
        owed = (m for m in self._turns.miners if m.is_reading or m.is_unreadable)
        self._turns.miners, self._owed_until = [m for m in owed if m.next_turn < until], until
        for miner in self._turns.miners:
            why = miner.read.exception() if miner.read and miner.read.done() else "it is slow"
            log.info("%s missed its turn, and is tried again: %s", miner.hotkey, why)

    def _is_before(self, block: int) -> bool:
        """Read the chain's clock, which is the copier's too."""
        with suppress(OutageError):  # what we hold is worth more than knowing the time
            self.copier.on_block(head := self._subnet.chain.head())
            return head < block
        return True

    def _read(self, miner: Miner) -> tuple[Submission, Group]:
        if miner.submission is None:
            store, context = self._subnet.store, self.context
            copy = store if context.revision.pays_for_delivery else None
            opened = Submission.open(store, miner.hotkey, miner.record, context, copy)
            order = tagged_hash("train-groups", self._seed, miner.hotkey)
            miner.numbers, miner.submission = list(shuffled(opened.credited_groups, order)), opened
        submission, number = miner.submission, miner.numbers[miner.turns]
        if not self.context.policy.episode:
            return submission, submission.group(number)
        if number not in miner.ahead:
            miner.ahead = self._replayed(submission, miner.numbers[miner.turns :])
        return submission, miner.ahead.pop(number)

    def _replayed(self, submission: Submission, numbers: Sequence[int]) -> dict[int, Group]:
        """Replay the first of these groups, and a few more at once, since tools take time.

        They run beside the reads, so that a slow one holds up no other miner.
        """
        groups = [submission.group(numbers[0])]
        with suppress(MalformedError, OutageError):  # which that group's own turn will raise
            for number in numbers[1 : _REPLAYED_GROUPS // len(self._sealed)]:
                groups.append(submission.group(number))
        whole = [(group, range(len(group.episodes))) for group in groups]
        return {g.number: g for g in self.context.task.replayed(submission.assignment, whole)}

    def _may_go_on(self, miner: Miner, share: float) -> bool:
        """Return whether a miner has groups and budget left."""
        # A local chain waits for a slow machine, and so does its trainer.
        is_timed = self.context.constants.preset == "mainnet"
        return (
            miner.turns < max(1, len(miner.numbers))  # which its first turn finds
            and miner.spoiled < _STRIKES + miner.taken
            and not (is_timed and miner.grading_seconds > share * _WINDOW_SECONDS)
            and miner.hotkey not in self.convicted
        )

    def _take_turn(
        self, miner: Miner, verifier: Verifier, is_surplus: bool
    ) -> BufferedGroup | None:
        read, miner.read, miner.turns = miner.read, None, miner.turns + 1
        try:
            return self._verified(miner, verifier, *read.result(), is_surplus) if read else None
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
        self,
        miner: Miner,
        verifier: Verifier,
        submission: Submission,
        sealed: Group,
        is_surplus: bool,
    ) -> BufferedGroup | None:
        """Return a group with our own rewards and logprobs, or None if it is not to be taken."""
        context, assignment, number = self.context, submission.assignment, sealed.number
        slots = range(len(sealed.episodes))
        # This slot is verified first, and is the group's trial in the count of rejections.
        first = tagged_int("train-slot", self._seed, miner.hotkey, number) % len(slots)
        # No one else has to repeat these checks, so their challenge can be private.
        challenge = secrets.token_bytes(32)

        def check_first(keep: bool) -> None:
            [result] = verifier.verify(assignment, sealed, [first], challenge, may_grade=False)
            self._judge(miner, [result.verdict], keep)

        exact = verifier.check_exact(assignment, sealed, slots)
        breaches = ((slot, b) for slot, found in exact.items() for b in found.values() if b)
        self._judge(miner, [Verdict.rejected(number, *breach) for breach in breaches], keep=False)
        is_doubted = bool(miner.spoiled or not miner.taken)
        prompt, graded = context.task.assigned_prompt(assignment, number), None
        if context.proof.has_claims:
            claims = [Grade(reward, False) for reward in sealed.rewards]
            self._note_if_unrewarded(GradedGroup(context.task, prompt, sealed, claims))
            # A miner who lies about equal rewards only withholds its data, and validators see that.
            is_wanted = is_useful(self._estimator, sealed.rewards)
            miner.flat += not is_wanted
            if is_doubted if is_wanted else miner.flat % _FLAT_CHECK_EVERY == 0:
                check_first(keep=False)
        else:
            # Made-up text is found before it reaches our grader, or its row's record.
            if is_checked := is_doubted or is_surplus:
                check_first(keep=True)
            graded = self._grade(miner, prompt, sealed)
            is_wanted = not is_surplus and is_useful_by_role(self._estimator, graded.for_training())
            if not (is_wanted or is_checked):
                check_first(keep=True)
        if not is_wanted:
            if graded:
                self.results.add(miner.hotkey, graded, trained=False)
            return None

        started, results = time.monotonic(), verifier.verify(assignment, sealed, slots, challenge)
        verdicts = sorted((result.verdict for result in results), key=lambda v: v.slot != first)
        self._judge(miner, verdicts, keep=True)
        if any(verdict.outcome == Outcome.UNDECIDED for verdict in verdicts):
            raise OutageError("our grader failed")
        grades = graded.grades if graded else [result.grade for result in results]
        group = _with_own_scores(context.task, prompt, number, zip(results, grades, strict=True))
        if not is_useful_by_role(self._estimator, group):
            # It is spoiled, or such claims would have us verify every group.
            raise MalformedError("its true rewards are all equal")
        self.verifying_seconds += time.monotonic() - started
        if graded:
            self.results.add(miner.hotkey, graded, trained=True)
        return BufferedGroup(
            group,
            window=context.window,
            hotkey=miner.hotkey,
            step=context.checkpoint.manifest.step,
            env=prompt.env,
            temperature=context.policy.sampling.temperature,
            max_tokens=context.policy.sampling.max_tokens,
        )

    def _grade(self, miner: Miner, prompt: Prompt, group: Group) -> GradedGroup:
        """Grade a group once, since a grader may be noisy, on its miner's time."""
        started = time.monotonic()
        try:
            graded = GradedGroup.of(self.context.task, prompt, group)
        finally:
            miner.grading_seconds += time.monotonic() - started
        self._note_if_unrewarded(graded)
        return graded

    def _note_if_unrewarded(self, graded: GradedGroup) -> None:
        if any(graded.rewards):
            self.unrewarded = None
        elif self.unrewarded is not None and len(self.unrewarded) < EXAMINED_GROUPS:
            self.unrewarded.append(graded)

    def _judge(self, miner: Miner, verdicts: list[Verdict], keep: bool) -> None:
        """Raise `MalformedError` if these spoil their group, or with its others fail the miner."""
        pooled = miner.verdicts + verdicts
        if keep:
            miner.verdicts = pooled[-_POOLED_VERDICTS:]
        if failure := self.context.find_failure(pooled, Tally()):
            self.convicted.add(miner.hotkey)
            self.results.drop(miner.hotkey)
            self.copier.drop(miner.hotkey)
            raise MalformedError(f"{failure}, so none of its groups is used")
        if pooled and self.context.revision.window_credit(1, pooled, self.context.policy) != 1:
            self.results.doubted.add(miner.hotkey)
        # A miner must not pick which of its episodes we learn from, so one bad slot spoils the
        # group. Only a check that honest episodes often fail costs no more than its slot.
        for verdict in verdicts:
            for breach in verdict.breaches:
                if breach.check not in self.context.proof.unreliable_checks:
                    self.copier.on_verdict(miner.hotkey, has_passed=False)
                    raise MalformedError(f"group {verdict.group}, slot {verdict.slot}, {breach}")
        if verdicts:
            self.copier.on_verdict(miner.hotkey, has_passed=True)


def _with_own_scores(
    task: Task, prompt: Prompt, number: int, graded: Iterable[tuple[Verification, Grade | None]]
) -> Group:
    """Return the accepted episodes, with our own prompts, rewards and logprobs."""
    episodes, grades, logprobs = [], [], []
    for result, grade in graded:
        if result.verdict.outcome == Outcome.ACCEPTED and result.scores and grade:
            episodes.append(result.episode)
            grades.append(grade)
            logprobs.append(result.scores.logprobs.numpy())
    return GradedGroup(task, prompt, Group(number, tuple(episodes)), grades).for_training(logprobs)
