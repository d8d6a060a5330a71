"""A LoRA adapter as a PEFT folder: reading one that we can go on training, and its config."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError, safe_open

from grail.model.files import ADAPTER_CONFIG_FILE, CONFIG_FILE, read_json, resolve_model
from grail.protocol.errors import ConfigError
from grail.protocol.schema import describe
from grail.runtime.files import expand_home

ADAPTER_WEIGHTS_FILE = "adapter_model.safetensors"
MAX_RANK = 1024

_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# Each changes what the tensors mean, without adding any of its own.
_VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "rank_pattern", "alpha_pattern"),
    *("alora_invocation_tokens", "layer_replication", "target_parameters"),
)
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others rewrite the base
_REMEDY = "merge it into its base with peft, and start from that model"


class _PeftConfig(BaseModel):
    base_model_name_or_path: str = Field(min_length=1)
    revision: str | None = None
    r: int = Field(ge=1, le=MAX_RANK)
    lora_alpha: float = Field(gt=0, allow_inf_nan=False)
    use_rslora: bool = False


@dataclass(frozen=True)
class Adapter:
    """A PEFT folder of plain LoRA, which adds `alpha / rank * B @ A` to each module's weight."""

    folder: Path
    base: str  # a hub `NAME[@REVISION]`, or a folder
    rank: int
    alpha: float
    modules: tuple[str, ...]

    @classmethod
    def find(cls, name: object) -> "Adapter | None":
        """Read the adapter if `name` is a PEFT folder, and no model's."""
        if not isinstance(name, str):
            return None
        folder = expand_home(name)
        is_adapter = (folder / ADAPTER_CONFIG_FILE).exists() and not (folder / CONFIG_FILE).exists()
        return cls.read(folder.absolute()) if is_adapter else None

    @classmethod
    def read(cls, folder: Path) -> "Adapter":
        """Read a PEFT folder's description. Raises `ConfigError` unless it is plain LoRA."""
        stored = read_json(folder / ADAPTER_CONFIG_FILE)
        unusual = [f"{key} set" for key in _VARIANTS if stored.get(key)]
        if stored.get("peft_type") != "LORA":
            unusual.append(f"peft_type {stored.get('peft_type')!r:.40}")
        if (start := stored.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            unusual.append(f"init_lora_weights {start!r:.40}")
        if unusual:
            raise ConfigError(f"the adapter in {folder} has {unusual[0]}: {_REMEDY}")
        try:
            config = _PeftConfig.model_validate(stored)
        except ValidationError as error:
            raise ConfigError(f"{folder / ADAPTER_CONFIG_FILE}: {describe(error)}") from None
        base = config.base_model_name_or_path
        if config.revision and not expand_home(base).is_dir():
            base += f"@{config.revision}"
        alpha = config.lora_alpha * (math.sqrt(config.r) if config.use_rslora else 1)
        return cls(folder, base, config.r, alpha, _modules(folder))

    def resolve_base(self) -> Path:
        """Return the folder of the model that this adapts."""
        try:
            return resolve_model(self.base)
        except ConfigError as error:
            raise ConfigError(
                f"{error}. That is the base_model_name_or_path in "
                f"{self.folder / ADAPTER_CONFIG_FILE}"
            ) from None

    def write_config(self) -> None:
        """Write the file that `read` and `peft` read."""
        is_local = expand_home(self.base).is_dir()
        name, _, revision = self.base.partition("@")
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": str(expand_home(self.base).absolute()) if is_local else name,
            "revision": None if is_local else revision or None,
            "r": self.rank,
            "lora_alpha": int(self.alpha) if self.alpha == int(self.alpha) else self.alpha,
            "target_modules": self.modules,
        }
        (self.folder / ADAPTER_CONFIG_FILE).write_text(json.dumps(config, indent=2), "utf-8")


def resolve_base(name: str) -> Path:
    """Return the folder of a named model, or of its base if the name is a PEFT folder."""
    return adapter.resolve_base() if (adapter := Adapter.find(name)) else resolve_model(name)


def tensor_name(module: str, factor: str) -> str:
    """Return the name in a PEFT file of a module's factor, A or B."""
    return f"base_model.model.{module}.lora_{factor}.weight"


def _modules(folder: Path) -> tuple[str, ...]:
    try:
        with safe_open(folder / ADAPTER_WEIGHTS_FILE, framework="numpy") as file:
            names = set(file.keys())
    except (OSError, SafetensorError) as error:
        raise ConfigError(
            f"cannot read {folder / ADAPTER_WEIGHTS_FILE} ({error}): save the adapter again, "
            "in safetensors"
        ) from None
    modules = sorted({match[1] for name in names if (match := _TENSOR.fullmatch(name))})
    expected = {tensor_name(module, factor) for module in modules for factor in "AB"}
    if not modules or names != expected:
        odd = min(names ^ expected, default="no tensor")
        raise ConfigError(f"the adapter in {folder} is not plain LoRA ({odd:.120}): {_REMEDY}")
    return tuple(modules)
