"""The trainer node: it learns from miners' groups, and publishes checkpoints."""

import logging
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from grail.checkpoint.feed import Checkpoint, CheckpointFeed, published_for
from grail.checkpoint.publish import Parent, announced_link
from grail.model.device import DeviceConfig
from grail.model.files import resolve_model
from grail.network.subnet import Subnet
from grail.protocol.errors import ConfigError, GrailError, OutageError, SetUpError
from grail.rl.config import TrainConfig
from grail.rl.limits import Limits, Stop
from grail.rl.trainer import Trainer
from grail.rl.workers import open_workers
from grail.runtime.files import staged
from grail.telemetry.events import Events
from grail.telemetry.logs import now_working_on
from grail.trainer.collector import Collected, Collector
from grail.trainer.publisher import Publisher
from grail.trainer.run import Run

_POLL_SECONDS = 1

log = logging.getLogger(__name__)


def run_trainer(
    subnet: Subnet,
    feed: CheckpointFeed,
    run: Run,
    config: TrainConfig,
    device: DeviceConfig,
    limits: Limits,
    state_dir: Path,
    events: Events,
    followed_hotkey: str | None = None,
    dry_run: bool = False,
) -> None:
    """Start the ranks, and run the node until a limit or a signal.

    `followed_hotkey` is whose checkpoints nodes use, by default the subnet's owner's.
    """
    with open_workers(device, config.dist_nproc) as workers:
        chain, us = subnet.chain, subnet.hotkey.address
        followed = followed_hotkey or chain.metagraph(chain.finalized()).owner_hotkey
        if followed != us and not dry_run:
            raise ConfigError(
                f"nodes use the checkpoints of {followed}: train with that hotkey, or set "
                f"GRAIL_TRAINER_HOTKEY={us} on every node"
            )
        trainer = Trainer(workers, config, limits, state_dir, events)
        TrainerNode(subnet, feed, run, trainer, state_dir).run()


class TrainerNode:
    """Feeds a trainer each window's verified groups, and publishes its weights."""

    _offered: int | None  # the step whose weights the publisher has

    def __init__(
        self, subnet: Subnet, feed: CheckpointFeed, run: Run, trainer: Trainer, state_dir: Path
    ) -> None:
        self._subnet, self._feed, self._run, self.trainer = subnet, feed, run, trainer
        self._state_dir = state_dir
        self._collector = Collector(subnet, feed, run, trainer)
        keep = run.config.trainer_keep_checkpoints
        self.publisher = Publisher(subnet, feed, state_dir / "outgoing", keep, trainer.events)
        self._start(may_resume=True)

    def run(self) -> None:
        """Train on window after window, until a limit or a signal."""
        self.trainer.limits.run(self._train_forever, self._finish)

    def train(self, window: int, overlap: bool = False) -> None:
        """Collect a window, step on it and publish. `overlap` collects a later one meanwhile."""
        now_working_on(window)
        constants, chain, trainer = self._subnet.constants, self._subnet.chain, self.trainer
        sealed = window + constants.seal_offset
        while chain.head() < sealed and not self.publisher.wait(_POLL_SECONDS):
            pass  # with nothing to train on yet, the upload is our work
        chain.wait_for(sealed)
        while not self._collector.ends_within(_POLL_SECONDS):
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
            trainer.progress.announced = link.digest
        if overlap:
            self._collector.prefetch(self._freshest(window + constants.window_blocks))
        trainer.progress.buffer.drop_miners(collected.failed)
        trainer.add_groups(window, collected.groups)
        trainer.take_due_steps()
        self.publish()

    def publish(self) -> None:
        """Hand the weights that all ranks share to the publisher, unless it has them already."""
        trainer, step = self.trainer, self.trainer.synced_step
        self.publisher.wait(0)
        if self._offered is not None and self._offered >= step:
            self.publisher.resume()
            return
        try:
            write = partial(trainer.write_model, self._side_files)
            self.publisher.offer(write, self._policy, step, trainer.progress.window)
        except (OutageError, OSError) as error:
            if not announced_link(self._subnet):
                raise
            log.error("cannot save the weights, and will try after the next window: %s", error)
        else:
            self._offered = step

    def _train_forever(self) -> None:
        step, last = self._subnet.constants.window_blocks, self.trainer.progress.window
        window = 0 if last is None else last + step
        self.publish()
        self.publisher.wait()
        if self.publisher.failure and not announced_link(self._subnet):
            raise self.publisher.failure  # with no checkpoint at all, nobody can work
        self.trainer.take_due_steps()
        while True:
            with self._subnet.retry_on_outage():
                window = self._collector.ahead or self._freshest(window)
                self.train(window, overlap=True)
                window += step

    def _finish(self, why: Stop) -> None:
        self.trainer.stop(why)
        if why.is_finished:
            self.publish()
            self.publisher.wait()

    def _freshest(self, window: int) -> int:
        """If steps take longer than windows, the newest rollouts are worth the most."""
        return max(window, self._subnet.current_window() - self._subnet.constants.window_blocks)

    def _start(self, may_resume: bool) -> None:
        """Continue from what our hotkey announced last, if it is of this run."""
        newest = next(iter(self._feed.own())) if announced_link(self._subnet) else None
        if newest and self._run.origin is None:
            self._run = replace(self._run, announced_id=newest.manifest.policy.run_id)
        run, trainer = self._run, self.trainer
        last: Checkpoint | None = None
        if newest and newest.manifest.policy.run_id == run.id:
            last = self._feed.fetch(self._feed.own().back_to(newest.link))
        elif newest:
            log.warning(
                "the origin is another than that of step %d: a new run starts", newest.manifest.step
            )
        source = last.folder if last else self._origin()
        self._policy = run.policy(source, self._subnet.constants.revision)
        self._side_files = run.side_files(source)
        self._offered = (
            last.manifest.step if last and last.manifest.policy == self._policy else None
        )

        done = (last.manifest.step, last.manifest.trained_through) if last else (0, None)
        trainer.start(run.id, source, self._reference(), *done)
        if last and may_resume and self._save_continues(last):
            trainer.resume()
        elif last:
            log.warning("going on from published step %d, with a fresh optimizer", done[0])
        held = last.folder if last else None
        trainer.progress.announced = newest.link.digest if newest else None
        self.publisher.restart_from(Parent(newest.link, newest.manifest, held) if newest else None)

    def _save_continues(self, last: Checkpoint) -> bool:
        """A save does, unless there has been a rollback since: a step back in the lineage."""
        saved, step = self.trainer.saved(), last.manifest.step
        if saved is None or saved.run_id != self._run.id:
            return False
        for published in self._feed.own().back_to(last.link):
            if published.manifest.policy.run_id != saved.run_id or published.manifest.step > step:
                return False
            if published.link.digest == saved.announced:
                return True
            step = published.manifest.step
        return False

    def _reference(self) -> Path | None:
        config = self.trainer.config
        if not config.trainer_kl_coef:
            return None
        if config.ref_model_id or isinstance(self._run.origin, str):
            return resolve_model(config.ref_model_id or str(self._run.origin))
        kept = self._state_dir / f"reference-{self._run.id}"  # the bucket will prune it
        if not kept.exists():
            with staged(kept) as copy:
                shutil.copytree(self._origin(), copy)
        return kept

    def _origin(self) -> Path:
        if (origin := self._run.origin) is None:
            raise ConfigError(
                "GRAIL_TRAIN_MODEL_MODE=latest needs an announced run, and for a KL term "
                "GRAIL_REF_MODEL_ID: pass --model, or set that"
            )
        if isinstance(origin, str):
            return resolve_model(origin)
        lineage = self._feed.own()
        return self._feed.fetch(lineage.back_to(published_for(lineage, origin).link)).folder
