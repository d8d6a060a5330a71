"""Attention over a prefix tree, plugged into `transformers` for any model family."""

import logging
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from grail.model.batch import Segment
from grail.protocol.errors import ConfigError

ATTENTION = "grail"

# (layer, query, key, value, scale) -> output. Tensors are [batch, heads, tokens, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
# (query, key, value, scale) -> output, for one sequence.
Kernel = Callable[[Tensor, Tensor, Tensor, float], Tensor]
KVCache = dict[int, tuple[Tensor, Tensor]]  # by layer

# What `transformers` passes along that has no bearing on the result.
_INERT_ARGUMENTS = frozenset({"position_ids", "use_cache"})

log = logging.getLogger(__name__)


def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    attend: Attend,
    dropout: float = 0,
    **others: Any,
) -> tuple[Tensor, None]:
    """Hand each layer's attention to the `attend` that the forward pass was called with."""
    others |= {"attention_mask": attention_mask, "dropout": dropout or None}
    if asked := [
        n for n, given in others.items() if n not in _INERT_ARGUMENTS and given is not None
    ]:
        raise ConfigError(
            f"grail cannot score this model: its attention uses {', '.join(asked)}. "
            "Use a model with plain, full attention"
        )
    return attend(module.layer_idx, query, key, value, scaling).transpose(1, 2), None


AttentionInterface.register(ATTENTION, _dispatch)


@cache
def _flash_attn() -> Callable[..., Tensor] | None:
    """FlashAttention 2 from its own package, which is newer than the copy inside torch."""
    # FlashAttention 4 has a package of the same name, without this function.
    package = find_spec("flash_attn") and import_module("flash_attn")
    function: Callable[..., Tensor] | None = getattr(package, "flash_attn_func", None)
    log.info("attention is the FlashAttention 2 of %s", "flash-attn" if function else "torch")
    return function


def causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    """Attend causally, with the queries at the last of the keys' positions."""
    rows, columns = query.shape[2], key.shape[2]
    if query.is_cuda:
        if query.dtype != torch.float32 and (flash := _flash_attn()):
            rows_first = (tensor.transpose(1, 2) for tensor in (query, key, value))
            return flash(*rows_first, softmax_scale=scale, causal=True).transpose(1, 2)
        lazy = causal_lower_right(rows, columns)  # lets the flash kernel skip the mask
        return scaled_dot_product_attention(query, key, value, lazy, scale=scale, enable_gqa=True)
    # On a CPU fp32 is as fast as bf16, and three times as fast backward on short completions.
    mask = None
    if rows < columns:
        mask = torch.ones(rows, columns, dtype=torch.bool).tril_(columns - rows)
    return scaled_dot_product_attention(
        query.float(),
        key.float(),
        value.float(),
        mask,
        is_causal=mask is None,
        scale=scale,
        enable_gqa=True,
    ).to(query.dtype)


def tree_attention(
    segments: Sequence[Segment],
    kernel: Kernel = causal_attention,
    cache: KVCache | None = None,
    keep: int = 0,
) -> Attend:
    """Return the attention of one pass, in which each token sees its own sequence alone.

    A row can be fed in several passes. `cache` then has what the first segment continues, and is
    left with the first `keep` tokens of the last segment's sequence.
    """
    lengths = [segment.length for segment in segments]

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        keys, values = (cache or {}).get(layer, (key, value))
        parts, outputs = (x.split(lengths, dim=2) for x in (query, key, value)), []
        for segment, q, k, v in zip(segments, *parts, strict=True):
            if shared := segment.position:
                k, v = (
                    torch.cat((keys[:, :, :shared], k), 2),
                    torch.cat((values[:, :, :shared], v), 2),
                )
            keys, values = k, v
            outputs.append(kernel(q, keys, values, scale))
        if cache is not None and keep:  # a view would pin the whole row
            cache[layer] = (keys[:, :, :keep].clone(), values[:, :, :keep].clone())
        return torch.cat(outputs, dim=2)

    return attend
