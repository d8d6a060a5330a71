"""Safetensors files as mapped bytes. No number is interpreted, so none can be changed."""

import mmap
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash
from numpy.typing import NDArray
from pydantic import BaseModel, Field, RootModel

from grail.model.files import WEIGHTS_FILE, is_model_file, read_json, weight_files
from grail.protocol.errors import ConfigError, MalformedError
from grail.protocol.schema import Count, parse_json

Bytes = NDArray[np.uint8]

MAX_HEADER_BYTES = 16 << 20
WEIGHTS_NAME = re.compile(r"\w[\w.-]{0,200}\.safetensors", re.ASCII)

_NUMBERED_SHARD = re.compile(r"(.+)-(\d+)-of-(\d+)\.safetensors")
_INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_WIDTHS = {"16": 2, "32": 4, "64": 8}


class TensorInfo(BaseModel):
    """A tensor's entry in a safetensors header."""

    dtype: str = Field(max_length=16)
    shape: list[Count] = Field(max_length=64)
    data_offsets: tuple[Count, Count]

    @property
    def size(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]

    @property
    def width(self) -> int:
        """Bytes in an element. The types of 8 bits or fewer count as bytes."""
        return _WIDTHS.get(self.dtype[-2:], 1)


class _Header(RootModel[dict[str, TensorInfo | dict[str, str] | None]]):
    """A safetensors header: tensors by name, and optional metadata."""


def parse_header(header: bytes, what: str) -> dict[str, TensorInfo]:
    """Return the tensors of one file, which must tile its data without gap or overlap."""
    entries, end = {}, 0
    for name, entry in parse_json(_Header, header, what, MAX_HEADER_BYTES).root.items():
        if isinstance(entry, TensorInfo):
            entries[name] = entry
        elif name != "__metadata__":
            raise MalformedError(f"{what} is malformed at tensor {name!r:.80}")
    for entry in sorted(entries.values(), key=lambda entry: entry.data_offsets):
        if entry.data_offsets[0] != end or entry.size < 0 or entry.size % entry.width:
            raise MalformedError(f"{what} has tensors that overlap or leave gaps")
        end += entry.size
    return entries


def _require_all_shards(folder: Path, names: list[str]) -> None:
    """Refuse a folder that lacks a shard, by its shards' numbers or by its index."""
    missing = []
    shards = [match for name in names if (match := _NUMBERED_SHARD.fullmatch(name))]
    for stem, total in sorted({(shard[1], int(shard[3])) for shard in shards}):
        found = sum((shard[1], int(shard[3])) == (stem, total) for shard in shards)
        if found < total:
            missing.append(f"{total - found} of its {total} shards")
    if names and WEIGHTS_FILE not in names and (folder / _INDEX_FILE).is_file():
        listed = read_json(folder / _INDEX_FILE).get("weight_map")
        if isinstance(listed, dict):
            missing += sorted(set(map(str, listed.values())).difference(names))
    if missing:
        raise MalformedError(f"{folder} lacks {missing[-1]:.200}: copy the whole model")


def map_file(path: Path) -> Bytes:
    """Map a file into memory, for as long as any view of it lasts."""
    with path.open("rb") as file:
        if not path.stat().st_size:
            return np.empty(0, np.uint8)
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


@dataclass(frozen=True, eq=False)
class MappedTensor:
    """A tensor's bytes, and where its file has them."""

    entry: TensorInfo
    file: str
    offset: int  # in the file
    data: Bytes


@dataclass(frozen=True, eq=False)
class Weights:
    """One safetensors file, or all those of a model's folder."""

    path: Path
    headers: Mapping[str, bytes]  # by file name
    tensors: Mapping[str, MappedTensor]

    @classmethod
    def open(cls, path: Path) -> "Weights":
        """Map a file or a folder, and check each header against its file's size."""
        files = [path]
        if path.is_dir():
            named = (file for file in path.iterdir() if WEIGHTS_NAME.fullmatch(file.name))
            files = weight_files(path) or sorted(named)
            _require_all_shards(path, [file.name for file in files])
        if not files or not path.exists():
            raise ConfigError(f"{path} is neither a safetensors file nor a folder that holds one")
        headers, tensors = {}, {}
        for file in files:
            data = map_file(file)
            start = 8 + int.from_bytes(data[:8].tobytes(), "little")
            if start > min(len(data), 8 + MAX_HEADER_BYTES):
                raise MalformedError(f"{file} is not a safetensors file, or its header is too long")
            headers[file.name] = data[8:start].tobytes()
            entries = parse_header(headers[file.name], f"the header of {file}")
            if start + sum(entry.size for entry in entries.values()) != len(data):
                raise MalformedError(f"{file} is truncated, or has bytes after its last tensor")
            for name, entry in entries.items():
                if name in tensors:
                    raise MalformedError(f"tensor {name!r:.80} is in two files of {path}")
                offset = start + entry.data_offsets[0]
                tensors[name] = MappedTensor(
                    entry, file.name, offset, data[offset : offset + entry.size]
                )
        return cls(path, headers, tensors)

    @property
    def size(self) -> int:
        return sum(len(tensor.data) for tensor in self.tensors.values())

    def hash(self) -> str:
        """Return XXH3-128 of the tensors' bytes in order of name, however they are sharded."""
        digest = xxhash.xxh3_128()
        for name in sorted(self.tensors):
            digest.update(self.tensors[name].data.data)
        return digest.hexdigest()

    def side_files(self) -> list[Path]:
        """Return a folder's other model files: config, tokenizer, index and data."""
        files = self.path.iterdir() if self.path.is_dir() else ()
        return sorted(f for f in files if is_model_file(f.name) and f.suffix != ".safetensors")
