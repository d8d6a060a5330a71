"""The objectives, as plain functions of a micro-batch's tokens.

A token's weight is fixed by the whole step beforehand, so the sum over micro-batches and ranks
does not depend on how the step was cut.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from grail.rl.config import Objective

RATIO_BOUND = 5.0
_LOG_RATIO_BOUND = 20  # keeps a ratio finite, so that a weight of 0 masks it
_KL_STEP, _KL_BAND, _KL_COEFS = 1.5, 0.2, (0.001, 0.2)

# (logprobs, sampling logprobs, advantages, episode numbers) -> (loss, is clipped), all [tokens].
TokenLoss = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def ratios(log_ratios: Tensor) -> Tensor:
    """Turn log ratios into ratios that are always finite."""
    return log_ratios.clamp(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND).exp()


def cispo(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, _: Tensor
) -> tuple[Tensor, Tensor]:
    """Clip the ratio and not the update, so every token keeps a gradient (arXiv:2506.13585)."""
    ratio = ratios(logprobs.detach() - sampled)
    return -ratio.clamp(max=RATIO_BOUND) * advantages * logprobs, ratio > RATIO_BOUND


def clipped_surrogate(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, _: Tensor, *, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """Compute PPO's loss, as GRPO (arXiv:2402.03300) and DAPO (arXiv:2503.14476) use it."""
    return _pessimistic(ratios(logprobs - sampled), advantages, low, high)


def gspo(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, episodes: Tensor
) -> tuple[Tensor, Tensor]:
    """Clip each episode's ratio, the geometric mean of its tokens' (arXiv:2507.18071)."""
    lengths = episodes.bincount()
    sums = logprobs.new_zeros(len(lengths)).index_add(0, episodes, logprobs - sampled)
    return _pessimistic(ratios(sums[episodes] / lengths[episodes]), advantages, 3e-4, 4e-4)


def _pessimistic(
    ratio: Tensor, advantages: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    free, held = ratio * advantages, ratio.clamp(1 - low, 1 + high) * advantages
    return -torch.where(held < free, held, free), held < free


def _token_mean(lengths: Sequence[int], max_tokens: int) -> list[float]:
    return [1 / max(1, sum(lengths))] * len(lengths)


def _sequence_mean(lengths: Sequence[int], max_tokens: int) -> list[float]:
    return [1 / (len(lengths) * max(1, length)) for length in lengths]


def _constant(lengths: Sequence[int], max_tokens: int) -> list[float]:
    """Dr. GRPO (arXiv:2503.20783): no length, not even the step's, scales a gradient."""
    return [1 / (len(lengths) * max_tokens) for _ in lengths]


@dataclass(frozen=True)
class Loss:
    """An objective: each token's loss, and how those are averaged."""

    per_token: TokenLoss
    # (each episode's sampled tokens, max_tokens) -> the weight of each episode's tokens.
    weights: Callable[[Sequence[int], int], list[float]]


_SYMMETRIC = partial(clipped_surrogate, low=0.2, high=0.2)
LOSSES: dict[Objective, Loss] = {
    "cispo": Loss(cispo, _token_mean),
    "grpo": Loss(_SYMMETRIC, _sequence_mean),
    "dapo": Loss(partial(clipped_surrogate, low=0.2, high=0.28), _token_mean),
    "dr_grpo": Loss(_SYMMETRIC, _constant),
    "bnpo": Loss(_SYMMETRIC, _token_mean),
    "gspo": Loss(gspo, _sequence_mean),
}


def _unrewarded(
    logprobs: Tensor, sampled: Tensor, advantages: Tensor, episodes: Tensor
) -> tuple[Tensor, Tensor]:
    return cispo(logprobs, sampled, torch.zeros_like(advantages), episodes)


def loss_of(objective: Objective) -> Loss:
    """Return an objective's loss on rewards. That of `distill` is 0, beside the teacher's."""
    return Loss(_unrewarded, _token_mean) if objective == "distill" else LOSSES[objective]


def distillation(logprobs: Tensor, sampled: Tensor, teacher: Tensor) -> tuple[Tensor, Tensor]:
    """Return each token's loss and its estimate of KL(student || teacher), which the loss lowers.

    A token's advantage is the teacher's logprob less the student's, times the ratio.
    """
    gap = (logprobs.detach() - teacher).clamp(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND)
    kl = ratios(logprobs.detach() - sampled).clamp(max=RATIO_BOUND) * gap
    return kl * logprobs, kl


def kl_to_reference(logprobs: Tensor, reference: Tensor) -> Tensor:
    """Estimate each token's KL to the reference, never below 0, as GRPO does."""
    gap = (reference - logprobs).clamp(-_LOG_RATIO_BOUND, _LOG_RATIO_BOUND)
    return gap.expm1() - gap


def adapted_kl_coef(coef: float, kl: float, target: float) -> float:
    """Return the KL's next weight, moved so as to hold the KL near its target."""
    if kl > (1 + _KL_BAND) * target:
        return max(coef, min(coef * _KL_STEP, _KL_COEFS[1]))
    if kl < (1 - _KL_BAND) * target:
        return min(coef, max(coef / _KL_STEP, _KL_COEFS[0]))
    return coef
