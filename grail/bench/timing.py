"""Time and memory of an action. Speeds drift, so compared actions take turns within one run."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch

from grail.runtime.threads import every

Figures = dict[str, float | str | None]


@dataclass(frozen=True)
class Cost:
    """What an action took, over all its runs."""

    seconds: float  # the median
    spread: float  # from the fastest run to the slowest, as a share of that
    memory: int | None  # the most that was added, beyond mapped files; None without /proc


def measure(actions: Sequence[Callable[[], object]], repeats: int) -> list[Cost]:
    """Run the actions in turn, `repeats` times over, and return each one's cost."""
    rounds = [[_once(action) for action in actions] for _ in range(repeats)]
    costs = []
    for runs in zip(*rounds, strict=True):
        times, memory = zip(*runs, strict=True)
        spread = (max(times) - min(times)) / median(times)
        costs.append(Cost(median(times), spread, max(memory) if _private_memory() else None))
    return costs


def _once(action: Callable[[], object]) -> tuple[float, int]:
    samples, held = [_private_memory()], 0
    if has_gpu := torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        held = torch.cuda.memory_allocated()
    with every(0.02, lambda: samples.append(_private_memory())):
        started = time.perf_counter()
        action()
        if has_gpu:
            torch.cuda.synchronize()
        seconds = time.perf_counter() - started
    on_gpu = torch.cuda.max_memory_allocated() - held if has_gpu else 0
    return seconds, max(samples) - samples[0] + on_gpu


def _private_memory() -> int:
    """Return the bytes that only this process holds, or 0 where there is no /proc."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))
