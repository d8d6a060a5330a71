"""The head: draws, margins and logprobs as fp32 logits give them, at nearly bf16's price.

The whole vocabulary is scored in the model's own precision. Only the few tokens that could
matter are scored again in fp32. Engine, prover, verifier and learner all use it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from grail.model.upcasting import product
from grail.protocol.draw import gumbel, noise_keys, row_states, token_states
from grail.protocol.episode import Noise
from grail.protocol.errors import OutageError

CHUNK_ROWS = 256  # rows of logits that exist at once

_BLOCK = 128  # tokens that share one upper bound on their noised score
_CACHED_LOGITS = 200_000
_NOISE_RANGE = 26.1
_REFINED = 8  # top logits that are exact in a softmax


@dataclass(frozen=True)
class Draws:
    """What fixes each row's draw."""

    seeds: Tensor  # [rows] int64
    positions: Tensor  # [rows] int64
    temperature: float
    noise: Noise

    def __getitem__(self, rows: slice | Tensor) -> "Draws":
        return Draws(self.seeds[rows], self.positions[rows], self.temperature, self.noise)


def penalize(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Apply the repetition penalty to the tokens that the prompt or the completion so far holds."""
    return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def row_chunks(rows: int, size: int = CHUNK_ROWS) -> list[slice]:
    """Cut `rows` rows into runs of `size`."""
    return [slice(start, start + size) for start in range(0, rows, size)]


class HeadOutput:
    """The logits of up to `CHUNK_ROWS` hidden states, and what follows from them."""

    def __init__(self, head: Tensor, hidden_states: Tensor) -> None:
        self._head = head
        self._hidden_states = hidden_states.float()
        self._rows = torch.arange(len(hidden_states), device=hidden_states.device)
        self.logits = product(hidden_states, head)  # in the model's precision
        # Rows that are worked on together: on a CPU, as many as stay in its cache.
        self._step = CHUNK_ROWS if head.is_cuda else max(1, _CACHED_LOGITS // len(head))

    def draw(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """Return each row's seeded token, and its noised score."""
        rows, tokens = self._contenders(draws)
        scores = self._noised(rows, tokens, draws)
        best = self._per_row(scores, rows, "amax")
        winners = scores == best[rows]
        return self._per_row(tokens[winners], rows[winners], "amin"), best

    def margins(self, tokens: Tensor, draws: Draws) -> Tensor:
        """Return how far each token's noised score is below the best: 0 if it is the draw."""
        return self.replay(tokens, draws)[1]

    def replay(self, tokens: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        """Return each row's draw, and the margin of its token."""
        drawn, best = self.draw(draws)
        gaps = (best - self._noised(self._rows, tokens, draws)).clamp_(min=0)
        return drawn, gaps.masked_fill_(drawn == tokens, 0).float()

    def logprobs(
        self, tokens: Tensor, temperature: float, seen: Tensor | None = None, penalty: float = 1
    ) -> Tensor:
        """Return each token's logprob. `seen` marks the ids that the penalty applies to."""
        results = []
        for part, logits in self.refined(tokens):
            if seen is not None:
                logits = penalize(logits, seen[part], penalty)
            results.append(logits.div_(temperature).log_softmax(1).gather(1, tokens[part, None]))
        return torch.cat(results).squeeze(1)

    def refined(self, tokens: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield runs of rows with their logits in fp32, exact for `tokens` and for the largest."""
        columns = torch.cat((self._top, tokens[:, None]), dim=1)
        exact = self._exact(self._rows[:, None], columns)
        for part in row_chunks(len(tokens), self._step):
            logits = self.logits[part].to(torch.float32, copy=True)
            yield part, logits.scatter_(1, columns[part], exact[part])

    @cached_property
    def _blocks(self) -> Tensor:
        """The logits as [rows, blocks, `_BLOCK`], padded with -inf."""
        logits = self.logits
        if padding := -len(self._head) % _BLOCK:
            logits = torch.nn.functional.pad(logits, (0, padding), value=-torch.inf)
        return logits.view(len(logits), -1, _BLOCK)

    @cached_property
    def _block_maxima(self) -> Tensor:
        return self._blocks.amax(dim=2)

    @cached_property
    def _top(self) -> Tensor:
        """The ids of each row's largest logits, which lie in the blocks with the largest maxima."""
        best = self._block_maxima.topk(min(_REFINED, self._blocks.shape[1])).indices
        places = self._blocks[self._rows[:, None], best].flatten(1).topk(_REFINED).indices
        return best.gather(1, places // _BLOCK) * _BLOCK + places % _BLOCK

    def _exact(self, rows: Tensor, tokens: Tensor) -> Tensor:
        return (self._hidden_states[rows] * self._head[tokens].float()).sum(dim=-1)

    def _noised(self, rows: Tensor, tokens: Tensor, draws: Draws) -> Tensor:
        states = row_states(draws.seeds, draws.positions)[rows]
        keys = noise_keys(states, token_states(len(self._head), rows.device)[tokens], draws.noise)
        return self._exact(rows, tokens).double() / draws.temperature + gumbel(keys, draws.noise)

    def _contenders(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """Return every (row, token) that rounding could have cost the draw."""
        temperature, noise = draws.temperature, draws.noise
        blocks = self._blocks
        by_row = row_states(draws.seeds, draws.positions)
        by_token = token_states(blocks.shape[1] * _BLOCK, blocks.device).view(-1, _BLOCK)

        def rounded_scores(rows: Tensor, block: Tensor) -> Tensor:
            keys = noise_keys(by_row[rows, None], by_token[block], noise)
            return blocks[rows, block].double() / temperature + gumbel(keys, noise)

        # A block's best logit plus its best noise bounds it, for one logarithm a block.
        tops = self._block_maxima.double() / temperature
        if not tops.isfinite().all():
            raise OutageError("the model's logits are not finite: its weights or device are broken")
        best_keys = [
            noise_keys(part[:, None, None], by_token, noise).amax(dim=2)
            for part in by_row.split(self._step)
        ]
        bounds = tops + gumbel(torch.cat(best_keys), noise)
        # Two bf16 logits near the top can be misordered by 2^-7 of their size.
        slack = (tops.amax(dim=1).abs() + _NOISE_RANGE) / 128

        floor = rounded_scores(self._rows, bounds.argmax(dim=1)).amax(dim=1) - slack
        rows, block = (bounds >= floor[:, None]).nonzero(as_tuple=True)
        scores = rounded_scores(rows, block)
        floor = self._per_row(scores.amax(dim=1), rows, "amax") - slack
        index, offset = (scores >= floor[rows, None]).nonzero(as_tuple=True)
        return rows[index], block[index] * _BLOCK + offset

    def _per_row(self, values: Tensor, rows: Tensor, reduce: str) -> Tensor:
        result = values.new_empty(len(self._rows))
        return result.scatter_reduce_(0, rows, values, reduce, include_self=False)


def logprobs_and_entropy(
    hidden_states: Tensor, head: Tensor, targets: Tensor, temperatures: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each target's logprob, as `HeadOutput` has it, and each row's entropy, with gradients.

    `hidden_states` is [tokens, hidden], and `targets` and `temperatures` are [tokens].
    """
    apply: Callable[..., tuple[Tensor, Tensor]] = _ChunkedHead.apply
    return apply(hidden_states, head, targets[:, None], temperatures[:, None])


class _ChunkedHead(torch.autograd.Function):
    """One chunk of logits exists at a time. The backward pass computes each again."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, head: Tensor, targets: Tensor, temperatures: Tensor
    ) -> tuple[Tensor, Tensor]:
        logprobs, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        for rows in row_chunks(len(hidden)):
            for part, logits in HeadOutput(head, hidden[rows]).refined(targets[rows, 0]):
                everything = logits.div_(temperatures[rows][part]).log_softmax(dim=1)
                logprobs[rows][part] = everything.gather(1, targets[rows][part])[:, 0]
                entropy[rows][part] = -everything.exp().mul_(everything).sum(dim=1)
        context.save_for_backward(hidden, head, targets, temperatures, entropy)
        context.set_materialize_grads(False)
        return logprobs, entropy

    @staticmethod
    def backward(
        context: Any, by_logprob: Tensor | None, by_entropy: Tensor | None
    ) -> tuple[Tensor, Tensor, None, None]:
        hidden, head, targets, temperatures, entropy = context.saved_tensors
        if by_logprob is None:  # only the entropy is in the loss
            by_logprob = torch.zeros_like(entropy)
        by_hidden, by_head = torch.empty_like(hidden), torch.zeros_like(head, dtype=torch.float32)
        for rows in row_chunks(len(hidden)):
            output = HeadOutput(head, hidden[rows])
            by_logit = output.logits  # each run of rows is overwritten once it has been read
            for part, logits in output.refined(targets[rows, 0]):
                temperature = temperatures[rows][part]
                everything = logits.div_(temperature).log_softmax(dim=1)
                own = by_logprob[rows][part, None] / temperature
                scale = -own
                if by_entropy is not None:
                    surprise = everything + entropy[rows][part, None]
                    scale = surprise.mul_(-by_entropy[rows][part, None] / temperature).sub_(own)
                by_logit[part] = (
                    everything.exp_().mul_(scale).scatter_add_(1, targets[rows][part], own)
                )
            by_hidden[rows] = by_logit @ head
            by_head += by_logit.T @ hidden[rows]
        return by_hidden, by_head.to(head.dtype), None, None
