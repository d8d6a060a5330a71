"""Rows as all nodes hold them, the split that is kept from miners, and the published file."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from grail.model.files import data_file
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.hashing import sha256_hex, tagged_int
from grail.protocol.schema import Record, describe

Split = Literal["train", "held_out"]

_HELD_OUT_ONE_IN = 10

# In base64 this still fits a delta's header, so an owner can change the data between windows.
MAX_PUBLISHED_BYTES = 40 << 20


class Row(Record):
    """One problem of a data set, as the trainer publishes it in each checkpoint.

    Miners can read all of a training row. `details` holds whatever else `problem_of` or the
    grader needs, such as tests.
    """

    prompt: str
    answer: str
    details: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (pydantic copies it)


@dataclass(frozen=True, eq=False)
class Dataset:
    """An environment's rows, by split."""

    train: Sequence[Row] = ()
    held_out: Sequence[Row] = ()  # empty if the rows came from a checkpoint

    @classmethod
    def split(cls, rows: Sequence[Row], held_out: Sequence[Row] = ()) -> "Dataset":
        """Hold out a tenth, unless `held_out` is given. No prompt is on both sides."""
        ranks = [_rank(row.prompt) for row in rows]
        if held_out:
            kept_back = {_rank(row.prompt) for row in held_out}
        else:
            order = sorted(set(ranks))
            count = min(max(1, sum(map(_is_low, order))), len(order) - 1)  # both sides get some
            kept_back = set(order[:count])
            held_out = [row for row, rank in zip(rows, ranks, strict=True) if rank in kept_back]
        train = [row for row, rank in zip(rows, ranks, strict=True) if rank not in kept_back]
        return cls(train, held_out)

    def rows(self, split: Split) -> Sequence[Row]:
        """Return the rows of one split."""
        return self.train if split == "train" else self.held_out


def is_held_out(prompt: str) -> bool:
    """Return whether a generated prompt belongs to the held-out tenth."""
    return _is_low(_rank(prompt))


def _rank(prompt: str) -> int:
    return tagged_int("held-out", " ".join(prompt.split()))


def _is_low(rank: int) -> bool:
    return rank < 2**63 // _HELD_OUT_ONE_IN


def encode_rows(dataset: Dataset) -> bytes:
    """Return the published file: the training rows, as JSON lines."""
    return b"".join(row.model_dump_json().encode() + b"\n" for row in dataset.train)


def digest_of(dataset: Dataset) -> str:
    """Return the digest by which a policy names these training rows."""
    return sha256_hex(encode_rows(dataset))


def open_rows(digest: str, folder: Path) -> Dataset:
    """Read the training rows that a checkpoint's folder holds under this digest."""
    try:
        with (folder / data_file(digest)).open("rb") as file:
            content = file.read(MAX_PUBLISHED_BYTES + 1)
    except FileNotFoundError:
        raise MalformedError(f"{folder} lacks the policy's data, {data_file(digest)}") from None
    except OSError as error:
        raise OutageError(f"cannot read the policy's data: {error}") from None
    if sha256_hex(content) != digest:
        raise MalformedError("the checkpoint's data does not have the policy's digest")
    return _decode_rows(content)


@lru_cache(maxsize=16)
def _decode_rows(content: bytes) -> Dataset:
    try:
        rows = [Row.model_validate_json(line) for line in content.splitlines()]
    except ValidationError as error:
        raise MalformedError(f"the checkpoint's data is malformed: {describe(error)}") from None
    if not rows:
        raise MalformedError("the checkpoint's data has no rows")
    return Dataset(rows)
