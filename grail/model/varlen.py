"""Attention for sequences of varying length, laid end to end: a GPU's kernel, and a loop.

Tensors are [tokens, heads, head size]. No score is ever rounded to bf16: Qwen2.5's run into the
thousands, where bf16 has steps of 8 and more.
"""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import pad, scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from grail.model.batch import Indices
from grail.model.device import emulates_bfloat16, to_device

_KEY_BLOCK = 512  # a CPU's causal kernel skips hidden keys in blocks of this many
QUERY_BLOCK = 256  # queries whose scores exist at once, where no kernel serves
_WIDEST_HEAD, _HEAD_MULTIPLE = 256, 8  # of FlashAttention 2

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class AttentionParams:
    """How a layer turns the products of queries and keys into weights."""

    scale: float
    window: int | None = None  # the keys that a query sees, its own among them
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: a score that takes a share of each softmax

    def scores(self, query: Tensor, key: Tensor) -> Tensor:
        """Multiply [..., queries, head size] by [..., keys, head size], with scale and cap."""
        scores = query @ key.mT * self.scale
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores

    def kept_share(self, totals: Tensor) -> Tensor | float:
        """Return what the sinks leave of outputs, given their logsumexps as [tokens, heads]."""
        return 1 if self.sinks is None else (totals - self.sinks.float()).sigmoid()[:, :, None]


@dataclass(frozen=True)
class _Run:
    """Sequences of one shape whose keys are evenly spaced, so that a view holds them as a batch."""

    queries: int
    keys: int
    start: int
    stride: int
    count: int = 1

    def batch(self, keys: Tensor) -> Tensor:
        """View keys or values as [sequences, heads, tokens, head size]."""
        own = keys[self.start : self.start + (self.count - 1) * self.stride + self.keys]
        return own.unfold(0, self.keys, self.stride).mT


@dataclass(frozen=True, eq=False)
class Spans:
    """Where the sequences are. Their queries follow each other, and their keys may leave gaps."""

    queries: Indices  # how many each has
    starts: Indices  # of its keys, ascending
    keys: Indices
    device: torch.device

    @cached_property
    def offsets(self) -> tuple[Tensor, Tensor, int, int]:
        """The cumulative and the longest lengths, of queries and keys, for FlashAttention."""
        ends = self.queries.cumsum()
        edges = np.array([[ends - self.queries, ends], [self.starts, self.starts + self.keys]])
        # A gap becomes a sequence without queries.
        edges = np.unique(edges.transpose(0, 2, 1).reshape(2, -1), axis=1).astype(np.int32)
        queries, keys = (to_device(row, self.device) for row in edges)
        # Given a longest of 1, the kernel takes every sequence to have one query.
        return queries, keys, max(2, int(self.queries.max())), int(self.keys.max())

    @cached_property
    def runs(self) -> list[_Run]:
        """The sequences, in as few batches as their order allows."""
        runs: list[_Run] = []
        for queries, start, keys in np.stack((self.queries, self.starts, self.keys), 1).tolist():
            if runs and ((last := runs[-1]).queries, last.keys) == (queries, keys):
                stride = start - last.start if last.count == 1 else last.stride
                if start == last.start + last.count * stride:
                    runs[-1] = replace(last, stride=stride, count=last.count + 1)
                    continue
            runs.append(_Run(queries, keys, start, stride=1))
        return runs


class VarlenAttention:
    """A loop over the sequences, in fp32. It defines what a kernel must give."""

    def __init__(self, device: torch.device, dtype: torch.dtype = torch.float32) -> None:
        self.device = device
        self.dtype = dtype  # in which keys and values are cached

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, params: AttentionParams
    ) -> Tensor:
        """Do `causal`, under a layer's window, cap and sinks."""
        if params.softcap or params.sinks is not None or _has_effect(params.window, spans):
            return self._in_blocks(query, key, value, spans, params)
        return self.causal(query, key, value, spans, params.scale)

    def causal(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float
    ) -> Tensor:
        """Attend causally, with each sequence's queries at its last keys. There are no gaps."""
        queries = query.transpose(0, 1)[None].split(spans.queries.tolist(), dim=2)
        keys, values = (x.transpose(0, 1)[None].split(spans.keys.tolist(), 2) for x in (key, value))
        outputs = map(partial(self.causal_one, scale=scale), queries, keys, values)
        return torch.cat([output.squeeze(0).transpose(0, 1) for output in outputs]).to(query.dtype)

    def unmasked(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        """Attend to all of a sequence's keys. Also returns the scores' logsumexp, [tokens, heads].

        There are as many heads of queries as of keys, and no gradient. The caller sees to the
        window and the sinks.
        """
        outputs, totals = zip(*self._runs(query, key, value, spans, params), strict=True)
        return torch.cat(outputs), torch.cat(totals)

    def causal_one(self, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """Do `causal` for one sequence, given as [1, heads, tokens, head size]."""
        rows, columns = query.shape[2], key.shape[2]
        if not query.is_cpu:  # with grouped heads, fp32 would get the kernel that holds all scores
            shared = query.shape[1] // key.shape[1]
            key, value = key.repeat_interleave(shared, 1), value.repeat_interleave(shared, 1)
        attend = partial(scaled_dot_product_attention, scale=scale, enable_gqa=True)
        # Idle queries for a short prefix cost less than the keys that a mask would not skip.
        is_long = 2 * rows > columns + _KEY_BLOCK
        # On a CPU fp32 is as fast as bf16 on short sequences, and three times as fast backward.
        if not is_long or emulates_bfloat16(query.device):
            query, key, value = query.float(), key.float(), value.float()
        if is_long:  # each head's keys are read many times, and faster if they lie together
            key, value = key.contiguous(), value.contiguous()
        if is_long or rows == columns:
            output = attend(pad(query, (0, 0, columns - rows, 0)), key, value, is_causal=True)
            return output[:, :, columns - rows :]
        # With the queries reversed, each row of the mask is the one before it, moved by one.
        mask = pad(query.new_zeros(columns), (0, rows - 1), value=-torch.inf).unfold(0, columns, 1)
        return attend(query.flip(2), key, value, mask).flip(2)

    def unmasked_batch(
        self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        """Do `unmasked` for sequences of one shape: [sequences, heads, tokens, head size]."""
        if query.is_cpu and not params.softcap:  # the public function does not give the logsumexp
            kernel = torch._scaled_dot_product_flash_attention_for_cpu
            return kernel(query, key, value, scale=params.scale)
        scores = self.scores(query, key, params)
        return scores.softmax(dim=3) @ value.float(), scores.logsumexp(dim=3)

    def scores(self, query: Tensor, key: Tensor, params: AttentionParams) -> Tensor:
        """Return the fp32 scores of [..., queries, head size] and [..., keys, head size]."""
        return params.scores(query.float(), key.float())

    def _in_blocks(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, params: AttentionParams
    ) -> Tensor:
        """Do `attend` by its formula, for one block of queries and the keys it sees at a time."""
        block, outputs = partial(self._block, params=params), []
        if query.requires_grad or key.requires_grad or value.requires_grad:  # keep no scores
            block = partial(checkpoint, block, use_reentrant=False, preserve_rng_state=False)
        queries = query.split(spans.queries.tolist())
        for own, keys, values in zip(
            queries, *(x.split(spans.keys.tolist()) for x in (key, value)), strict=True
        ):
            end = len(keys) - len(own)
            for rows in own.split(QUERY_BLOCK):
                seen = slice(max(0, end + 1 - (params.window or end + 1)), end := end + len(rows))
                outputs.append(block(rows, keys[seen], values[seen]))
        return torch.cat(outputs)

    def _block(self, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        (rows, heads, _), columns = query.shape, len(key)
        grouped = query.transpose(0, 1).reshape(key.shape[1], -1, query.shape[2])
        scores = self.scores(grouped, key.transpose(0, 1), params).view(heads, rows, columns)
        visible = scores.new_ones((rows, columns), dtype=torch.bool).tril_(columns - rows)
        if params.window:
            visible.triu_(columns - rows + 1 - params.window)
        scores = scores.masked_fill(~visible, -torch.inf)
        weights = scores.softmax(dim=2).view(key.shape[1], -1, columns)
        output = (weights @ value.transpose(0, 1).float()).view(heads, rows, -1).transpose(0, 1)
        if params.sinks is not None:
            output = output * params.kept_share(scores.logsumexp(dim=2).T)
        return output.to(query.dtype)

    def _runs(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, params: AttentionParams
    ) -> Iterator[tuple[Tensor, ...]]:
        parts = query.split([run.count * run.queries for run in spans.runs])
        for run, part in zip(spans.runs, parts, strict=True):
            queries = part.unflatten(0, (run.count, -1)).transpose(1, 2)
            results = self.unmasked_batch(queries, run.batch(key), run.batch(value), params)
            yield tuple(result.transpose(1, 2).flatten(0, 1) for result in results)


class FlashAttention(VarlenAttention):
    """One call of FlashAttention 2 for all sequences. Unlike SDPA, it never turns to cuDNN."""

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, params: AttentionParams
    ) -> Tensor:
        """The kernel has no cap, and no gradient of the logsumexp, which sinks need."""
        has_sinks, window = params.sinks is not None, params.window
        if _is_beyond_flash(query, params) or (has_sinks and torch.is_grad_enabled()):
            return self._in_blocks(query, key, value, spans, params)
        if not (has_sinks or _has_effect(window, spans)):
            return self.causal(query, key, value, spans, params.scale)
        options = {"scale": params.scale, "window_size": ((window or 0) - 1, 0), **_grouping()}
        output, totals = varlen_attn(
            query, key, value, *spans.offsets, return_aux=AuxRequest(lse=True), **options
        )
        result: Tensor = (
            (output * params.kept_share(totals.T)).to(query.dtype) if has_sinks else output
        )
        return result

    def causal(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float
    ) -> Tensor:
        output: Tensor = _causal_kernel()(query, key, value, *spans.offsets, scale)
        return output

    def unmasked(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, params: AttentionParams
    ) -> tuple[Tensor, Tensor]:
        if _is_beyond_flash(query, params):
            return super().unmasked(query, key, value, spans, params)
        output, totals = varlen_attn(
            query, key, value, *spans.offsets, scale=params.scale, return_aux=AuxRequest(lse=True)
        )
        return output, totals.T


def attention_for(device: torch.device, dtype: torch.dtype) -> VarlenAttention:
    """Return the attention of a model. FlashAttention has neither a CPU's nor an fp32 kernel."""
    if device.type == "cpu" or dtype == torch.float32:
        return VarlenAttention(device)
    return FlashAttention(device, dtype)


def _has_effect(window: int | None, spans: Spans) -> bool:
    return window is not None and window < spans.keys.max()


def _is_beyond_flash(query: Tensor, params: AttentionParams) -> bool:
    size = query.shape[2]
    return bool(params.softcap or size > _WIDEST_HEAD or size % _HEAD_MULTIPLE)


def _grouping() -> dict[str, Any]:
    """Return the option that lets queries share keys. torch 2.11 does so without being asked."""
    return {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


@cache
def _causal_kernel() -> Callable[..., Any]:
    """Return FlashAttention 2 from its own package, if installed, which is newer than torch's."""
    # FlashAttention 4 has a package of the same name, without this function.
    package = find_spec("flash_attn") and import_module("flash_attn")
    own = getattr(package, "flash_attn_varlen_func", None)
    log.info("attention is the FlashAttention 2 of %s", "flash-attn" if own else "torch")
    if own:
        return lambda *given: own(*given[:-1], softmax_scale=given[-1], causal=True)
    options: dict[str, Any] = {"window_size": (-1, 0), **_grouping()}
    return lambda *given: varlen_attn(*given[:-1], scale=given[-1], **options)
