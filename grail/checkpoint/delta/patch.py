"""Makes a delta from two models, and applies one to its base."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import TypeVar

import numpy as np
import xxhash

from grail.checkpoint.delta.chunk import Bits, encode_chunk, patch_chunk
from grail.checkpoint.delta.container import Delta, Header, SideFile, write_delta
from grail.checkpoint.weights import Bytes, Entry, Stored, Weights, parse_header
from grail.model.files import WEIGHTS_FILE
from grail.protocol.errors import MalformedError
from grail.protocol.hashing import sha256_hex
from grail.runtime.files import staged

CHUNK_BYTES = 8 << 20

_MAX_THREADS = 8

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass
class Chunk:
    """Consecutive pieces of tensors of one type. Small tensors share their coding tables."""

    dtype: str
    width: int
    has_base: bool  # else it is coded against zeros
    pieces: list[tuple[str, int, int]] = field(default_factory=list)  # name, start and end byte
    size: int = 0

    def gather(self, tensors: Mapping[str, Stored], copy: bool = False) -> Bits:
        parts = [tensors[name].data[start:end] for name, start, end in self.pieces]
        data = parts[0] if len(parts) == 1 and not copy else np.concatenate(parts)
        return data.view(f"<u{self.width}")

    def old(self, base: Mapping[str, Stored], copy: bool = False) -> Bits:
        if self.has_base:
            return self.gather(base, copy)
        return np.zeros(self.size // self.width, f"<u{self.width}")


def chunks(entries: Mapping[str, Entry], base: Mapping[str, Stored]) -> Iterator[Chunk]:
    """In order of name, which is also the order of the weights hash."""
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
            chunk.pieces.append((name, start, end))
            chunk.size += end - start
            start = end
    if chunk:
        yield chunk


def on_threads(work: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """Results in order, with few enough in flight that memory does not grow with the model."""
    threads = min(os.cpu_count() or 1, _MAX_THREADS)
    running: deque[Future[_Result]] = deque()
    with ThreadPoolExecutor(threads, thread_name_prefix="delta") as pool:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > threads + 1:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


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

    base_hash, result_hash = on_threads(Weights.hash, (base, new))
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
    with staged(target) as draft:
        write_delta(draft, header, on_threads(encode, chunks(entries, base.tensors)))


class WrongBaseError(MalformedError):
    pass


def patch(base_path: Path, delta_path: Path, target: Path, limit: int | None = None) -> None:
    """The result's tensors may have `limit` bytes, or by default what the disk has room for."""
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

    with staged(target) as draft, ExitStack() as stack:
        size = sum(entry.size for entry in entries.values())
        if size > (room := shutil.disk_usage(draft.parent).free if limit is None else limit):
            raise MalformedError(f"the delta makes {size:,} bytes, and there is room for {room:,}")
        if header.is_folder:
            draft.mkdir()
            _write_side_files(header, base_path, draft)
        places: dict[str, tuple[int, int]] = {}
        for name, layout in layouts.items():
            file = stack.enter_context((draft / name if header.is_folder else draft).open("wb"))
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
    delta: Delta, base: Weights, entries: dict[str, Entry], places: dict[str, tuple[int, int]]
) -> str:
    """`places` has each tensor's file descriptor and offset. Returns the weights hash."""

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
        for name, start, end in chunk.pieces:
            descriptor, offset = places[name]
            while start < end:  # a nearly full disk writes less than it is given
                written = os.pwrite(
                    descriptor, data[done : done + end - start].data, offset + start
                )
                start, done = start + written, done + written
        return data

    digest = xxhash.xxh3_128()
    for data in on_threads(write, jobs()):
        digest.update(data.data)
    return digest.hexdigest()
