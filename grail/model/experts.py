"""Mixtures of experts: where a model has them, and how evenly its tokens use them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor


def expert_layers(module: Any) -> list[Any]:
    """Return the modules that each hold one layer's experts, fused along their first dimension."""
    return [part for part in module.modules() if hasattr(part, "_apply_gate")]


def experts_per_token(module: Any) -> int:
    """Return how many experts of a layer a token goes through."""
    config = module.config.get_text_config()
    names = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    counts = (getattr(config, name, None) for name in names)
    return next((count for count in counts if isinstance(count, int)), 1)


def idle_parameters(module: Any) -> int:
    """Count the parameters of the experts that a token does not go through."""
    used = experts_per_token(module)
    weights = (weight for part in expert_layers(module) for weight in part.parameters())
    return sum(weight.numel() // len(weight) * max(0, len(weight) - used) for weight in weights)


class ExpertLoad:
    """Counts the tokens that each expert gets, in the passes that have a gradient."""

    def __init__(self, module: Any, device: torch.device) -> None:
        layers = expert_layers(module)
        self._sizes = [int(part.num_experts) for part in layers]
        self.counts = torch.zeros(sum(self._sizes), dtype=torch.long, device=device)
        for part, counts in zip(
            layers, self.counts.split(self._sizes) if layers else (), strict=True
        ):
            part.register_forward_pre_hook(partial(_count, counts), with_kwargs=True, prepend=True)

    def metrics(self, counts: Tensor) -> dict[str, float]:
        """Describe counts like ours, which may be summed over ranks.

        `expert_load` is the busiest expert's tokens over its layer's mean, so 1 is even.
        """
        if not counts.any():
            return {}
        layers = [own for own in counts.double().split(self._sizes) if own.any()]
        return {
            "expert_load": max(float(own.max() / own.mean()) for own in layers),
            "idle_experts": float((torch.cat(layers) == 0).double().mean()),
        }


def _count(counts: Tensor, part: Any, given: tuple[Any, ...], named: dict[str, Any]) -> None:
    if torch.is_grad_enabled():
        chosen = next(t for t in (*given, *named.values()) if not t.is_floating_point()).flatten()
        counts.index_add_(0, chosen, torch.ones_like(chosen, dtype=counts.dtype))
