"""Fetching and verifying a window's groups. Nothing that a miner claims is used unverified."""

import logging
import secrets
import time
from collections import deque
from collections.abc import Collection, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from operator import length_hint
from threading import Event

from grail.checkpoint.feed import CheckpointFeed
from grail.generate.torch_engine import TorchEngine
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.protocol.episode import Episode, Group
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.hashing import shuffled, tagged_hash
from grail.protocol.verdict import Outcome
from grail.reports import failed_miners
from grail.rl.advantages import is_useful
from grail.rl.buffer import BufferedGroup
from grail.rl.config import Estimator
from grail.rl.trainer import Trainer
from grail.runtime.threads import in_background
from grail.submissions.reader import Submission
from grail.trainer.run import Run
from grail.verifier import Verifier
from grail.window import WindowContext

_POLL_SECONDS = 0.5
_EVALUATION_GROUPS = 16
# A miner's other groups are passed over once this many of them were bad.
_STRIKES = 2
# Useless groups are skipped, so on a task that is too easy or hard nothing else ends the search.
_READS_PER_GROUP = 64

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collected:
    """A window's verified groups, and the miners that validators have failed."""

    groups: list[BufferedGroup] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)


class Collector:
    """Collects the next window on a thread while the trainer steps, and evaluates until then.

    That thread never waits for a block, which a local chain would take for the trainer's rest.
    """

    def __init__(self, subnet: Subnet, feed: CheckpointFeed, run: Run, trainer: Trainer) -> None:
        self._subnet, self._feed, self._run, self._trainer = subnet, feed, run, trainer
        self._sampler = LanguageModel(trainer.device)  # holds what the groups were drawn from
        self._last: WindowContext | None = None  # the window whose checkpoint that is
        self._job: Future[Collected | None] | None = None
        self._hurry = Event()
        self.ahead: int | None = None  # the window that the thread is on

    def prefetch(self, window: int) -> None:
        """Collect this window as soon as it is sealed. Until then, evaluate if it is time to."""
        self.join()
        self.ahead, self._job = window, in_background(lambda: self._when_sealed(window))

    def collect(self, window: int) -> Collected:
        """Return a sealed window's groups, prefetched or else collected now."""
        ahead, ready = self.ahead, self.join()
        return ready if ready and ahead == window else self._collect(window)

    def ends_within(self, seconds: float) -> bool:
        """Tell the thread to wait for nothing more, and return whether it has ended."""
        self._hurry.set()
        return not wait([self._job] if self._job else [], seconds).not_done

    def join(self) -> Collected | None:
        """Wait for the thread's result, after which the caller may use the feed and the model."""
        job, self._job, self.ahead = self._job, None, None
        self._hurry.set()
        try:
            return job.result() if job else None
        finally:
            self._hurry.clear()

    def _when_sealed(self, window: int) -> Collected | None:
        constants, last, self._last = self._subnet.constants, self._last, None
        if last and self._run.is_due_for_evaluation(last.window // constants.window_blocks):
            engine = TorchEngine(self._sampler, _EVALUATION_GROUPS)
            step = last.checkpoint.manifest.step
            self._run.evaluate(engine, last.task, step, self._trainer.events)
        while not self._hurry.wait(_POLL_SECONDS):
            try:
                if self._subnet.chain.finalized() >= window + constants.seal_offset:
                    return self._collect(window)
            except OutageError as error:
                log.info("window %d is not collected yet: %s", window, error)
                self._hurry.wait(self._subnet.chain.block_seconds)
        return None

    def _collect(self, window: int) -> Collected:
        subnet, trainer, started = self._subnet, self._trainer, time.monotonic()
        context = WindowContext.open(subnet, self._feed, window, self._run.mix.datasets)
        if context.policy.run_id != trainer.progress.run_id:
            log.warning("window %d was mined for another run, and is not trained on", window)
            return Collected()
        self._last = None  # should the load fail
        verifier, self._last = Verifier.load(self._sampler, context), context
        config, failed = trainer.config, failed_miners(subnet, window)
        groups = collect_groups(
            subnet, context, verifier, config.adv_estimator, config.groups_per_window, failed
        )
        seconds = time.monotonic() - started
        trainer.events.emit("collected", window=window, groups=len(groups), seconds=seconds)
        return Collected(groups, failed)


def collect_groups(
    subnet: Subnet,
    context: WindowContext,
    verifier: Verifier,
    estimator: Estimator,
    size: int,
    failed: Collection[str],
) -> list[BufferedGroup]:
    """Return up to `size` verified groups that are useful to the estimator.

    Miners take turns, so none dominates. Their order is fixed by a block after their seals.
    """
    seed = subnet.chain.wait_for(context.window + context.constants.seal_offset).hash
    records, reads = subnet.sealed_miners(context.window), iter(range(_READS_PER_GROUP * size))

    def usable_groups(hotkey: str) -> Iterator[BufferedGroup]:
        """A miner's bucket is opened only if its turn comes."""
        if not length_hint(reads):
            return
        try:
            submission = Submission.open(subnet.store, hotkey, records[hotkey], context)
        except (MalformedError, OutageError) as error:
            log.info("not training on %s: %s", hotkey, error)
            return
        numbers = shuffled(submission.credited_groups, tagged_hash("train-groups", seed, hotkey))
        strikes = 0
        for number, _ in zip(numbers, reads, strict=False):
            try:
                if group := _verified(submission, verifier, estimator, number):
                    yield group
            except (MalformedError, OutageError) as error:
                log.info("not training on group %d of %s: %s", number, hotkey, error)
                strikes += 1
            except Exception:  # our device or a grader failed, in any way: other groups may be fine
                log.exception("cannot verify group %d of %s", number, hotkey)
                strikes += 1
            if strikes == _STRIKES:
                return

    order = sorted(records.keys() - failed, key=lambda h: tagged_hash("train-order", seed, h))
    turns = deque(map(usable_groups, order))

    collected: list[BufferedGroup] = []
    while turns and len(collected) < size:
        groups = turns.popleft()
        if group := next(groups, None):
            collected.append(group)
            turns.append(groups)
    return collected


def _verified(
    submission: Submission, verifier: Verifier, estimator: Estimator, number: int
) -> BufferedGroup | None:
    """Return a group with our own rewards and logprobs, or None if it claims to be useless."""
    context, assignment = submission.context, submission.assignment
    claimed = submission.group(number)
    if not is_useful(estimator, claimed.rewards):  # a miner who lies here only withholds its data
        return None
    # No one else has to repeat this check, so its challenge can be private.
    slots, challenge = range(len(claimed.episodes)), secrets.token_bytes(32)
    results = verifier.verify(assignment, claimed, slots, challenge)
    if any(result.verdict.outcome == Outcome.UNDECIDED for result in results):
        raise OutageError("our grader failed")
    episodes = []
    for episode, result in zip(claimed.episodes, results, strict=True):
        verdict = result.verdict
        # A miner must not pick which of its episodes we learn from, so one bad slot spoils the
        # group. Only a check that honest episodes often fail costs no more than its slot.
        for breach in verdict.breaches:
            if breach.conclusive or breach.check not in context.proof.unreliable_checks:
                raise MalformedError(f"slot {verdict.slot}, {breach}")
        if not verdict.breaches and verdict.reward is not None and result.scores:
            call = replace(episode.call, logprobs=result.scores.logprobs.numpy())
            episodes.append(Episode((call,), verdict.reward))
    group = Group(number, tuple(episodes))
    if not is_useful(estimator, group.rewards):
        # A strike, or such claims would have us verify every group.
        raise MalformedError("its true rewards are all equal")
    return BufferedGroup(
        group,
        window=context.window,
        hotkey=assignment.hotkey,
        step=context.checkpoint.manifest.step,
        env=context.task.assigned_prompt(assignment, number).env,
        temperature=context.policy.sampling.temperature,
        max_tokens=context.policy.sampling.max_tokens,
    )
