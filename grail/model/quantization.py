"""Quantised weights, simulated, for measuring how far they drift."""

import math

from torch import Tensor

_GROUP = 64


def is_layer_matrix(name: str, weight: Tensor) -> bool:
    """Return whether quantisers round a weight: not embeddings, the head, norms or biases."""
    return weight.dim() == 2 and ".layers." in name


def rounded(weight: Tensor, bits: int) -> Tensor:
    """Round to nearest, with one scale for every 64 weights."""
    groups = weight.float().reshape(-1, math.gcd(weight.shape[1], _GROUP))
    step = groups.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    result: Tensor = (groups / step).round() * step
    return result.reshape(weight.shape).to(weight.dtype)
