"""One rank's share of learning. Every rank gets the same calls, in the same order."""

import math
import re
import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor

from grail.model.device import Placement
from grail.protocol.errors import ConfigError, OutageError
from grail.trainer.group import TrainingGroup
from grail.trainer.learning.optimizer import AdamW, learning_rate
from grail.trainer.learning.outer import Outer
from grail.trainer.learning.packing import MicroBatch, deal, pack
from grail.trainer.learning.replica import Replica
from grail.trainer.learning.shards import Shards
from grail.trainer.learning.team import Team
from grail.trainer.learning.utilization import peak_flops
from grail.trainer.method import Method
from grail.trainer.objective import LOSSES, kl_to_reference, ratios

_MEANS = ("entropy", "kl", "clipped_share", "mismatch", "mean_ratio")


@dataclass(frozen=True)
class Step:
    applied: bool  # a step with a non-finite gradient is discarded
    metrics: dict[str, float]


class Learner:
    def __init__(
        self, team: Team, placement: Placement, method: Method, folder: Path, reference: Path | None
    ) -> None:
        self._team, self._method, self._device = team, method, placement.device
        self._is_sharded = method.strategy == "fsdp2" and team.size > 1

        def load(folder: Path, learns: bool) -> Replica | Shards:
            if self._is_sharded:
                return Shards(folder, placement, method, learns, team)
            return Replica(folder, placement, method, learns)

        self.weights = load(folder, learns=True)
        self._reference = load(reference, learns=False) if reference else None
        if self._reference and len(self._reference.model.head) != len(self.weights.model.head):
            raise ConfigError(
                "the reference model has another vocabulary: change GRAIL_REF_MODEL_ID"
            )
        self.optimizer = AdamW(self.weights.masters)
        self.outer = Outer(self.weights.masters, method, team) if method.is_diloco else None
        self._parameters = sum(master.numel() for master in self.weights.masters.values())
        self._peak_flops = peak_flops(placement)

    def step(
        self,
        groups: Sequence[TrainingGroup],
        advantages: Sequence[Sequence[float]],
        step: int,
        kl_coef: float,
    ) -> Step:
        """`step` counts the steps before this one."""
        started, method, team = time.monotonic(), self._method, self._team
        metrics, has_data = self.accumulate(groups, advantages, kl_coef)
        gradients = self.optimizer.gradients().values()
        square = float(sum(torch.linalg.vector_norm(g).double() ** 2 for g in gradients))
        # Shards each hold a part of one gradient, and replicas each a whole one.
        copies, [squares] = 1 if self._is_sharded else team.size, team.totals(square)
        metrics["gradient_norm"] = math.sqrt(squares / copies)
        if not math.isfinite(squares):
            return Step(False, metrics)

        norm = math.sqrt(square) if self.outer else metrics["gradient_norm"]
        metrics["lr"], changed = learning_rate(method, step), 0
        if has_data:
            changed = self.optimizer.step(
                metrics["lr"], min(1, method.max_gradient_norm / (norm + 1e-6))
            )
        metrics["changed_share"] = team.totals(changed)[0] / copies / self._parameters
        if self.outer and method.agreed_step(step + 1) == step + 1:
            metrics["sync_bytes"] = self.outer.step()
        self.weights.refresh()

        seconds, fed = time.monotonic() - started, metrics.pop("fed")
        metrics["seconds"] = seconds
        metrics["tokens_per_second"] = metrics["tokens"] / seconds
        metrics["mfu"] = 6 * self._parameters * fed / seconds / (team.size * self._peak_flops)
        return Step(True, metrics)

    def accumulate(
        self, groups: Sequence[TrainingGroup], advantages: Sequence[Sequence[float]], kl_coef: float
    ) -> tuple[dict[str, float], bool]:
        """Leave the step's gradient on the masters. Says too whether any data is in it."""
        method, team = self._method, self._team
        for gradient in self.optimizer.gradients().values():
            gradient.zero_()
        rows, passes = self._own_rows(groups, advantages)
        sums = torch.zeros(1 + len(_MEANS), dtype=torch.float64, device=self._device)
        for row in rows:
            sums += self._backward(row, kl_coef)
        if self._is_sharded:  # every pass is a collective
            for _ in range(passes - len(rows)):
                self._backward(MicroBatch.filler(), kl_coef)
        elif not self.outer:
            for gradient in self.optimizer.gradients().values():
                team.add_up(gradient)

        own = (sum(len(row.targets) for row in rows), sum(row.size for row in rows))
        tokens, fed, loss, *totals = team.totals(*own, *sums.tolist())
        means = {name: total / max(1, tokens) for name, total in zip(_MEANS, totals, strict=True)}
        loss /= team.size if method.is_diloco else 1
        return {"tokens": tokens, "fed": fed, "loss": loss, **means}, bool(
            rows if self.outer else tokens
        )

    def save_weights(self, path: Path) -> None:
        """Those that all ranks agree on, in bf16. Tied weights are listed, and so saved, once."""
        tensors = {}
        for name, master in (self.outer.agreed if self.outer else self.weights.masters).items():
            if isinstance(master, DTensor):
                master = master.detach().to(self._device, torch.bfloat16).full_tensor()  # type: ignore[attr-defined]
            if self._team.rank == 0:
                tensors[name] = master.to("cpu", torch.bfloat16)
        if self._team.rank == 0:
            try:
                save_file(tensors, path, metadata={"format": "pt"})
            except (SafetensorError, OSError) as error:
                raise OutageError(f"cannot write {path}: {error}") from error

    def save(self, folder: Path) -> None:
        try:
            with warnings.catch_warnings(action="ignore"):  # of running without a process group
                state_dict_saver.save(
                    self.state(), checkpoint_id=folder, no_dist=self._team.size == 1
                )
        except CheckpointException as error:
            raise OutageError(f"cannot write {folder}: {_first_cause(error)}") from None

    def load(self, folder: Path, with_weights: bool = True) -> None:
        state = self.state()
        if not with_weights:
            state = {
                n: t for n, t in state.items() if not re.match(r"(rank\d+\.)?(weights|agreed)\.", n)
            }
        try:
            with warnings.catch_warnings(action="ignore"):
                state_dict_loader.load(state, checkpoint_id=folder, no_dist=self._team.size == 1)
        except CheckpointException as error:
            raise ConfigError(
                f"cannot resume from {folder}: {_first_cause(error)}. Move it away to go without"
            ) from None
        torch.set_rng_state(state["rng"])
        self.weights.refresh()

    def state(self) -> dict[str, Tensor]:
        """The live tensors. Those with equal names on several ranks are stored once."""
        state = self.optimizer.state()
        if self.outer:
            own = (state | self.outer.own_state()).items()
            state = {f"rank{self._team.rank}.{n}": t for n, t in own} | self.outer.shared_state()
        return state | {"rng": torch.get_rng_state()}

    def _own_rows(
        self, groups: Sequence[TrainingGroup], advantages: Sequence[Sequence[float]]
    ) -> tuple[list[MicroBatch], int]:
        """This rank's micro-batches, and the most that any rank has."""
        method, budget = self._method, self._method.micro_batch_tokens
        shares = deal(groups, advantages, budget, self._team.size)
        lengths = [[n for piece in share for n in piece.lengths] for share in shares]
        max_tokens = max((group.max_tokens for group in groups), default=1)
        rows = []
        for rank, share in enumerate(shares):
            # Under DiLoCo a rank's share is a whole step of its own.
            others = [] if self.outer else lengths[:rank] + lengths[rank + 1 :]
            step = [n for part in (lengths[rank], *others) for n in part]
            rows.append(pack(share, LOSSES[method.objective].weights(step, max_tokens), budget))
        return rows[self._team.rank], max(map(len, rows))

    def _backward(self, row: MicroBatch, kl_coef: float) -> Tensor:
        """Returns the loss, and the sums of `_MEANS`."""
        method = self._method
        if method.compiles:
            row.pad(method.micro_batch_tokens)
        sampled, advantages, weights, sequences = (
            torch.tensor(values, device=self._device)
            for values in (row.sampled, row.advantages, row.weights, row.sequences)
        )
        logprobs, entropy = self.weights.scorer(row)
        losses, clipped = LOSSES[method.objective].per_token(
            logprobs, sampled, advantages, sequences
        )
        kl = torch.zeros_like(logprobs)
        if self._reference:
            with torch.no_grad():
                reference, _ = self._reference.scorer(row)
            kl = kl_to_reference(logprobs, reference)
            losses = losses + kl_coef * kl
        if method.entropy_coef:
            losses = losses - method.entropy_coef * entropy
        loss = (weights * losses).sum()
        (loss * (self._team.size if self._is_sharded else 1)).backward()  # FSDP takes the mean
        gap = logprobs - sampled
        parts = (loss, entropy, kl, clipped, gap.abs(), ratios(gap))
        return torch.stack([part.detach().sum(dtype=torch.float64) for part in parts])


def _first_cause(error: CheckpointException) -> str:
    return repr(next(iter(error.failures.values()))[0])[:300]
