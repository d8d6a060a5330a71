"""Which revision of the protocol a run's settings ask for, and which of them do not suit it."""

import logging
from typing import TypeVar

from grail.config import variable_name
from grail.envs.base import defines_play
from grail.envs.mix import parse_choices
from grail.protocol.constants import MAINNET
from grail.protocol.errors import ConfigError
from grail.trainer.config import PolicyConfig

MARKET_SETTINGS = (
    *("burn", "demand", "group_size", "cost_length"),
    *("audit_tokens", "tolerance_outlier_rate"),
)
_OF_REVISION_1 = ("proof", "gen_top_p", "gen_top_k", "gen_repetition_penalty")
_DEFAULTS = {name: field.default for name, field in PolicyConfig.model_fields.items()}
_PROMPT_ROOM = _DEFAULTS["trainer_max_length"] - MAINNET.token_cap

_Config = TypeVar("_Config", bound=PolicyConfig)

log = logging.getLogger(__name__)


def settled(
    config: _Config, published_env: str | None = None, quiet: bool = False, has_vision: bool = False
) -> _Config:
    """Return the config under the revision that it names or needs, or raise `ConfigError`.

    `published_env` is its mix, if a network is to work on that, and `has_vision` says that the
    network's model takes images.
    """
    given, need = config.model_fields_set, _need(config, published_env)
    need = need or ("a model that takes images" if has_vision else None)
    if config.revision == 1 and not need:
        return config
    if config.revision == 1 and "revision" in given:
        raise ConfigError(
            f"{need} needs protocol revision 2, and the revision is set to 1: "
            "pass --revision 2, or set GRAIL_REVISION=2"
        )
    if unsuited := _departing(config, _OF_REVISION_1):
        why = f"{need} needs revision 2" if need else "this run is under revision 2"
        remedy = "unset one of them" if need else "unset it, or pass --revision 1"
        raise ConfigError(f"{unsuited[0]} belongs to protocol revision 1, and {why}: {remedy}")
    if config.revision == 1 and not quiet:
        log.info("protocol revision 2 is selected, since %s needs it", need)
    if _departing(config, ("tolerance_sketch_error",)) and not quiet:
        log.warning("GRAIL_TOLERANCE_SKETCH_ERROR has no effect: revision 2 has no sketches")

    # A run that moves over has kept these, without their being set.
    changes = {"revision": 2} | {name: _DEFAULTS[name] for name in _OF_REVISION_1}
    if config.gen_max_tokens > MAINNET.token_cap and "trainer_max_length" not in given:
        fitting = config.gen_max_tokens + _PROMPT_ROOM
        changes["trainer_max_length"] = max(config.trainer_max_length, fitting)
    return config.model_copy(update=changes)


def _need(config: PolicyConfig, published_env: str | None) -> str | None:
    """Return the first thing in a config that revision 1 cannot do."""
    needs = _departing(config, MARKET_SETTINGS)
    if config.gen_max_tokens > MAINNET.token_cap:
        needs.append(f"GRAIL_GEN_MAX_TOKENS over {MAINNET.token_cap}")
    kinds = [choice.kind for choice in parse_choices(config.env_id)]
    needs += [f"the play of {kind.id}" for kind in kinds if defines_play(kind)]
    needs += [f"an image of {kind.id}" for kind in kinds if kind.shows_images]
    kinds = [choice.kind for choice in parse_choices(published_env)] if published_env else []
    needs += [f"the private grader of {kind.id}" for kind in kinds if kind.trainer_only]
    return next(iter(needs), None)


def _departing(config: PolicyConfig, names: tuple[str, ...]) -> list[str]:
    """Describe those of these settings that are set to something other than their default."""
    values = {name: getattr(config, name) for name in names if name in config.model_fields_set}
    return [f"{variable_name(n)}={value}" for n, value in values.items() if value != _DEFAULTS[n]]
