"""How many ranks each kind of parallelism gets, and the refusal of what cannot work."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grail.model.experts import expert_layers
from grail.model.files import CONFIG_FILE, read_json
from grail.model.language_model import empty_module
from grail.protocol.errors import ConfigError
from grail.rl.config import TrainConfig

_KINDS = ("pp", "cp", "tp", "ep")
_GROUPS = "GRAIL_DIST_DILOCO_GROUPS"


@dataclass(frozen=True)
class MeshShape:
    """The ranks as a grid of replicas * pp * dp * cp * tp, in which the last are neighbours.

    A replica holds one whole model. FSDP shards over dp * cp. Experts are laid over the same ranks
    in another way: `ep` of them share the experts out, and FSDP shards over the rest of a stage.
    """

    replicas: int = 1
    pp: int = 1
    dp: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1

    @classmethod
    def of(cls, config: TrainConfig, ranks: int) -> "MeshShape":
        """Lay out this many ranks as the settings ask. Raises `ConfigError` if they do not fit."""
        pp, cp, tp, ep = (getattr(config, f"dist_{kind}_degree") for kind in _KINDS)
        if ep > 1 and ep % tp:
            raise ConfigError(
                f"{_named(ep=ep)} must be 1 or a multiple of {_named(tp=tp)}, since the ranks "
                "that split a layer also split its experts"
            )
        least, groups = least_ranks(config), config.dist_diloco_groups
        if ranks % (needed := least * (groups or 1)):
            asked = [_named(pp=pp, cp=cp, tp=tp, ep=ep), f"{_GROUPS}={groups}" * bool(groups)]
            raise ConfigError(
                f"with {' and '.join(filter(None, asked))}, the ranks must be a multiple of "
                f"{needed}, and there are {ranks}: change that, or GRAIL_DIST_NPROC"
            )
        replicas = groups or (1 if config.strategy == "fsdp2" else ranks // least)
        return cls(replicas, pp, ranks // (replicas * pp * cp * tp), cp, tp, ep)

    @property
    def fsdp(self) -> int:
        return self.dp * self.cp

    @property
    def stage_ranks(self) -> int:
        return self.fsdp * self.tp

    @property
    def replica_ranks(self) -> int:
        return self.pp * self.stage_ranks

    def share_of(self, rank: int) -> int:
        """Return which of a step's `replicas * dp` shares of the batch a rank works on."""
        return rank // self.replica_ranks * self.dp + rank % self.stage_ranks // (self.cp * self.tp)

    def describe(self) -> str:
        """Name the degrees above 1, as in "tp 4, cp 2"."""
        return ", ".join(f"{k} {getattr(self, k)}" for k in _KINDS if getattr(self, k) > 1)

    def require_fit(self, folder: Path) -> None:
        """Raise `ConfigError` unless the model in a folder can be split so."""
        if not self.describe():
            return
        module = empty_module(read_json(folder / CONFIG_FILE))
        config, experts = module.config.get_text_config(), expert_layers(module)
        obstacles = {
            "tp": not module.base_model.tp_plan and "transformers has no plan for that",
            "ep": not (module.ep_plan and experts) and "it has no experts that can be split",
            "pp": not _is_chain(module) and "it is more than an embedding, layers and a head",
        }
        for kind, obstacle in obstacles.items():
            if (degree := getattr(self, kind)) > 1 and obstacle:
                raise ConfigError(
                    f"{_named(**{kind: degree})} cannot split a model of type "
                    f"{module.config.model_type!r}, since {obstacle}: unset it"
                )
        heads = getattr(config, "num_attention_heads", 0)
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        _require_divisor(key_heads, "key and value heads", tp=self.tp)
        _require_divisor(heads, "attention heads", cp=self.cp, tp=self.tp)
        for layer in experts:
            _require_divisor(layer.num_experts, "experts", ep=self.ep)
        if self.pp > config.num_hidden_layers:
            raise ConfigError(
                f"{_named(pp=self.pp)} needs a layer for each stage, and the model has "
                f"{config.num_hidden_layers}: lower it"
            )


def least_ranks(config: TrainConfig) -> int:
    """Return the fewest ranks that can hold one model under these settings."""
    in_stage = math.lcm(config.dist_cp_degree * config.dist_tp_degree, config.dist_ep_degree)
    return config.dist_pp_degree * in_stage


def _is_chain(module: Any) -> bool:
    """Return whether a model's layers hand each other nothing but hidden states, as stages do."""
    parts = {name.partition(".")[0] for name, _ in module.base_model.named_parameters()}
    shares_keys = getattr(module.config, "num_kv_shared_layers", 0)
    return bool(module.pp_plan) and parts == {"embed_tokens", "layers", "norm"} and not shares_keys


def _require_divisor(count: int, what: str, **degrees: int) -> None:
    if count % math.prod(degrees.values()):
        raise ConfigError(
            f"{_named(' times ', **degrees)} does not divide the model's {count} {what}: "
            "choose a divisor"
        )


def _named(joint: str = " and ", /, **degrees: int) -> str:
    return joint.join(f"GRAIL_DIST_{k.upper()}_DEGREE={n}" for k, n in degrees.items() if n > 1)
