"""How many ranks each kind of parallelism gets, and the refusal of what cannot work."""

import math
from dataclasses import dataclass
from pathlib import Path

from grail.model.files import CONFIG_FILE, parse_config, read_json
from grail.model.language_model import empty_module
from grail.model.recurrence import recurrent_layers
from grail.protocol.errors import ConfigError
from grail.rl.config import TrainConfig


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
        model = parse_config(read_json(folder / CONFIG_FILE)).get_text_config()
        family, tp, cp, ep, pp = repr(model.model_type), self.tp, self.cp, self.ep, self.pp
        for kind in ("tp", "ep", "pp"):
            if (degree := getattr(self, kind)) > 1 and not getattr(
                model, f"base_model_{kind}_plan"
            ):
                lacks = "experts that it can split" if kind == "ep" else "plan for that"
                raise ConfigError(
                    f"{_named(**{kind: degree})} cannot split a model of type {family}, in which "
                    f"transformers has no {lacks}: unset it"
                )
        if cp > 1 and any(recurrent_layers(empty_module(read_json(folder / CONFIG_FILE)))):
            raise ConfigError(
                f"{_named(cp=cp)} cannot split a model of type {family}, whose recurrent layers "
                "need a whole sequence: unset it"
            )
        heads = getattr(model, "num_attention_heads", 0)
        _require_divisor(getattr(model, "num_key_value_heads", heads), "key and value heads", tp=tp)
        _require_divisor(heads, "attention heads", cp=cp, tp=tp)
        if ep > 1:
            _require_divisor(
                next(filter(None, (getattr(model, n, 0) for n in _EXPERTS))), "experts", ep=ep
            )
        if pp > model.num_hidden_layers:
            raise ConfigError(
                f"{_named(pp=pp)} needs a layer for each stage, and the model has "
                f"{model.num_hidden_layers}: lower it"
            )


_KINDS = ("pp", "cp", "tp", "ep")
_GROUPS = "GRAIL_DIST_DILOCO_GROUPS"
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")  # by family


def least_ranks(config: TrainConfig) -> int:
    """Return the fewest ranks that can hold one model under these settings."""
    in_stage = math.lcm(config.dist_cp_degree * config.dist_tp_degree, config.dist_ep_degree)
    return config.dist_pp_degree * in_stage


def _require_divisor(count: int, what: str, **degrees: int) -> None:
    if count % math.prod(degrees.values()):
        raise ConfigError(
            f"{_named(' times ', **degrees)} does not divide the model's {count} {what}: "
            "choose a divisor"
        )


def _named(joint: str = " and ", /, **degrees: int) -> str:
    return joint.join(f"GRAIL_DIST_{k.upper()}_DEGREE={n}" for k, n in degrees.items() if n > 1)
