"""Attention and recurrence over a prefix tree, plugged into `transformers` for any model family."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, pad
from transformers import AttentionInterface

from grail.model.batch import Indices, Segment
from grail.model.device import to_device
from grail.model.recurrence import Forks, Mixer, fork_positions, over_tree, recurrent_layers
from grail.model.varlen import AttentionParams, Spans, VarlenAttention
from grail.protocol.errors import ConfigError

ATTENTION = "grail"

# (layer, query, key, value, params) -> output. Tensors are [tokens, heads, head size].
Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionParams], Tensor]

# What `transformers` passes along that has no bearing on the result.
_INERT_ARGUMENTS = frozenset({"position_ids", "use_cache", "return_dict"})


@dataclass(frozen=True)
class Route:
    """How the tokens of one pass see each other: an `Attend` that serves recurrent layers too."""

    attend: Attend
    # (layer, its stock code, inputs) -> outputs. Tensors are [1, tokens, hidden].
    recur: Callable[[int, Mixer, Tensor], Tensor]

    def __call__(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        return self.attend(layer, query, key, value, params)


@dataclass(frozen=True)
class Prefix:
    """What a pass leaves of its last sequence for a later one, by layer."""

    keys_and_values: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)
    forks: dict[int, Forks] = field(default_factory=lambda: defaultdict(dict))


def _dispatch(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attend: Attend | None = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    dropout: float = 0,
    **others: Any,
) -> tuple[Tensor, None]:
    """Hand each layer's attention to the `attend` that the forward pass was called with."""
    if attend is None:
        raise _out_of_reach(module)
    others |= {"attention_mask": attention_mask, "dropout": dropout or None}
    if asked := [
        name
        for name, given in others.items()
        if name not in _INERT_ARGUMENTS and given is not None and given is not False
    ]:
        raise ConfigError(
            f"grail cannot score this model: its attention uses {', '.join(asked)}. "
            "Use a model of another family"
        )
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    size, own = query.shape[2], value.shape[2]
    params = AttentionParams(scaling or size**-0.5, sliding_window, softcap, s_aux)
    if own == size:
        return attend(module.layer_idx, query, key, value, params)[None], None
    # Latent attention's values are not as wide as its keys, and kernels take one width.
    query, key, value = (pad(x, (0, max(size, own) - x.shape[2])) for x in (query, key, value))
    return attend(module.layer_idx, query, key, value, params)[None, :, :, :own], None


AttentionInterface.register(ATTENTION, _dispatch)


def route_recurrent_layers(module: Any) -> None:
    """Make a model's recurrent layers follow the `attend` of each pass, as its attention does."""
    for part in recurrent_layers(module):
        part.forward = partial(_recur, part)


def _recur(
    part: Any, hidden_states: Tensor, *_: Any, attend: Attend | None = None, **others: Any
) -> Tensor:
    if attend is None:
        raise _out_of_reach(part)
    if not isinstance(attend, Route):
        raise ConfigError("a model with recurrent layers needs its whole row on each device")

    def mixer(inputs: Tensor, state: object) -> Any:
        return type(part).forward(part, inputs, cache=state)

    return attend.recur(part.layer_idx, mixer, hidden_states)


def _out_of_reach(part: Any) -> ConfigError:
    return ConfigError(
        f"grail cannot score this model: its layers pass no arguments on to {type(part).__name__}. "
        "Use a model of another family"
    )


def tree_attention(
    attention: VarlenAttention,
    segments: Sequence[Segment],
    prefix: Prefix | None = None,
    later: Sequence[int] = (),
) -> Route:
    """Return the route of one pass, in which each token sees its own sequence alone.

    A row can be fed in several passes. `prefix` then has what the first segment continues, and is
    left with what the segments of later passes need. Those start at the positions in `later`.
    """
    sequences, continued = _sequences(segments), segments[0].position
    lengths = np.array([len(sequence) for sequence in sequences])
    starts = lengths.cumsum() - lengths
    spans = Spans(np.array([s.length for s in segments]), starts, lengths, attention.device)
    is_shared = any(segment.position for segment in segments[1:])
    places = to_device(np.concatenate(sequences), attention.device) if is_shared else None
    keep = later[0] if later else 0
    kept = slice(starts[-1], starts[-1] + keep)

    def attend(
        layer: int, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        if prefix is not None and continued:
            key, value = map(
                torch.cat, zip(prefix.keys_and_values[layer], (key, value), strict=True)
            )
        if places is not None:
            key, value = _gather(key, places), _gather(value, places)
        if prefix is not None and keep:  # a view would pin the whole row
            prefix.keys_and_values[layer] = (key[kept].clone(), value[kept].clone())
        return attention.attend(query, key, value, spans, params)

    def recur(layer: int, mixer: Mixer, inputs: Tensor) -> Tensor:
        positions = fork_positions([*(segment.position for segment in segments), *later])
        return over_tree(mixer, inputs, segments, positions, prefix.forks[layer] if prefix else {})

    return Route(attend, recur)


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
