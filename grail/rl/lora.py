"""LoRA (arXiv:2106.09685) on `peft`'s layers: adding it, starting it, and merging it.

The base is never written to. Merging reads it from its file again, so rounding cannot pile up.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.pytorch_utils import Conv1D

from grail.model.adapter import ADAPTER_WEIGHTS_FILE, Adapter, tensor_name
from grail.model.files import weight_files
from grail.model.language_model import empty_module
from grail.model.stored import StoredWeights, read_config, stored_tensors
from grail.protocol.errors import ConfigError, OutageError
from grail.protocol.hashing import tagged_hash, tagged_int
from grail.rl.config import TrainConfig
from grail.rl.distributed import local
from grail.runtime.checksums import checksum

_NAME = "default"  # peft's, for a model's only adapter
_ALL = "all-linear"
_IDENTITY_FILE = "lora.json"


def adapted_modules(module: Any, targets: Sequence[str]) -> dict[str, Any]:
    """Return the linear layers that the targets name, by their whole names or their endings."""
    head = module.get_output_embeddings()
    linear = {
        name: part
        for name, part in module.named_modules()
        if isinstance(part, torch.nn.Linear | Conv1D) and part is not head
    }
    if not targets or _ALL in targets:
        return linear
    if unknown := [t for t in targets if not any(_is_named(name, [t]) for name in linear)]:
        known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
        raise ConfigError(
            f"LoRA cannot adapt {unknown[0]!r:.120} in this model: "
            f"choose GRAIL_LORA_TARGETS among {known}"
        )
    return {name: part for name, part in linear.items() if _is_named(name, targets)}


def going_on_from(adapter: Adapter | None, config: TrainConfig) -> TrainConfig:
    """Return the config with an adapter's shape. Raises `ConfigError` if it was given another."""
    if adapter is None:
        return config
    if clash := _clashing_setting(adapter, config):
        raise ConfigError(
            f"the adapter in {adapter.folder} has {clash}: unset that, or merge the adapter into "
            "its base and start from that model"
        )
    shape = {"lora_rank": adapter.rank, "lora_alpha": adapter.alpha}
    return config.model_copy(update=shape | {"lora_targets": adapter.modules})


def _clashing_setting(adapter: Adapter, config: TrainConfig) -> str | None:
    """Describe the first LoRA setting that was given, and that the adapter does not have."""
    given, targets = config.model_fields_set, config.lora_targets
    if "lora_rank" in given and config.lora_rank != adapter.rank:
        return f"rank {adapter.rank}, and GRAIL_LORA_RANK is {config.lora_rank}"
    if "lora_alpha" in given and config.lora_alpha != adapter.alpha:
        return f"alpha {adapter.alpha:g}, and GRAIL_LORA_ALPHA is {config.lora_alpha:g}"
    has_all = all(any(_is_named(name, [t]) for name in adapter.modules) for t in targets)
    has_no_other = all(_is_named(name, targets) for name in adapter.modules)
    if targets and _ALL not in targets and not (has_all and has_no_other):
        own = ",".join(sorted({name.rpartition(".")[2] for name in adapter.modules}))
        return f"the targets {own}, and GRAIL_LORA_TARGETS is {','.join(targets):.200}"
    return None


def has_shape(adapter: Adapter, config: TrainConfig, base: Path) -> bool:
    """Return whether these settings make an adapter like this one, of the model in `base`."""
    module = empty_module(read_config(base))
    modules = tuple(sorted(adapted_modules(module, config.lora_targets)))
    wanted = (config.lora_rank, config.lora_alpha, modules)
    return wanted == (adapter.rank, adapter.alpha, adapter.modules)


class LoRA:
    """The adapters of a model, which it adds in place. All of the model's own weights freeze."""

    def __init__(self, module: Any, config: TrainConfig, base: Path) -> None:
        from peft import LoraConfig, inject_adapter_in_model  # slow to import

        self.rank, self.alpha, self.base = config.lora_rank, config.lora_alpha, base
        chosen = adapted_modules(module, config.lora_targets)
        stored = StoredWeights(base, module)
        self._stored = {stored.stored_name(f"{name}.weight"): name for name in chosen}
        self._buffers = {stored.stored_name(name) for name, _ in module.named_buffers()}
        # A tied head that the file holds all the same.
        names = dict(module.named_parameters(remove_duplicate=False))
        self._copies = names.keys() - dict(module.named_parameters()).keys()
        if renamed := [name for name in chosen if not stored.stored_name(f"{name}.weight")]:
            raise ConfigError(
                f"{base} stores {renamed[0]} in another shape, so an adapter could not be "
                "merged into it: leave it out of GRAIL_LORA_TARGETS"
            )
        self._is_transposed = any(isinstance(part, Conv1D) for part in chosen.values())
        options: dict[str, Any] = {"lora_alpha": self.alpha, "fan_in_fan_out": self._is_transposed}
        inject_adapter_in_model(
            LoraConfig(r=self.rank, target_modules=list(chosen), **options), module
        )
        self._module = module
        self._layers = {name: module.get_submodule(name) for name in sorted(chosen)}
        # From the name of each factor in the model to that in a PEFT file.
        self._factors = {
            f"{name}.lora_{factor}.{_NAME}.weight": tensor_name(name, factor)
            for name in self._layers
            for factor in "AB"
        }

    def base_parameters(self) -> dict[str, Tensor]:
        """Return the frozen parameters, under the names that they had without adapters."""
        return {
            name.replace(".base_layer.", "."): weight
            for name, weight in self._module.named_parameters()
            if name not in self._factors
        }

    def initialize(self, masters: Mapping[str, Tensor], adapter: Adapter | None) -> None:
        """Fill the masters from a PEFT folder, or else so that every rank starts as the base."""
        stored = load_file(adapter.folder / ADAPTER_WEIGHTS_FILE) if adapter else {}
        for name, master in masters.items():
            whole = stored.get(self._factors[name]) if adapter else _fresh(name, master.shape)
            if whole is None or whole.shape != master.shape or not whole.isfinite().all():
                raise ConfigError(
                    f"the adapter does not fit its base, {self.base}: {self._factors[name]} is "
                    "absent, misshapen or not finite"
                )
            if isinstance(master, DTensor):
                mesh, placements = master.device_mesh, master.placements
                whole = distribute_tensor(whole, mesh, placements, src_data_rank=None)
            local(master).detach().copy_(local(whole))

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Have the model compute as its base.

        peft's own switch also freezes the adapters, whose backward pass may be still to come.
        """
        try:
            for layer in self._layers.values():
                layer.set_scale(_NAME, 0)
            yield
        finally:
            for layer in self._layers.values():
                layer.set_scale(_NAME, 1)

    def as_stored(self, masters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return factors under their names in a PEFT file."""
        return {self._factors[name]: master for name, master in masters.items()}

    def merged(self, factors: Mapping[str, Tensor], device: torch.device) -> dict[str, Tensor]:
        """Return the base plus the adapter on the host: summed in fp32, and then in bf16."""
        tensors = {}
        for name, file in stored_tensors(self.base):
            if name in self._copies:
                continue
            weight, module = file.get_tensor(name), self._stored.get(name)
            if module:
                a, b = (factors[tensor_name(module, factor)].to(device) for factor in "AB")
                pair = (a.T, b.T) if self._is_transposed else (b, a)
                weight = weight.to(device, torch.float32, copy=True)
                weight.addmm_(*pair, alpha=self.alpha / self.rank)
            is_rounded = weight.is_floating_point() and name not in self._buffers
            tensors[name] = weight.bfloat16().cpu() if is_rounded else weight
        return tensors

    def write(self, factors: dict[str, Tensor], folder: Path, base_name: str) -> None:
        """Write the adapter alone, as a PEFT folder that names its base."""
        folder.mkdir(parents=True, exist_ok=True)
        write_tensors(factors, folder / ADAPTER_WEIGHTS_FILE)
        Adapter(folder, base_name, self.rank, self.alpha, tuple(self._layers)).write_config()

    def identity(self) -> str:
        """Describe all that gives the factors their meaning. It reads the whole base."""
        modules = tagged_hash("lora-modules", *self._layers).hex()[:16]
        shape = {"rank": self.rank, "alpha": float(self.alpha), "modules": modules}
        base = tagged_hash("lora-base", *map(checksum, weight_files(self.base))).hex()[:16]
        return json.dumps({"format": 1, **shape, "base": base})


def mark_save(folder: Path, identity: str | None) -> None:
    """Note in a save which adapter its tensors are of. A save of all weights has no note."""
    if identity:
        (folder / _IDENTITY_FILE).write_text(identity, encoding="utf-8")


def saved_identity(folder: Path) -> str | None:
    """Return what `mark_save` noted."""
    path = folder / _IDENTITY_FILE
    return path.read_text(encoding="utf-8") if path.exists() else None


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write a safetensors file. A full disk is an outage."""
    try:
        save_file(tensors, path, metadata={"format": "pt"})
    except (SafetensorError, OSError) as error:
        raise OutageError(f"cannot write {path}: {error}") from error


def _is_named(name: str, targets: Sequence[str]) -> bool:
    return any(name == target or name.endswith(f".{target}") for target in targets)


def _fresh(name: str, shape: torch.Size) -> Tensor:
    """Start as peft does, with A uniform and B zero, but from a seed that all ranks share."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    noise, bound = torch.Generator().manual_seed(tagged_int("lora", name)), shape[1] ** -0.5
    return torch.empty(shape).uniform_(-bound, bound, generator=noise)
