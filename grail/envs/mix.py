"""What an operator asked for, as in `gsm8k=3,custom/number`, with its data read."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from grail.envs.base import Environment, RowEnvironment
from grail.envs.data.hub import Hub, download
from grail.envs.data.rows import MAX_PUBLISHED_BYTES, Dataset, Row, digest_of, encode_rows
from grail.envs.data.tables import read_table
from grail.envs.registry import canonical_id, find_env, installed_ids
from grail.model.files import data_file
from grail.protocol.errors import ConfigError
from grail.protocol.policy import MAX_ENVS, MAX_WEIGHT, EnvSpec, ThinkingMode
from grail.runtime.files import expand_home

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """One entry of a mix: an environment, its variant and its weight."""

    kind: type[Environment]
    variant: str | None
    weight: int

    def __str__(self) -> str:
        variant = f"/{self.variant}" if self.variant else ""
        return f"{self.kind.id}{variant}{f'={self.weight}' if self.weight > 1 else ''}"


@dataclass(frozen=True)
class Mix:
    """A policy's environments, and their data as read from its source."""

    specs: tuple[EnvSpec, ...]
    datasets: Mapping[str, Dataset]  # by digest, with their held-out rows

    def files(self) -> dict[str, bytes]:
        """Return the files to publish beside the weights. They hold no held-out row."""
        files = {data_file(digest): encode_rows(data) for digest, data in self.datasets.items()}
        if (size := sum(map(len, files.values()))) > MAX_PUBLISHED_BYTES:
            raise ConfigError(
                f"the training rows take {size:,} bytes, and a checkpoint can hold "
                f"{MAX_PUBLISHED_BYTES:,}: use fewer"
            )
        return files


@dataclass(frozen=True)
class _Source:
    """The rows that a file or the hub holds, before any is held out."""

    rows: Sequence[Row]
    held_out: Sequence[Row] = ()  # if the source has such a split of its own
    name: str | None = None  # on the hub. A file's path is nobody else's business


def parse_choices(text: str) -> list[Choice]:
    """Parse a list of `ID[/VARIANT][=WEIGHT]`."""
    choices = [_parse_choice(part) for part in text.split(",")]
    if len(choices) > MAX_ENVS or len({choice.kind for choice in choices}) < len(choices):
        raise ConfigError(f"a mix holds up to {MAX_ENVS} environments, each once, unlike {text!r}")
    return choices


def read_mix(text: str, data: str | None, all_held_out: bool = False) -> Mix:
    """Parse a mix and read its data. `all_held_out` is for evaluating on every row."""
    choices = parse_choices(text)
    sources = data_by_env(choices, data)
    specs, datasets = [], {}
    for choice in choices:
        kind, digest, source_name = choice.kind, None, None
        if issubclass(kind, RowEnvironment):
            source = _read_source(kind, choice.variant, sources.get(kind.id))
            if all_held_out or not kind.holds_out_rows:
                dataset = Dataset(source.rows, [*source.rows, *source.held_out])
            else:
                dataset = Dataset.split(source.rows, source.held_out)
            if not dataset.train:
                raise ConfigError(f"all rows of {source.name} are held out: use other data")
            digest, source_name = digest_of(dataset), source.name
            datasets[digest] = dataset
        specs.append(
            EnvSpec(
                id=kind.id,
                version=kind.version,
                variant=choice.variant,
                weight=choice.weight,
                data_digest=digest,
                data_source=source_name,
            )
        )
    return Mix(tuple(specs), datasets)


def read_env(text: str, data: str | None, mode: ThinkingMode, splits: bool) -> Environment:
    """Open one environment outside any policy. Unless it `splits`, a seed is a row's number."""
    choice, *others = choices = parse_choices(text)
    if others:
        raise ConfigError(f"{text!r} is a mix: name one environment")
    kind, path, dataset = choice.kind, data_by_env(choices, data).get(choice.kind.id), None
    if issubclass(kind, RowEnvironment):
        source = _read_source(kind, choice.variant, path)
        dataset = Dataset([*source.rows, *source.held_out])
        if splits and kind.holds_out_rows:
            dataset = Dataset.split(source.rows, source.held_out)
    return kind(mode, choice.variant, dataset)


def data_by_env(choices: Sequence[Choice], data: str | None) -> dict[str, str]:
    """Return each environment's source, from `data`: one source, or `ENV=SOURCE,ENV=SOURCE`."""
    readers = [choice.kind.id for choice in choices if issubclass(choice.kind, RowEnvironment)]
    if data is None:
        return {}
    if not readers:
        raise ConfigError(f"{choices[0].kind.id} makes its own problems: leave out --data")
    if re.match(r"[\w-]+=", data) and not expand_home(data).exists():
        pairs = [part.partition("=") for part in re.split(r",\s*(?=[\w-]+=)", data)]
        sources = {canonical_id(name): source for name, _, source in pairs}
        if sources.keys() - set(readers) or len(sources) < len(pairs):
            raise ConfigError(f"--data may name only {', '.join(readers)}, each once")
        return sources
    if len(readers) > 1:
        example = ",".join(f"{reader}=FILE" for reader in readers)
        raise ConfigError(f"several environments read data: pass --data {example}")
    return {readers[0]: data}


def _parse_choice(text: str) -> Choice:
    named, has_weight, weight = (part.strip() for part in text.partition("="))
    name, _, variant = named.partition("/")
    if not (kind := find_env(canonical_id(name))):
        raise ConfigError(f"unknown environment {name!r}: choose {', '.join(installed_ids())}")
    if (variant := variant.lower()) and variant not in kind.variants:
        remedy = f"choose {', '.join(kind.variants)}" if kind.variants else "leave it out"
        raise ConfigError(f"{kind.id} has no variant {variant!r}: {remedy}")
    if has_weight and not (re.fullmatch(r"[0-9]{1,9}", weight) and 0 < int(weight) <= MAX_WEIGHT):
        raise ConfigError(f"the weight of {kind.id} must be a whole number from 1 to {MAX_WEIGHT}")
    return Choice(kind, variant or next(iter(kind.variants), None), int(weight or 1))


def _read_source(kind: type[RowEnvironment], variant: str | None, data: str | None) -> _Source:
    default = kind.default_data(variant)
    if data is None:
        if default is None:
            raise ConfigError(f"{kind.id} needs your data: pass a file with --data")
        if not isinstance(default, Hub):
            return _Source(default)
        hub = default
    elif (path := expand_home(data)).exists() or not (named := Hub.named(data)):
        return _Source(_read_rows(kind, variant, [path], skips=False))
    elif isinstance(default, Hub) and (named.name, named.folder) == (default.name, None):
        hub = replace(default, revision=named.revision)
    else:
        hub = named
    files = download(hub)
    # An operator can correct a file, but not the hub.
    train = _read_rows(kind, variant, files.train, skips=True)
    held_out = _read_rows(kind, variant, files.held_out, skips=True) if files.held_out else []
    return _Source(train, held_out, files.source)


def _read_rows(
    kind: type[RowEnvironment], variant: str | None, paths: Sequence[Path], skips: bool
) -> list[Row]:
    rows, faults = [], []
    for path in paths:
        for fields in read_table(path, kind.columns):
            try:
                row = kind.read_row(fields, variant)
                row.model_dump_json()  # half of a surrogate pair fails here, not when published
            except ValueError as error:
                faults.append(f"{fields.where}: {str(error)[:300]}")
                if not skips:
                    raise ConfigError(f"{faults[0]}: correct or remove that row") from None
            else:
                rows.append(row)
    if not rows:
        raise ConfigError(f"no usable row in {faults[0] if faults else paths[0]}")
    if faults:
        log.warning("left out %d rows that cannot be graded, such as %s", len(faults), faults[0])
    return rows
