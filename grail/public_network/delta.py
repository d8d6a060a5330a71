"""The public network's deltas, `sparse_codec_v2`, `v3` and `v3.1`: indices, and new values."""

import math
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from grail.checkpoint.delta.chunk import inflate
from grail.checkpoint.weights import MAX_HEADER_BYTES, Weights
from grail.protocol.errors import MalformedError
from grail.protocol.schema import Count, parse_json
from grail.runtime.files import staged

MAGIC = b"\x28\xb5\x2f\xfd"  # a bare zstd frame

_INDEX_TYPES = {"uint8": "u1", "uint16": "<u2", "int32": "<i4"}
_VALUE_TYPES = {"bfloat16": ("BF16", "<u2"), "float16": ("F16", "<u2"), "float32": ("F32", "<u4")}
_MOST_BYTES_PER_BYTE = 5  # of the base: two int32 indices and a value for each 16-bit weight


class _Tensor(BaseModel):
    name: str
    shape: list[Count] = Field(min_length=1, max_length=64)
    num_nonzero: Count
    value_dtype: Literal["bfloat16", "float16", "float32"]
    row_dtype: Literal["uint8", "uint16", "int32"] = "int32"
    col_dtype: Literal["uint16", "int32"] = "int32"
    indices_offset: Count
    values_offset: Count


class _Header(BaseModel):
    version: Literal[2, 3, 31]
    tensors: list[_Tensor] = Field(fail_fast=True)


@dataclass(frozen=True, eq=False)
class Change:
    name: str
    shape: list[int]
    dtype: str  # as safetensors names it
    positions: NDArray[np.int64]  # flat
    bits: np.ndarray


def read_changes(path: Path, limit: int) -> Iterator[Change]:
    """The delta may inflate to `limit` bytes beyond its header."""
    limit += MAX_HEADER_BYTES
    if path.stat().st_size > limit:
        raise MalformedError(f"the delta is over its limit of {limit:,} bytes")
    blob = inflate(path.read_bytes(), limit, "the delta")
    start = 4 + int.from_bytes(blob[:4], "little")
    if start > 4 + MAX_HEADER_BYTES:
        raise MalformedError(f"the delta's header is over {MAX_HEADER_BYTES:,} bytes")
    if start > len(blob):
        raise MalformedError("the delta is truncated")
    header = parse_json(_Header, blob[4:start], "the delta's header", MAX_HEADER_BYTES)

    def read(dtype: str, offset: int, count: int) -> np.ndarray:
        if start + offset + count * np.dtype(dtype).itemsize > len(blob):
            raise MalformedError("the delta is truncated")
        return np.frombuffer(blob, dtype, count, start + offset)

    for tensor in header.tensors:
        count, size = tensor.num_nonzero, math.prod(tensor.shape)
        first = read(_INDEX_TYPES[tensor.row_dtype], tensor.indices_offset, count)
        positions = first.cumsum(dtype=np.int64)
        if header.version != 2 and size < 2**62:
            gaps = read(_INDEX_TYPES[tensor.col_dtype], tensor.indices_offset + first.nbytes, count)
            positions = positions * math.prod(tensor.shape[1:]) + _columns(first, gaps)
        if count and not 0 <= positions.min() <= positions.max() < size:
            raise MalformedError(f"the delta changes {tensor.name!r:.80} outside its shape")
        dtype, bits = _VALUE_TYPES[tensor.value_dtype]
        values = read(bits, tensor.values_offset, count)
        yield Change(tensor.name, tensor.shape, dtype, positions, values)


def _columns(row_gaps: np.ndarray, gaps: np.ndarray) -> NDArray[np.int64]:
    """A column is absolute at its row's first entry, and otherwise a gap."""
    sums = gaps.cumsum(dtype=np.int64)
    row_starts = np.maximum.accumulate(np.where(row_gaps != 0, np.arange(len(gaps)), 0))
    return np.asarray(sums - (sums - gaps)[row_starts], np.int64)


def patch_in_place(path: Path, delta: Path) -> None:
    """For a scratch copy, since a failure leaves it half patched."""
    weights = Weights.open(path)
    for change in read_changes(delta, _MOST_BYTES_PER_BYTE * weights.size):
        stored = weights.tensors.get(change.name)
        expected = (change.dtype, change.shape, math.prod(change.shape) * change.bits.itemsize)
        if (
            stored is None
            or (stored.entry.dtype, stored.entry.shape, stored.entry.size) != expected
        ):
            raise MalformedError(
                f"wrong base: it has no {change.dtype} tensor {change.name!r:.80} "
                f"of shape {change.shape}"
            )
        values = stored.data.view(change.bits.dtype).copy()
        values[change.positions] = change.bits
        with (path / stored.file if path.is_dir() else path).open("r+b") as file:
            file.seek(stored.offset)
            file.write(values.data)


def patch_public(base_path: Path, delta: Path, target: Path) -> None:
    """Their deltas name no base and have no checksum: only the checkpoint's metadata can tell."""
    base = Weights.open(base_path)
    with staged(target) as draft:
        if base_path.is_dir():
            draft.mkdir()
            for name in (*base.headers, *(file.name for file in base.side_files())):
                shutil.copyfile(base_path / name, draft / name)
        else:
            shutil.copyfile(base_path, draft)
        patch_in_place(draft, delta)
