"""Checkpoints as the public network's trainer lays them out in its bucket.

Its deltas, `sparse_codec_v2`, `v3` and `v3.1`, hold indices and new values.
"""

import hashlib
import json
import math
import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, JsonValue, RootModel

from grail.checkpoint.codec import inflate
from grail.checkpoint.manifest import CheckpointManifest
from grail.checkpoint.weights import MAX_HEADER_BYTES, Weights
from grail.model.files import is_model_file
from grail.network.store import Bucket
from grail.network.wallet import is_signed_by
from grail.protocol.constants import MAINNET
from grail.protocol.errors import ConfigError, MalformedError
from grail.protocol.policy import Sampling
from grail.protocol.schema import Count, Digest, parse_json
from grail.runtime.files import read_limited, staged

DELTA_MAGIC = b"\x28\xb5\x2f\xfd"  # a bare zstd frame

Kind = Literal["FULL", "DELTA"]

_PREFIX = "grail/checkpoints/"
_KEY = re.compile(_PREFIX + r"checkpoint-(\d{1,15})/(?:(FULL|DELTA)/\2|READY-(\d{1,15}))")
_DELTA_FILE = "delta_sparse.bin.zst"
_MAX_METADATA_BYTES = 1 << 20
_MAX_FILE_BYTES = 1 << 38

_INDEX_TYPES = {"uint8": "u1", "uint16": "<u2", "int32": "<i4"}
_VALUE_TYPES = {"bfloat16": ("BF16", "<u2"), "float16": ("F16", "<u2"), "float32": ("F32", "<u4")}
_MOST_BYTES_PER_BYTE = 5  # of the base: two int32 indices and a value for each 16-bit weight


class _Metadata(BaseModel):
    """What an export needs of a checkpoint's `metadata.json`."""

    window: Count
    checkpoint_type: Kind
    prev_window: Count | None
    weights_hash: str
    file_manifest: dict[str, Digest]


@dataclass
class Listed:
    """What the bucket holds of one window's checkpoint."""

    window: int
    kinds: list[str]
    ready: int | None = None  # the window in which its upload ended


@dataclass(frozen=True)
class PublicCheckpoints:
    """The checkpoints in a trainer's bucket, which must bear its signature."""

    bucket: Bucket
    trainer: str

    def listing(self) -> dict[int, Listed]:
        """List the bucket's checkpoints by window, oldest first."""
        found: dict[int, Listed] = {}
        for match in filter(None, map(_KEY.fullmatch, self.bucket.keys(_PREFIX))):
            listed = found.setdefault(int(match[1]), Listed(int(match[1]), []))
            if match[2]:
                listed.kinds.append(match[2])
            else:
                listed.ready = int(match[3])
        return dict(sorted(found.items()))

    def export(self, window: int | None, target: Path) -> str:
        """Write the checkpoint of `window`, or the newest ready one. Return its weights hash."""
        listing = self.listing()
        if window is None:
            window = max(
                (w for w, listed in listing.items() if listed.ready is not None), default=None
            )
        deltas: list[_Metadata] = []
        while window in listing and listing[window].kinds == ["DELTA"]:
            deltas.insert(0, self._metadata(window, "DELTA"))
            earlier = deltas[0].prev_window
            window = earlier if earlier is not None and earlier < window else None
        if window is None or window not in listing or "FULL" not in listing[window].kinds:
            raise ConfigError("that checkpoint, or one that it rests on, is not in the bucket")

        with staged(target) as staging:
            staging.mkdir()
            full = self._metadata(window, "FULL")
            for name in filter(is_model_file, full.file_manifest):
                self._download(full, name, staging / name)
            for metadata in (full, *deltas):
                if metadata is not full:
                    self._download(metadata, _DELTA_FILE, staging.with_name(_DELTA_FILE))
                    patch_in_place(staging, staging.with_name(_DELTA_FILE))
                if Weights.open(staging).hash() != metadata.weights_hash:
                    raise MalformedError(
                        f"checkpoint {metadata.window} does not have its weights hash"
                    )
        return metadata.weights_hash

    def _metadata(self, window: int, kind: Kind) -> _Metadata:
        """Read metadata and check its signature, which the network's own nodes skip."""
        folder, what = (
            f"{_PREFIX}checkpoint-{window}/{kind}/",
            f"the metadata of checkpoint {window}",
        )
        data = self.bucket.read(folder + "metadata.json", _MAX_METADATA_BYTES)
        signature = self.bucket.read(folder + "manifest.sig", 1024).decode("latin-1").strip()
        fields = parse_json(RootModel[JsonValue], data, what).root
        signed = json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
        if not re.fullmatch("[0-9a-f]{128}", signature) or not is_signed_by(
            self.trainer, signed, bytes.fromhex(signature)
        ):
            raise MalformedError(f"{what} is not signed by {self.trainer}")
        metadata = parse_json(_Metadata, data, what)
        if (metadata.window, metadata.checkpoint_type) != (window, kind):
            raise MalformedError(f"{what} is another checkpoint's")
        return metadata

    def _download(self, metadata: _Metadata, name: str, target: Path) -> None:
        key = f"{_PREFIX}checkpoint-{metadata.window}/{metadata.checkpoint_type}/{name}"
        self.bucket.download(key, target, _MAX_FILE_BYTES)
        with target.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != metadata.file_manifest.get(name):
                raise MalformedError(f"{key} does not have its manifest's hash")


class _GenerationParams(BaseModel):
    """The trainer's sampling parameters."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float


class _SamplingMetadata(BaseModel):
    """What verifying needs of a checkpoint's `metadata.json`."""

    generation_params: _GenerationParams


def read_sampling(path: Path) -> Sampling:
    """Read the sampling parameters in a checkpoint's `metadata.json`."""
    data = read_limited(path, CheckpointManifest.MAX_BYTES).removeprefix(b"\xef\xbb\xbf")
    given = parse_json(_SamplingMetadata, data, path.name).generation_params
    given.max_tokens = min(given.max_tokens, MAINNET.token_cap)
    return parse_json(Sampling, given.model_dump_json().encode(), path.name)


class _DeltaTensor(BaseModel):
    """Where a delta keeps one tensor's indices and values."""

    name: str
    shape: list[Count] = Field(min_length=1, max_length=64)
    num_nonzero: Count
    value_dtype: Literal["bfloat16", "float16", "float32"]
    row_dtype: Literal["uint8", "uint16", "int32"] = "int32"
    col_dtype: Literal["uint16", "int32"] = "int32"
    indices_offset: Count
    values_offset: Count


class _DeltaHeader(BaseModel):
    """The JSON at the start of an inflated delta."""

    version: Literal[2, 3, 31]
    tensors: list[_DeltaTensor] = Field(fail_fast=True)


@dataclass(frozen=True, eq=False)
class Change:
    """The new bit patterns of one tensor, and their positions."""

    name: str
    shape: list[int]
    dtype: str  # as safetensors names it
    positions: NDArray[np.int64]  # flat
    bits: np.ndarray


def read_changes(path: Path, limit: int) -> Iterator[Change]:
    """Decode a delta, which may inflate to `limit` bytes beyond its header."""
    limit += MAX_HEADER_BYTES
    if path.stat().st_size > limit:
        raise MalformedError(f"the delta is over its limit of {limit:,} bytes")
    blob = inflate(path.read_bytes(), limit, "the delta")
    start = 4 + int.from_bytes(blob[:4], "little")
    if start > 4 + MAX_HEADER_BYTES:
        raise MalformedError(f"the delta's header is over {MAX_HEADER_BYTES:,} bytes")
    if start > len(blob):
        raise MalformedError("the delta is truncated")
    header = parse_json(_DeltaHeader, blob[4:start], "the delta's header", MAX_HEADER_BYTES)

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
    """Decode columns, which are absolute at a row's first entry and otherwise gaps."""
    sums = gaps.cumsum(dtype=np.int64)
    row_starts = np.maximum.accumulate(np.where(row_gaps != 0, np.arange(len(gaps)), 0))
    return np.asarray(sums - (sums - gaps)[row_starts], np.int64)


def patch_in_place(path: Path, delta: Path) -> None:
    """Apply a delta to a scratch copy of its base. A failure leaves that half patched."""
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
    """Apply a delta to its base, and write the result to `target`.

    These deltas name no base and have no checksum: only a checkpoint's metadata can show the
    result to be right.
    """
    base = Weights.open(base_path)
    with staged(target) as staging:
        if base_path.is_dir():
            staging.mkdir()
            for name in (*base.headers, *(file.name for file in base.side_files())):
                shutil.copyfile(base_path / name, staging / name)
        else:
            shutil.copyfile(base_path, staging)
        patch_in_place(staging, delta)
