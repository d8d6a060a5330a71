"""Reads a table as people save one: JSON lines, a JSON array, CSV or Parquet, gzipped or not."""

import codecs
import csv
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from grail.protocol.errors import ConfigError

SUFFIXES = (".csv", ".gz", ".json", ".jsonl", ".ndjson", ".parquet", ".tsv")
MAX_FILE_BYTES = 256 << 20
MAX_ROWS = 1_000_000

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # that may come before a CSV file's header
_BLANK = re.compile(r"[\s\ufeff]*")


@dataclass(frozen=True)
class Columns:
    """The columns that an environment reads from a table.

    Each key is the name that `Fields` knows a column by, and each value lists the names that it
    may have in a file, in lower case with `_` for spaces and hyphens. The first that the file has
    is used. A file without a required column is refused, and other columns are ignored.
    """

    required: Mapping[str, Sequence[str]]
    optional: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def locate(self, header: Sequence[str]) -> dict[str, int]:
        """Return each column's index. Raises `ValueError` if one is missing or repeated."""
        names = [re.sub(r"[\s-]+", "_", name.strip().lower()) for name in header]
        places = {}
        for column, aliases in {**self.required, **self.optional}.items():
            if found := next((alias for alias in aliases if alias in names), None):
                if names.count(found) > 1:
                    raise ValueError(f"has {found!r} twice: remove one")
                places[column] = names.index(found)
            elif column in self.required:
                seen = ", ".join(name[:30] for name in header[:8])
                raise ValueError(f"has the fields [{seen}]: it needs {' or '.join(aliases)}")
        return places


@dataclass(frozen=True)
class Fields:
    """One row of a table, as `RowEnvironment.read_row` gets it.

    `text` and `texts` read the same from every file format. They raise `ValueError` for a bad
    value, which `read_row` lets through so that the operator is told where the row is.
    """

    where: str  # the file and the line, for messages
    values: Mapping[str, Any]  # by the keys of `Columns`, as the file has them
    decimal_commas: bool = False  # a spreadsheet that writes `;` between cells may write 1,5

    def text(self, column: str, may_be_empty: bool = False) -> str:
        """Return a value as text. It must not be blank or missing, unless `may_be_empty`."""
        value = self.values.get(column)
        if isinstance(value, float):
            value = None if math.isnan(value) else repr(value).removesuffix(".0")
        if isinstance(value, list | tuple | dict | bytes):
            raise ValueError(f"its {column} is not text or a number")
        text = (
            str(value).lower() if isinstance(value, bool) else str("" if value is None else value)
        )
        if not (may_be_empty or text.strip()):
            raise ValueError(f"its {column} is empty")
        return text.replace("\r\n", "\n")

    def texts(self, column: str) -> tuple[str, ...]:
        """Return a list of texts, as JSON and Parquet can hold. A missing one is empty."""
        values = self.values.get(column) or []
        if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
            raise ValueError(f"its {column} is not a list of texts")
        return tuple(values)


def read_table(path: Path, columns: Columns) -> Iterator[Fields]:
    """Yield the rows of a file that are not blank."""
    try:
        content = _read_bytes(path)
        if content.startswith(b"PAR1"):
            rows = _parquet_rows(path, content, columns)
        else:
            text = _decode(content)
            rows = (_json_rows if _is_json(path, text) else _csv_rows)(path, text, columns)
        yield from islice(rows, MAX_ROWS)
        if next(rows, None):
            raise ValueError(f"has over {MAX_ROWS:,} rows: use fewer")
    except ValueError as error:
        raise ConfigError(f"{path} {error}") from None


def _read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2).startswith(b"\x1f\x8b")
            content = (gzip.GzipFile(fileobj=file) if is_packed else file).read(MAX_FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"is over {MAX_FILE_BYTES:,} bytes: use fewer rows")
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise ValueError("is a workbook or an archive: save the table as CSV in UTF-8")
    return content


def _decode(content: bytes) -> str:
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not UTF-8 text: save the file as UTF-8") from None
    if "\0" in text:
        raise ValueError("is not UTF-8 text: save it as UTF-8")
    return re.sub(r"\r+\n?", lambda ends: "\n" * (1 if "\n" in ends[0] else len(ends[0])), text)


def _is_json(path: Path, text: str) -> bool:
    if path.suffix.lower() in (".csv", ".tsv"):
        return False
    return "json" in "".join(path.suffixes).lower() or text.lstrip().startswith(("{", "["))


class _Object(tuple[tuple[str, Any], ...]):
    """A JSON object's pairs, so that a repeated key can be told."""


def _json_rows(path: Path, text: str, columns: Columns) -> Iterator[Fields]:
    for where, value in _json_values(text):
        if not isinstance(value, _Object):
            raise ValueError(f"{where} is not a JSON object: write one for each row")
        try:
            places = columns.locate([key for key, _ in value])
        except ValueError as error:
            raise ValueError(f"{where} {error}") from None
        yield Fields(f"{path} {where}", {name: value[at][1] for name, at in places.items()})


def _json_values(text: str) -> Iterator[tuple[str, Any]]:
    # Numbers stay as they were written.
    decoder = json.JSONDecoder(object_pairs_hook=_Object, parse_int=str, parse_float=str)
    line, previous, end = 1, 0, 0
    while (blank := _BLANK.match(text, end)) and (start := blank.end()) < len(text):
        line, previous = line + text.count("\n", previous, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(f"line {error.lineno} is not JSON ({error.msg}): correct it") from None
        except RecursionError:
            raise ValueError(f"line {line} is nested too deeply: flatten it") from None
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, start=1))
        else:
            yield f"line {line}", value


def _csv_rows(path: Path, text: str, columns: Columns) -> Iterator[Fields]:
    if not text.strip():
        return
    lines = io.StringIO(text).readlines()
    skipped, delimiter, header = _csv_header(lines, columns)
    places = columns.locate(header)
    csv.field_size_limit(MAX_FILE_BYTES)
    reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"line {line} has more cells than the header: "
                    f"put quotes around text that holds {delimiter!r}"
                )
            if any(cell.strip() for cell in cells) and cells != header:
                values = {name: cells[at] for name, at in places.items() if at < len(cells)}
                yield Fields(f"{path} line {line}", values, decimal_commas=delimiter == ";")
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"line {line} is not CSV ({error}): check its quotes") from None


def _csv_header(lines: Sequence[str], columns: Columns) -> tuple[int, str, list[str]]:
    """Return how many lines to skip, the delimiter, and the header's cells."""
    candidates = [
        (number, delimiter, _cells(line, delimiter))
        for number, line in enumerate(lines[:_TITLE_LINES], start=1)
        for delimiter in _DELIMITERS
    ]
    for candidate in candidates:
        try:
            columns.locate(candidate[2])
        except ValueError:
            continue
        return candidate
    return max(candidates, key=lambda each: (len(each[2]) > 1, -each[0]))


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _parquet_rows(path: Path, content: bytes, columns: Columns) -> Iterator[Fields]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        header = file.schema_arrow.names
        names = {name: header[at] for name, at in columns.locate(header).items()}
        batches = file.iter_batches(batch_size=64, columns=sorted(set(names.values())))
        for number, row in enumerate(_unpacked(batches), start=1):
            yield Fields(f"{path} row {number}", {name: row[key] for name, key in names.items()})
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"is not valid Parquet: {str(error)[:200]}") from None


def _unpacked(batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
    size = 0
    for batch in batches:
        if (size := size + batch.nbytes) > MAX_FILE_BYTES:
            raise ValueError(f"unpacks to over {MAX_FILE_BYTES:,} bytes: use fewer rows")
        # As Python floats, a narrow 0.1 would be 0.10000000149011612.
        narrow = [field.name for field in batch.schema if str(field.type) in ("float", "halffloat")]
        shortest = {name: batch[name].to_numpy(zero_copy_only=False) for name in narrow}
        for index, row in enumerate(batch.to_pylist()):
            yield row | {name: float(str(values[index])) for name, values in shortest.items()}
