"""Quantised weights, simulated, for measuring how far they drift."""

import math

import torch
from torch import Tensor

_GROUP = 64


def is_layer_matrix(name: str, weight: Tensor) -> bool:
    """Return whether quantisers round a weight: not embeddings, the head, routers or biases."""
    is_matrix = weight.dim() == 2 or (weight.dim() == 3 and ".experts." in name)
    is_kept = name.endswith((".gate.weight", ".router.weight", "bias"))
    return is_matrix and ".layers." in name and not is_kept


def rounded(weight: Tensor, bits: int) -> Tensor:
    """Round to nearest, with one scale for every 64 weights."""
    groups = weight.float().reshape(-1, math.gcd(weight.shape[-1], _GROUP))
    step = groups.abs().amax(dim=1, keepdim=True).clamp(min=1e-12) / (2 ** (bits - 1) - 1)
    result: Tensor = (groups / step).round() * step
    return result.reshape(weight.shape).to(weight.dtype)


def rounded_to_fp8(weight: Tensor) -> Tensor:
    """Round to 8-bit floats (e4m3), with one scale for each row, as inference servers do."""
    rows, fp8 = weight.float(), torch.float8_e4m3fn
    scale = rows.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12) / torch.finfo(fp8).max
    return ((rows / scale).to(fp8).float() * scale).to(weight.dtype)
