"""The trainer's forward and backward pass, and the memory that its logits take."""

from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from grail.bench.passes import Workload, padded_logprobs
from grail.bench.timing import Figures
from grail.model.head import logprobs_and_entropy
from grail.protocol.episode import Episode, Group
from grail.rl.buffer import BufferedGroup
from grail.rl.config import TrainConfig
from grail.rl.distributed import WorkerGroup
from grail.rl.learner import Learner

_LONGER = 4


def measure_train(work: Workload, config: TrainConfig) -> Figures:
    """Time a group's gradient. Neither side's time has the optimizer's step, which is the same."""
    learner = Learner(WorkerGroup(work.device), config, work.folder)
    work.model()  # refuses lengths that the model cannot take
    calls, logprobs = work.made_up_calls(), np.full(work.completion_tokens, -10, np.float32)
    episodes = (Episode((replace(c, logprobs=logprobs),), n % 2) for n, c in enumerate(calls))
    entry = BufferedGroup(
        Group(0, tuple(episodes)),
        window=0,
        hotkey="bench",
        step=0,
        env="bench",
        temperature=1,
        max_tokens=work.completion_tokens,
    )

    def baseline(stock: Any) -> None:
        stock.zero_grad()
        padded_logprobs(stock, calls).mean().backward()

    head, tokens = learner.model.language_model.head, len(calls) * work.completion_tokens
    ours = partial(learner.accumulate, [entry], [entry.group.rewards], 0)
    return work.compare(ours, baseline, passes=3) | {
        "logits_peak_bytes": logits_peak(head, tokens),
        f"logits_peak_bytes_at_{_LONGER}x_length": logits_peak(head, _LONGER * tokens),
    }


def logits_peak(head: Tensor, tokens: int) -> int:
    """Return the most bytes that exist at once in tensors with a column for each id."""
    hidden = head.new_ones((tokens, head.shape[1])).requires_grad_()
    targets = torch.zeros(tokens, dtype=torch.int64, device=head.device)
    watch = _LogitsWatch(len(head))
    with watch:
        logprobs, _ = logprobs_and_entropy(hidden, head.detach(), targets, targets + 1.0)
        logprobs.sum().backward()
    return watch.peak


class _LogitsWatch(TorchDispatchMode):
    """Records the most memory that tensors of logits hold at one time."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak, self._vocabulary = 0, vocabulary
        self._storages: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        is_logits = isinstance(result, Tensor) and result.shape[-1:] == (self._vocabulary,)
        if is_logits and result.is_contiguous():  # the head's transpose is not
            self._storages.add(result.untyped_storage())
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self._storages))
        return result
