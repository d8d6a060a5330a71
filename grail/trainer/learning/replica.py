"""A whole model on one rank, with fp32 master weights: a step is smaller than bf16 can show."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from grail.model.device import Placement
from grail.model.language_model import LanguageModel
from grail.trainer.learning.kernels import choose_attention, tune_layers
from grail.trainer.learning.scorer import Scorer
from grail.trainer.method import Method


class Replica:
    """Computes in the placement's precision, as samplers do, and keeps all sums in fp32."""

    def __init__(self, folder: Path, placement: Placement, method: Method, learns: bool) -> None:
        self.model = LanguageModel(placement, may_widen=False)
        self.model.load(folder)
        tune_layers(self.model.module, method, placement.device)
        self.scorer = Scorer(self.model, choose_attention(method, placement.device))
        self._weights = dict(self.model.module.named_parameters()) if learns else {}
        home = torch.device("cpu") if method.offloads else placement.device
        self.masters: dict[str, Tensor] = {}
        for name, weight in self._weights.items():
            master = self.masters[name] = weight.detach().to(home, torch.float32, copy=True)
            master.grad = torch.zeros_like(master)
            is_alike = (weight.dtype, weight.device) == (master.dtype, master.device)
            weight.data = master if is_alike else weight.data.clone()  # not a view of its file
            weight.requires_grad_(True)
            weight.register_post_accumulate_grad_hook(partial(_move_gradient, master.grad))

    def refresh(self) -> None:
        """After the masters have changed."""
        for name, weight in self._weights.items():
            weight.data.copy_(self.masters[name])


def _move_gradient(total: Tensor, weight: Tensor) -> None:
    if weight.grad is not None:
        total.add_(weight.grad.to(total.device))
        weight.grad = None
