"""The head, when each rank holds a run of the vocabulary. Ranks trade three numbers a token."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate

from grail.model.head import LogitTransform, _ChunkedHead, head_output, row_chunks
from grail.rl.distributed import World


def sharded_logprobs_and_entropy(
    hidden_states: Tensor,
    head: DTensor,
    targets: Tensor,
    temperatures: Tensor,
    transform: LogitTransform,
) -> tuple[Tensor, Tensor]:
    """Do `logprobs_and_entropy` on all ranks of the head's mesh, which pass the same rows."""
    tp = World(head.device_mesh)
    shared = DTensor.from_local(hidden_states, tp.mesh, [Replicate()])
    hidden_states = shared.to_local(grad_placements=[Partial()])
    own_targets = targets - tp.rank * -(-len(head) // tp.size)
    apply: Callable[..., tuple[Tensor, Tensor]] = _ShardedHead.apply
    return apply(hidden_states, head.to_local(), own_targets, temperatures, (transform, tp))


class _ShardedHead(_ChunkedHead):
    """The backward pass is the whole head's, which goes by slices of the vocabulary anyway."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperatures: Tensor, how: Any
    ) -> tuple[Tensor, Tensor]:
        (context.transform, tp), inside = how, targets.clamp(0, len(head) - 1)
        chunks = [
            head_output(head, hidden[rows], how[0]).distribution(inside[rows], temperatures[rows])
            for rows in row_chunks(hidden)
        ]
        logprobs, log_normalizers, entropy, *refined = map(torch.cat, zip(*chunks, strict=True))
        own = torch.stack((logprobs.where(inside == targets, -torch.inf), log_normalizers, entropy))
        logprobs, log_normalizers, entropy = _merged(*torch.stack(tp.all_gather(own), dim=1))
        if refined:
            refined[0][:, -1] = targets
        terms = torch.stack((1 / temperatures, log_normalizers, entropy))
        context.save_for_backward(hidden, head, targets, terms, *refined)
        return logprobs, entropy


def _merged(logprobs: Tensor, log_normalizers: Tensor, entropy: Tensor) -> tuple[Tensor, ...]:
    """Turn results within each rank's ids, [ranks, tokens], into those within all ids."""
    log_shares = log_normalizers.log_softmax(dim=0)
    return (
        (logprobs + log_shares).amax(dim=0),  # only the rank that has the target is above -inf
        log_normalizers.logsumexp(dim=0),
        (log_shares.exp() * (entropy - log_shares)).sum(dim=0),
    )
