"""Which columns of a table an environment reads, and one row's values of them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class Pairs(tuple[tuple[str, Any], ...]):
    """A JSON object's pairs, so that a repeated key can be told."""


class Numeral(str):
    """A number in JSON, as it was written."""


@dataclass(frozen=True)
class Columns:
    """The columns that an environment reads from a table.

    Each key is the name that `Fields` knows a column by, and each value lists the names that it
    may have in a file, in lower case with `_` for spaces and hyphens. The first that the file has
    is used, and `meta.gold` is the field `gold` of the column `meta`. A file without a required
    column is refused, and other columns are ignored.
    """

    required: Mapping[str, Sequence[str]]
    optional: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def locate(self, header: Sequence[str]) -> dict[str, int]:
        """Return each column's index. Raises `ValueError` if one is missing or repeated."""
        return {column: place[0] for column, place in self.places(header).items()}

    def places(self, header: Sequence[str]) -> dict[str, tuple[int, list[str]]]:
        """Return each column's index, and the path to its value within that cell."""
        names, places = list(map(plain_name, header)), {}
        for column, aliases in {**self.required, **self.optional}.items():
            paths = (path for alias in aliases for path in ([alias], alias.split(".")))
            if found := next((path for path in paths if path[0] in names), None):
                if names.count(found[0]) > 1:
                    raise ValueError(f"has {found[0]!r} twice: remove one")
                places[column] = (names.index(found[0]), found[1:])
            elif column in self.required:
                raise ValueError(
                    f"has the fields [{', '.join(name[:30] for name in header[:16])}]: it needs "
                    f"{' or '.join(aliases)}, or another name by --columns {column}=NAME"
                )
        return places

    def key_for(self, name: str) -> str | None:
        """Return the key that goes by this name, itself or in files."""
        known = {**self.required, **self.optional}
        return name if name in known else next((k for k in known if name in known[k]), None)

    def renamed(self, names: Mapping[str, str]) -> "Columns":
        """Return these columns under an operator's names, by key. An empty name drops one."""
        given = {key: (plain_name(name),) for key, name in names.items() if name}
        taken = {name for [name] in given.values()}

        def rest(columns: Mapping[str, Sequence[str]]) -> dict[str, Sequence[str]]:
            return {key: [n for n in columns[key] if n not in taken] for key in columns}

        optional = {key: left for key, left in rest(self.optional).items() if key not in names}
        return Columns(rest(self.required) | given, optional)


@dataclass(frozen=True)
class Fields:
    """One row of a table, as `RowEnvironment.read_row` gets it.

    `text` and `texts` read the same from every file format. They raise `ValueError` for a bad
    value, which `read_row` lets through so that the operator is told where the row is.
    """

    where: str  # the file and the line, for messages
    values: Mapping[str, Any]  # by the keys of `Columns`, as the file has them
    decimal_commas: bool = False  # a spreadsheet that writes `;` between cells may write 1,5
    names: Mapping[str, str] = field(default_factory=dict)  # in the file, by the same keys
    unused: dict[str, None] = field(default_factory=dict)  # names, shared by a source's rows
    notes: list[str] = field(default_factory=list)  # how it was read. Each is logged once a source
    folder: Path | None = None  # of its file, where the images that it names are

    def text(self, column: str, may_be_empty: bool = False) -> str:
        """Return a value as text. It must not be blank or missing, unless `may_be_empty`."""
        text = as_text(self.values.get(column), column)
        if not (may_be_empty or text.strip()):
            raise ValueError(f"its {column} is empty")
        return text

    def texts(self, column: str) -> tuple[str, ...]:
        """Return a list of texts, as JSON and Parquet can hold. A missing one is empty."""
        values = self.values.get(column) or []
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise ValueError(f"its {column} is not a list of texts")
        return tuple(map(str, values))

    def pass_over(self, columns: Iterable[str]) -> None:
        """Count these columns among those that the operator is told go unused."""
        self.unused.update((self.names[key], None) for key in columns if key in self.names)


def plain_name(name: str) -> str:
    """Return a column's name in lower case, with `_` for spaces and hyphens."""
    return "_".join(name.lower().replace("-", " ").split())


def as_text(value: object, what: str) -> str:
    """Return text, a number or a missing value as text."""
    if isinstance(value, float):
        value = None if math.isnan(value) else repr(value).removesuffix(".0")
    if isinstance(value, list | tuple | dict | bytes):
        raise ValueError(f"its {what} is not text or a number")
    text = str(value).lower() if isinstance(value, bool) else str("" if value is None else value)
    return text.replace("\r\n", "\n")


def as_object(value: object) -> dict[str, Any] | None:
    """Return an object of JSON or Parquet by plain names, or None for any other value."""
    if not isinstance(value, Pairs | dict):
        return None
    pairs = value.items() if isinstance(value, dict) else value
    named = {plain_name(str(name)): item for name, item in pairs}
    if len(named) < len(value):
        raise ValueError("has an object that names a field twice: remove one")
    return named
