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
    memory: int | None  # the most that was added, beyond mapped files; None without /proc


def measure(actions: Sequence[Callable[[], object]], repeats: int) -> list[Cost]:
    """Run the actions in turn, `repeats` times over, and return each one's cost."""
    rounds = [[_once(action) for action in actions] for _ in range(repeats)]
    return [
        Cost(median(s for s, _ in runs), max(m for _, m in runs) if _private_memory() else None)
        for runs in zip(*rounds, strict=True)
    ]


def _once(action: Callable[[], object]) -> tuple[float, int]:
    samples = [_memory()]
    with every(0.02, lambda: samples.append(_memory())):
        started = time.perf_counter()
        action()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    return time.perf_counter() - started, max(samples) - samples[0]


def _memory() -> int:
    return _private_memory() + (torch.cuda.memory_allocated() if torch.cuda.is_initialized() else 0)


def _private_memory() -> int:
    """Return the bytes that only this process holds, or 0 where there is no /proc."""
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    return sum(1024 * int(line.split()[1]) for line in lines if line.startswith("RssAnon:"))
