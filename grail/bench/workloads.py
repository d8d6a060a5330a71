"""Pairs of checkpoints to measure deltas on."""

import json
import math
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch

from grail.envs.task import Task
from grail.generate.groups import assigned_order, generate_groups
from grail.generate.torch_engine import TorchEngine
from grail.model.language_model import LanguageModel
from grail.protocol.constants import MAINNET
from grail.protocol.errors import ConfigError
from grail.protocol.seeds import Assignment
from grail.trainer.advantages import standardized
from grail.trainer.group import TrainingGroup
from grail.trainer.learning.learner import Learner
from grail.trainer.offline import training_group

_SYNTHETIC_TENSOR = (4096, 4096)
_MAX_GROUPS = 1024


def write_steps(
    base: Path, new: Path, learner: Learner, task: Task, warmup: int, steps: int
) -> None:
    """Weights before and after real on-policy steps by the trainer's learner, of one group each."""
    groups = enumerate(_groups(learner.weights.model, task))
    for path, count in ((base, warmup), (new, steps)):
        for step, group in islice(groups, count):
            learner.step([group], [standardized(group.rewards)], step, 0)
        learner.save_weights(path)


def _groups(model: LanguageModel, task: Task) -> Iterator[TrainingGroup]:
    assignment = Assignment("bench", 0, b"", "", "sglang", "v6")
    for number in range(_MAX_GROUPS):
        order = assigned_order(task, assignment, number, MAINNET.group_size)
        [draft] = generate_groups(TorchEngine(model, 1), task, [order])
        if len({grade.reward for grade in draft.grades}) > 1:
            yield training_group(model, draft, assignment, 0)
    raise ConfigError(f"{_MAX_GROUPS} groups did not give that many steps: ask for fewer")


def write_synthetic(base: Path, new: Path, size: int, learning_rate: float) -> None:
    """Two bf16 files of about `size` bytes, a step of Gaussian noise apart, in little memory."""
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
