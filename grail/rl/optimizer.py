"""The inner optimizer, AdamW, with its schedule, and DiLoCo's outer optimizer."""

import ctypes
import math
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from grail.rl.config import TrainConfig
from grail.rl.distributed import World, local

DENSE_ABOVE_BYTES = 4 << 30  # gathered from all ranks
PIECE = 1 << 24  # entries that are worked on at once, where a whole tensor would cost gigabytes

_BETAS = (0.9, 0.95)
_WEIGHT_DECAY = 0.1
_COSINE_FLOOR = 0.1  # of the learning rate
_ENTRY_BYTES = 8 + 4  # an int64 index and an fp32 value


def learning_rate(config: TrainConfig, step: int) -> float:
    """Return the rate of the step that follows `step` others."""
    peak, warmup = config.trainer_lr, config.trainer_warmup_steps
    if step < warmup:
        return peak * (step + 1) / warmup
    if config.trainer_schedule == "constant":
        return peak
    progress = min(1, (step - warmup) / max(1, config.trainer_total_steps - warmup))
    return peak * (_COSINE_FLOOR + (1 - _COSINE_FLOOR) * (1 + math.cos(math.pi * progress)) / 2)


class InnerOptimizer:
    """torch's fused AdamW, on whatever part of the master weights this rank holds.

    Each tensor has an optimizer of its own, so that counting the weights that a step changes needs
    a bf16 copy of only one tensor at a time.
    """

    def __init__(self, masters: Mapping[str, Tensor], frozen: Container[str] = ()) -> None:
        """`frozen` masters are saved with the others, so a run may go on to train them."""
        self._masters, self._frozen = masters, frozen
        self._optimizers = {
            name: torch.optim.AdamW([master], betas=_BETAS, weight_decay=_WEIGHT_DECAY, fused=True)
            for name, master in masters.items()
        }
        self._steps = torch.zeros((), dtype=torch.float32)
        for name, master in masters.items():  # from the start, so that a load needs no first step
            self._optimizers[name].state[master].update(
                exp_avg=torch.zeros_like(master.detach()),
                exp_avg_sq=torch.zeros_like(master.detach()),
            )

    def state(self) -> dict[str, Tensor]:
        """Return the live tensors, under their names in a save."""
        state = {"steps": self._steps}
        for name, master in self._masters.items():
            own = self._optimizers[name].state[master]
            state[f"weights.{name}"] = master.detach()
            state[f"means.{name}"], state[f"squares.{name}"] = own["exp_avg"], own["exp_avg_sq"]
        return state

    def gradients(self) -> dict[str, Tensor]:
        """Return this rank's part of each gradient."""
        return {n: local(m.grad) for n, m in self._masters.items() if m.grad is not None}

    def step(self, lr: float, gradient_scale: float, uncounted: Container[str] = ()) -> int:
        """Take a step on the scaled gradient, and return how many weights changed in bf16."""
        changed = []
        for name, gradient in self.gradients().items():
            if not gradient.numel() or name in self._frozen:
                continue
            master, optimizer = self._masters[name], self._optimizers[name]
            before = local(master).bfloat16()
            gradient.mul_(gradient_scale)
            optimizer.param_groups[0]["lr"] = lr
            # A save has one count for all tensors.
            optimizer.state[master]["step"] = self._steps.to(gradient.device, copy=True)
            optimizer.step()
            if name in uncounted:
                continue
            pieces = (tensor.view(-1).split(PIECE) for tensor in (before, local(master)))
            changed += [a.ne(b.bfloat16()).count_nonzero() for a, b in zip(*pieces, strict=True)]
        self._steps += 1
        return int(sum(changed))


class OuterOptimizer:
    """DiLoCo's outer step (arXiv:2311.08105), and PULSE, which sends only what bf16 would show.

    `world` is the ranks that hold the same part of the model, one in each replica.
    Its state is on the host. A step brings one piece at a time to `device`, to compute and send.
    """

    def __init__(
        self, masters: Mapping[str, Tensor], config: TrainConfig, world: World, device: torch.device
    ) -> None:
        self._masters, self._config, self._world, self._device = masters, config, world, device
        self.global_parameters = {n: m.detach().to("cpu", copy=True) for n, m in masters.items()}
        agreed, is_pulse = self.global_parameters.items(), config.strategy == "pulse_diloco"
        self._momenta = {name: torch.zeros_like(tensor) for name, tensor in agreed}
        self.residuals = {name: torch.zeros_like(tensor) for name, tensor in agreed if is_pulse}
        self._sent = 0

    def shared_state(self) -> dict[str, Tensor]:
        """Return the live tensors that are equal on all ranks, under their names in a save."""
        return {f"agreed.{name}": tensor for name, tensor in self.global_parameters.items()} | {
            f"momenta.{name}": tensor for name, tensor in self._momenta.items()
        }

    def own_state(self) -> dict[str, Tensor]:
        """Return the live tensors that are this rank's alone."""
        return {f"residuals.{name}": tensor for name, tensor in self.residuals.items()}

    def step(self) -> int:
        """Take Nesterov's step on the ranks' mean pseudo-gradient, and return the bytes sent."""
        self._sent = 0
        lr, momentum = self._config.dist_diloco_outer_lr, self._config.dist_diloco_outer_momentum
        lengths = iter(self._gather_residuals() if self.residuals else ())
        for master, agreed, momenta, *residual in self._pieces(self._momenta, self.residuals):
            with self._staged(agreed) as parameter, self._staged(momenta) as velocity:
                if residual:
                    total = self._sum_gated(parameter, residual[0], next(lengths))
                else:
                    total = self._sum_dense(parameter - master.to(self._device))
                mean = total.div_(self._world.size)
                velocity.mul_(momentum).add_(mean)
                master.copy_(parameter.sub_(mean.add_(velocity, alpha=momentum), alpha=lr))
        _trim_heap()
        return self._sent

    def _pieces(self, *others: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, ...]]:
        """Yield like runs of the masters, the agreed weights, and any others that exist."""
        kinds = [self._masters, self.global_parameters, *filter(None, others)]
        for name in self._masters:
            flat = (local(kind[name]).view(-1) for kind in kinds)
            yield from zip(*(each.split(PIECE) for each in flat), strict=True)

    @contextmanager
    def _staged(self, piece: Tensor) -> Iterator[Tensor]:
        """Yield a piece of the state on the device, and keep what is done to it."""
        staged = piece.to(self._device)
        yield staged
        piece.copy_(staged)

    def _gather_residuals(self) -> list[int | None]:
        """Add the pseudo-gradient. Returns each piece's longest list, or None to send it dense."""
        counts = []
        for master, agreed, held in self._pieces(self.residuals):
            with self._staged(held) as residual:
                parameter = agreed.to(self._device)
                residual += parameter - master.to(self._device)
                counts.append(int(_gate(parameter, residual).count_nonzero()))
        longest = torch.stack(self._world.all_gather(torch.tensor(counts))).amax(dim=0).tolist()
        is_dense = sum(longest) * self._world.size * _ENTRY_BYTES > DENSE_ABOVE_BYTES
        return [None if is_dense else length for length in longest]

    def _sum_gated(self, parameter: Tensor, held: Tensor, length: int | None) -> Tensor:
        """What the gate holds back stays in the residual, bit for bit, until it has grown."""
        with self._staged(held) as residual:
            passes = _gate(parameter, residual)
            if length is None:
                total = self._sum_dense(residual * passes)
            else:
                total = self._sum_sparse(residual, passes, length)
            residual.masked_fill_(passes, 0)
        return total

    def _sum_dense(self, tensor: Tensor) -> Tensor:
        self._sent += tensor.nbytes
        return self._world.all_reduce(tensor)

    def _sum_sparse(self, tensor: Tensor, passes: Tensor, length: int) -> Tensor:
        """Shorter lists are padded with zeros to add at index 0."""
        total = torch.zeros_like(tensor)
        if length:
            indices = passes.nonzero()[:, 0]
            padded = (
                torch.nn.functional.pad(part, (0, length - len(indices)))
                for part in (indices, tensor[indices])
            )
            for places, values in zip(*map(self._world.all_gather, padded), strict=True):
                total.index_add_(0, places, values)
        self._sent += length * _ENTRY_BYTES
        return total


def _gate(parameter: Tensor, residual: Tensor) -> Tensor:
    """Mark the entries of a residual that would change a weight in bf16."""
    return (parameter - residual).bfloat16() != parameter.bfloat16()


def _trim_heap() -> None:
    """glibc keeps a sync's many freed buffers, which over days looks like a leak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
