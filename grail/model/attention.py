"""Attention over a prefix tree, plugged into `transformers` for any model family."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from transformers import AttentionInterface

from grail.model.batch import Indices, Segment
from grail.model.device import to_device
from grail.model.varlen import Spans, VarlenAttention
from grail.protocol.errors import ConfigError

ATTENTION = "grail"

# (layer, query, key, value, scale) -> output. Tensors are [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor, float], Tensor]
Prefix = dict[int, tuple[Tensor, Tensor]]  # a sequence's keys and values, by layer

# What `transformers` passes along that has no bearing on the result.
_INERT_ARGUMENTS = frozenset({"position_ids", "use_cache"})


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
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attend(module.layer_idx, query, key, value, scaling)[None], None


AttentionInterface.register(ATTENTION, _dispatch)


def tree_attention(
    attention: VarlenAttention,
    segments: Sequence[Segment],
    prefix: Prefix | None = None,
    keep: int = 0,
) -> Attend:
    """Return the attention of one pass, in which each token sees its own sequence alone.

    A row can be fed in several passes. `prefix` then has what the first segment continues, and is
    left with the first `keep` tokens of the last segment's sequence.
    """
    sequences, continued = _sequences(segments), segments[0].position
    lengths = np.array([len(sequence) for sequence in sequences])
    starts = lengths.cumsum() - lengths
    spans = Spans(np.array([s.length for s in segments]), starts, lengths, attention.device)
    is_shared = any(segment.position for segment in segments[1:])
    places = to_device(np.concatenate(sequences), attention.device) if is_shared else None
    kept = slice(starts[-1], starts[-1] + keep)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        if prefix is not None and continued:
            key, value = map(torch.cat, zip(prefix[layer], (key, value), strict=True))
        if places is not None:
            key, value = _gather(key, places), _gather(value, places)
        if prefix is not None and keep:  # a view would pin the whole row
            prefix[layer] = (key[kept].clone(), value[kept].clone())
        return attention.causal(query, key, value, spans, scale)

    return attend


def _sequences(segments: Sequence[Segment]) -> list[Indices]:
    """Return where each segment's whole sequence is, among the prefix and the tokens fed."""
    sequences, end = [np.arange(segments[0].position)], segments[0].position
    for segment in segments:
        own = np.arange(end, end := end + segment.length)
        sequences.append(np.concatenate((sequences[-1][: segment.position], own)))
    return sequences[1:]


def _gather(tensor: Tensor, places: Tensor) -> Tensor:
    # Indexing would add up a shared token's gradients in no fixed order.
    return embedding(places, tensor.flatten(1)).view(-1, *tensor.shape[1:])
