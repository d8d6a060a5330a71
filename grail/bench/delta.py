"""Size, speed and memory of a delta, from file to file."""

from pathlib import Path

import numpy as np

from grail.bench.timing import Figures, measure
from grail.checkpoint.delta.patch import chunks, diff, patch
from grail.checkpoint.weights import Weights


def measure_delta(base: Path, new: Path, scratch: Path, repeats: int) -> Figures:
    """Times are medians, and include hashing both models and writing the output."""
    delta, result = scratch / "delta", scratch / "result"
    actions = [lambda: diff(base, new, delta), lambda: patch(base, delta, result), result.unlink]
    encode, apply, _ = measure(actions, repeats)

    size, delta_size = Weights.open(new).size, delta.stat().st_size
    changed, weights = _changed(Weights.open(base), Weights.open(new))
    return {
        "model_bytes": size,
        "delta_bytes": delta_size,
        "ratio": size / delta_size,
        "changed_share": changed / weights,
        "bytes_per_changed": delta_size / changed if changed else None,
        "encode_s": encode.seconds,
        "apply_s": apply.seconds,
        "encode_mb_per_s": size / 1e6 / encode.seconds,
        "apply_mb_per_s": size / 1e6 / apply.seconds,
        "extra_memory_bytes": encode.memory and max(encode.memory, apply.memory or 0),
    }


def _changed(base: Weights, new: Weights) -> tuple[int, int]:
    changed = weights = 0
    for chunk in chunks({name: t.entry for name, t in new.tensors.items()}, base.tensors):
        changed += int(np.count_nonzero(chunk.old(base.tensors) != chunk.gather(new.tensors)))
        weights += chunk.size // chunk.width
    return changed, weights
