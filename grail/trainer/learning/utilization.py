"""The rate that MFU is a share of."""

import time

import torch

from grail.model.device import Placement


def peak_flops(placement: Placement) -> float:
    """Measured on a large matrix product, so it needs no table of devices."""
    size = 8192 if placement.device.type == "cuda" else 1024
    matrix = torch.ones((size, size), device=placement.device, dtype=placement.dtype)
    times = []
    for _ in range(3):
        started = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
