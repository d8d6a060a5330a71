"""Size, speed and memory of a delta between two checkpoints, from file to file."""

import json
import math
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from grail.bench.timing import Figures, measure
from grail.checkpoint.delta import chunks, diff, patch
from grail.checkpoint.weights import Weights
from grail.envs.task import Task
from grail.generate.torch_engine import TorchEngine
from grail.model.device import DeviceConfig
from grail.model.files import resolve_model
from grail.model.language_model import LanguageModel
from grail.model.scoring import score_calls
from grail.protocol.errors import ConfigError
from grail.protocol.seeds import Assignment
from grail.rl.advantages import estimate, is_useful
from grail.rl.buffer import BufferedGroup
from grail.rl.config import TrainConfig
from grail.rl.distributed import WorkerGroup
from grail.rl.learner import Learner
from grail.trainer.config import RunConfig
from grail.trainer.offline import sample_groups, to_buffer
from grail.trainer.run import Run

_SYNTHETIC_TENSOR = (4096, 4096)
_MAX_GROUPS = 1024


def measure_delta(
    model: str,
    run: RunConfig,
    config: TrainConfig,
    device: DeviceConfig,
    warmup: int,
    steps: int,
    synthetic_gb: float | None,
    repeats: int,
) -> Figures:
    """Measure the delta of `steps` steps after `warmup`, or of synthetic weights of that size."""
    with tempfile.TemporaryDirectory(prefix="grail-bench-") as scratch:
        base, new = Path(scratch, "base"), Path(scratch, "new")
        if synthetic_gb:
            _write_synthetic(base, new, int(synthetic_gb * 1e9), config.trainer_lr)
        else:
            workers, folder = WorkerGroup(device.activate()), resolve_model(model)
            task = Run.of(run).task(folder)
            _write_steps(Learner(workers, config, folder), task, {base: warmup, new: steps})
        figures = _measure(base, new, Path(scratch), repeats)
    return {"learning_rate": config.trainer_lr, "steps": steps, **figures}


def _write_steps(learner: Learner, task: Task, steps: dict[Path, int]) -> None:
    """Write each file after that many more on-policy steps, of one group each."""
    groups = enumerate(_groups(learner.model.language_model, task))
    for path, count in steps.items():
        for step, group in islice(groups, count):
            learner.step([group], estimate("grpo", [group], {}), step, 0)
        learner.save_weights(path)


def _groups(model: LanguageModel, task: Task) -> Iterator[BufferedGroup]:
    assignment = Assignment("bench", 0, b"", "", "sglang")
    for number in range(_MAX_GROUPS):
        [graded] = sample_groups(TorchEngine(model, 1), task, assignment, [number])
        if is_useful("grpo", graded.rewards):
            scores = score_calls(model, graded.group.calls, task.policy.sampling)
            yield to_buffer(graded, scores, window=0, step=0)
    raise ConfigError(f"{_MAX_GROUPS} groups did not give that many steps: ask for fewer")


def _write_synthetic(base: Path, new: Path, size: int, learning_rate: float) -> None:
    """Write two bf16 files of about `size` bytes, a step of noise apart, in little memory."""
    tensor_bytes = 2 * math.prod(_SYNTHETIC_TENSOR)
    tensors = range(max(1, round(size / tensor_bytes)))
    layout = {
        f"layer.{n:05}": {
            "dtype": "BF16",
            "shape": _SYNTHETIC_TENSOR,
            "data_offsets": (n * tensor_bytes, (n + 1) * tensor_bytes),
        }
        for n in tensors
    }
    header = json.dumps(layout).encode()
    header += b" " * (-len(header) % 8)
    generator = torch.Generator().manual_seed(0)
    weights = 0.1 * torch.randn(_SYNTHETIC_TENSOR, generator=generator)
    stepped = weights + 0.3 * learning_rate * torch.randn(_SYNTHETIC_TENSOR, generator=generator)
    for path, values in ((base, weights), (new, stepped)):
        bits = values.bfloat16().view(torch.int16).numpy().ravel()
        with path.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for n in tensors:
                file.write(np.roll(bits, 1001 * n).data)


def _measure(base: Path, new: Path, scratch: Path, repeats: int) -> Figures:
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
