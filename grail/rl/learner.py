"""One rank's share of learning: gradients, optimizer steps, and the tensors of a save."""

import math
import re
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException

from grail.model.adapter import Adapter
from grail.model.device import gemm_rate
from grail.model.head import runs_of
from grail.protocol.errors import ConfigError, OutageError
from grail.rl.buffer import BufferedGroup
from grail.rl.config import TrainConfig
from grail.rl.distributed import WorkerGroup, local
from grail.rl.lora import write_tensors
from grail.rl.losses import distillation, kl_to_reference, loss_of, ratios
from grail.rl.mesh import Mesh
from grail.rl.mesh_shape import MeshShape
from grail.rl.models import DDPModel, FSDPModel, ParallelModel
from grail.rl.optimizer import InnerOptimizer, OuterOptimizer, learning_rate
from grail.rl.packing import MicroBatch, deal, pack
from grail.rl.pipeline import RUN_PER_STAGE
from grail.rl.shards import gather_on_host
from grail.rl.state import DamagedSaveError

Advantages = Sequence[Sequence[float]]  # by group and episode

_MEANS = ("entropy", "kl", "clipped_share", "mismatch", "mean_ratio", "teacher_kl")

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class StepResult:
    """What an optimizer step did."""

    applied: bool  # a step with a non-finite gradient is discarded
    metrics: dict[str, float]


def _on_all_ranks(
    method: Callable[Concatenate["Learner", _Arguments], _Result],
) -> Callable[Concatenate["Learner", _Arguments], _Result]:
    """Make a call on rank 0 run on the other ranks' learners too."""

    @wraps(method)
    def call(self: "Learner", /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        with self.workers.together(method.__name__, args, kwargs):
            return method(self, *args, **kwargs)

    return call


class Learner:
    """A model and its optimizers. Made on rank 0, it is made on the other ranks too."""

    def __init__(
        self,
        workers: WorkerGroup,
        config: TrainConfig,
        folder: Path,
        reference: Path | None = None,
        teacher: Path | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        """Under LoRA `folder` is the base, and `adapter` what to go on from, if anything."""
        config = TrainConfig.of(config)  # no secret goes to another rank
        config.check()
        self.workers, self._config = workers, config
        self._world, self._device = workers.world, workers.device.torch_device
        shape = MeshShape.of(config, self._world.size)
        for model in filter(None, (folder, reference, teacher)):
            shape.require_fit(model)
        self._is_sharded = shape.replica_ranks > 1
        with workers.together(Learner.__name__, (config, folder, reference, teacher, adapter), {}):
            self.mesh = Mesh.of(workers, shape)
            self.model = self._load_model(folder, learns=True)
            if lora := self.model.lora:
                lora.initialize(self.model.masters, adapter)
                self.model.refresh()
            self._reference = None
            if reference:
                is_base = lora and reference == folder
                self._reference = self.model if is_base else self._load_model(reference, False)
            self._teacher = self._load_model(teacher, learns=False) if teacher else None
            vocabulary, masters = _vocabulary(self.model), self.model.masters
            if self._reference and _vocabulary(self._reference) != vocabulary:
                raise ConfigError(
                    "the reference model has another vocabulary: change GRAIL_REF_MODEL_ID"
                )
            self.optimizer = InnerOptimizer(masters, self.model.frozen_tower)
            self.outer = None
            if config.is_diloco:
                self.outer = OuterOptimizer(masters, config, self.mesh.replicas, self._device)
            self._parameters = self._count(masters)
            # For a token. Frozen weights have no gradient of their own to compute.
            every = dict(self.model.module.named_parameters())
            self._flops = 4 * self._count(every) + 2 * self._parameters
            self._flops -= (4 if self.model.lora else 6) * self.model.idle_parameters
            self._peak_flops = gemm_rate(workers.device)

    def step(
        self, groups: Sequence[BufferedGroup], advantages: Advantages, step: int, kl_coef: float
    ) -> StepResult:
        """Take an optimizer step on these groups. `step` counts the steps before this one."""
        if any(entry.step != step and not entry.is_scored for entry in groups):
            raise ValueError("a group that other weights drew must be scored")
        # The other ranks are sent no groups, and later their own shares of them.
        with self.workers.together(Learner.step.__name__, ((), (), step, kl_coef), {}):
            return self._step(groups, advantages, step, kl_coef)

    def _step(
        self, groups: Sequence[BufferedGroup], advantages: Advantages, step: int, kl_coef: float
    ) -> StepResult:
        started, config, world, mesh = time.monotonic(), self._config, self._world, self.mesh
        metrics, has_data = self.accumulate(groups, advantages, kl_coef)
        gradients = (g for n, g in self.optimizer.gradients().items() if n not in self.model.copies)
        square = float(sum(torch.linalg.vector_norm(g).double() ** 2 for g in gradients))
        squares = [sum(replica) for replica in mesh.by_replica(square)]
        metrics["gradient_norm"] = math.sqrt(sum(squares) / len(squares))
        if not math.isfinite(sum(squares)):
            return StepResult(False, metrics)

        norm = math.sqrt(squares[mesh.replica]) if self.outer else metrics["gradient_norm"]
        metrics["lr"], changed = learning_rate(config, step), 0
        if has_data:
            scale = min(1, config.trainer_max_grad_norm / (norm + 1e-6))
            changed = self.optimizer.step(metrics["lr"], scale, self.model.copies)
        metrics["changed_share"] = world.totals(changed)[0] / len(squares) / self._parameters
        if self.outer and (step + 1) % config.sync_interval == 0:
            metrics["sync_bytes"] = self.outer.step()
        self.model.refresh()

        seconds, fed = time.monotonic() - started, metrics.pop("fed")
        metrics["seconds"] = seconds
        metrics["tokens_per_second"] = metrics["tokens"] / seconds
        metrics["mfu"] = self._flops * fed / seconds / (world.size * self._peak_flops)
        return StepResult(True, metrics)

    def accumulate(
        self, groups: Sequence[BufferedGroup], advantages: Advantages, kl_coef: float
    ) -> tuple[dict[str, float], bool]:
        """Leave the step's gradient on the masters. Returns metrics, and whether it has data."""
        mesh = self.mesh
        for gradient in self.optimizer.gradients().values():
            gradient.zero_()
        own, fillers = self._micro_batches(groups, advantages)
        every, results, load = own + fillers, [], self.model.expert_load
        load.counts.zero_()
        for run in runs_of(1 if mesh.pp.size == 1 else RUN_PER_STAGE * mesh.pp.size, len(every)):
            results += self._backward(every[run], kl_coef)
        self.model.finish_gradients()
        if mesh.replicas.size > 1 and not self.outer:
            for gradient in self.optimizer.gradients().values():
                # An offloaded one too goes over the GPUs' links, which are faster than the hosts'.
                gradient.copy_(mesh.replicas.all_reduce(gradient.to(self._device)))

        counted = own if mesh.reports else []
        sums = torch.zeros(1 + len(_MEANS), dtype=torch.float64, device=self._device)
        sums = sum(results[: len(counted)], sums)
        sizes = (sum(len(m.batch.targets) for m in counted), sum(len(m.batch) for m in counted))
        tokens, fed, loss, *totals = self._world.totals(*sizes, *sums.tolist())
        means = {name: total / max(1, tokens) for name, total in zip(_MEANS, totals, strict=True)}
        if not self._teacher:
            del means["teacher_kl"]
        if len(load.counts):
            means |= load.metrics(self._world.all_reduce(load.counts.clone()))
        loss /= mesh.replicas.size if self.outer else 1
        has_data = any(mesh.by_replica(len(own))[mesh.replica]) if self.outer else bool(tokens)
        return {"tokens": tokens, "fed": fed, "loss": loss, **means}, has_data

    @_on_all_ranks
    def save_weights(self, path: Path) -> None:
        """Write the weights that all ranks share to a safetensors file, in bf16."""
        tensors = self._stored_weights()
        if self._world.rank == 0:
            write_tensors(tensors, path)

    @_on_all_ranks
    def weights(self) -> dict[str, Tensor]:
        """Return on rank 0 the tensors that `save_weights` would write. No step changes them."""
        return self._stored_weights()

    @_on_all_ranks
    def save_adapter(self, folder: Path, base_name: str) -> None:
        """Under LoRA, write the adapter that all ranks share as a PEFT folder, in fp32."""
        if self.model.lora and (factors := self._gather(torch.float32)):
            self.model.lora.write(factors, folder, base_name)

    def _stored_weights(self) -> dict[str, Tensor]:
        if self.model.lora:
            factors = self._gather(torch.float32)
            return self.model.lora.merged(factors, self._device) if factors else {}
        masters, layout = self._gather(torch.bfloat16), self.model.layout
        return layout.stored(masters) if masters and layout else {}

    def _gather(self, dtype: torch.dtype) -> dict[str, Tensor]:
        """Bring the masters that all ranks share to rank 0's host, under their stored names."""
        masters = self.outer.global_parameters if self.outer else self.model.masters
        tensors = gather_on_host(masters, self.mesh, self._device, dtype)
        return self.model.lora.as_stored(tensors) if self.model.lora else tensors

    def _count(self, parameters: dict[str, Tensor]) -> float:
        """Count the entries of which these are this rank's part."""
        own = sum(local(p).numel() for n, p in parameters.items() if n not in self.model.copies)
        return sum(self.mesh.by_replica(own)[0])

    @_on_all_ranks
    def save(self, folder: Path) -> None:
        """Write `state` as a distributed checkpoint."""
        try:
            with warnings.catch_warnings(action="ignore"):  # of running without a process group
                state_dict_saver.save(
                    self.state(), checkpoint_id=folder, no_dist=self._world.size == 1
                )
        except CheckpointException as error:
            raise OutageError(f"cannot write {folder}: {_first_cause(error)}") from None

    @_on_all_ranks
    def load(self, folder: Path, with_weights: bool = True) -> None:
        """Read what `save` wrote, or all of it but the weights."""
        state = self.state()
        if not with_weights:
            state = {
                n: t for n, t in state.items() if not re.match(r"(rank\d+\.)?(weights|agreed)\.", n)
            }
        try:
            with warnings.catch_warnings(action="ignore"):
                state_dict_loader.load(state, checkpoint_id=folder, no_dist=self._world.size == 1)
        except CheckpointException as error:
            raise DamagedSaveError(
                f"cannot resume from {folder}: {_first_cause(error)}", "move it away to go without"
            ) from None
        torch.set_rng_state(state["rng"])
        self.model.refresh()

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors. Those with equal names on several ranks are stored once."""
        state = self.optimizer.state()
        if self.outer:
            own = (state | self.outer.own_state()).items()
            state = {f"rank{self.mesh.replica}.{n}": t for n, t in own} | self.outer.shared_state()
        return state | {"rng": torch.get_rng_state()}

    def _load_model(self, folder: Path, learns: bool) -> ParallelModel:
        if self._is_sharded:
            return FSDPModel(folder, self.workers.device, self._config, learns, self.mesh)
        return DDPModel(folder, self.workers.device, self._config, learns)

    def _micro_batches(
        self, groups: Sequence[BufferedGroup], advantages: Advantages
    ) -> tuple[list[MicroBatch], list[MicroBatch]]:
        """Return this rank's micro-batches, and the fillers that give it as many as any other."""
        mesh, budget = self.mesh, self._config.trainer_micro_batch_tokens
        shares = [] if self._world.rank else deal(groups, advantages, self._config, mesh.shape)
        share = mesh.scatter(shares)
        own, fillers = pack(share.chunks, share.weights, budget), []
        if self._is_sharded:  # every pass is a collective, and the first makes the gradients
            passes = int(max(1, *mesh.by_replica(len(own))[mesh.replica]))
            fillers = [MicroBatch.filler()] * (passes - len(own))
        if self._config.trainer_compile:
            own, fillers = ([m.padded(budget) for m in part] for part in (own, fillers))
        return own, fillers

    def _backward(self, run: Sequence[MicroBatch], kl_coef: float) -> list[Tensor]:
        """Add these micro-batches' gradient. Returns the sums of `_loss`, on the last stage."""
        frozen = [model.frozen(run) if model else [] for model in (self._reference, self._teacher)]
        results = []

        def loss(number: int, logprobs: Tensor, entropy: Tensor) -> Tensor:
            reference, teacher = (each[number] if each else None for each in frozen)
            own, sums = self._loss(run[number], logprobs, entropy, reference, teacher, kl_coef)
            results.append(sums)
            return own

        self.model.passes(run, loss)
        return results

    def _loss(
        self,
        micro_batch: MicroBatch,
        logprobs: Tensor,
        entropy: Tensor,
        reference: Tensor | None,
        teacher: Tensor | None,
        kl_coef: float,
    ) -> tuple[Tensor, Tensor]:
        """Return a micro-batch's loss, and for the metrics that and the sums of `_MEANS`."""
        config = self._config
        scored = micro_batch.sampling_logprobs
        sampled = None if scored is None else torch.from_numpy(scored).to(self._device)
        advantages, weights, episodes = (
            torch.from_numpy(values).to(self._device)
            for values in (micro_batch.advantages, micro_batch.weights, micro_batch.episodes)
        )
        if sampled is None:
            sampled = logprobs.detach()
        losses, clipped = loss_of(config.trainer_objective).per_token(
            logprobs, sampled, advantages, episodes
        )
        kl = teacher_kl = torch.zeros_like(logprobs)
        if reference is not None:
            kl = kl_to_reference(logprobs, reference)
            losses = losses + kl_coef * kl
        if teacher is not None:
            taught, teacher_kl = distillation(logprobs, sampled, teacher)
            losses = losses + config.teacher_coef * taught
        if config.trainer_entropy_coef:
            losses = losses - config.trainer_entropy_coef * entropy
        loss = (weights * losses).sum()
        gap = logprobs - sampled
        parts = (loss, entropy, kl, clipped, gap.abs(), ratios(gap), teacher_kl)
        return loss, torch.stack([part.detach().sum(dtype=torch.float64) for part in parts])


def _vocabulary(model: ParallelModel) -> int:
    return int(model.module.config.get_text_config().vocab_size)


def _first_cause(error: CheckpointException) -> str:
    return repr(next(iter(error.failures.values()))[0])[:300]
