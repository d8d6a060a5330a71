"""The training rows as a file of the checkpoint, named by its digest."""

from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from grail.envs.data.rows import Dataset, Row
from grail.model.files import data_file
from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.hashing import sha256_hex
from grail.protocol.schema import describe

# In base64 this still fits a delta's header, so an owner can change the data between windows.
MAX_PUBLISHED_BYTES = 40 << 20


def encode_rows(dataset: Dataset) -> bytes:
    return b"".join(row.model_dump_json().encode() + b"\n" for row in dataset.train)


def digest_of(dataset: Dataset) -> str:
    """Return the digest by which a policy names these training rows."""
    return sha256_hex(encode_rows(dataset))


def open_rows(digest: str, folder: Path) -> Dataset:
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
