"""Micro-batches through the stages of a pipeline, on torch's schedules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.nn.functional import pad

from grail.rl.distributed import World

# torch keeps a buffer for each micro-batch of a schedule. With this many for each stage, the
# pipeline is filling or draining for under a ninth of the time.
RUN_PER_STAGE = 8

# (a micro-batch's number, the previous stage's hidden states) -> this stage's, or on the last, loss
Pass = Callable[[int, Tensor | None], Tensor]


def run_pipeline(stages: World, one_pass: Pass, rows: Sequence[int], like: Tensor) -> None:
    """Pass each micro-batch forward, and unless gradients are off, backward.

    Between stages, micro-batch n is `rows[n]` rows that are `like` this one. A schedule has one
    shape, so they travel padded to the longest, and each run gets a schedule of its own.
    """
    learns, is_last, count = torch.is_grad_enabled(), stages.rank == stages.size - 1, len(rows)
    numbers = torch.arange(count)
    wire = like.new_empty((1, max(rows), len(like)), device="meta", requires_grad=learns)
    stage = PipelineStage(
        _Stage(one_pass, rows, is_last),
        stages.rank,
        stages.size,
        like.device,
        input_args=wire if stages.rank else numbers[:1],
        output_args=torch.empty(1, device="meta", requires_grad=learns) if is_last else wire,
        group=stages.group,
    )
    # 1F1B holds fewer activations at once, and needs a micro-batch for each stage.
    kind: Any = Schedule1F1B if learns and count >= stages.size else ScheduleGPipe
    schedule = kind(
        stage, count, (lambda loss, _: loss.sum()) if learns else None, scale_grads=False
    )
    inputs = () if stages.rank else (numbers,)
    schedule.step(*inputs, number=numbers, target=numbers, return_outputs=False)


class _Stage(torch.nn.Module):
    """Hides FSDP from the schedule, which would keep unsharded weights and gradients all run."""

    def __init__(self, one_pass: Pass, rows: Sequence[int], is_last: bool) -> None:
        super().__init__()
        self._pass, self._rows, self._is_last = one_pass, rows, is_last

    def forward(self, given: Tensor, number: Tensor) -> Tensor:
        rows = self._rows[int(number)]
        result = self._pass(int(number), given[:, :rows] if given.is_floating_point() else None)
        if self._is_last:
            return result.float()[None]
        return pad(result, (0, 0, 0, max(self._rows) - rows))[None]
