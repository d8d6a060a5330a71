"""The trainer node: it learns from miners' groups, and publishes checkpoints."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from grail.checkpoint.feed import Checkpoint, CheckpointFeed, published_for
from grail.checkpoint.manifest import LOSSES
from grail.checkpoint.publish import Parent, announced_link
from grail.checkpoint.weights import Weights
from grail.envs.check import require_repeatable
from grail.generate.admission import admit_all
from grail.memory.roles import Training
from grail.memory.sizes import Shape
from grail.model.adapter import resolve_base
from grail.model.device import DeviceConfig
from grail.model.files import resolve_model
from grail.network.subnet import Subnet
from grail.protocol.errors import (
    ConfigError,
    GrailError,
    MissingObjectError,
    OutageError,
    SetUpError,
)
from grail.protocol.policy import DEFAULT_TOLERANCES, Policy
from grail.rl.buffer import ReplayBuffer
from grail.rl.config import TrainConfig
from grail.rl.limits import Limits, Stop
from grail.rl.lora import going_on_from
from grail.rl.state import DamagedSaveError
from grail.rl.teacher import resolve_teacher
from grail.rl.trainer import Trainer, rank_count
from grail.rl.workers import open_workers
from grail.telemetry.events import Events
from grail.telemetry.logs import now_working_on
from grail.trainer.adapters import KeptAdapters, LoRAStart, lora_start
from grail.trainer.appetite import Appetite
from grail.trainer.collector import Collected, Collector
from grail.trainer.policy_changes import log_changes
from grail.trainer.publisher import Publisher
from grail.trainer.recovery import Recovery, kept_copy
from grail.trainer.resting import RestingRows
from grail.trainer.run import Run

_POLL_SECONDS = 1
_EVALUATION_GROUPS = 16  # at once, if there is room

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
    with open_workers(device, rank_count(config, device, state_dir)) as workers:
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

    # From `_load` on:
    _policy: Policy
    _training: Training | None = None
    _lora: LoRAStart | None
    _side_files: dict[str, bytes]
    _resting: RestingRows
    _rested: dict[str, bytes]  # its files, as last offered

    def __init__(
        self, subnet: Subnet, feed: CheckpointFeed, run: Run, trainer: Trainer, state_dir: Path
    ) -> None:
        self._subnet, self._feed, self.trainer = subnet, feed, trainer
        self._run = replace(run, private_folder=state_dir / "private")
        self._state_dir, self._outgoing = state_dir, state_dir / "outgoing"
        self.publisher = Publisher(subnet, feed, self._outgoing, run.config, trainer.events)
        trainer.config = going_on_from(run.adapter, trainer.config)
        self._adapters = KeptAdapters(state_dir, run.config.trainer_keep_checkpoints)
        self._appetite = Appetite(trainer.config, subnet.constants)
        self._start(may_resume=True)
        self._collector = Collector(
            subnet, feed, self._run, trainer, self._appetite, self._evaluation_groups
        )

    def run(self) -> None:
        """Train on window after window, until a limit or a signal."""
        self.trainer.limits.run(self._train_forever, self._finish)

    def train(self, window: int, overlap: bool = False) -> None:
        """Collect a window, step on it and publish. `overlap` collects a later one meanwhile."""
        now_working_on(window)
        constants, chain, trainer = self._subnet.constants, self._subnet.chain, self.trainer
        sealed = window + constants.seal_offset
        self.await_publisher(until=sealed)  # with nothing to train on yet, that is our work
        self._await(self._collector.finishes_within, until=sealed)
        chain.wait_for(sealed)
        while not self._collector.ends_within(_POLL_SECONDS):
            chain.head()  # which tells the supervisor that we are alive
        try:
            collected = self._collect(window, until=sealed + constants.window_blocks)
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
        for result in collected.results:
            self._resting.record(result)
        trainer.progress.buffer.drop_miners(collected.failed)
        trainer.add_groups(window, collected.groups, collected.size)
        stepped = trainer.stepping_seconds
        trainer.take_due_steps()
        if collected.policy and collected.size:
            seconds = collected.verifying_seconds + trainer.stepping_seconds - stepped
            is_full = len(collected.groups) >= collected.size
            self._appetite.record(collected.policy, collected.works, is_full, seconds)
            self._follow_appetite()
        self.publish()
        if not overlap:
            self._collector.finish()

    def publish(self) -> None:
        """Hand the weights that all ranks share to the publisher, unless it has them already."""
        trainer, step = self.trainer, self.trainer.synced_step
        self.publisher.wait(0)
        offered, resting = self.publisher.step, self._resting.files()
        # With nothing but flat groups there is no step, and only resting their rows brings one.
        if offered is not None and (offered > step or (offered, self._rested) == (step, resting)):
            self.publisher.resume()
            return
        try:
            write = partial(self._write_checkpoint, self._side_files | resting)
            self.publisher.offer(write, self._policy, step, trainer.progress.window)
            self._rested = resting
        except (OutageError, OSError) as error:
            if not announced_link(self._subnet):
                raise
            log.error("cannot save the weights, and will try after the next window: %s", error)

    def await_publisher(self, until: int | None = None) -> None:
        """Wait for the uploads, or for block `until`. What they find lost is replaced at once."""
        if self._await(self.publisher.wait, until) and self.publisher.step is None:
            self.publish()
            self._await(self.publisher.wait, until)

    def _write_checkpoint(self, side_files: dict[str, bytes], folder: Path) -> None:
        self.trainer.write_model(side_files, folder)
        if self._lora:
            write = partial(self.trainer.write_adapter, base_name=self._lora.base_name)
            self._adapters.add(Weights.open(folder).hash(), self._lora.base_hash, write)

    def _collect(self, window: int, until: int) -> Collected:
        """Collect a window, trying again through an outage until block `until`."""
        has_read_back = False

        def attempt() -> Collected:
            nonlocal has_read_back
            try:
                return self._collector.collect(window)
            except MissingObjectError:
                if not has_read_back:  # a lost checkpoint's replacement must not wait for this
                    has_read_back = True
                    self.publisher.resume()
                    self.await_publisher(until)
                raise

        return self._subnet.retry_until(attempt, until)

    def _await(self, ends_within: Callable[[float], bool], until: int | None) -> bool:
        """Return whether work ends before block `until`. A local chain stands still meanwhile."""
        while until is None or self._subnet.chain.head() < until:
            if ends_within(_POLL_SECONDS):
                return True
        return False

    def _follow_appetite(self) -> None:
        """Make the policy's demand what we consume, unless the owner has set it."""
        if (market := self._policy.market) and not market.fixed_demand:
            market = market.model_copy(update={"demand": self._appetite.demand(self._policy)})
            self._policy = self._policy.model_copy(update={"market": market})

    def _train_forever(self) -> None:
        step, last = self._subnet.constants.window_blocks, self.trainer.progress.window
        window = 0 if last is None else last + step
        self.publish()
        self.await_publisher()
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
            self.await_publisher()
            self._await(self._collector.finishes_within, until=None)

    def _evaluation_groups(self) -> int:
        return self._training.evaluation_groups(_EVALUATION_GROUPS) if self._training else 1

    def _freshest(self, window: int) -> int:
        """If steps take longer than windows, the newest rollouts are worth the most."""
        return max(window, self._subnet.current_window() - self._subnet.constants.window_blocks)

    def _start(self, may_resume: bool) -> None:
        """Continue from what our hotkey announced last, if it is of this run."""
        while True:
            recovery = self._recover()
            try:
                self._load(recovery, may_resume)
                if recovery.is_whole():
                    break
            except (GrailError, OSError):
                if recovery.is_whole():
                    raise
        self._forget_future_windows()
        self.trainer.progress.announced = recovery.announced.digest if recovery.announced else None
        parent = recovery.parent
        is_current = isinstance(parent, Parent) and parent.manifest.policy == self._policy
        self.publisher.restart_from(parent, must_replace=not is_current)

    def _recover(self) -> Recovery:
        run_id = None if self._run.origin is None else self._run.id
        keep = self._run.config.trainer_keep_checkpoints
        while True:
            with self._subnet.retry_on_outage():  # which must not be taken for a loss
                self._subnet.renew_read_keys()  # with revoked ones, nobody can fetch
                lineage = self._feed.own() if announced_link(self._subnet) else None
                return Recovery(self._feed, lineage, self._outgoing, run_id, keep)

    def _load(self, recovery: Recovery, may_resume: bool) -> None:
        """Settle the policy, and give the trainer the best checkpoint and save that are left."""
        best, policy = recovery.best, recovery.policy
        source = best.folder if best else self._origin()
        self._run = self._run.on(source)
        if policy and recovery.is_same_run:
            rows = None if self._run.named_mix else self._published_rows(best, policy)
            self._run = self._run.going_on(policy, rows)
        elif policy:
            log.warning("the origin is another than the announced run's: a new run starts")
        task = self._run.published_task(source)
        limits = self._run.config.episode_limits(task.policy.context_length)
        require_repeatable([*task.envs.values()], limits)
        self._policy, self._resting = task.policy, RestingRows(task, best)
        self._rested = self._resting.files()
        self._run.keep_private_rows(policy)
        if policy and policy.market and recovery.is_same_run and not self._run.config.demand:
            self._appetite.go_on_from(policy.market.demand)
        self._follow_appetite()
        self._side_files = self._run.side_files(source)
        self.publisher.data.datasets = self._run.published.datasets
        if policy:
            log_changes(policy, self._policy)

        step, window = (best.manifest.step, best.manifest.trained_through) if best else (0, None)
        trainer, reference = self.trainer, self._reference()
        samples = self._run.config.evaluated_samples
        teacher = resolve_teacher(trainer.config, source, self._policy.context_length)
        self._lora, adapter = None, None
        if trainer.config.lora_rank:
            self._lora = lora_start(trainer.config, self._run.origin, best, source, self._state_dir)
            source, adapter = self._lora.base, self._lora.adapter
            if reference and self._lora.has_base(reference):  # such as two copies of a checkpoint
                reference = source
        training = Training.of(trainer, self._policy, source, reference, samples, teacher)
        self._training = training.require(trainer.workers, self._training)
        admit_all(source, reference, teacher)
        if self._policy.tolerances == DEFAULT_TOLERANCES and Shape.of_folder(source).routed:
            log.warning(
                "the default tolerances are a dense model's, and can cost honest miners of a "
                "mixture of experts their credit: set those that `grail calibrate` proposes"
            )
        start = partial(
            trainer.start, self._run.id, source, reference, step, window, teacher, adapter
        )
        start()
        if recovery.is_same_run:
            if not isinstance(recovery.parent, Parent):
                log.warning("the announced checkpoint is lost: the best left is step %d", step)
            if not (may_resume and self._resume(recovery, start)):
                log.warning("going on from step %d, with a fresh optimizer", step)

    def _published_rows(self, best: Checkpoint | None, policy: Policy) -> Path | None:
        is_needed = any(spec.data_digest and not spec.private_digest for spec in policy.envs)
        while is_needed and best and best.manifest.policy.envs == policy.envs:
            with self._subnet.retry_on_outage():
                try:
                    return best.rows_folder()
                except LOSSES as error:
                    log.warning("the published rows are lost: %s", error)
                    break
        return None

    def _resume(self, recovery: Recovery, start: Callable[[], None]) -> bool:
        """Go on from our save, if it is whole and of this lineage. `start` undoes a failed load."""
        saved = None
        try:
            saved = self.trainer.saved()
            if saved and saved.run_id == self._run.id and recovery.continues(saved):
                self.trainer.resume()
                return True
        except DamagedSaveError as error:
            log.warning("%s: going on with a fresh optimizer", error.cause)
            if saved:  # it had no checksums, and is half loaded
                start()
        return False

    def _forget_future_windows(self) -> None:
        """A run that comes from a longer chain would wait until this one has caught up."""
        progress, current = self.trainer.progress, self._subnet.current_window()
        if progress.window is not None and progress.window > current:
            log.warning(
                "the run has trained through window %d, and this chain is in window %d: "
                "its buffered groups are dropped, and it goes on from here",
                progress.window,
                current,
            )
            progress.window, progress.due, progress.buffer = None, 0, ReplayBuffer()

    def _reference(self) -> Path | None:
        config = self.trainer.config
        if not config.trainer_kl_coef:
            return None
        if config.ref_model_id:
            return resolve_model(config.ref_model_id)
        if isinstance(self._run.origin, str):
            return self._origin()
        # The bucket will prune it.
        return kept_copy(self._state_dir / f"reference-{self._run.id}", self._origin)

    def _origin(self) -> Path:
        if (origin := self._run.origin) is None:
            raise ConfigError(
                "GRAIL_TRAIN_MODEL_MODE=latest needs an announced run that can be fetched, and for "
                "a KL term GRAIL_REF_MODEL_ID: pass --model, or set that"
            )
        if isinstance(origin, str):
            return resolve_base(origin)
        lineage = self._feed.own()
        return self._feed.fetch(lineage.back_to(published_for(lineage, origin).link)).folder
