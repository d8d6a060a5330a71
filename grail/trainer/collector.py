"""Collecting each window's groups on a thread, and deciding whose are left out."""

import logging
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from threading import Event

from grail.checkpoint.feed import CheckpointFeed
from grail.generate.diagnosis import warn_if_unrewarded
from grail.generate.torch_engine import TorchEngine
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.protocol.errors import GrailError, OutageError
from grail.protocol.seeds import Assignment
from grail.reports import Consensus, read_consensus
from grail.rl.buffer import BufferedGroup
from grail.rl.trainer import Trainer
from grail.runtime.threads import in_background
from grail.trainer.intake import Intake
from grail.trainer.outliers import RewardComparison, Trial
from grail.trainer.run import Run
from grail.verifier import Verifier
from grail.window import WindowContext

_POLL_SECONDS = 0.5
_EVALUATION_GROUPS = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collected:
    """A window's verified groups, and the miners whose groups must not be trained on."""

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
        self._overdue: list[Intake] = []  # earlier windows in which a miner missed its turn
        self._late: list[BufferedGroup] = []  # from those, for the next batch
        self._comparison, self._compared = RewardComparison(), -1  # through this window
        self._outliers: set[str] = set()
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
        retried = None
        while not self._hurry.wait(_POLL_SECONDS):
            try:
                if (block := self._subnet.chain.finalized()) >= window + constants.seal_offset:
                    return self._collect(window)
                if block != retried:  # as validators do
                    retried = block
                    for intake in self._overdue:
                        intake.retry()
            except OutageError as error:
                log.info("window %d is not collected yet: %s", window, error)
                self._hurry.wait(self._subnet.chain.block_seconds)
        return None

    def _collect(self, window: int) -> Collected:
        subnet, trainer, started = self._subnet, self._trainer, time.monotonic()
        context = self._open(window)
        if context.policy.run_id != trainer.progress.run_id:
            log.warning("window %d was mined for another run, and is not trained on", window)
            return Collected()
        consensus, size = read_consensus(subnet, window), trainer.config.groups_per_window
        left_out = consensus.failed | self._find_outliers(context, consensus)
        self._last = None  # should a load fail
        self._collect_late(context, left_out, -(-size // 2))

        intake = Intake(subnet, context, trainer.config.adv_estimator, consensus.credit)
        verifier, self._last = Verifier.load(self._sampler, context), context
        groups = intake.take(verifier, size - len(self._late), left_out)
        self._require_sound_weights(context, intake)
        warn_if_unrewarded(intake.unrewarded or [], f"in window {window}, as miners claim")
        self._overdue.append(intake)
        left_out |= intake.convicted
        late, self._late = [entry for entry in self._late if entry.hotkey not in left_out], []
        trainer.events.emit(
            "collected",
            window=window,
            groups=len(late) + len(groups),
            seconds=time.monotonic() - started,
            late=len(late),
            left_out=len(left_out),
            reporting_stake=consensus.reporting_stake,
        )
        return Collected(late + groups, left_out)

    def _open(self, window: int) -> WindowContext:
        return WindowContext.open(self._subnet, self._feed, window, self._run.mix.datasets)

    def _collect_late(self, now: WindowContext, left_out: set[str], most: int) -> None:
        """Verify what has come for turns that were missed, each on its own window's checkpoint."""
        oldest, run = now.window - now.constants.unreadable_offset, now.policy.run_id
        self._overdue = [
            intake
            for intake in self._overdue
            if oldest <= intake.context.window < now.window and intake.context.policy.run_id == run
        ]
        for intake in self._overdue:
            if len(self._late) < most and intake.has_late_arrivals():
                try:
                    context = self._open(intake.context.window)
                    verifier = Verifier.load(self._sampler, context)
                    groups = intake.take(verifier, most - len(self._late), left_out)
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
                trials.append(Trial(hotkey, context.policy.env_for(seed).id, reward))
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
