"""Reads a table as people save one: JSON lines, a JSON array, CSV or Parquet, gzipped or not.

A file is streamed, so memory holds a few rows of it at a time.
"""

import ast
import codecs
import csv
import gzip
import io
import json
import re
import warnings
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from grail.envs.data.columns import Columns, Fields, Numeral, Pairs, as_object, plain_name
from grail.envs.data.rows import MAX_ROW_BYTES, MAX_ROWS
from grail.protocol.errors import ConfigError

SUFFIXES = (".csv", ".gz", ".json", ".jsonl", ".ndjson", ".parquet", ".tsv")
MAX_FILE_BYTES = 4 << 30  # of all of a source's files, unpacked

_BLOCK_BYTES = 1 << 20
_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # that may come before a CSV file's header
_NAME_CHARS = 64  # a longer cell is no column's name
_KEPT_HEADERS = 16  # of the sets of keys in a JSON file
_BLANK = re.compile(r"[\s\ufeff]*")
# What numpy prints besides Python: no commas between items, and `array(…, dtype=object)`.
_NUMPY = re.compile(
    r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|\})(\s+(?=['"{]))?|\barray(?=\()|,\s*dtype=\w+"""
)
_JSON = json.JSONDecoder(object_pairs_hook=Pairs, parse_int=Numeral, parse_float=Numeral)

_File = io.BufferedReader | gzip.GzipFile


def read_table(
    path: Path, columns: Columns, unused: dict[str, None] | None = None
) -> Iterator[Fields]:
    """Yield the rows of a file that are not blank. The other columns' names go into `unused`."""
    header = partial(_Header, path, columns, {} if unused is None else unused)
    with _opened(path) as file:
        if file.peek(4).startswith(b"PAR1"):
            yield from _parquet_rows(file, header)
            return
        is_json, texts = _as_text(path, file)
        yield from _json_rows(texts, header) if is_json else _csv_rows(texts, columns, header)


def require_within_limits(paths: Sequence[Path]) -> None:
    """Refuse files that together hold too much, in a fraction of the time that reading takes."""
    files, size, rows = [path for path in paths if path.is_file()], 0, 0  # a pipe is read once
    for path in files:
        with _opened(path) as file:
            is_packed = isinstance(file, gzip.GzipFile)
            size += sum(map(len, _blocks(file))) if is_packed else path.stat().st_size
            if size > MAX_FILE_BYTES:
                raise ValueError(f"brings the data to over {MAX_FILE_BYTES:,} bytes: use less")
    if size <= MAX_ROWS and all(path.suffix != ".parquet" for path in files):
        return
    if sum(_count_rows(path, None) for path in files) > MAX_ROWS:
        for path in files:
            if (rows := rows + _count_rows(path, MAX_ROWS - rows + 1)) > MAX_ROWS:
                raise ConfigError(f"{path} brings the data to over {MAX_ROWS:,} rows: use fewer")


def structured(value: Any) -> Any:
    """Return the list or object that a cell spells in JSON or Python, or else the value itself."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return _JSON.decode(value)
        unreadable = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
        with suppress(*unreadable), warnings.catch_warnings(action="error"):
            # As pandas writes one. Python would join ['a' 'b'] into one text.
            return ast.literal_eval(
                _NUMPY.sub(lambda m: (m[1] or "") + ("," if m[2] else ""), value.strip())
            )
    return value


class _Header:
    """Where a table has the columns, and how its cells become `Fields`."""

    def __init__(
        self, path: Path, columns: Columns, unused: dict[str, None], names: Sequence[str]
    ) -> None:
        self.names, self.places = names, columns.places(names)
        self.required = [self.places[key][0] for key in columns.required]
        self._path, self._unused = path, unused
        self._used = {key: ".".join([names[at], *rest]) for key, (at, rest) in self.places.items()}
        read = {at for at, _ in self.places.values()}
        unused.update((name, None) for at, name in enumerate(names) if at not in read)

    def require_like(self, other: "_Header") -> None:
        """Refuse rows in which one column stands in for another that only some of them have."""
        for key in self.places.keys() & other.places.keys():
            ours, theirs = (each.names[each.places[key][0]] for each in (self, other))
            if ours != theirs and (ours in other.names or theirs in self.names):
                raise ValueError(
                    f"has its {key} in {ours!r}, and an earlier row in {theirs!r}: give all rows "
                    f"the same fields, or pass --columns {key}=NAME"
                )

    def fields(self, where: str, cells: Sequence[Any], decimal_commas: bool = False) -> Fields:
        try:
            values = {
                key: _within(cells[at], rest) if rest else cells[at]
                for key, (at, rest) in self.places.items()
                if at < len(cells)
            }
        except ValueError as error:
            raise ValueError(f"{where} {error}") from None
        where, folder = f"{self._path} {where}", self._path.parent
        return Fields(where, values, decimal_commas, self._used, self._unused, folder=folder)


def _within(value: Any, path: Sequence[str]) -> Any:
    for step in path:
        if isinstance(value := structured(value), list):
            value = value[int(step)] if step.isdecimal() and int(step) < len(value) else None
        else:
            value = (as_object(value) or {}).get(step)
    return value


@contextmanager
def _opened(path: Path) -> Iterator[_File]:
    """Open and unpack a file, and name it in whatever goes wrong while it is read."""
    try:
        with path.open("rb") as raw:
            file: _File = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if file.peek(4).startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise ValueError("is a workbook or an archive: save the table as CSV in UTF-8")
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"{path} cannot be read: {cause}") from None
    except ValueError as error:
        raise ConfigError(f"{path} {error}") from None


def _blocks(file: _File) -> Iterator[bytes]:
    size = 0
    while block := file.read(_BLOCK_BYTES):
        if (size := size + len(block)) > MAX_FILE_BYTES:
            raise ValueError(f"is over {MAX_FILE_BYTES:,} bytes: use fewer rows")
        yield block


def _texts(file: _File) -> Iterator[str]:
    """Yield a file's text in pieces, with `\\n` at the end of each line."""
    is_wide = file.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    line, held = 1, 0  # carriage returns, which a line feed may follow in the next piece
    try:
        for piece in codecs.iterdecode(_blocks(file), "utf-16" if is_wide else "utf-8-sig"):
            if "\0" in piece:
                raise ValueError("is not UTF-8 text: save it as UTF-8")
            piece = "\r" * held + piece
            held = len(piece) - len(text := piece.rstrip("\r"))
            if "\r" in text:
                text = re.sub(r"\r+\n?", lambda m: "\n" * (1 if "\n" in m[0] else len(m[0])), text)
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        line += error.object.count(b"\n", 0, error.start)
        raise ValueError(f"line {line} is not UTF-8 text: save the file as UTF-8") from None


def _as_text(path: Path, file: _File) -> tuple[bool, Iterator[str]]:
    """Return whether a file holds JSON, and its text."""
    first = next(texts := _texts(file), "")
    is_json = path.suffix.lower() not in (".csv", ".tsv") and (
        "json" in "".join(path.suffixes).lower() or first.lstrip().startswith(("{", "["))
    )
    return is_json, chain([first], texts)


def _count_rows(path: Path, enough: int | None) -> int:
    """Count a file's rows up to `enough`. Without that, return a quick upper bound."""
    with _opened(path) as file:
        if file.peek(4).startswith(b"PAR1"):
            with _parquet(file) as table:
                return int(table.metadata.num_rows)
        is_json, texts = _as_text(path, file)
        texts = chain(["\n", first := next(texts)], texts)
        if is_json and first.lstrip().startswith("{"):
            return _count_lines(texts, "{")
        if enough is None:
            return sum(text.count("{" if is_json else "\n") for text in texts)
        if is_json:
            return sum(1 for _ in islice(_json_values(texts), enough))
        head = list(islice(lines := _lines(texts), _TITLE_LINES))
        delimiter = max(_DELIMITERS, key=lambda mark: sum(mark in line for line in head))
        csv.field_size_limit(MAX_ROW_BYTES)
        records = filter(any, csv.reader(chain(head, lines), delimiter=delimiter))
        with suppress(csv.Error):  # reading names its line
            return sum(1 for _ in islice(records, 1, enough + 1))
        return 0


def _count_lines(texts: Iterable[str], start: str) -> int:
    count, last = 0, ""
    for text in filter(None, texts):
        count += text.count("\n" + start) + (last + text[0] == "\n" + start)
        last = text[-1]
    return count


def _json_rows(texts: Iterator[str], header_of: "partial[_Header]") -> Iterator[Fields]:
    headers: dict[tuple[str, ...], _Header] = {}
    for where, value in _json_values(texts):
        if not isinstance(value, Pairs):
            raise ValueError(f"{where} is not a JSON object: write one for each row")
        if not (header := headers.get(names := tuple([name for name, _ in value]))):
            try:
                header = header_of(names)
                for earlier in headers.values():
                    header.require_like(earlier)
            except ValueError as error:
                raise ValueError(f"{where} {error}") from None
            if len(headers) < _KEPT_HEADERS:
                headers[names] = header
        yield header.fields(where, [cell for _, cell in value])


def _json_values(texts: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Yield the values of a file, and the items of those that are arrays."""
    stream = _JsonStream(texts)
    while mark := stream.peek():
        if mark != "[":
            yield f"line {stream.line}", stream.value()
            continue
        stream.skip()
        number = 0
        while stream.peek() != "]":
            if (number := number + 1) > 1:
                if stream.peek() != ",":
                    raise ValueError(f"line {stream.line} is not JSON (no `,` or `]`): correct it")
                stream.skip()
                stream.peek()
            yield f"line {stream.line} (item {number})", stream.value()
        stream.skip()


class _JsonStream:
    """Text from which the library decodes one value at a time."""

    def __init__(self, texts: Iterator[str]) -> None:
        self._texts, self._text, self._at = texts, "", 0
        self.line = 1

    def peek(self) -> str:
        """Pass over blanks, and return the next character, or none at the end."""
        while True:
            blank = _BLANK.match(self._text, self._at)
            self._move(blank.end() if blank else self._at)
            if self._at < len(self._text) or not self._read_on():
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def value(self) -> Any:
        while True:
            try:
                value, end = _JSON.raw_decode(self._text, self._at)
            except RecursionError:
                raise ValueError(f"line {self.line} is nested too deeply: flatten it") from None
            except json.JSONDecodeError as error:
                line = self.line + self._text.count("\n", self._at, error.pos)
                # No token goes on past the end of its line, so a fault before one is final.
                if self._text.find("\n", error.pos) >= 0 or not self._read_on():
                    remedy = "double each backslash" if "escape" in error.msg else "correct it"
                    raise ValueError(f"line {line} is not JSON ({error.msg}): {remedy}") from None
            else:
                self._move(end)
                return value

    def _move(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_on(self) -> bool:
        rest = self._text[self._at :]
        if len(rest) > MAX_ROW_BYTES:
            raise ValueError(f"line {self.line} is not JSON, or is over {MAX_ROW_BYTES:,} bytes")
        more = list(islice(self._texts, 1 + len(rest) // _BLOCK_BYTES))
        self._text, self._at = rest + "".join(more), 0
        return bool(more)


def _lines(texts: Iterable[str]) -> Iterator[str]:
    rest = ""
    for text in texts:
        *whole, rest = (rest + text).split("\n")
        if len(rest) > MAX_ROW_BYTES:
            raise ValueError(f"has a line of over {MAX_ROW_BYTES:,} bytes: shorten it")
        # Each of several joined files may begin with a byte order mark.
        yield from [line.removeprefix("\ufeff") + "\n" for line in whole]
    if rest:
        yield rest


def _csv_rows(
    texts: Iterator[str], columns: Columns, header_of: "partial[_Header]"
) -> Iterator[Fields]:
    head = list(islice(lines := _lines(texts), _TITLE_LINES))
    if not "".join(head).strip():
        return
    line, delimiter, names = _csv_header(head, columns)
    header, record = header_of(names), list[str]()
    aliases = {name for each in columns.required.values() for name in each}

    def remembered() -> Iterator[str]:
        for text in chain(head[line:], lines):
            record.append(text)
            yield text

    csv.field_size_limit(MAX_ROW_BYTES)
    reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            where = f"line {line + 1}"
            if len(record) > 1 and _swallows_rows(record, delimiter, header):
                raise ValueError(
                    f"{where} opens a quote that takes in the rows up to line "
                    f'{line + len(record)}: put that cell in quotes, and write its own as ""'
                )
            line += len(record)
            record.clear()
            has_name = any(len(c) <= _NAME_CHARS and plain_name(c) in aliases for c in cells)
            if has_name and _is_header(where, cells, header, columns):
                header = header_of(_trimmed(cells))
            elif any(cell.strip() for cell in cells[len(header.names) :]):
                raise ValueError(
                    f"{where} has more cells than the header: "
                    f"put quotes around text that holds {delimiter!r}"
                )
            elif any(cell.strip() for cell in cells):
                yield header.fields(where, cells, decimal_commas=delimiter == ";")
    except csv.Error as error:
        raise ValueError(f"line {line + 1} is not CSV ({error}): check its quotes") from None


def _swallows_rows(record: Sequence[str], delimiter: str, header: _Header) -> bool:
    """Tabs are often written with no quoting: then a record's first and last lines are rows."""
    needed = [at for at, _ in header.places.values()]
    ends = (record[0].split(delimiter), record[-1].split(delimiter))
    return delimiter in "\t|" and all(
        len(cells) > max(1, *needed) and cells[0].strip() for cells in ends
    )


def _is_header(where: str, cells: list[str], header: _Header, columns: Columns) -> bool:
    """Return whether a row is the header of a second file, whose columns may be in any order."""
    try:
        located = set(columns.locate(cells).values())
    except ValueError:
        return False
    known = {"", *map(plain_name, header.names)}
    if all(at in located or plain_name(cell) in known for at, cell in enumerate(cells)):
        return True
    if len(located) > 1 and all(re.fullmatch(r"\s*[\w.-]*( \w+)?\s*", cell) for cell in cells):
        raise ValueError(f"{where} looks like a second header: pass the files one by one")
    return False


def _csv_header(lines: Sequence[str], columns: Columns) -> tuple[int, str, list[str]]:
    """Return how many lines to skip, the delimiter, and the header's cells."""

    def rank(candidate: tuple[int, str, list[str]]) -> tuple[bool, bool, int]:
        number, _, cells = candidate
        try:
            columns.locate(cells)
        except ValueError:
            return False, len(cells) > 1, -number
        return True, len(cells) > 1, -number  # a title may be just "Question"

    candidates = (
        (number, mark, _trimmed(cells))
        for number, line in enumerate(lines, start=1)
        for mark in _DELIMITERS
        for cells in csv.reader([line[:10_000]], delimiter=mark, skipinitialspace=True)
    )
    return max(candidates, key=rank)


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


@contextmanager
def _parquet(file: _File) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    is_plain = isinstance(file, io.BufferedReader) and file.seekable()
    source = file if is_plain else pyarrow.BufferReader(b"".join(_blocks(file)))
    try:
        yield pyarrow.parquet.ParquetFile(source, buffer_size=_BLOCK_BYTES, pre_buffer=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"is not valid Parquet: {str(error)[:200]}") from None


def _parquet_rows(file: _File, header_of: "partial[_Header]") -> Iterator[Fields]:
    with _parquet(file) as table:
        header = header_of(names := table.schema_arrow.names)
        read = sorted({names[at] for at, _ in header.places.values()})
        batches = table.iter_batches(batch_size=256, columns=read, use_threads=False)
        for number, row in enumerate(_unpacked(batches), start=1):
            yield header.fields(f"row {number}", [row.get(name) for name in names])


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
