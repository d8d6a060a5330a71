"""fp32 products with bf16 weights, for a CPU.

The weights stay in their mapped file, which all processes share, and are upcast a block at a
time. That is exact, nearly as fast as an fp32 copy in each process, and several times as fast as
emulated bf16.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from grail.model.device import emulates_bfloat16

_BLOCK_WEIGHTS = 500_000  # stays in the cache
_FEW_ROWS = 128  # up to here, a product is faster with the weights on the left


def needs_upcasting(stored: torch.dtype, dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether weights stored as `stored` are upcast in each product with `dtype`."""
    if stored != torch.bfloat16 or device.type != "cpu":
        return False
    return dtype == torch.float32 or emulates_bfloat16(device)


def can_upcast(module: Any) -> bool:
    """Return whether all of a model's matrices are in the plain layers that `upcast` knows."""
    return all(
        type(part) in (torch.nn.Linear, torch.nn.Embedding)
        for part in module.modules()
        if any(weight.dim() > 1 for weight in part.parameters(recurse=False))
    )


def upcast(module: Any, dtype: torch.dtype) -> None:
    """Give a bf16 model activations of `dtype`, and fp32 products. It can no longer be trained."""
    for part in module.modules():
        if isinstance(part, torch.nn.Linear):
            part.forward = partial(_linear_layer, part)  # type: ignore[method-assign]
        elif isinstance(part, torch.nn.Embedding):
            part.register_forward_hook(lambda part, tokens, embedded: embedded.to(dtype))
        else:  # only vectors. `LayerNorm` refuses two precisions, and others would round to bf16
            for tensor in (*part.parameters(recurse=False), *part.buffers(recurse=False)):
                if tensor.dtype == torch.bfloat16:
                    tensor.data = tensor.data.to(dtype)


def product(inputs: Tensor, weight: Tensor) -> Tensor:
    """Multiply [rows, in] by [out, in] -> [rows, out], in the precision of the inputs."""
    if not needs_upcasting(weight.dtype, inputs.dtype, inputs.device):
        return inputs @ weight.T
    size, wide = max(1, _BLOCK_WEIGHTS // weight.shape[1] // 16) * 16, inputs.float()
    result = wide.new_empty(len(inputs), len(weight))
    for block, part in zip(weight.split(size), result.split(size, dim=1), strict=True):
        if len(inputs) <= _FEW_ROWS:
            part.copy_((block.float() @ wide.T).T)
        else:
            torch.mm(wide, block.float().T, out=part)
    return result.to(inputs.dtype)


def _linear_layer(layer: torch.nn.Linear, inputs: Tensor) -> Tensor:
    result: Tensor = product(inputs.flatten(0, -2), layer.weight).unflatten(0, inputs.shape[:-1])
    return result if layer.bias is None else result.add_(layer.bias)
