"""What an operator asked for, as in `gsm8k=3,custom/number`, with its data read."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from grail.envs.base import Environment, RowEnvironment
from grail.envs.data.columns import plain_name
from grail.envs.data.hub import Hub
from grail.envs.data.layouts import COLUMNS
from grail.envs.data.pictures import Sight, SightedColumns, blind
from grail.envs.data.rows import (
    MAX_INLINE_BYTES,
    Dataset,
    Source,
    digest_of,
    published_lines,
    published_size,
    without_columns,
    write_rows,
)
from grail.envs.data.sources import Reader
from grail.envs.registry import canonical_id, find_env, installed_ids, is_built_in, kind_of
from grail.model.files import data_file
from grail.protocol.errors import ConfigError
from grail.protocol.policy import MAX_ENVS, MAX_WEIGHT, EnvSpec, ThinkingMode
from grail.runtime.files import expand_home, staged

_LABELLED = re.compile(r"\s*([a-z][\w-]{0,63})\s*:(.*)", re.ASCII | re.IGNORECASE)
_ENTRY = r"[\w-]+(?:/[\w-]+)?="

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """One entry of a mix: an environment, its variant and its weight."""

    kind: type[Environment]
    variant: str | None
    weight: int
    label: str | None = None  # tells apart entries of one environment

    @property
    def key(self) -> str:
        return self.label or self.kind.id

    @property
    def reads_rows(self) -> bool:
        return issubclass(self.kind, RowEnvironment)

    def __str__(self) -> str:
        label = f"{self.label}:" if self.label else ""
        variant = f"/{self.variant}" if self.variant else ""
        return f"{label}{self.kind.id}{variant}{f'={self.weight}' if self.weight > 1 else ''}"


@dataclass(frozen=True)
class Mix:
    """A policy's environments, and their data as read from its source."""

    specs: tuple[EnvSpec, ...]
    datasets: Mapping[str, Dataset]  # by digest, with their held-out rows

    @classmethod
    def joined(cls, parts: Sequence["Mix"]) -> "Mix":
        """Join entries. If their rows do not fit in a checkpoint, all are published apart."""
        datasets = {digest: rows for part in parts for digest, rows in part.datasets.items()}
        sizes: dict[str | None, int] = {d: published_size(rows) for d, rows in datasets.items()}
        apart = sizes if sum(sizes.values()) > MAX_INLINE_BYTES else {}
        specs = (spec for part in parts for spec in part.specs)
        placed = (s.model_copy(update={"data_bytes": apart.get(s.data_digest)}) for s in specs)
        return cls(tuple(placed), datasets)

    def withheld(self) -> "Mix":
        """Return this mix as revision 2 publishes it. `datasets` still has the whole rows too."""
        shown = Mix.joined([self._withheld(spec) for spec in self.specs])
        return Mix(shown.specs, {**shown.datasets, **self.datasets})

    def _withheld(self, spec: EnvSpec) -> "Mix":
        kind, whole = kind_of(spec), spec.data_digest
        if not whole:
            return Mix((spec,), {})
        if not kind.private_columns:
            return Mix((spec,), {whole: self.datasets[whole]})
        rows, unseen = without_columns(self.datasets[whole], kind.private_columns)
        if unseen and not is_built_in(kind.id):
            _report_unseen(kind, unseen)
        digests = {"data_digest": (digest := digest_of(rows)), "private_digest": whole}
        return Mix((spec.model_copy(update=digests),), {digest: rows})

    def files(self) -> dict[str, bytes]:
        """Return the files to publish beside the weights. They hold no held-out row."""
        inline = (s.data_digest for s in self.specs if s.data_digest and not s.data_bytes)
        return {data_file(d): b"".join(published_lines(self.datasets[d])) for d in inline}

    def save(self, folder: Path) -> None:
        """Write all training rows into a folder, in place of any others."""
        for digest, dataset in self.datasets.items():
            with staged(folder / data_file(digest)) as draft:
                write_rows(dataset, draft)
        for path in folder.glob(data_file("*")):
            if path.name not in map(data_file, self.datasets):
                path.unlink()


def _report_unseen(kind: type[Environment], unseen: set[str]) -> None:
    """Tell of private columns that no row has, since what was meant would be published."""
    problem = (
        f"no row of {kind.id} has its private column {min(unseen)!r}: private_columns names "
        '"answer" and keys of a Row\'s details'
    )
    if issubclass(kind, RowEnvironment) and unseen & kind.columns.required.keys():
        raise ConfigError(f"{problem}, and no column of the file")
    log.warning("%s", problem)


def parse_choices(text: str) -> list[Choice]:
    """Parse a list of `[LABEL:]ID[/VARIANT][=WEIGHT]`. A repeated id is labelled `ID_VARIANT`."""
    choices = [_parse_choice(part) for part in text.split(",")]
    counts = Counter(choice.key for choice in choices)
    choices = [
        replace(c, label=f"{c.key}_{c.variant}") if c.variant and counts[c.key] > 1 else c
        for c in choices
    ]
    if len(choices) > MAX_ENVS or len({choice.key for choice in choices}) < len(choices):
        raise ConfigError(
            f"a mix holds up to {MAX_ENVS} environments, each once or under labels as in "
            f"a:custom,b:custom, unlike {text!r}"
        )
    return choices


def read_mix(
    text: str,
    data: str | None,
    all_held_out: bool = False,
    columns: str | None = None,
    sees: Sight = blind,
) -> Mix:
    """Parse a mix and read its data. `all_held_out` is for evaluating on every row."""
    choices = parse_choices(text)
    sources = data_by_env(choices, data)
    names = columns_by_env(choices, columns, sources)
    return Mix.joined(
        [read_choice(c, sources.get(c.key), names[c.key], all_held_out, sees) for c in choices]
    )


def read_choice(
    choice: Choice,
    data: str | None,
    names: Mapping[str, str],
    all_held_out: bool = False,
    sees: Sight = blind,
) -> Mix:
    """Read one entry of a mix. `names` are its columns', by key."""
    kind, digest, source_name, datasets = choice.kind, None, None, {}
    if issubclass(kind, RowEnvironment):
        source, source_name = _read_source(kind, choice, data, names, sees)
        if all_held_out or not kind.holds_out_rows:
            dataset = Dataset(source.rows[: source.own_split], source.rows)
        else:
            dataset = source.split()
        if not dataset.train:
            raise ConfigError(
                f"all rows of {source_name or data} are in its test split too: use other data"
            )
        digest = digest_of(dataset)
        datasets[digest] = dataset
    spec = EnvSpec(
        id=kind.id,
        version=kind.version,
        variant=choice.variant,
        weight=choice.weight,
        label=choice.label,
        data_digest=digest,
        data_source=source_name,
    )
    return Mix((spec,), datasets)


def read_env(
    text: str, data: str | None, mode: ThinkingMode, splits: bool, columns: str | None = None
) -> Environment:
    """Open one environment outside any policy. Unless it `splits`, a seed is a row's number."""
    choice, *others = choices = parse_choices(text)
    if others:
        raise ConfigError(f"{text!r} is a mix: name one environment")
    kind, path, dataset = choice.kind, data_by_env(choices, data).get(choice.key), None
    names = columns_by_env(choices, columns, {})[choice.key]
    if issubclass(kind, RowEnvironment):
        source, _ = _read_source(kind, choice, path, names, blind)
        dataset = source.split() if splits and kind.holds_out_rows else Dataset(source.rows)
    return kind(mode, choice.variant, dataset)


def data_by_env(choices: Sequence[Choice], data: str | None) -> dict[str, str]:
    """Return each entry's source by key, from `data`: one source, or `ENV=SOURCE,ENV=SOURCE`."""
    readers = [choice for choice in choices if choice.reads_rows]
    if data is None:
        return {}
    if not readers:
        raise ConfigError(
            f"{choices[0].kind.id} makes its own problems: pass --env custom to use your own, "
            "or leave out --data"
        )
    first = re.match(_ENTRY, data)
    is_path = not first or expand_home(data).exists()
    if first and not is_path and ("/" not in first[0] or _named(first[0][:-1], readers)):
        pairs = [part.partition("=") for part in re.split(rf",\s*(?={_ENTRY})", data)]
        sources = {c.key: source for name, _, source in pairs if (c := _named(name, readers))}
        if len(sources) < len(pairs):
            raise ConfigError(f"--data may name only {_keys(readers)}, each once")
        return sources
    if len(readers) > 1:
        example = ",".join(f"{reader.key}=FILE" for reader in readers)
        raise ConfigError(f"several environments read data: pass --data {example}")
    return {readers[0].key: data}


def columns_by_env(
    choices: Sequence[Choice], columns: str | None, sources: Mapping[str, str]
) -> dict[str, dict[str, str]]:
    """Return each entry's names of columns by key, from a list of `[ENV.]KEY=NAME`.

    Without `ENV`, a name is for the entries that have `sources`, or for all if none has.
    """
    names: dict[str, dict[str, str]] = {choice.key: {} for choice in choices}
    kinds = {c.key: c.kind for c in choices if issubclass(c.kind, RowEnvironment)}
    for part in filter(str.strip, (columns or "").split(",")):
        if not kinds:
            raise ConfigError(
                f"{choices[0].kind.id} makes its own problems: pass --env custom with --data, "
                "or leave out --columns"
            )
        left, has_name, name = (text.strip() for text in part.partition("="))
        env, _, key = left.rpartition(".")
        only = _named(env, [choice for choice in choices if choice.reads_rows])
        if not has_name or (env and not only):
            raise ConfigError(
                f"--columns takes KEY=NAME, or ENV.KEY=NAME for one of {', '.join(kinds)}, "
                f"unlike {part!r}"
            )
        wanted = {e: kinds[e].columns for e in ([only.key] if only else sources or kinds)}
        found = {e: k for e, known in wanted.items() if (k := known.key_for(plain_name(key)))}
        if not found:
            keys = dict.fromkeys(k for c in wanted.values() for k in (*c.required, *c.optional))
            raise ConfigError(f"--columns has no key {key!r}: choose {', '.join(keys)}")
        for entry, column in found.items():
            if column in names[entry] or (not name and column in wanted[entry].required):
                raise ConfigError(f"--columns must give {entry}'s {column} one name")
            names[entry][column] = name
    return names


def _named(name: str, choices: Sequence[Choice]) -> Choice | None:
    """Return the one entry that goes by a label, an id or `ID/VARIANT`."""
    env, _, variant = name.partition("/")
    if variant:
        wanted = (canonical_id(env), variant.lower())
        found = [choice for choice in choices if (choice.kind.id, choice.variant) == wanted]
    else:
        found = [choice for choice in choices if choice.key in (plain_name(env), canonical_id(env))]
    return found[0] if len(found) == 1 else None


def _keys(choices: Iterable[Choice]) -> str:
    return ", ".join(choice.key for choice in choices)


def _parse_choice(text: str) -> Choice:
    labelled = _LABELLED.fullmatch(text)
    label, text = (labelled[1].lower().replace("-", "_"), labelled[2]) if labelled else (None, text)
    named, has_weight, weight = (part.strip() for part in text.partition("="))
    name, _, variant = named.partition("/")
    if not (kind := find_env(canonical_id(name))):
        raise ConfigError(f"unknown environment {name!r}: choose {', '.join(installed_ids())}")
    if (variant := variant.lower()) and variant not in kind.variants:
        remedy = f"choose {', '.join(kind.variants)}" if kind.variants else "leave it out"
        raise ConfigError(f"{kind.id} has no variant {variant!r}: {remedy}")
    if has_weight and not (re.fullmatch(r"[0-9]{1,9}", weight) and 0 < int(weight) <= MAX_WEIGHT):
        raise ConfigError(f"the weight of {kind.id} must be a whole number from 1 to {MAX_WEIGHT}")
    return Choice(kind, variant or next(iter(kind.variants), None), int(weight or 1), label)


def _read_source(
    kind: type[RowEnvironment],
    choice: Choice,
    data: str | None,
    names: Mapping[str, str],
    sees: Sight,
) -> tuple[Source, str | None]:
    default = kind.default_data(choice.variant)
    if data is None and not isinstance(default, Hub):
        if default is None:
            raise ConfigError(f"{choice.key} needs your data: pass a file with --data")
        return Source.store(default), None
    columns = kind.columns.renamed(names)
    if kind.columns is COLUMNS:  # a plug-in's own column `image` is its own business
        columns = SightedColumns(columns.required, columns.optional, cache(sees))
    reader = Reader(columns, lambda fields: kind.read_row(fields, choice.variant))
    return reader.read(data, default if isinstance(default, Hub) else None)
