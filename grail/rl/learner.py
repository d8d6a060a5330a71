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
from torch.distributed.tensor import DTensor

from grail.model.adapter import Adapter
from grail.model.device import gemm_rate
from grail.protocol.errors import ConfigError, OutageError
from grail.rl.buffer import BufferedGroup
from grail.rl.config import TrainConfig
from grail.rl.distributed import WorkerGroup
from grail.rl.lora import write_tensors
from grail.rl.losses import distillation, kl_to_reference, loss_of, ratios
from grail.rl.models import DDPModel, FSDPModel, ParallelModel
from grail.rl.optimizer import InnerOptimizer, OuterOptimizer, learning_rate
from grail.rl.packing import MicroBatch, balance, pack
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
        self._is_sharded = config.strategy == "fsdp2" and self._world.size > 1
        with workers.together(Learner.__name__, (config, folder, reference, teacher, adapter), {}):
            self.model = self._load_model(folder, learns=True)
            if lora := self.model.lora:
                lora.initialize(self.model.masters, adapter)
                self.model.refresh()
            self._reference = None
            if reference:
                is_base = lora and reference == folder
                self._reference = self.model if is_base else self._load_model(reference, False)
            self._teacher = self._load_model(teacher, learns=False) if teacher else None
            vocabulary, masters = len(self.model.language_model.head), self.model.masters
            if self._reference and len(self._reference.language_model.head) != vocabulary:
                raise ConfigError(
                    "the reference model has another vocabulary: change GRAIL_REF_MODEL_ID"
                )
            self.optimizer = InnerOptimizer(masters)
            self.outer = None
            if config.is_diloco:
                self.outer = OuterOptimizer(masters, config, self._world, self._device)
            self._parameters = sum(master.numel() for master in masters.values())
            # For a token. Frozen weights have no gradient of their own to compute.
            self._flops = 4 * sum(p.numel() for p in self.model.parameters()) + 2 * self._parameters
            self._peak_flops = gemm_rate(workers.device)

    @_on_all_ranks
    def step(
        self, groups: Sequence[BufferedGroup], advantages: Advantages, step: int, kl_coef: float
    ) -> StepResult:
        """Take an optimizer step on these groups. `step` counts the steps before this one."""
        started, config, world = time.monotonic(), self._config, self._world
        if any(entry.step != step and not entry.is_scored for entry in groups):
            raise ValueError("a group that other weights drew must be scored")
        metrics, has_data = self.accumulate(groups, advantages, kl_coef)
        gradients = self.optimizer.gradients().values()
        square = float(sum(torch.linalg.vector_norm(g).double() ** 2 for g in gradients))
        # Shards each hold a part of one gradient, and replicas each a whole one.
        copies, [squares] = 1 if self._is_sharded else world.size, world.totals(square)
        metrics["gradient_norm"] = math.sqrt(squares / copies)
        if not math.isfinite(squares):
            return StepResult(False, metrics)

        norm = math.sqrt(square) if self.outer else metrics["gradient_norm"]
        metrics["lr"], changed = learning_rate(config, step), 0
        if has_data:
            scale = min(1, config.trainer_max_grad_norm / (norm + 1e-6))
            changed = self.optimizer.step(metrics["lr"], scale)
        metrics["changed_share"] = world.totals(changed)[0] / copies / self._parameters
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
        world = self._world
        for gradient in self.optimizer.gradients().values():
            gradient.zero_()
        own, fillers = self._micro_batches(groups, advantages)
        sums = torch.zeros(1 + len(_MEANS), dtype=torch.float64, device=self._device)
        for micro_batch in own:
            sums += self._backward(micro_batch, kl_coef)
        for filler in fillers:
            self._backward(filler, kl_coef)
        if world.size > 1 and not (self._is_sharded or self.outer):
            for gradient in self.optimizer.gradients().values():
                # An offloaded one too goes over the GPUs' links, which are faster than the hosts'.
                gradient.copy_(world.all_reduce(gradient.to(self._device)))

        sizes = (sum(len(m.batch.targets) for m in own), sum(len(m.batch) for m in own))
        tokens, fed, loss, *totals = world.totals(*sizes, *sums.tolist())
        means = {name: total / max(1, tokens) for name, total in zip(_MEANS, totals, strict=True)}
        if not self._teacher:
            del means["teacher_kl"]
        loss /= world.size if self.outer else 1
        has_data = bool(own if self.outer else tokens)
        return {"tokens": tokens, "fed": fed, "loss": loss, **means}, has_data

    @_on_all_ranks
    def save_weights(self, path: Path) -> None:
        """Write the weights that all ranks share to a safetensors file, in bf16."""
        tensors = self._gather_weights()
        if self._world.rank == 0:
            write_tensors(tensors, path)

    @_on_all_ranks
    def save_adapter(self, folder: Path, base_name: str) -> None:
        """Under LoRA, write the adapter that all ranks share as a PEFT folder, in fp32."""
        if lora := self.model.lora:
            factors = lora.gathered(self._shared_masters, self._device)
            if self._world.rank == 0:
                lora.write(factors, folder, base_name)

    @property
    def _shared_masters(self) -> dict[str, Tensor]:
        return self.outer.global_parameters if self.outer else self.model.masters

    def _gather_weights(self) -> dict[str, Tensor]:
        """Bring the weights that all ranks share to rank 0's host, in bf16."""
        if lora := self.model.lora:
            factors = lora.gathered(self._shared_masters, self._device)
            return lora.merged(factors, self._device) if self._world.rank == 0 else {}
        tensors = {}
        for name, master in self._shared_masters.items():
            if isinstance(master, DTensor):
                master = master.detach().to(self._device, torch.bfloat16).full_tensor()  # type: ignore[attr-defined]
            if self._world.rank == 0:
                tensors[name] = master.to("cpu", torch.bfloat16)
        return tensors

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
            state = {f"rank{self._world.rank}.{n}": t for n, t in own} | self.outer.shared_state()
        return state | {"rng": torch.get_rng_state()}

    def _load_model(self, folder: Path, learns: bool) -> ParallelModel:
        if self._is_sharded:
            return FSDPModel(folder, self.workers.device, self._config, learns, self._world)
        return DDPModel(folder, self.workers.device, self._config, learns)

    def _micro_batches(
        self, groups: Sequence[BufferedGroup], advantages: Advantages
    ) -> tuple[list[MicroBatch], list[MicroBatch]]:
        """Return this rank's micro-batches, and the fillers that give it as many as any other."""
        budget = self._config.trainer_micro_batch_tokens
        shares, rank = balance(groups, advantages, budget, self._world.size), self._world.rank
        lengths = [[e.sampled_tokens for chunk in s for e in chunk.episodes] for s in shares]
        # Under DiLoCo a rank's share is a whole step of its own.
        others = [] if self.outer else lengths[:rank] + lengths[rank + 1 :]
        weights = loss_of(self._config.trainer_objective).weights(
            [length for part in (lengths[rank], *others) for length in part],
            max((entry.max_tokens for entry in groups), default=1),
        )
        own = pack(shares[rank], weights, budget)
        fillers = []
        if self._is_sharded:  # every pass is a collective
            passes = int(torch.cat(self._world.all_gather(torch.tensor([len(own)]))).max())
            fillers = [MicroBatch.filler()] * (passes - len(own))
        if self._config.trainer_compile:
            own, fillers = ([m.padded(budget) for m in part] for part in (own, fillers))
        return own, fillers

    def _backward(self, micro_batch: MicroBatch, kl_coef: float) -> Tensor:
        """Add a micro-batch's gradient. Returns its loss, and the sums of `_MEANS`."""
        config, batch = self._config, micro_batch.batch
        scored = micro_batch.sampling_logprobs
        sampled = None if scored is None else torch.from_numpy(scored).to(self._device)
        advantages, weights, episodes = (
            torch.from_numpy(values).to(self._device)
            for values in (micro_batch.advantages, micro_batch.weights, micro_batch.episodes)
        )
        logprobs, entropy = self.model(batch, micro_batch.temperatures)
        if sampled is None:
            sampled = logprobs.detach()
        losses, clipped = loss_of(config.trainer_objective).per_token(
            logprobs, sampled, advantages, episodes
        )
        kl = teacher_kl = torch.zeros_like(logprobs)
        if self._reference:
            kl = kl_to_reference(logprobs, self._reference.frozen(batch, micro_batch.temperatures))
            losses = losses + kl_coef * kl
        if self._teacher:
            teacher = self._teacher.frozen(batch, micro_batch.temperatures)
            taught, teacher_kl = distillation(logprobs, sampled, teacher)
            losses = losses + config.teacher_coef * taught
        if config.trainer_entropy_coef:
            losses = losses - config.trainer_entropy_coef * entropy
        loss = (weights * losses).sum()
        (loss * (self._world.size if self._is_sharded else 1)).backward()  # FSDP takes the mean
        gap = logprobs - sampled
        parts = (loss, entropy, kl, clipped, gap.abs(), ratios(gap), teacher_kl)
        return torch.stack([part.detach().sum(dtype=torch.float64) for part in parts])


def _first_cause(error: CheckpointException) -> str:
    return repr(next(iter(error.failures.values()))[0])[:300]
