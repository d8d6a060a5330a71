"""What a run keeps of its policy when it goes on, and how one policy differs from another."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

from grail.envs.base import RowEnvironment
from grail.envs.data.hub import Hub
from grail.envs.data.pictures import Sight, blind
from grail.envs.data.rows import Dataset, open_rows
from grail.envs.mix import Choice, Mix, columns_by_env, data_by_env, parse_choices, read_choice
from grail.protocol.errors import ConfigError, GrailError
from grail.protocol.policy import EnvSpec, Policy
from grail.trainer.config import PolicyConfig
from grail.trainer.private_rows import open_private_rows

log = logging.getLogger(__name__)


def settings_of(policy: Policy) -> dict[str, object]:
    """Return the settings that give this policy, by field, but for its data."""
    market = policy.market.model_dump() if policy.market else {}
    if market and not market.pop("fixed_demand"):
        market["demand"] = 0
    limits = policy.episode.model_dump() if policy.episode else {}
    if limits.get("max_tokens") == policy.context_length:
        limits["max_tokens"] = None
    return {
        **{f"episode_{name}": value for name, value in limits.items()},
        "revision": policy.revision,
        **{name.replace("outlier", "tolerance_outlier"): v for name, v in market.items()},
        "env_id": ",".join(map(_entry, policy.envs)),
        "thinking_mode": policy.thinking_mode,
        "answer_format": policy.answer_format,
        "system_prompt": policy.system_prompt,
        "chat_template": policy.chat_template,
        "proof": policy.proof,
        "trainer_max_length": policy.context_length,
        **{f"gen_{name}": value for name, value in policy.sampling},
        **{f"tolerance_{name}": value for name, value in policy.tolerances},
    }


def _entry(spec: EnvSpec) -> str:
    return f"{spec.label or ''}:{spec.name}={spec.weight}".removeprefix(":").removesuffix("=1")


def names_all_data(config: PolicyConfig) -> bool:
    """Return whether the environments are set, and the data of each that reads any."""
    if "env_id" not in config.model_fields_set:
        return False
    choices = parse_choices(config.env_id)
    readers = {choice.key for choice in choices if choice.reads_rows}
    return readers <= data_by_env(choices, config.env_data).keys()


def kept_mix(
    config: PolicyConfig,
    earlier: Policy,
    folder: Path | None,
    private: Path | None = None,
    sees: Sight = blind,
) -> Mix:
    """Read a mix, in which an environment with no data set keeps its rows of `earlier`.

    `folder` holds those rows as they were published, and `private` those with private columns.
    """
    choices, specs = parse_choices(config.env_id), {(s.key, s.id): s for s in earlier.envs}
    sources, parts = data_by_env(choices, config.env_data), []
    names = columns_by_env(choices, config.env_columns, sources)
    for choice in choices:
        source, spec = sources.get(choice.key), specs.get((choice.key, choice.kind.id))
        if source is None and spec and spec.whole_digest:
            held = private if spec.private_digest else folder
            parts.append(_kept(choice, names[choice.key], spec, spec.whole_digest, held, sees))
        else:
            parts.append(read_choice(choice, source, names[choice.key], sees=sees))
    return Mix.joined(parts)


def _kept(
    choice: Choice,
    names: Mapping[str, str],
    spec: EnvSpec,
    digest: str,
    folder: Path | None,
    sees: Sight,
) -> Mix:
    """Prefer the rows' source, which alone has the held-out ones, if it still gives the same."""
    kind = choice.kind
    whole = {"data_digest": digest, "private_digest": None}
    kept = spec.model_copy(update={"weight": choice.weight, "version": kind.version, **whole})
    is_same = choice.variant == spec.variant and spec.version in (
        kind.version,
        *kind.former_versions,
    )
    default = kind.default_data(spec.variant) if issubclass(kind, RowEnvironment) else None
    why = "they came from a file"
    if spec.data_source or not (default is None or isinstance(default, Hub)):
        try:
            mix = read_choice(choice, spec.data_source, names, sees=sees)
        except GrailError as error:
            why = str(error)
        else:
            reads_alike = is_same and spec.version == kind.version  # a correction may mend rows
            if digest in mix.datasets or (spec.data_source and not reads_alike):
                return mix
            why = "their source gives other rows"
    if not is_same or (folder is None and not spec.private_digest):
        raise ConfigError(f"the rows of {choice} must be read again ({why}): set GRAIL_ENV_DATA")
    is_published = not spec.private_digest
    rows = (
        open_rows(digest, folder) if folder and is_published else open_private_rows(folder, spec)
    ).train
    if issubclass(kind, RowEnvironment) and not kind.holds_out_rows:
        return Mix((kept,), {digest: Dataset(rows, rows)})
    log.warning(
        "%s keeps its training rows. It is left out of evaluations until GRAIL_ENV_DATA names "
        "its data again, since held-out rows are never published (%s)",
        spec.key,
        why,
    )
    return Mix((kept,), {digest: Dataset(rows)})


def log_changes(old: Policy, new: Policy) -> None:
    """Log each field in which a policy differs from the one before it."""
    for change in differences(_fields(old), _fields(new)):
        log.warning("the policy changes: %s", change)


def differences(old: Mapping[str, object], new: Mapping[str, object]) -> Iterator[str]:
    """Describe each value that differs."""
    for name in {**old, **new}:
        if old.get(name) != new.get(name):
            before, after = ("none" if f.get(name) in (None, "") else f[name] for f in (old, new))
            yield f"{name} from {before!s:.200} to {after!s:.200}"


def _fields(policy: Policy) -> dict[str, object]:
    """Flatten a policy. A field that has a setting goes by that name."""
    by_settings = {"envs", "sampling", "tolerances", "context_length", "market", "episode"}
    fields = settings_of(policy) | policy.model_dump(exclude=by_settings)
    for spec in policy.envs:
        rest = spec.model_dump(exclude={"id", "variant", "weight", "label"})
        fields |= {f"{spec.key}.{name}": value for name, value in rest.items()}
    return fields
