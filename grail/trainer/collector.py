"""Fetches and verifies a window's groups on a thread, while the trainer steps."""

import logging
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from threading import Event

from grail.checkpoint.feed import CheckpointFeed
from grail.envs.task import Task
from grail.generate.torch_engine import TorchEngine
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.protocol.errors import OutageError
from grail.reports import failed_miners
from grail.runtime.threads import in_background
from grail.trainer.batch import collect_batch
from grail.trainer.group import TrainingGroup
from grail.trainer.training import Training
from grail.verify.window import open_window

_POLL_SECONDS = 0.5
_EVALUATION_GROUPS = 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Collected:
    groups: list[TrainingGroup] = field(default_factory=list)
    failed: set[str] = field(default_factory=set)  # miners


class Collector:
    """Its thread never waits for a block, which a local chain would take for the trainer's rest."""

    def __init__(self, subnet: Subnet, feed: CheckpointFeed, training: Training) -> None:
        self._subnet, self._feed, self._training = subnet, feed, training
        self._sampler = LanguageModel(training.placement)  # holds what the groups were drawn from
        self._held: tuple[int, Task, int] | None = None  # that window, its task and its step
        self._job: Future[Collected | None] | None = None
        self._hurry = Event()
        self.ahead: int | None = None  # the window that the thread is on

    def prefetch(self, window: int) -> None:
        """Collect this window as soon as it is sealed. Until then, evaluate if it is time to."""
        self.settle()
        self.ahead, self._job = window, in_background(lambda: self._when_sealed(window))

    def collect(self, window: int) -> Collected:
        """The window must be sealed."""
        ahead, ready = self.ahead, self.settle()
        return ready if ready and ahead == window else self._collect(window)

    def rests_within(self, seconds: float) -> bool:
        """Tell the thread to wait for nothing more, and say whether it has ended."""
        self._hurry.set()
        return not wait([self._job] if self._job else [], seconds).not_done

    def settle(self) -> Collected | None:
        """End the thread's job. The feed and the model are the caller's afterwards."""
        job, self._job, self.ahead = self._job, None, None
        self._hurry.set()
        try:
            return job.result() if job else None
        finally:
            self._hurry.clear()

    def _when_sealed(self, window: int) -> Collected | None:
        constants, held, self._held = self._subnet.constants, self._held, None
        if held and self._training.is_due_for_evaluation(held[0] // constants.window_blocks):
            self._training.evaluate(TorchEngine(self._sampler, _EVALUATION_GROUPS), *held[1:])
        while not self._hurry.wait(_POLL_SECONDS):
            try:
                if self._subnet.chain.finalized() >= window + constants.seal_offset:
                    return self._collect(window)
            except OutageError as error:
                log.info("window %d is not collected yet: %s", window, error)
                self._hurry.wait(self._subnet.chain.block_seconds)
        return None

    def _collect(self, window: int) -> Collected:
        subnet, training, started = self._subnet, self._training, time.monotonic()
        terms, [verifier] = open_window(subnet, self._feed, [self._sampler], window)
        if terms.policy.run_id != training.progress.run_id:
            log.warning("window %d was mined for another run, and is not trained on", window)
            return Collected()
        step, method = self._feed.for_window(window).manifest.step, training.method
        self._held, failed = (window, verifier.task, step), failed_miners(subnet, window)
        size = method.groups_per_step * method.steps_per_window
        groups = collect_batch(subnet, terms, verifier, step, size, failed)
        seconds = time.monotonic() - started
        training.events.emit("collected", window=window, groups=len(groups), seconds=seconds)
        return Collected(groups, failed)
