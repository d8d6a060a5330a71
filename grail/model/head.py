"""The head: draws, margins and logprobs as fp32 logits give them, at nearly bf16's price.

A GPU's product gives fp32 logits for nothing, and one kernel reads them. A CPU scores the whole
vocabulary in the model's own precision, and only the few tokens that could matter again in fp32.
Engine, prover, verifier and learner all use this head.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from grail.model.upcasting import product
from grail.protocol.draw import gumbel, gumbel_bound, noise_keys, row_states, token_states
from grail.protocol.episode import Noise
from grail.protocol.errors import OutageError

if TYPE_CHECKING:
    from grail.model.head_kernel import RowScores

_BLOCK = 128  # the largest logits are found by the maxima of blocks of this many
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


@dataclass(frozen=True)
class LogitTransform:
    """What a head does to its products: a scale, and then a soft cap, `cap * tanh(x / cap)`."""

    scale: float = 1
    cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitTransform":
        """Read it from a `transformers` config. Admission finds a family that means otherwise."""

        def first(*names: str) -> float | None:
            return next(filter(None, (getattr(config, name, None) for name in names)), None)

        scale = (first("logit_scale", "lm_head_multiplier") or 1) / (first("logits_scaling") or 1)
        return cls(scale, first("final_logit_softcapping", "logits_soft_cap"))

    def apply_(self, products: Tensor) -> Tensor:
        """Turn fp32 products into logits, in place."""
        if self.cap:
            return products.mul_(self.scale / self.cap).tanh_().mul_(self.cap)
        return products if self.scale == 1 else products.mul_(self.scale)

    def slope(self, logits: Tensor) -> Tensor | float:
        """Return the derivative of fp32 logits by their products."""
        if self.cap:
            return logits.square().mul_(-self.scale / self.cap**2).add_(self.scale)
        return self.scale


PLAIN = LogitTransform()


def penalize(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Apply the repetition penalty to the tokens that the prompt or the completion so far holds."""
    return torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)


def chunk_rows(device: torch.device) -> int:
    """Return how many rows of logits exist at once."""
    return 256 if device.type == "cpu" else 1024


def runs_of(size: int, total: int) -> list[slice]:
    """Cut `total` items into runs of `size`."""
    return [slice(start, start + size) for start in range(0, total, size)]


def row_chunks(rows: Tensor) -> list[slice]:
    """Cut a tensor's rows into those whose logits may exist at once."""
    return runs_of(chunk_rows(rows.device), len(rows))


def broken_model() -> OutageError:
    """Return the error for results that are not finite."""
    return OutageError("the model's logits are not finite: its weights or device are broken")


class HeadOutput:
    """The logits of a chunk of hidden states, and what follows from them, in plain torch."""

    def __init__(
        self, head: Tensor, hidden_states: Tensor, transform: LogitTransform = PLAIN
    ) -> None:
        self._head, self._transform = head, transform
        self._hidden_states = hidden_states.float()
        self._rows = torch.arange(len(hidden_states), device=hidden_states.device)
        self.logits = product(hidden_states, head)  # in the model's precision
        self._step = max(1, _CACHED_LOGITS // len(head))  # rows that stay in a CPU's cache
        for part in self.logits.split(self._step) if transform != PLAIN else ():
            part.copy_(transform.apply_(part.float()))

    def sample(self, draws: Draws) -> Tensor:
        """Return each row's seeded token."""
        return self.draw(draws)[0]

    def score(self, tokens: Tensor, temperature: float, draws: Draws | None) -> dict[str, Tensor]:
        """Return the tokens' `raw_logprobs` and `logprobs`, and a draw's `margins` and `drawn`."""
        raw, tempered = (self._hidden_states.new_empty(len(tokens)) for _ in range(2))
        for part, logits in self._refined(tokens):
            raw[part] = tempered[part] = _chosen(logits.log_softmax(1), tokens[part])
            if temperature != 1:
                tempered[part] = _chosen(logits.div_(temperature).log_softmax(1), tokens[part])
        columns = {"raw_logprobs": raw, "logprobs": tempered}
        if draws is not None:
            drawn, columns["margins"] = self.replay(tokens, draws)
            columns["drawn"] = drawn.float()
        return columns

    def penalized(self, tokens: Tensor, temperature: float, seen: Tensor, penalty: float) -> Tensor:
        """Return each token's logprob under a penalty on the ids that `seen` marks."""
        parts = (
            _chosen((penalize(logits, seen[p], penalty) / temperature).log_softmax(1), tokens[p])
            for p, logits in self._refined(tokens)
        )
        return torch.cat([*parts])

    def distribution(self, tokens: Tensor, temperatures: Tensor) -> tuple[Tensor, ...]:
        """Return each row's logprob, log normalizer and entropy, and what `gradient` needs."""
        results = self._hidden_states.new_empty((3, len(tokens)))
        for part, logits in self._refined(tokens):
            everything = logits.div_(temperatures[part, None]).log_softmax(dim=1)
            results[0, part] = _chosen(everything, tokens[part])
            results[1, part] = _chosen(logits, tokens[part]) - results[0, part]
            results[2, part] = -torch.exp(everything, out=logits).mul_(everything).sum(dim=1)
        return *results, *self._exact_columns(tokens)

    def gradient(self, start: int, targets: Tensor, terms: Tensor, *refined: Tensor) -> Tensor:
        """Return the gradient of products that are a slice of the vocabulary's, from id `start`.

        `terms` has five rows: 1 / temperature, the log normalizer, the entropy, and the loss's
        gradient by the logprob and by the entropy.
        """
        coldness, log_normalizers, entropy, by_logprob, by_entropy = terms[:, :, None]
        columns, exact, has_bonus = refined[0] - start, refined[1], bool(by_entropy.any())
        is_inside = (columns >= 0) & (columns < len(self._head))
        is_own = is_inside[:, -1]
        own = torch.where(is_own[:, None], by_logprob * coldness, 0)
        places = torch.where(is_own, targets - start, 0)[:, None]
        for part in runs_of(self._step, len(targets)):
            logits, (rows, which) = self.logits[part].float(), is_inside[part].nonzero().T
            logits[rows, columns[part][rows, which]] = exact[part][rows, which]
            slope = None if self._transform == PLAIN else self._transform.slope(logits)
            logprobs = logits.mul_(coldness[part]).sub_(log_normalizers[part])
            scale = by_logprob[part]
            if has_bonus:
                scale = (logprobs + entropy[part]).mul_(by_entropy[part]).add_(scale)
            by_logit = logprobs.exp_().mul_(scale * -coldness[part])
            by_logit.scatter_add_(1, places[part], own[part])
            self.logits[part] = by_logit if slope is None else by_logit.mul_(slope)
        return self.logits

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

    def _exact_columns(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the ids of each row's largest logits and of its token, and their fp32 logits."""
        columns = torch.cat((self._top, tokens[:, None]), dim=1)
        return columns, self._exact(self._rows[:, None], columns)

    def _refined(self, tokens: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Yield runs of rows with their logits in fp32, exact for `tokens` and for the largest."""
        columns, exact = self._exact_columns(tokens)
        for part in runs_of(self._step, len(tokens)):
            logits = self.logits[part].to(torch.float32, copy=True)
            yield part, logits.scatter_(1, columns[part], exact[part])

    @cached_property
    def _blocks(self) -> Tensor:
        """The logits as [rows, blocks, block size], padded with -inf."""
        logits, size = self.logits, min(_BLOCK, len(self._head))
        if padding := -len(self._head) % size:
            logits = torch.nn.functional.pad(logits, (0, padding), value=-torch.inf)
        return logits.view(len(logits), -1, size)

    @cached_property
    def _block_maxima(self) -> Tensor:
        return self._blocks.amax(dim=2)

    @cached_property
    def _top(self) -> Tensor:
        """The ids of each row's largest logits, which lie in the blocks with the largest maxima."""
        _, count, size = self._blocks.shape
        best = self._block_maxima.topk(min(_REFINED, count)).indices
        places = self._blocks[self._rows[:, None], best].flatten(1).topk(_REFINED).indices
        return best.gather(1, places // size) * size + places % size

    def _exact(self, rows: Tensor, tokens: Tensor) -> Tensor:
        products = (self._hidden_states[rows] * self._head[tokens].float()).sum(dim=-1)
        return self._transform.apply_(products)

    def _noised(self, rows: Tensor, tokens: Tensor, draws: Draws) -> Tensor:
        states = row_states(draws.seeds, draws.positions)[rows]
        keys = noise_keys(states, token_states(len(self._head), rows.device)[tokens], draws.noise)
        return self._exact(rows, tokens).double() / draws.temperature + gumbel(keys, draws.noise)

    def _contenders(self, draws: Draws) -> tuple[Tensor, Tensor]:
        """Return every (row, token) that rounding could have cost the draw."""
        temperature, noise, vocabulary = draws.temperature, draws.noise, len(self._head)
        tops = self._block_maxima.amax(dim=1).float() / temperature
        if not tops.isfinite().all():
            raise broken_model()
        # Two bf16 logits near the top can be misordered by 2^-7 of their size, at each rounding.
        slack = (tops.abs() + _NOISE_RANGE) / (128 if self._transform == PLAIN else 64)
        by_row = row_states(draws.seeds, draws.positions)[:, None]
        by_token, found = token_states(vocabulary, tops.device), []
        for part in runs_of(self._step, len(tops)):
            logits, keys = self.logits[part], noise_keys(by_row[part], by_token, noise)
            bounds = gumbel_bound(keys).add_(logits, alpha=1 / temperature).numpy()
            # The draw's score is at least that of the token with the highest bound.
            likely = torch.from_numpy(bounds.argmax(axis=1))
            floor = _chosen(logits, likely).float() / temperature - slack[part]
            floor += gumbel(_chosen(keys, likely), noise)
            found.append(np.flatnonzero(bounds >= floor.numpy()[:, None]) + part.start * vocabulary)
        places = torch.from_numpy(np.concatenate(found))
        return places // vocabulary, places % vocabulary

    def _per_row(self, values: Tensor, rows: Tensor, reduce: str) -> Tensor:
        result = values.new_empty(len(self._rows))
        return result.scatter_reduce_(0, rows, values, reduce, include_self=False)


def _chosen(values: Tensor, tokens: Tensor) -> Tensor:
    return values.gather(1, tokens[:, None])[:, 0]


class FusedHeadOutput:
    """What `HeadOutput` gives, from one kernel each. The host waits for none of it."""

    def __init__(
        self, head: Tensor, hidden_states: Tensor, transform: LogitTransform = PLAIN
    ) -> None:
        from grail.model import head_kernel  # Triton comes with torch's GPU builds alone

        self._kernels, self._dtype, self._transform = head_kernel, head.dtype, transform
        if head.dtype == torch.float32:
            self.logits = torch.mm(hidden_states, head.T)
        else:
            self.logits = torch.mm(hidden_states, head.T, out_dtype=torch.float32)
        transform.apply_(self.logits)

    def sample(self, draws: Draws) -> Tensor:
        """Return each row's seeded token, or -1 if its logits are not finite."""
        scores = self._scores(self.logits, torch.zeros_like(draws.seeds), draws.temperature, draws)
        return scores.drawn.long()

    def score(self, tokens: Tensor, temperature: float, draws: Draws | None) -> dict[str, Tensor]:
        scores = self._scores(self.logits, tokens, temperature, draws)
        columns = {"raw_logprobs": scores.raw_logprobs, "logprobs": scores.logprobs}
        return columns | ({"margins": scores.margins, "drawn": scores.drawn} if draws else {})

    def penalized(self, tokens: Tensor, temperature: float, seen: Tensor, penalty: float) -> Tensor:
        return self._scores(penalize(self.logits, seen, penalty), tokens, temperature).logprobs

    def distribution(self, tokens: Tensor, temperatures: Tensor) -> tuple[Tensor, ...]:
        scores = self._kernels.score_rows(self.logits, tokens, temperatures)
        return scores.logprobs, scores.log_normalizers, scores.entropy

    def gradient(self, start: int, targets: Tensor, terms: Tensor, *refined: Tensor) -> Tensor:
        by_logit = self._kernels.logit_gradients(self.logits, targets - start, terms, self._dtype)
        if self._transform == PLAIN:
            return by_logit
        return by_logit.mul_(self._transform.slope(self.logits))

    def _scores(
        self, logits: Tensor, tokens: Tensor, temperature: float, draws: Draws | None = None
    ) -> "RowScores":
        temperatures = torch.full_like(tokens, temperature, dtype=torch.float64)
        noise = (draws.seeds, draws.positions, draws.noise) if draws else None
        return self._kernels.score_rows(logits, tokens, temperatures, noise)


def head_output(
    head: Tensor, hidden_states: Tensor, transform: LogitTransform = PLAIN
) -> HeadOutput | FusedHeadOutput:
    """Compute the logits of a chunk of hidden states, in the way of their device."""
    return (HeadOutput if head.is_cpu else FusedHeadOutput)(head, hidden_states, transform)


def logprobs_and_entropy(
    hidden_states: Tensor,
    head: Tensor,
    targets: Tensor,
    temperatures: Tensor,
    transform: LogitTransform = PLAIN,
    merge: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each target's logprob, as a verifier has it, and each row's entropy, with gradients.

    `hidden_states` is [tokens, hidden], and `targets` and `temperatures` are [tokens].

    With `merge`, the head is a run of the vocabulary, from whose start the targets count. `merge`
    turns the logprobs, log normalizers and entropy within it, [3, tokens], into those within all.
    """
    apply: Callable[..., tuple[Tensor, Tensor]] = _ChunkedHead.apply
    return apply(hidden_states, head, targets, temperatures, transform, merge)


class _ChunkedHead(torch.autograd.Function):
    """One chunk of logits exists at a time, and the backward pass computes them again.

    That pass goes by slices of the vocabulary, so each row of the head's gradient is summed over
    all tokens by one product, in place.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        temperatures: Tensor,
        transform: LogitTransform,
        merge: Callable[[Tensor], Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        inside = targets.clamp(0, len(head) - 1) if merge else targets
        chunks = [
            head_output(head, hidden[rows], transform).distribution(
                inside[rows], temperatures[rows]
            )
            for rows in row_chunks(hidden)
        ]
        logprobs, log_normalizers, entropy, *refined = map(torch.cat, zip(*chunks, strict=True))
        if merge:
            logprobs = logprobs.where(inside == targets, -torch.inf)
            merged = merge(torch.stack((logprobs, log_normalizers, entropy)))
            logprobs, log_normalizers, entropy = (row.clone() for row in merged)
            if refined:
                refined[0][:, -1] = targets
        terms = torch.stack((1 / temperatures, log_normalizers, entropy))
        context.save_for_backward(hidden, head, targets, terms, *refined)
        context.transform = transform
        return logprobs, entropy

    @staticmethod
    def backward(
        context: Any, by_logprob: Tensor, by_entropy: Tensor
    ) -> tuple[Tensor, Tensor | None, None, None, None, None]:
        hidden, head, targets, terms, *refined = context.saved_tensors
        terms = torch.cat((terms, by_logprob[None], by_entropy[None]))
        by_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        by_head = torch.empty_like(head) if context.needs_input_grad[1] else None
        # A multiple of the block keeps the products aligned.
        size = max(1, chunk_rows(head.device) * len(head) // len(hidden) // _BLOCK) * _BLOCK
        for ids in runs_of(size, len(head)):
            output = head_output(head[ids], hidden, context.transform)
            by_logit = output.gradient(ids.start, targets, terms, *refined)
            by_hidden += by_logit @ head[ids]
            if by_head is not None:
                torch.mm(by_logit.T, hidden, out=by_head[ids])
            del output, by_logit  # before the next are made
        return by_hidden.to(hidden.dtype), by_head, None, None, None, None
