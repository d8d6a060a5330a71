"""Rows as all nodes hold them, the split that is kept from miners, and the published file.

Rows stay in a file of JSON lines. Memory holds only where each one is, and its checksum.
"""

import hashlib
import os
import tempfile
import threading
import weakref
import zlib
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Literal, overload

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from grail.model.files import data_file
from grail.protocol.errors import ConfigError, MalformedError, OutageError
from grail.protocol.hashing import tagged_int
from grail.protocol.schema import Record, describe

Split = Literal["train", "held_out"]

MAX_ROWS = 5_000_000
MAX_ROW_BYTES = 64 << 20
MAX_PUBLISHED_BYTES = 8 << 30
# In base64 this still fits a delta's header, so an owner can change the data between windows.
MAX_INLINE_BYTES = 40 << 20

IMAGES = "grail:images"  # the key in a row's details. A plug-in may have its own "images"

_HELD_OUT_ONE_IN = 10
_LOW_RANKS = 2**63 // _HELD_OUT_ONE_IN
_BUFFER_BYTES = 1 << 20


class Row(Record):
    """One problem of a data set, as the trainer publishes it.

    `details` holds whatever else `problem_of` or the grader needs, such as tests. Miners can read
    all of a training row, but for its environment's `private_columns` under revision 2.
    """

    prompt: str
    answer: str
    details: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (pydantic copies it)


@dataclass(frozen=True, eq=False)
class Dataset:
    """An environment's rows, by split."""

    train: Sequence[Row] = ()
    held_out: Sequence[Row] = ()  # empty if the rows came from a checkpoint

    def rows(self, split: Split) -> Sequence[Row]:
        """Return the rows of one split."""
        return self.train if split == "train" else self.held_out

    @property
    def is_whole(self) -> bool:
        """Whether no damage to the training rows' file has shown."""
        return not isinstance(self.train, StoredRows) or self.train.file.is_whole


class _File:
    """An open file of lines. It can be read from any thread, even after it is deleted."""

    def __init__(self, file: IO[bytes]) -> None:
        self._descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp: tuple[int, int] | None = self._current_stamp()

    @property
    def is_whole(self) -> bool:
        return self._stamp == self._current_stamp()

    def read(self, start: int, size: int, checksum: int) -> bytes:
        try:
            line = os.pread(self._descriptor, size, start)
        except OSError:
            line = b""
        if len(line) != size or zlib.crc32(line) != checksum:
            self._stamp = None
            raise OutageError("our copy of the policy's data was damaged while it was in use")
        return line

    def _current_stamp(self) -> tuple[int, int]:
        stat = os.fstat(self._descriptor)
        return stat.st_size, stat.st_mtime_ns


@dataclass(frozen=True, eq=False)
class StoredRows(Sequence[Row]):
    """Rows that are read from a file when they are asked for."""

    file: _File
    places: NDArray[np.int64]  # each row's start, size and CRC-32

    def __len__(self) -> int:
        return len(self.places)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> "StoredRows": ...
    def __getitem__(self, index: int | slice) -> "Row | StoredRows":
        if isinstance(index, slice):
            return StoredRows(self.file, self.places[index])
        return Row.model_validate_json(self.file.read(*self.places[index].tolist()))

    def where(self, mask: NDArray[np.bool_]) -> "StoredRows":
        """Return the rows that a mask picks."""
        return StoredRows(self.file, self.places[mask])


@dataclass(frozen=True, eq=False)
class Source:
    """All the rows of a source, in order. Those from `own_split` on are its test split."""

    rows: StoredRows
    ranks: NDArray[np.int64]
    own_split: int

    @classmethod
    def store(cls, rows: Iterable[Row], held_out: Iterable[Row] = ()) -> "Source":
        """Write rows to a temporary file, which goes when they do."""
        places, ranks = array("q"), array("q")

        def write(file: IO[bytes], part: Iterable[Row]) -> int:
            for row in part:
                line, start = _encode(row), places[-3] + places[-2] if places else 0
                if len(line) > MAX_ROW_BYTES:
                    raise ConfigError(f"a row takes over {MAX_ROW_BYTES:,} bytes: shorten it")
                if len(ranks) == MAX_ROWS or start + len(line) > MAX_PUBLISHED_BYTES:
                    raise ConfigError(
                        f"the data gives over {MAX_ROWS:,} rows or {MAX_PUBLISHED_BYTES:,} bytes: "
                        "use fewer rows"
                    )
                file.write(line)
                places.extend((start, len(line), zlib.crc32(line)))
                # One question about different images is different prompts.
                ranks.append(_rank(" ".join((row.prompt, *row.details.get(IMAGES, ())))))
            return len(ranks)

        try:
            with tempfile.TemporaryFile(buffering=_BUFFER_BYTES) as file:
                own_split = write(file, rows)
                write(file, held_out)
                file.flush()
                stored = StoredRows(_File(file), np.asarray(places).reshape(-1, 3))
        except OSError as error:
            raise ConfigError(
                f"cannot keep the rows in {tempfile.gettempdir()} ({error.strerror}): "
                "make room there, or set TMPDIR"
            ) from None
        return cls(stored, np.asarray(ranks), own_split)

    def split(self) -> Dataset:
        """Hold out the test split, or else a tenth. No prompt is on both sides."""
        rows, ranks = self.rows[: self.own_split], self.ranks[: self.own_split]
        if self.own_split < len(self.rows):
            is_kept_back = np.isin(ranks, self.ranks[self.own_split :])
            return Dataset(rows.where(~is_kept_back), self.rows[self.own_split :])
        order = np.unique(ranks)
        count = min(max(1, int((order < _LOW_RANKS).sum())), len(order) - 1)  # both sides get some
        is_kept_back = ranks < order[count]
        return Dataset(rows.where(~is_kept_back), rows.where(is_kept_back))


def without_columns(dataset: Dataset, names: Collection[str]) -> tuple[Dataset, set[str]]:
    """Return the training rows with these columns empty, and the names that no row has."""
    unseen = set(names) - {"answer"}

    def emptied(row: Row) -> Row:
        unseen.difference_update(row.details)
        details = {name: () if name in names else texts for name, texts in row.details.items()}
        return Row(
            prompt=row.prompt, answer="" if "answer" in names else row.answer, details=details
        )

    return Dataset(Source.store(map(emptied, dataset.train)).rows), unseen


def is_held_out(prompt: str) -> bool:
    """Return whether a generated prompt belongs to the held-out tenth."""
    return _rank(prompt) < _LOW_RANKS


def _rank(prompt: str) -> int:
    return tagged_int("held-out", " ".join(prompt.split()))


def _encode(row: Row) -> bytes:
    return row.model_dump_json().encode() + b"\n"


def published_lines(dataset: Dataset) -> Iterator[bytes]:
    """Yield the published file: the training rows, as JSON lines."""
    if isinstance(rows := dataset.train, StoredRows):
        return (rows.file.read(*place.tolist()) for place in rows.places)
    return map(_encode, rows)


def published_size(dataset: Dataset) -> int:
    """Return the size of the published file."""
    if isinstance(dataset.train, StoredRows):
        return int(dataset.train.places[:, 1].sum())
    return sum(map(len, published_lines(dataset)))


def digest_of(dataset: Dataset) -> str:
    """Return the digest by which a policy names these training rows."""
    digest = hashlib.sha256()
    for line in published_lines(dataset):
        digest.update(line)
    return digest.hexdigest()


def write_rows(dataset: Dataset, target: Path) -> None:
    """Write the published file."""
    with target.open("wb", buffering=_BUFFER_BYTES) as file:
        file.writelines(published_lines(dataset))


def open_rows(digest: str, folder: Path) -> Dataset:
    """Check and open the training rows that a folder holds under this digest."""
    return Dataset(_open(digest, folder))


class RowsInUse:
    """Keeps the rows of the latest policy open, so that each window need not check them again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._rows: dict[str, StoredRows] = {}

    def open(self, digests: Collection[str], folder: Callable[[], Path]) -> dict[str, Dataset]:
        """Return these data sets, and forget all others. `folder` fetches their files."""
        with self._lock:
            self._rows = {d: r for d, r in self._rows.items() if d in digests and r.file.is_whole}
            if missing := [digest for digest in digests if digest not in self._rows]:
                fetched = folder()
                self._rows |= {digest: _open(digest, fetched) for digest in missing}
            return {digest: Dataset(rows) for digest, rows in self._rows.items()}


def _open(digest: str, folder: Path) -> StoredRows:
    places, found, start, fault = array("q"), hashlib.sha256(), 0, ""
    try:
        with (folder / data_file(digest)).open("rb", buffering=_BUFFER_BYTES) as file:
            opened = _File(file)  # first, so that any later write shows
            for line in iter(partial(file.readline, MAX_ROW_BYTES), b""):
                found.update(line)
                if len(places) == 3 * MAX_ROWS:
                    raise MalformedError(f"the checkpoint's data has over {MAX_ROWS:,} rows")
                fault = fault or _fault_of(line)
                places.extend((start, len(line), zlib.crc32(line)))
                start += len(line)
    except FileNotFoundError:
        raise MalformedError(f"{folder} lacks the policy's data, {data_file(digest)}") from None
    except OSError as error:
        raise OutageError(f"cannot read the policy's data: {error}") from None
    if found.hexdigest() != digest:
        raise MalformedError("the checkpoint's data does not have the policy's digest")
    if fault or not places:
        raise MalformedError(f"the checkpoint's data is malformed: {fault or 'it has no rows'}")
    return StoredRows(opened, np.asarray(places).reshape(-1, 3))


def _fault_of(line: bytes) -> str:
    try:
        Row.model_validate_json(line)
    except ValidationError as error:
        return describe(error)
    return ""
