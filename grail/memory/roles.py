"""Each role's need of memory, and the settings that could lower it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from grail.config import Config
from grail.memory.passes import generating, learning, scoring, weights
from grail.memory.plan import Candidates, Need, Plan
from grail.memory.sizes import Shape, Work
from grail.model.device import DeviceConfig, FreeMemory, every_device
from grail.model.scoring import pass_tokens
from grail.protocol.policy import Policy
from grail.rl.config import TrainConfig
from grail.rl.distributed import WorkerGroup
from grail.rl.mesh_shape import MeshShape, least_ranks
from grail.rl.trainer import Trainer

_LEAST_MICRO_BATCH = 256

_Config = TypeVar("_Config", bound=Config)


def scorer_need(role: str, shape: Shape, device: DeviceConfig, work: Work | None = None) -> Need:
    """Return the need of a validator's or a prover's process. By default, for one full pass."""
    work = work or Work(1, 1, pass_tokens(device.torch_device) - 1)

    def plan_with(changes: dict[str, object]) -> Plan:
        own = _changed(device, changes)
        return weights(shape, own) | scoring(shape, own, work)

    gpus = len(every_device("cuda")) if device.device != "cpu" else 0
    spreads = [n for n in range(device.gpus_per_model + 1, gpus + 1) if gpus % n == 0]
    may_spread = "validator" in role  # a miner's layout gives each prover one GPU
    return Need(role, plan_with, {**_precisions(device), "gpus_per_model": spreads * may_spread})


def engine_need(
    shape: Shape, device: DeviceConfig, work: Work, groups: int, proves: bool = False
) -> Need:
    """Return the embedded engine's need, with a prover's if that `proves` on the same GPU."""
    prover = weights(shape, device, "prover's weights") | scoring(shape, device, work)

    def plan_with(changes: dict[str, object], cached: Work = work) -> Plan:
        running = _number(changes, "miner_batch_groups", groups)
        engine = weights(shape, device) | generating(shape, device, cached, running)
        return engine + prover if proves else engine

    return Need(
        "the torch engine",
        plan_with,
        {"miner_batch_groups": range(groups - 1, 0, -1)},
        "use a larger device, or a server such as --engine sglang",
        plan_with({}, work.begun),
    )


@dataclass(frozen=True)
class Training:
    """What rank 0 of a trainer holds and does. No other rank needs more."""

    shape: Shape
    device: DeviceConfig
    config: TrainConfig
    work: Work
    ranks: int = 1
    hosts: int = 1
    reference: Shape | None = None
    evaluated_samples: int = 0  # of one problem
    is_offline: bool = False
    rescores: bool = True  # offline, whether what was drawn is scored
    engine_groups: int = 0  # offline, those of an embedded engine on this device
    teacher: Shape | None = None
    overlaps: bool = False  # offline, whether that engine runs during the steps

    @classmethod
    def of(
        cls,
        trainer: Trainer,
        policy: Policy,
        source: Path,
        reference: Path | None,
        evaluated_samples: int,
        teacher: Path | None = None,
    ) -> "Training":
        """Describe a trainer on the network that is about to start on these models."""
        mesh = MeshShape.of(trainer.config, trainer.workers.world.size)
        for folder in filter(None, (source, reference, teacher)):
            mesh.require_fit(folder)
        if trainer.config.lora_rank and reference == source:
            reference = None  # the base serves
        return cls(
            Shape.of_folder(source),
            trainer.device,
            trainer.config,
            Work.of(policy),
            reference=Shape.of_folder(reference) if reference else None,
            evaluated_samples=evaluated_samples,
            teacher=Shape.of_folder(teacher) if teacher else None,
        )

    def offline(
        self, engine_groups: int, rescores: bool = True, overlaps: bool = False
    ) -> "Training":
        """Return this trainer offline, beside an embedded engine of that many groups, if any."""
        return replace(
            self, is_offline=True, rescores=rescores, engine_groups=engine_groups, overlaps=overlaps
        )

    @property
    def need(self) -> Need:
        degrees = MeshShape.of(self.config, self.ranks).describe()
        layout = (self.config.strategy, degrees, f"{self.ranks} rank{'s' * (self.ranks > 1)}")
        return Need(
            f"the trainer ({', '.join(filter(None, layout))})",
            lambda changes: self._changed(changes).plan(),
            self._candidates(),
            "use more or larger GPUs under fsdp2, a host with more memory, or a smaller model",
            self.plan(cached=self.work.begun),
        )

    def plan(self, evaluated_groups: int = 1, cached: Work | None = None) -> Plan:
        """Plan the learner, and the published weights with which groups are scored."""
        shape, device, work = self.shape, self.device, self.work
        learner = learning(
            shape, device, work, self.config, self.ranks, self.reference, self.teacher
        )
        learner = replace(learner, processes=-(-self.ranks // self.hosts))
        sampler = scoring(shape, device, work)
        if self.overlaps or not self.engine_groups:  # or else the idle engine's weights score
            sampler = weights(shape, device, "verifier's weights") | sampler
        cached = cached or work
        evaluated = replace(cached, episodes=self.evaluated_samples)
        if not self.is_offline:  # a thread verifies or evaluates during the steps
            if self.evaluated_samples:
                sampler |= generating(shape, device, evaluated, evaluated_groups)
            return learner + sampler
        sampler = sampler if self.rescores else Plan()
        if self.engine_groups:
            running = min(self.engine_groups, self.config.groups_per_window)
            sampler |= weights(shape, device, "engine's weights")
            sampler |= generating(shape, device, cached, running)
            sampler |= generating(shape, device, evaluated, self.engine_groups)
        return learner + sampler if self.overlaps and self.engine_groups else learner | sampler

    def require(self, workers: WorkerGroup, passed: "Training | None" = None) -> "Training":
        """Raise `ConfigError` unless this fits every rank of a job. Returns it as laid out.

        What has `passed` in this process is not asked again: other ranks still hold its memory.
        """
        free, hosts = workers.free_memory()
        job = replace(self, ranks=workers.world.size, hosts=hosts)
        if job != passed:
            job.need.require(free, self.device.check_memory)
        return job

    def evaluation_groups(self, most: int) -> int:
        """Return how many groups an evaluation can run at once, and leave the steps their room."""
        return _most_that_fit(self.plan, most, FreeMemory.of(self.device))

    def _changed(self, changes: dict[str, object]) -> "Training":
        return replace(
            self,
            device=_changed(self.device, changes),
            config=_changed(self.config, changes),
            ranks=_number(changes, "dist_nproc", self.ranks),
            engine_groups=_number(changes, "miner_batch_groups", self.engine_groups),
        )

    def _candidates(self) -> Candidates:
        """Those that cost least time come first."""
        config, device = self.config, self.device.device
        on_host = self.ranks // self.hosts
        halves = (config.trainer_micro_batch_tokens >> n for n in range(1, 13))
        gpus = len(every_device("cuda")) if device != "cpu" and self.hosts == 1 else 0
        more = math.lcm(
            least_ranks(config) * (config.dist_diloco_groups or 1), self.device.gpus_per_model
        )
        return {
            "dist_nproc": range(self.ranks + more, gpus + 1, more),
            "dist_strategy": [] if config.dist_diloco_groups else ["fsdp2"],
            "dist_pulse_diloco": [False],
            **_precisions(self.device),
            "miner_batch_groups": range(self.engine_groups - 1, 0, -1),
            "trainer_micro_batch_tokens": [n for n in halves if n >= _LEAST_MICRO_BATCH],
            "trainer_activation_checkpointing": [True],
            "gpus_per_model": [on_host] if device != "cpu" and self.ranks >= gpus else [],
            "trainer_cpu_offload": [True],
        }


def require_scorer(role: str, device: DeviceConfig, folder: Path, policy: Policy | None) -> None:
    """Raise `ConfigError` unless this process can load a checkpoint and score with it."""
    work = Work.of(policy) if policy else None
    _require_scorer(role, Shape.of_folder(folder), DeviceConfig.of(device), work)


@cache  # once it has passed, another process's passing need must not stop a working node
def _require_scorer(role: str, shape: Shape, device: DeviceConfig, work: Work | None) -> None:
    free = min((FreeMemory.of(device.on(n)) for n in device.spread), key=lambda f: f.on_device)
    scorer_need(role, shape, device, work).require(free, device.check_memory)


def groups_that_fit(shape: Shape, device: DeviceConfig, work: Work, most: int) -> int:
    """Return how many groups an embedded engine can run on a device of its own, or raise."""
    free = FreeMemory.of(device)
    groups = _most_that_fit(lambda n: engine_need(shape, device, work, n).plan, most, free)
    engine_need(shape, device, work, groups).require(free, device.check_memory)
    return groups


def _most_that_fit(plan: Callable[[int], Plan], most: int, free: FreeMemory) -> int:
    return next((groups for groups in range(most, 1, -1) if plan(groups).fits(free)), 1)


def _precisions(device: DeviceConfig) -> Candidates:
    return {"dtype": ["bfloat16"]} if device.dtype == "float32" else {}


def _changed(config: _Config, changes: dict[str, object]) -> _Config:
    own = {name: value for name, value in changes.items() if name in type(config).model_fields}
    return config.model_copy(update=own)


def _number(changes: dict[str, object], name: str, default: int) -> int:
    return value if isinstance(value := changes.get(name), int) else default
