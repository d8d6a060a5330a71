"""Collecting each window's groups on a thread, and deciding whose are left out."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean
from threading import Event

from grail.checkpoint.feed import CheckpointFeed
from grail.generate.diagnosis import warn_if_unrewarded
from grail.generate.torch_engine import TorchEngine
from grail.model.files import resting_file
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.protocol.errors import GrailError, OutageError
from grail.protocol.policy import Policy
from grail.protocol.seeds import Assignment
from grail.reports import Consensus, read_consensus
from grail.rl.buffer import BufferedGroup
from grail.rl.scorer import Scorer
from grail.rl.trainer import Trainer
from grail.runtime.threads import every, in_background
from grail.submissions.manifest import COPIES, copies_prefix
from grail.trainer.appetite import Appetite
from grail.trainer.grades import grades_key
from grail.trainer.intake import Intake
from grail.trainer.outliers import RewardComparison, Trial
from grail.trainer.ranks import load_verifier
from grail.trainer.results import Result, Results
from grail.trainer.run import Run
from grail.verifier import Verifier
from grail.window import WindowContext, resting_files

_POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collected:
    """A window's verified groups, and the miners whose groups must not be trained on."""

    groups: list[BufferedGroup] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)
    size: int | None = None  # the groups that were wanted
    policy: Policy | None = None
    works: list[int] = field(default_factory=list)  # of each group
    verifying_seconds: float = 0
    results: list[Result] = field(default_factory=list)  # trusted ones, of earlier windows


class Collector:
    """Collects the next window on a thread while the trainer steps.

    Until that is sealed, it evaluates, and grades the last one's surplus. The thread never waits
    for a block, which a local chain would take for the trainer's rest.
    """

    def __init__(
        self,
        subnet: Subnet,
        feed: CheckpointFeed,
        run: Run,
        trainer: Trainer,
        appetite: Appetite | None = None,
        evaluation_groups: Callable[[], int] = lambda: 1,
    ) -> None:
        """`evaluation_groups` says how many an evaluation has the memory to run at once."""
        self._evaluation_groups = evaluation_groups
        self._subnet, self._feed, self._run, self._trainer = subnet, feed, run, trainer
        self._appetite = appetite or Appetite(trainer.config, subnet.constants)
        self._sampler = LanguageModel(trainer.device)  # holds what the groups were drawn from
        self._last: WindowContext | None = None  # the window whose checkpoint that is
        self._job: Future[Collected | None] | None = None
        self._pruning: Future[None] | None = None
        self._hurry = Event()
        self._unfinished: tuple[Intake, set[str]] | None = None  # with the miners that failed
        self._finished = Event()
        self._finished.set()
        self._results: list[Results] = []  # of finished windows, for the next `Collected`
        self._convicted: set[str] = set()  # in those, whose buffered groups must go too
        self._overdue: list[Intake] = []  # earlier windows, whose miners may still deliver
        self._late: list[BufferedGroup] = []  # from those, for the next batch
        self._comparison, self._compared = RewardComparison(), -1  # through this window
        self._outliers: set[str] = set()
        self.ahead: int | None = None  # the window that the thread is on

    def prefetch(self, window: int) -> None:
        """Collect this window as soon as it is sealed. Until then, evaluate and `finish`."""
        self.join()
        self._finished.clear()
        self.ahead, self._job = window, in_background(lambda: self._when_sealed(window))

    def collect(self, window: int) -> Collected:
        """Return a sealed window's groups, prefetched or else collected now."""
        ahead, ready = self.ahead, self.join()
        return ready if ready and ahead == window else self._collect(window)

    def finish(self) -> None:
        """Grade the last window's surplus, store the grades, and report on the market."""
        unfinished, self._unfinished = self._unfinished, None
        if not unfinished:
            return
        (intake, failed), started = unfinished, time.monotonic()
        context, results, hotkey = intake.context, intake.results, self._subnet.hotkey
        checkpoint = context.checkpoint
        try:
            intake.grade_surplus(self._verifier(context), failed, lambda: not self._hurry.is_set())
            self._comparison.add(results.trials())
            self._results.append(results)
            self._convicted |= intake.convicted
            stored = results.document(hotkey.address).sign(hotkey).encode()
            self._subnet.store.write(grades_key(context.window), stored)
            # Prompts follow from these, and the copy outlives the checkpoint.
            for key, data in resting_files(checkpoint.manifest, checkpoint.folder).items():
                self._subnet.store.write(copies_prefix(context.window) + resting_file(key), data)
        except (GrailError, OSError) as error:
            log.error("the grades of window %d are not stored: %s", context.window, error)
        supply, graded, market = intake.copier.work, results.all(), context.policy.require_market()
        trained = sum(result.stored.work for result in graded if result.stored.trained)
        self._trainer.events.emit(
            "market",
            window=context.window,
            demand=market.demand,
            supply=supply,
            price=(1 - market.burn) / max(market.demand, supply),
            trained=trained,
            used_share=min(1, trained / supply) if supply else None,
            graded=sum(result.stored.work for result in graded),
            flat_share=fmean(result.is_flat for result in graded) if graded else None,
            seconds=time.monotonic() - started,
        )
        # That takes a request for each old file, and the next window must not wait for them.
        if self._pruning is None or self._pruning.done():
            self._pruning = in_background(lambda: self._prune(context.window))

    def finishes_within(self, seconds: float) -> bool:
        """Return whether the thread has done all that it can before the next seal."""
        return self._finished.wait(seconds)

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

    def _prune(self, window: int) -> None:
        kept = self._run.config.trainer_keep_copies * self._subnet.constants.window_blocks
        try:
            self._subnet.prune(COPIES, before=window - kept + 1)
        except (GrailError, OSError) as error:
            log.warning("old copies are not pruned this time: %s", error)

    def _when_sealed(self, window: int) -> Collected | None:
        constants, last, self._last = self._subnet.constants, self._last, None
        try:
            if last and self._run.is_due_for_evaluation(last.window // constants.window_blocks):
                self._evaluate(last, until=window + constants.seal_offset)
            self.finish()
        finally:
            self._finished.set()
        retried = None
        while not self._hurry.wait(_POLL_SECONDS):
            try:
                if (block := self._subnet.chain.finalized()) >= window + constants.seal_offset:
                    return self._collect(window)
                if block != retried:  # as validators do
                    retried = block
                    for intake in self._overdue:
                        intake.retry()
                        intake.copier.on_block(block)
            except OutageError as error:
                log.info("window %d is not collected yet: %s", window, error)
                self._hurry.wait(self._subnet.chain.block_seconds)
        return None

    def _evaluate(self, last: WindowContext, until: int) -> None:
        """Evaluate a window's checkpoint, and give up at block `until`, or once we are awaited."""
        checkpoint, chain, trainer = last.checkpoint, self._subnet.chain, self._trainer
        is_sealed = Event()

        def watch() -> None:  # on a thread of its own, since a chain may be slow to answer
            with suppress(OutageError):
                if chain.finalized() >= until:
                    is_sealed.set()

        def is_over() -> bool:
            return self._hurry.is_set() or is_sealed.is_set()

        engine = TorchEngine(self._sampler, self._evaluation_groups())
        with every(_POLL_SECONDS, watch):
            self._run.evaluate(engine, last.task, checkpoint.manifest.step, trainer.events, is_over)

    def _collect(self, window: int) -> Collected:
        subnet, trainer, started = self._subnet, self._trainer, time.monotonic()
        context = self._open(window)
        if context.policy.run_id != trainer.progress.run_id:
            log.warning("window %d was mined for another run, and is not trained on", window)
            return Collected()
        policy, has_claims = context.policy, context.proof.has_claims
        consensus, size = read_consensus(subnet, window), self._appetite.groups(policy)
        left_out = consensus.failed | self._find_outliers(context, consensus)
        self._last = None  # should a load fail
        self._collect_late(context, left_out, -(-size // 2))

        group_work = (
            self._appetite.group_work(policy) if policy.market else context.constants.group_size
        )
        credit = {hotkey: work / group_work for hotkey, work in consensus.credit.items()}
        intake = Intake(subnet, context, trainer.config.needed_estimator, credit)
        if context.revision.pays_for_delivery:
            intake.copier.start(intake.records, consensus.failed)
        verifier, self._last = self._verifier(context), context
        groups = intake.take(verifier, size - len(self._late), left_out)
        self._require_sound_weights(context, intake)
        source = ", as miners claim" if has_claims else ""
        warn_if_unrewarded(intake.unrewarded or [], f"in window {window}{source}")
        self._overdue.append(intake)
        self._unfinished = None if has_claims else (intake, consensus.failed)
        left_out |= intake.convicted
        late, self._late = [entry for entry in self._late if entry.hotkey not in left_out], []
        works = [context.revision.group_work(entry.group, policy) for entry in late + groups]
        earlier, self._results = self._results, []
        failed, self._convicted = left_out | self._convicted, set()
        trainer.events.emit(
            "collected",
            window=window,
            groups=len(late) + len(groups),
            seconds=time.monotonic() - started,
            late=len(late),
            left_out=len(left_out),
            reporting_stake=consensus.reporting_stake,
            work=sum(works),
            full=int(len(works) >= size),
        )
        trusted = [result for results in earlier for result in results.trusted(left_out)]
        return Collected(
            late + groups, failed, size, policy, works, intake.verifying_seconds, trusted
        )

    def _open(self, window: int) -> WindowContext:
        return self._run.open_window(self._subnet, self._feed, window)

    def _verifier(self, context: WindowContext) -> Verifier:
        return load_verifier(Scorer(self._trainer.workers, self._sampler), context)

    def _collect_late(self, now: WindowContext, left_out: set[str], most: int) -> None:
        """Verify what has come for turns that were missed, each on its own window's checkpoint."""
        oldest, run = now.window - now.constants.unreadable_offset, now.policy.run_id
        for intake in self._overdue:
            intake.copier.on_block(now.window + now.constants.seal_offset)
        self._overdue = [
            intake
            for intake in self._overdue
            if oldest <= intake.context.window < now.window and intake.context.policy.run_id == run
        ]
        for intake in self._overdue:
            if len(self._late) < most and intake.has_late_arrivals():
                try:
                    context = self._open(intake.context.window)
                    groups = intake.take(self._verifier(context), most - len(self._late), left_out)
                    self._require_sound_weights(context, intake)
                except GrailError as error:
                    log.warning(
                        "late groups of window %d are lost: %s", intake.context.window, error
                    )
                else:
                    self._late += groups
                    left_out |= intake.convicted

    def _require_sound_weights(self, context: WindowContext, intake: Intake) -> None:
        """Raise `OutageError` if what we verified with was not the window's checkpoint."""
        checkpoint = context.checkpoint
        if not self._feed.prove(checkpoint) or (
            intake.convicted and not self._sampler.holds(checkpoint.folder)
        ):
            self._last = None
            self._sampler.unload()
            raise OutageError("our copy of the checkpoint was damaged, so no verdict on it counts")

    def _find_outliers(self, context: WindowContext, consensus: Consensus) -> set[str]:
        """Add the newly audited rewards to the comparison, and name whom it newly leaves out."""
        for window in sorted(w for w in consensus.rewards if w > self._compared):
            randomness, trials = self._subnet.window_randomness(window), []
            for (hotkey, group), reward in consensus.rewards[window].items():
                # Only the seed picks. Under another policy this is still a split that none chose.
                seed = Assignment(hotkey, window, randomness, "", "sglang").problem_seed(group, 0)
                trials.append(Trial(hotkey, context.policy.env_for(seed).key, reward))
            self._comparison.add(trials)
            self._compared = window
        outliers = self._comparison.outliers(consensus.credit)
        for hotkey in sorted(outliers.keys() - self._outliers):
            log.warning("%s is left out of training: %s", hotkey, outliers[hotkey])
            self._trainer.events.emit(
                "left_out", window=context.window, hotkey=hotkey, why=outliers[hotkey]
            )
        for hotkey in sorted(self._outliers - outliers.keys()):
            log.info("%s is trained on again", hotkey)
        self._outliers = set(outliers)
        return self._outliers
