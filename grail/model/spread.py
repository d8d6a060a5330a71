"""A model's layers over several devices, in one process, for passes without gradients.

Embedding, head and attention stay on the first device, and so callers see a model on that one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from grail.model.attention import Attend, Route
from grail.model.varlen import AttentionParams


def spread(module: Any, layers: Sequence[Any], devices: Sequence[torch.device]) -> None:
    """Move a model to the devices. Each gets a run of its `layers`, and about as many weights."""
    if len(devices) == 1:
        module.to(devices[0])
        return
    sizes = [sum(p.numel() for p in layer.parameters()) for layer in layers]
    outside = sum(p.numel() for p in module.parameters()) - sum(sizes)
    home, places = devices[0], [devices[n] for n in assign_layers(sizes, outside, len(devices))]
    away = [(layer, place) for layer, place in zip(layers, places, strict=True) if place != home]
    for layer, place in away:
        layer.to(place)
        layer.register_forward_pre_hook(partial(_enter, home, place), with_kwargs=True)
    if away:
        layers[-1].register_forward_hook(lambda _, __, output: _moved(output, home))
    _move_all_but(module, {layer for layer, _ in away}, home)


def assign_layers(sizes: Sequence[int], outside: int, devices: int) -> list[int]:
    """Return each layer's device, if the first also holds `outside` weights."""
    total = outside + sum(sizes)
    middles = (outside + end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True))
    return [int(devices * middle / total) for middle in middles]


def _move_all_but(module: torch.nn.Module, kept: set[Any], device: torch.device) -> None:
    if module not in kept:
        module._apply(lambda tensor: tensor.to(device), recurse=False)
        for child in module.children():
            _move_all_but(child, kept, device)


def _enter(home: torch.device, place: torch.device, _: Any, args: Any, kwargs: Any) -> Any:
    route = kwargs["attend"]
    visit = Route(partial(_attend_at, home, route), route.recur)
    return _moved(args, place), _moved(kwargs, place) | {"attend": visit}


def _attend_at(
    home: torch.device,
    attend: Attend,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
) -> Tensor:
    params = replace(params, sinks=_moved(params.sinks, home))
    return attend(layer, query.to(home), key.to(home), value.to(home), params).to(query.device)


def _moved(tree: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), tree)
