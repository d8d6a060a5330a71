"""Models that compute differently, as other people's software and shortcuts do."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from grail.model.attention import Attend
from grail.model.device import Placement
from grail.model.language_model import LanguageModel
from grail.model.quantization import is_layer_matrix, rounded


@dataclass(frozen=True)
class Variant:
    dtype: torch.dtype = torch.bfloat16
    eager: bool = False
    bits: int | None = None

    def __str__(self) -> str:
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        return (
            f"int{self.bits}" if self.bits else f"{precision} {'eager' if self.eager else 'sdpa'}"
        )

    def load(self, folder: Path, placement: Placement) -> LanguageModel:
        kind = _EagerModel if self.eager else LanguageModel
        model = kind(replace(placement, dtype=self.dtype), may_widen=not self.bits)
        model.load(folder)
        for name, weight in model.module.named_parameters():
            if self.bits and is_layer_matrix(name, weight):
                weight.data = rounded(weight.data, self.bits)
        return model


class _EagerModel(LanguageModel):
    @property
    def attention_dtype(self) -> torch.dtype:
        return self.placement.dtype

    def states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        def eagerly(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            with _EagerAttention(self.placement.dtype):
                return attend(layer, query, key, value, scale)

        return super().states(tokens, positions, eagerly)


class _EagerAttention(TorchFunctionMode):
    """Replaces the fused kernel with `transformers`' eager steps, which round the scores."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.nn.functional.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        query, key, value = (tensor.to(self._dtype) for tensor in args[:3])
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
        scores = query @ key.transpose(2, 3) * kwargs["scale"]
        rows, columns = scores.shape[2:]  # our only mask is the causal one
        visible = scores.new_ones((rows, columns), dtype=torch.bool).tril_(columns - rows)
        scores.masked_fill_(~visible, -torch.inf)
        return scores.softmax(dim=3, dtype=torch.float32).to(self._dtype) @ value
