"""The training loop's state and steps, whether miners or a local engine supply its groups."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from torch import Tensor

from grail.model.adapter import Adapter
from grail.model.device import DeviceConfig, every_device
from grail.model.files import WEIGHTS_FILE
from grail.protocol.errors import ConfigError, OutageError
from grail.rl import lora, state
from grail.rl.advantages import estimate, is_useful
from grail.rl.buffer import BufferedGroup
from grail.rl.config import TrainConfig
from grail.rl.distributed import RankError, WorkerGroup
from grail.rl.learner import Advantages, Learner
from grail.rl.limits import Limits, Stop
from grail.rl.losses import adapted_kl_coef
from grail.rl.mesh_shape import least_ranks
from grail.rl.state import DamagedSaveError, Progress
from grail.telemetry.events import Events

_SAVES = "state"

log = logging.getLogger(__name__)


def fixed_ranks(config: TrainConfig, folder: Path | None) -> int | None:
    """Return the ranks that the settings ask for, or that a DiLoCo save in `folder` needs."""
    if "dist_nproc" in config.model_fields_set:
        return config.dist_nproc
    is_fixed = folder and config.is_diloco and not config.dist_diloco_groups
    replicas = state.saved_ranks(folder / _SAVES) if folder and is_fixed else None
    return replicas and replicas * least_ranks(config)


def rank_count(config: TrainConfig, device: DeviceConfig, folder: Path | None = None) -> int:
    """Return the ranks of a trainer whose state is in `folder`: by default, one for each GPU."""
    if device.device != "cuda":
        is_set = "dist_nproc" in config.model_fields_set
        least = least_ranks(config) * (config.dist_diloco_groups or 1)
        return config.dist_nproc if is_set else least
    gpus = len(every_device(device.device))
    if (ranks := fixed_ranks(config, folder) or max(1, gpus)) < gpus:
        log.info("%d of %d GPUs train, as GRAIL_DIST_NPROC or DiLoCo's save asks", ranks, gpus)
    return ranks


class Trainer:
    """Turns buffered groups into the learner's steps, and saves and resumes. It runs on rank 0."""

    # From `start` on:
    learner: Learner
    progress: Progress

    def __init__(
        self,
        workers: WorkerGroup,
        config: TrainConfig,
        limits: Limits,
        folder: Path,
        events: Events,
    ) -> None:
        self.config, self.limits, self.events = TrainConfig.of(config), limits, events
        self.device, self.workers, self._saves = workers.device, workers, folder / _SAVES
        self._found: tuple[Path, Progress] | None = None  # since checking it reads it all
        self._whole_save: Path | None = None
        self._window_groups: int | None = None  # in place of the config's, for the due steps
        self._lora_identity: str | None = None
        self.stepping_seconds = 0.0  # in all, without saves

    @property
    def synced_step(self) -> int:
        """The last step after which all ranks had the same weights."""
        return self.progress.steps - self.progress.steps % self.config.sync_interval

    def start(
        self,
        run_id: str,
        source: Path,
        reference: Path | None,
        steps: int = 0,
        window: int | None = None,
        teacher: Path | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        """Start with a fresh optimizer on the weights in `source`, which have had `steps` steps.

        Under LoRA those are the base, with `adapter` if there is one.
        """
        with self.limits.holding("start"):
            if hasattr(self, "learner"):
                del self.learner  # a device may not have room for two
            self.learner = Learner(self.workers, self.config, source, reference, teacher, adapter)
            adapters, mesh = self.learner.model.lora, self.learner.mesh
            self._lora_identity = adapters.identity() if adapters else None
            self.progress = Progress(
                run_id=run_id,
                strategy=self.config.strategy,
                ranks=(mesh.replicas if self.config.is_diloco else mesh.world).size,
                steps=steps,
                window=window,
                kl_coef=self.config.trainer_kl_coef,
            )

    def saved(self) -> Progress | None:
        """Return the progress of the newest whole save, if there are saves."""
        self._found = state.newest_save(self._saves)
        self._whole_save = self._found[0] if self._found else None
        return self._found[1] if self._found else None

    def resume(self) -> None:
        """After `start`, go on from what `saved` finds. If that is older, the weights stay."""
        if not self._found:
            self.saved()
        found, self._found = self._found, None
        if not found:
            return
        (folder, saved), now = found, self.progress
        if (identity := lora.saved_identity(folder)) != self._lora_identity:
            raise DamagedSaveError(
                f"{folder} is of {f'the adapter {identity}' if identity else 'all weights'}, and "
                f"this run trains {self._lora_identity or 'all weights'}",
                "go back to its GRAIL_LORA_* settings, or start a new run from its model",
            )
        is_local = self.config.is_diloco or saved.strategy not in ("fsdp2", "ddp")
        if is_local and (saved.strategy, saved.ranks) != (now.strategy, now.ranks):
            raise ConfigError(
                f"{folder} was saved by {saved.strategy} on {saved.ranks} ranks or groups, and "
                "DiLoCo resumes only as it ran: go back to that, or move the folder away"
            )
        changes: dict[str, object] = {"strategy": now.strategy, "ranks": now.ranks}
        if self.config.trainer_kl_target is None or not saved.kl_coef:
            changes["kl_coef"] = now.kl_coef
        if is_behind := saved.steps < now.steps:
            changes |= {"steps": now.steps, "window": now.window, "due": 0}
        with self.limits.holding("start"):
            self.learner.load(folder, with_weights=not is_behind)
            self.progress = saved.model_copy(update=changes)
        log.info(
            "resuming after step %d, with %s of step %d", self.progress.steps, folder, saved.steps
        )

    def add_groups(
        self, window: int, groups: Iterable[BufferedGroup], size: int | None = None
    ) -> None:
        """Buffer those of a window's groups that are useful, and make its steps due.

        Together they take up to `size` groups, by default the config's.
        """
        self._window_groups = size
        estimator, progress = self.config.needed_estimator, self.progress
        with self.limits.holding("add"):
            progress.buffer.add(g for g in groups if is_useful(estimator, g.group.rewards))
            progress.window, progress.due = window, self.config.trainer_steps_per_window

    def take_due_steps(self) -> None:
        """Step, and save at intervals, until none is due. Raises `Stop` at a limit."""
        while self.progress.due:
            self.take_step(self._step)
        self.limits.check(self.progress.steps)

    def take_step(self, step: Callable[[], bool]) -> None:
        """Unless a limit is reached, run a step that ends in `learn`. Then save, if that is due."""
        self.limits.check(self.progress.steps)
        started = time.monotonic()
        with self.limits.holding("step"):
            applied = step()
        self.stepping_seconds += time.monotonic() - started
        every = self.config.trainer_save_steps
        if applied and every and self.progress.steps % every == 0:
            try:
                self.save()
            except (OutageError, OSError) as error:
                log.error("the trainer's state is not saved this time: %s", error)

    def save(self) -> Path:
        """Save all that `resume` needs, and return its folder."""
        with self.limits.holding("save"):
            self._found = None
            saved = state.save(self._saves, self.progress, self._write_save, self._whole_save)
            self._whole_save = saved
            return saved

    def stop(self, why: Stop) -> None:
        """Make the last save, and report the stop. If a rank has failed, raise that instead."""
        if self.workers.failure:
            raise RankError(self.workers.failure)
        folder = str(self.save()) if self.config.trainer_save_steps else None
        self.events.emit("stopped", step=self.progress.steps, saved=folder, why=str(why))

    def write_model(self, side_files: Mapping[str, bytes], folder: Path) -> None:
        """Fill a model's folder with these files and the weights of `synced_step`."""
        for name, content in side_files.items():
            (folder / name).write_bytes(content)
        with self.limits.holding("write"):
            self.learner.save_weights(folder / WEIGHTS_FILE)

    def weights(self) -> dict[str, Tensor]:
        """Return the tensors that `write_model` would write, on the host."""
        with self.limits.holding("write"):
            return self.learner.weights()

    def write_adapter(self, folder: Path, base_name: str) -> None:
        """Under LoRA, write the adapter of `synced_step` as a PEFT folder."""
        with self.limits.holding("write"):
            self.learner.save_adapter(folder, base_name)

    def _write_save(self, folder: Path) -> None:
        self.learner.save(folder)
        lora.mark_save(folder, self._lora_identity)

    def _step(self) -> bool:
        config, progress = self.config, self.progress
        size = self._window_groups or config.groups_per_window
        batch = progress.buffer.take(
            -(-size // config.trainer_steps_per_window),
            progress.steps,
            config.max_staleness,
            config.trainer_max_uses,
        )
        progress.due = progress.due - 1 if batch else 0
        if not batch:
            return False
        advantages = estimate(config.adv_estimator, batch, progress.baselines)
        return self.learn(
            batch,
            advantages,
            groups=len(batch),
            reward=fmean(reward for entry in batch for reward in entry.group.rewards),
            staleness=fmean(progress.steps - entry.step for entry in batch),
        )

    def learn(
        self, batch: Sequence[BufferedGroup], advantages: Advantages, **described: float
    ) -> bool:
        """Step on a batch, and emit the event, with `described`. Returns whether it was applied."""
        config, progress = self.config, self.progress
        result = self.learner.step(batch, advantages, progress.steps, progress.kl_coef)
        if not result.applied:
            log.error("the gradient is not finite: the step is discarded")
            self.events.emit("discarded", window=progress.window, step=progress.steps + 1)
            return False
        progress.steps += 1
        self.events.emit(
            "trained",
            window=progress.window,
            step=progress.steps,
            **described,
            kl_coef=progress.kl_coef,
            **result.metrics,
        )
        if (target := config.trainer_kl_target) is not None:
            progress.kl_coef = adapted_kl_coef(progress.kl_coef, result.metrics["kl"], target)
        return True
