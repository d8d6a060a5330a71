"""The head's Triton kernels, which `HeadOutput` and `protocol/draw.py` define."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from grail.protocol.episode import Noise

BLOCK = 2048  # logits that a program reads at once
WARPS = 8


class RowScores(NamedTuple):
    """What one pass over the logits gives for each row, in fp32."""

    raw_logprobs: Tensor  # at temperature 1
    logprobs: Tensor
    log_normalizers: Tensor
    entropy: Tensor
    # Only if there was a draw:
    margins: Tensor
    drawn: Tensor  # -1 where the logits are not finite


def score_rows(
    logits: Tensor,
    tokens: Tensor,
    temperatures: Tensor,
    draws: tuple[Tensor, Tensor, Noise] | None = None,
) -> RowScores:
    """Score a token in each row of fp32 logits. `draws` has the seeds, positions and noise."""
    rows, vocabulary = logits.shape
    seeds, positions, noise = draws or (tokens, tokens, None)
    results = logits.new_empty((len(RowScores._fields), rows))
    inputs = (t.contiguous() for t in (logits, tokens, temperatures.double(), seeds, positions))
    with torch.cuda.device_of(logits):
        score_kernel[(rows,)](*inputs, results, vocabulary, noise, BLOCK, num_warps=WARPS)
    return RowScores(*results)


def logit_gradients(logits: Tensor, targets: Tensor, terms: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the gradient of fp32 logits. `HeadOutput.gradient` describes the terms."""
    rows, columns = logits.shape
    result = torch.empty_like(logits, dtype=dtype)
    inputs = (tensor.contiguous() for tensor in (logits, targets, terms))
    with torch.cuda.device_of(logits):
        grid = (rows, triton.cdiv(columns, BLOCK))
        gradient_kernel[grid](*inputs, result, columns, BLOCK, num_warps=WARPS)
    return result


@triton.jit
def _rotate(word: tl.tensor, bits: tl.constexpr) -> tl.tensor:
    return (word << bits) | (word >> (32 - bits))


@triton.jit
def _absorb(state: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Take one round of MurmurHash3."""
    scrambled = _rotate(word.to(tl.uint32) * 0xCC9E2D51, 15) * 0x1B873593
    return _rotate(state ^ scrambled, 13) * 5 + 0xE6546B64


@triton.jit
def _ranks(state: tl.tensor, ids: tl.tensor, noise: tl.constexpr) -> tl.tensor:
    """Return uint32 ranks, which are ordered as the ids' noise is."""
    h = _absorb(state, ids) ^ 16
    h = (h ^ (h >> 16)) * 0x85EBCA6B
    h = (h ^ (h >> 13)) * 0xC2B2AE35
    h = h ^ (h >> 16)
    if noise == "vllm":
        h = h ^ 0xFFFFFFFF
    return h


@triton.jit
def _noised(
    logits: tl.tensor, ranks: tl.tensor, temperature: tl.tensor, noise: tl.constexpr
) -> tl.tensor:
    """Return the noised scores, in float64."""
    rank, top = ranks.to(tl.float64), tl.full((), 0xFFFFFFFF, tl.float64)
    if noise == "sglang":
        log_u = tl.minimum(tl.log(tl.maximum(rank, 0.5) / top), -1 / (top + 1))
    else:
        log_u = tl.log((rank + 0.5) / (top + 1))
    return logits.to(tl.float64) / temperature - tl.log(-log_u)


@triton.jit
def score_kernel(
    logits_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    temperatures_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    results_ptr: tl.tensor,
    vocabulary: tl.constexpr,
    noise: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Read one row of logits once, with a running softmax and the best noised score so far."""
    row, rows = tl.program_id(0), tl.num_programs(0)
    logits_ptr += row.to(tl.int64) * vocabulary
    token, temperature = tl.load(tokens_ptr + row).to(tl.int32), tl.load(temperatures_ptr + row)
    own, coldness = tl.load(logits_ptr + token), (1 / temperature).to(tl.float32)
    if noise is not None:
        seed = tl.load(seeds_ptr + row)
        state = _absorb(_absorb(tl.full((), 0, tl.uint32), seed), seed >> 32)
        state = _absorb(state, tl.load(positions_ptr + row))
        own_score = _noised(own, _ranks(state, token, noise), temperature, noise)
        best, drawn = own_score, token

    top = tl.full((), -1e30, tl.float32)
    raw_sums, sums = tl.zeros((block,), tl.float32), tl.zeros((block,), tl.float32)
    moments = tl.zeros((block,), tl.float32)
    for start in range(0, vocabulary, block):
        ids = start + tl.arange(0, block)
        logits = tl.load(logits_ptr + ids, ids < vocabulary, float("-inf"))
        fall = top
        top = tl.maximum(top, tl.max(logits, 0))
        fall -= top
        tempered, shrink = (logits - top) * coldness, tl.exp(fall * coldness)
        weights = tl.exp(tempered)
        raw_sums = raw_sums * tl.exp(fall) + tl.exp(logits - top)
        moments = moments * shrink + sums * (fall * coldness * shrink)
        moments += weights * tl.where(weights > 0, tempered, 0)
        sums = sums * shrink + weights
        if noise is not None:
            # Since -log(u) >= 1 - u, a token can win only if 1 - u <= exp(logit / T - best).
            # That needs no logarithm, and spares nearly all blocks the float64 that most GPUs lack.
            ranks, bar = _ranks(state, ids, noise), best.to(tl.float32)
            bar -= 0.01 + tl.abs(bar) * 1e-6  # for fp32's rounding
            tails = (ranks ^ 0xFFFFFFFF).to(tl.float32) * 2.0**-32
            may_win = (tails <= tl.exp(logits * coldness - bar)) & (ids != token)
            if tl.max(may_win.to(tl.int32), 0):
                scores = _noised(logits, ranks, temperature, noise)
                rival_score = tl.max(scores, 0)
                rival = tl.min(tl.where(scores == rival_score, ids, vocabulary), 0)
                if (rival_score > best) | ((rival_score == best) & (rival < drawn)):
                    best, drawn = rival_score, rival

    total = tl.sum(sums, 0)
    results_ptr += row
    tl.store(results_ptr, own - top - tl.log(tl.sum(raw_sums, 0)))
    tl.store(results_ptr + rows, (own - top) * coldness - tl.log(total))
    tl.store(results_ptr + 2 * rows, top * coldness + tl.log(total))
    tl.store(results_ptr + 3 * rows, tl.log(total) - tl.sum(moments, 0) / total)
    if noise is not None:
        tl.store(results_ptr + 4 * rows, (best - own_score).to(tl.float32))
        tl.store(results_ptr + 5 * rows, tl.where(total > 0, drawn, -1).to(tl.float32))


@triton.jit
def gradient_kernel(
    logits_ptr: tl.tensor,
    targets_ptr: tl.tensor,
    terms_ptr: tl.tensor,
    result_ptr: tl.tensor,
    columns: tl.tensor,
    block: tl.constexpr,
) -> None:
    """Turn one block of one row's logits into their gradient."""
    row, rows = tl.program_id(0), tl.num_programs(0)
    ids = tl.program_id(1) * block + tl.arange(0, block)
    places = row.to(tl.int64) * columns + ids
    coldness, log_normalizer = tl.load(terms_ptr + row), tl.load(terms_ptr + rows + row)
    entropy, by_logprob = tl.load(terms_ptr + 2 * rows + row), tl.load(terms_ptr + 3 * rows + row)
    by_entropy = tl.load(terms_ptr + 4 * rows + row)

    logprobs = tl.load(logits_ptr + places, ids < columns, 0) * coldness - log_normalizer
    own = tl.where(ids == tl.load(targets_ptr + row), by_logprob, 0)
    gradient = own - tl.exp(logprobs) * (by_logprob + by_entropy * (logprobs + entropy))
    tl.store(result_ptr + places, gradient * coldness, ids < columns)
