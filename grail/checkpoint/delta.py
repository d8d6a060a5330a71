"""Our delta format: lossless, chunked, and coded against what the receiver holds.

A file has a fixed prefix, a compressed header, the chunks, and a checksum.
"""

import os
import shutil
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, TypeVar

import numpy as np
import xxhash
import zstandard
from pydantic import ConfigDict, Field, field_validator

from grail.checkpoint.codec import Bits, encode_chunk, inflate, patch_chunk
from grail.checkpoint.weights import (
    WEIGHTS_NAME,
    Bytes,
    MappedTensor,
    TensorInfo,
    Weights,
    map_file,
    parse_header,
)
from grail.model.files import WEIGHTS_FILE, is_model_file
from grail.protocol.errors import ConfigError, MalformedError, UnknownRevisionError
from grail.protocol.hashing import sha256_hex
from grail.protocol.schema import Digest, Record, parse_json
from grail.runtime.files import staged

MAGIC = b"GRAILDLT"
MAX_HEADER_BYTES = 64 << 20
CHUNK_BYTES = 8 << 20

WeightsHash = Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]

_FORMAT = 1
_PREFIX = struct.Struct("<8sIIQ")  # magic, format, compressed header's size, file's size
_CHECKSUM_BYTES = 16
_MAX_THREADS = 8

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


class WrongBaseError(MalformedError):
    """The delta was made from other weights or side files than those that it is applied to."""


class SideFile(Record):
    """A file beside the weights, such as the config or the tokenizer."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    sha256: Digest
    content: bytes | None  # None if the base has it


class Header(Record):
    """What a delta turns into what, and the files of its result."""

    base: WeightsHash
    result: WeightsHash
    is_folder: bool
    weight_files: Annotated[dict[str, str], Field(min_length=1)]  # each one's safetensors header
    side_files: dict[str, SideFile]

    @field_validator("weight_files", "side_files")
    @classmethod
    def _are_plain_names(cls, files: dict[str, object]) -> dict[str, object]:
        if not all(is_model_file(name) or WEIGHTS_NAME.fullmatch(name) for name in files):
            raise ValueError("must be the files of a safetensors model, and no others")
        return files


def write_delta(path: Path, header: Header, payloads: Iterable[bytes]) -> None:
    """Write a delta's file from its header and its coded chunks."""
    text = header.model_dump_json().encode()
    if len(text) > MAX_HEADER_BYTES:
        raise ConfigError(f"a delta can hold {MAX_HEADER_BYTES:,} bytes of changed side files")
    packed, checksum = zstandard.compress(text, 9), xxhash.xxh3_128()
    with path.open("wb") as file:
        file.seek(_PREFIX.size)
        file.write(packed)
        checksum.update(packed)
        for payload in payloads:
            framed = len(payload).to_bytes(4, "little") + payload
            file.write(framed)
            checksum.update(framed)
        file.write(checksum.digest())
        size = file.tell()
        file.seek(0)
        file.write(_PREFIX.pack(MAGIC, _FORMAT, len(packed), size))


@dataclass(frozen=True, eq=False)
class Delta:
    """A delta's file, mapped into memory and checked."""

    header: Header
    _chunks: Bytes

    @classmethod
    def open(cls, path: Path) -> "Delta":
        """Map a delta, and check its format, size and checksum."""
        data = map_file(path)
        if not MAGIC.startswith(data[: len(MAGIC)].tobytes()):
            raise MalformedError("the file is not a grail delta")
        if len(data) < _PREFIX.size + _CHECKSUM_BYTES:
            raise MalformedError(f"the delta is truncated: it has {len(data)} bytes")
        _, version, header_size, size = _PREFIX.unpack_from(data.data)
        if version != _FORMAT:
            raise UnknownRevisionError(f"delta format {version} is unknown: upgrade grail")
        if header_size > MAX_HEADER_BYTES:
            raise MalformedError(f"the delta's header is over {MAX_HEADER_BYTES:,} bytes")
        if len(data) != size:
            fault = "truncated" if len(data) < size else "corrupt"
            raise MalformedError(f"the delta is {fault}: it has {len(data):,} of {size:,} bytes")
        body = data[_PREFIX.size : -_CHECKSUM_BYTES]
        if xxhash.xxh3_128_digest(body.data) != data[-_CHECKSUM_BYTES:].tobytes():
            raise MalformedError("the delta is corrupt: its checksum does not match")
        what = "the delta's header"
        text = inflate(body[:header_size].tobytes(), MAX_HEADER_BYTES, what)
        return cls(parse_json(Header, text, what, MAX_HEADER_BYTES), body[header_size:])

    def payloads(self) -> Iterator[bytes]:
        """Yield each coded chunk, in order."""
        rest = self._chunks
        while len(rest):
            end = 4 + int.from_bytes(rest[:4].tobytes(), "little")
            if end > len(rest):
                raise MalformedError("the delta is corrupt: a chunk runs past its end")
            yield rest[4:end].tobytes()
            rest = rest[end:]


@dataclass
class Chunk:
    """Consecutive spans of tensors of one type. Small tensors share their coding tables."""

    dtype: str
    width: int
    has_base: bool  # else it is coded against zeros
    spans: list[tuple[str, int, int]] = field(default_factory=list)  # name, start and end byte
    size: int = 0

    def gather(self, tensors: Mapping[str, MappedTensor], copy: bool = False) -> Bits:
        """Return the chunk's bit patterns in these tensors."""
        parts = [tensors[name].data[start:end] for name, start, end in self.spans]
        data = parts[0] if len(parts) == 1 and not copy else np.concatenate(parts)
        return data.view(f"<u{self.width}")

    def old(self, base: Mapping[str, MappedTensor], copy: bool = False) -> Bits:
        """Return the bit patterns that the chunk is coded against."""
        if self.has_base:
            return self.gather(base, copy)
        return np.zeros(self.size // self.width, f"<u{self.width}")


def chunks(entries: Mapping[str, TensorInfo], base: Mapping[str, MappedTensor]) -> Iterator[Chunk]:
    """Cut tensors into chunks in order of name, which is also that of the weights hash."""
    chunk = None
    for name, entry in sorted(entries.items()):
        held = base[name].entry if name in base else None
        has_base = held is not None and (held.dtype, held.size) == (entry.dtype, entry.size)
        start = 0
        while start < entry.size:
            if chunk and (
                (chunk.dtype, chunk.has_base) != (entry.dtype, has_base)
                or chunk.size == CHUNK_BYTES
            ):
                yield chunk
                chunk = None
            chunk = chunk or Chunk(entry.dtype, entry.width, has_base)
            end = min(entry.size, start + CHUNK_BYTES - chunk.size)
            chunk.spans.append((name, start, end))
            chunk.size += end - start
            start = end
    if chunk:
        yield chunk


def diff(base_path: Path, new_path: Path, target: Path) -> None:
    """Write the delta that turns `base_path` into the exact files of `new_path`."""
    base, new = Weights.open(base_path), Weights.open(new_path)
    held = {file.name: file for file in base.side_files()}
    side_files = {}
    for file in new.side_files():
        content = file.read_bytes()
        is_held = file.name in held and held[file.name].read_bytes() == content
        side_files[file.name] = SideFile(
            sha256=sha256_hex(content), content=None if is_held else content
        )

    base_hash, result_hash = _map_in_order(Weights.hash, (base, new))
    is_folder = new_path.is_dir()
    header = Header(
        base=base_hash,
        result=result_hash,
        is_folder=is_folder,
        weight_files={
            (n if is_folder else WEIGHTS_FILE): h.decode() for n, h in new.headers.items()
        },
        side_files=side_files,
    )

    def encode(chunk: Chunk) -> bytes:
        return encode_chunk(chunk.old(base.tensors), chunk.gather(new.tensors), chunk.dtype)

    entries = {name: tensor.entry for name, tensor in new.tensors.items()}
    with staged(target) as staging:
        write_delta(staging, header, _map_in_order(encode, chunks(entries, base.tensors)))


def patch(base_path: Path, delta_path: Path, target: Path, limit: int | None = None) -> None:
    """Apply a delta to its base, and write the result to `target`.

    The result's tensors may have `limit` bytes, or by default what the disk has room for.
    """
    delta, base = Delta.open(delta_path), Weights.open(base_path)
    header = delta.header
    if (held := base.hash()) != header.base:
        raise WrongBaseError(f"wrong base: the delta is for weights {header.base}, not {held}")
    layouts = {
        n: parse_header(text.encode(), f"the delta's {n}")
        for n, text in header.weight_files.items()
    }
    entries = {name: entry for layout in layouts.values() for name, entry in layout.items()}
    if len(entries) != sum(map(len, layouts.values())):
        raise MalformedError("the delta puts a tensor in two files")
    if header.side_files.keys() & layouts.keys() or (len(layouts) > 1 and not header.is_folder):
        raise MalformedError("the delta's files do not make a model")

    with staged(target) as staging, ExitStack() as stack:
        size = sum(entry.size for entry in entries.values())
        if size > (room := shutil.disk_usage(staging.parent).free if limit is None else limit):
            raise MalformedError(f"the delta makes {size:,} bytes, and there is room for {room:,}")
        if header.is_folder:
            staging.mkdir()
            _write_side_files(header, base_path, staging)
        places: dict[str, tuple[int, int]] = {}
        for name, layout in layouts.items():
            file = stack.enter_context((staging / name if header.is_folder else staging).open("wb"))
            text = header.weight_files[name].encode()
            file.write(len(text).to_bytes(8, "little") + text)
            file.flush()
            places |= {
                n: (file.fileno(), file.tell() + e.data_offsets[0]) for n, e in layout.items()
            }
        if _write_tensors(delta, base, entries, places) != header.result:
            raise MalformedError("the delta does not give the weights that it names")


def _write_side_files(header: Header, base: Path, folder: Path) -> None:
    for name, side in header.side_files.items():
        content = side.content
        if content is None and (base / name).is_file():
            content = (base / name).read_bytes()
        if content is None or sha256_hex(content) != side.sha256:
            raise WrongBaseError(f"wrong base: it lacks the {name} that the delta was made beside")
        (folder / name).write_bytes(content)


def _write_tensors(
    delta: Delta, base: Weights, entries: dict[str, TensorInfo], places: dict[str, tuple[int, int]]
) -> str:
    """Write each tensor at its descriptor and offset in `places`, and return the weights hash."""

    def jobs() -> Iterator[tuple[Chunk, bytes]]:
        for chunk, payload in zip_longest(chunks(entries, base.tensors), delta.payloads()):
            if chunk is None or payload is None:
                raise WrongBaseError("wrong base: its tensors are not laid out as the delta's were")
            yield chunk, payload

    def write(job: tuple[Chunk, bytes]) -> Bytes:
        chunk, payload = job
        values = chunk.old(base.tensors, copy=True)
        patch_chunk(values, payload, chunk.dtype)
        data, done = values.view(np.uint8), 0
        for name, start, end in chunk.spans:
            descriptor, offset = places[name]
            while start < end:  # a nearly full disk writes less than it is given
                written = os.pwrite(
                    descriptor, data[done : done + end - start].data, offset + start
                )
                start, done = start + written, done + written
        return data

    digest = xxhash.xxh3_128()
    for data in _map_in_order(write, jobs()):
        digest.update(data.data)
    return digest.hexdigest()


def _map_in_order(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Map on threads, with so few results in flight that memory does not grow with the model."""
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    running: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(threads, thread_name_prefix="delta") as pool:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > threads + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
