"""A model under FSDP2. It is built without memory, and each rank reads only its own rows."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from transformers import AutoConfig, AutoModelForCausalLM

from grail.model.attention import ATTENTION
from grail.model.device import Placement
from grail.model.files import weight_files
from grail.model.language_model import LanguageModel, does_not_fit
from grail.trainer.learning.kernels import choose_attention, tune_layers
from grail.trainer.learning.scorer import Scorer
from grail.trainer.learning.team import Team
from grail.trainer.method import Method


def local(tensor: Tensor) -> Tensor:
    """The part that this rank holds, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor


class Shards:
    def __init__(
        self, folder: Path, placement: Placement, method: Method, learns: bool, team: Team
    ) -> None:
        config, device = AutoConfig.from_pretrained(folder), placement.device
        self.model = LanguageModel(placement)
        with torch.device("meta"):
            module: Any = AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation=ATTENTION
            )
        self.model.module = module.eval().requires_grad_(learns)
        tune_layers(module, method, device)
        self.scorer = Scorer(self.model, choose_attention(method, device))

        options: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (team.size,)),
            "mp_policy": MixedPrecisionPolicy(placement.dtype, torch.float32),
        }
        if method.offloads:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=device.type == "cuda")
        for layer in module.base_model.layers:
            fully_shard(layer, **options)
        fully_shard(self.scorer, reshard_after_forward=not learns, **options)
        self.scorer.to_empty(device="cpu" if method.offloads else device)
        # Its frequencies are computed, and not in any file.
        module.base_model.rotary_emb = type(module.base_model.rotary_emb)(config).to(device)

        self.masters: dict[str, Tensor] = dict(module.named_parameters())
        _read_rows(folder, self.masters, team)

    def refresh(self) -> None:
        """FSDP casts the masters anew for each pass."""


def _read_rows(folder: Path, masters: dict[str, Tensor], team: Team) -> None:
    waiting = dict(masters)
    for path in weight_files(folder):
        with safe_open(path, framework="pt") as file:
            for name in waiting.keys() & file.keys():
                master, stored = waiting.pop(name), file.get_slice(name)
                if list(master.shape) != stored.get_shape():
                    raise does_not_fit(folder, name)
                start, own = team.rank * -(-len(master) // team.size), local(master)
                if len(own):
                    own.copy_(stored[start : start + len(own)])
    if waiting:
        raise does_not_fit(folder, min(waiting))
