"""The trainer's loop."""

import logging
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from grail.checkpoint.feed import Checkpoint, CheckpointFeed, published_for
from grail.checkpoint.publish import Parent, announced_link
from grail.model.files import resolve_model
from grail.network.subnet import Subnet
from grail.protocol.errors import ConfigError, GrailError, OutageError, SetUpError
from grail.runtime.files import staged
from grail.telemetry.events import Events
from grail.telemetry.logs import now_working_on
from grail.trainer.collector import Collected, Collector
from grail.trainer.limits import Stop
from grail.trainer.publisher import Publisher
from grail.trainer.recipe import Recipe
from grail.trainer.training import Training

_POLL_SECONDS = 1

log = logging.getLogger(__name__)


class Trainer:
    _offered: int | None  # the step whose weights the publisher has

    def __init__(
        self,
        subnet: Subnet,
        feed: CheckpointFeed,
        recipe: Recipe,
        training: Training,
        state_dir: Path,
        events: Events,
    ) -> None:
        self._subnet, self._feed, self._recipe, self.training = subnet, feed, recipe, training
        self._state_dir = state_dir
        self._collector = Collector(subnet, feed, training)
        self.publisher = Publisher(
            subnet, feed, state_dir / "outgoing", recipe.keep_checkpoints, events
        )
        self._start(may_resume=True)

    def run(self) -> None:
        """Until a limit or a signal."""
        step, last = self._subnet.constants.window_blocks, self.training.progress.window
        window = 0 if last is None else last + step
        with self.training.limits.watching():
            try:
                self.publish()
                self.publisher.wait()
                if self.publisher.failure and not announced_link(self._subnet):
                    raise self.publisher.failure  # with no checkpoint at all, nobody can work
                self.training.take_due_steps()
                while True:
                    with self._subnet.retry_on_outage():
                        window = self._collector.ahead or self._freshest(window)
                        self.train(window, overlap=True)
                        window += step
            except Stop as why:
                self.training.stop(why)
                if why.is_finished:
                    self.publish()
                    self.publisher.wait()

    def train(self, window: int, overlap: bool = False) -> None:
        """With `overlap`, a later window is collected meanwhile."""
        now_working_on(window)
        constants, chain, training = self._subnet.constants, self._subnet.chain, self.training
        sealed = window + constants.seal_offset
        while chain.head() < sealed and not self.publisher.wait(_POLL_SECONDS):
            pass  # with nothing to train on yet, the upload is our work
        chain.wait_for(sealed)
        while not self._collector.rests_within(_POLL_SECONDS):
            chain.head()  # which tells the supervisor that we are alive
        try:
            collect = partial(self._collector.collect, window)
            collected = self._subnet.retry_until(collect, sealed + constants.window_blocks)
        except SetUpError:
            raise
        except GrailError as error:
            log.warning("skipping window %d: %s", window, error)
            collected = Collected()
        if self.publisher.is_superseded():
            log.warning("another checkpoint was announced with our hotkey: going on from that one")
            self._start(may_resume=False)
        if link := announced_link(self._subnet):
            training.progress.announced = link.digest
        if overlap:
            self._collector.prefetch(self._freshest(window + constants.window_blocks))
        training.progress.buffer.drop_miners(collected.failed)
        training.take_in(window, collected.groups)
        training.take_due_steps()
        self.publish()

    def publish(self) -> None:
        """Hand the weights that all ranks agree on to the uploader, unless it has them already."""
        training, step = self.training, self.training.agreed_step
        self.publisher.wait(0)
        if self._offered is not None and self._offered >= step:
            self.publisher.resume()
            return
        try:
            write = partial(training.write_model, self._side_files)
            self.publisher.offer(write, self._policy, step, training.progress.window)
        except (OutageError, OSError) as error:
            if not announced_link(self._subnet):
                raise
            log.error("cannot save the weights, and will try after the next window: %s", error)
        else:
            self._offered = step

    def _freshest(self, window: int) -> int:
        """If steps take longer than windows, the newest rollouts are worth the most."""
        return max(window, self._subnet.current_window() - self._subnet.constants.window_blocks)

    def _start(self, may_resume: bool) -> None:
        """Continue from what our hotkey announced last, if it is of this recipe's run."""
        newest = next(iter(self._feed.own())) if announced_link(self._subnet) else None
        if newest and self._recipe.origin is None:
            self._recipe = replace(self._recipe, announced_run=newest.manifest.policy.run_id)
        recipe, training = self._recipe, self.training
        last: Checkpoint | None = None
        if newest and newest.manifest.policy.run_id == recipe.run_id:
            last = self._feed.fetch(self._feed.own().back_to(newest.link))
        elif newest:
            log.warning(
                "the origin is another than that of step %d: a new run starts", newest.manifest.step
            )
        source = last.folder if last else self._origin()
        self._policy = recipe.policy(source, self._subnet.constants.revision)
        self._side_files = recipe.side_files(source)
        self._offered = (
            last.manifest.step if last and last.manifest.policy == self._policy else None
        )

        done = (last.manifest.step, last.manifest.trained_through) if last else (0, None)
        training.start(recipe.run_id, source, self._reference(), *done)
        if last and may_resume and self._save_continues(last):
            training.resume()
        elif last:
            log.warning("going on from published step %d, with a fresh optimizer", done[0])
        held = last.folder if last else None
        training.progress.announced = newest.link.digest if newest else None
        self.publisher.restart_from(Parent(newest.link, newest.manifest, held) if newest else None)

    def _save_continues(self, last: Checkpoint) -> bool:
        """Unless there has been a rollback since, which shows as a step back in the lineage."""
        saved, step = self.training.saved(), last.manifest.step
        if saved is None or saved.run_id != self._recipe.run_id:
            return False
        for published in self._feed.own().back_to(last.link):
            if published.manifest.policy.run_id != saved.run_id or published.manifest.step > step:
                return False
            if published.link.digest == saved.announced:
                return True
            step = published.manifest.step
        return False

    def _reference(self) -> Path | None:
        method = self.training.method
        if not method.kl_coef:
            return None
        if method.reference or isinstance(self._recipe.origin, str):
            return resolve_model(method.reference or str(self._recipe.origin))
        kept = self._state_dir / f"reference-{self._recipe.run_id}"  # the bucket will prune it
        if not kept.exists():
            with staged(kept) as draft:
                shutil.copytree(self._origin(), draft)
        return kept

    def _origin(self) -> Path:
        if self._recipe.origin is None:
            raise ConfigError(
                "GRAIL_TRAIN_MODEL_MODE=latest needs an announced run, and for a KL term "
                "GRAIL_REF_MODEL_ID: pass --model, or set that"
            )
        if isinstance(self._recipe.origin, str):
            return resolve_model(self._recipe.origin)
        lineage = self._feed.own()
        return self._feed.fetch(
            lineage.back_to(published_for(lineage, self._recipe.origin).link)
        ).folder
