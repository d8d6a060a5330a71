"""Codes one chunk of a delta: a run of weights, against the bit patterns that they had."""

import struct
import zlib
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np
import zstandard
from numpy.typing import NDArray

from grail.checkpoint.weights import Bytes
from grail.protocol.errors import MalformedError

Bits = NDArray[Any]  # unsigned integers as wide as the weights

_SPARSE_HEAD = struct.Struct("<cII")  # mode, changes, a bit for each class that has one
_SPARSE, _DENSE = b"s", b"d"
_DENSE_ABOVE = 0.5  # of the weights changed
_GAP_BYTES = 3
_MIN_BLOCK = 600  # changes that make a Huffman table of their own worth its size
_EXPONENT_AT = {"BF16": 7, "F16": 10, "F32": 23, "F64": 52}

CLASS_BITS = 5  # of the exponent: weights 2^32 apart share a class, which does no harm

Indices = NDArray[np.int64]

_ONES = np.uint64(0x0101010101010101)
_TOPS = np.uint64(0x8080808080808080)
_BYTE = np.uint64(0xFF)
# [byte * 8 + n]: where the byte's nth set bit is.
_NTH_BIT = np.array(
    [([bit for bit in range(8) if byte >> bit & 1] + [0] * 8)[:8] for byte in range(256)], np.int64
).ravel()


def encode_chunk(old: Bits, new: Bits, dtype: str) -> bytes:
    """Code the change from `old` to `new`. The result is empty if nothing changed."""
    differs = old != new
    changes = np.count_nonzero(differs)
    if not changes:
        return b""
    if changes > _DENSE_ABOVE * len(old):
        return _DENSE + zstandard.compress(_planes(_zigzag(new - old)).data.cast("B"), 1)

    keys, positions = _keys(old, dtype), np.flatnonzero(differs)
    changed_keys = keys[positions] & np.uint8((1 << CLASS_BITS) - 1)
    order = np.argsort(changed_keys, kind="stable")
    positions, changed_keys = positions[order], changed_keys[order]
    counts = np.bincount(changed_keys)
    classes: list[int] = np.flatnonzero(counts).tolist()
    ranks = Ranking(keys, classes).ranks(positions, changed_keys)
    gaps = (np.diff(ranks, prepend=-1) - 1).astype("<u4")
    steps = _zigzag(new[positions] - old[positions]) - 1  # the sign is in the lowest bit
    gap_planes, size_planes = _planes(gaps)[:_GAP_BYTES], _planes(steps >> 1)

    cuts = _block_ends(counts[classes].tolist())
    blocks = [*np.split(gap_planes[0], cuts), *gap_planes[1:]]
    blocks += [*np.split(size_planes[0], cuts), *size_planes[1:]]
    head = _SPARSE_HEAD.pack(_SPARSE, changes, sum(1 << key for key in classes))
    signs = np.packbits(steps.astype(np.uint8) & 1)  # noise, which no coder improves on
    return head + signs.tobytes() + _deflate(blocks)


def patch_chunk(values: Bits, payload: bytes, dtype: str) -> None:
    """Turn old bit patterns into new ones, in place."""
    if payload[:1] == _DENSE:
        planes = _as_planes(
            inflate(payload[1:], values.nbytes, "a chunk"), values.itemsize, len(values)
        )
        values += _unzigzag(_from_planes(planes, values.dtype))
    elif payload[:1] == _SPARSE and len(payload) > _SPARSE_HEAD.size:
        _patch_sparse(values, payload, dtype)
    elif payload:
        raise MalformedError("a chunk of the delta has an unknown mode")


def _patch_sparse(values: Bits, payload: bytes, dtype: str) -> None:
    _, changes, present = _SPARSE_HEAD.unpack_from(payload)
    if not 0 < changes <= len(values):
        raise MalformedError(f"a chunk of {len(values)} weights cannot have {changes} changes")
    coded_at, count = _SPARSE_HEAD.size - (-changes // 8), _GAP_BYTES + values.itemsize
    try:
        data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(
            payload[coded_at:], count * changes + 1
        )
    except zlib.error:
        raise MalformedError("a chunk of the delta does not decompress") from None
    planes = _as_planes(data, count, changes)
    signs = np.unpackbits(
        np.frombuffer(payload[_SPARSE_HEAD.size : coded_at], np.uint8), count=changes
    )
    steps = (_from_planes(planes[_GAP_BYTES:], values.dtype) << 1 | signs) + 1
    ranks = (_from_planes(planes[:_GAP_BYTES], np.dtype("<u4")).astype(np.int64) + 1).cumsum() - 1
    classes = [key for key in range(1 << CLASS_BITS) if present >> key & 1]
    values[Ranking(_keys(values, dtype), classes).positions(ranks)] += _unzigzag(steps)


def _keys(values: Bits, dtype: str) -> NDArray[np.uint8]:
    """Return a byte for each weight, whose low bits are its class."""
    keys = np.zeros(len(values), np.uint8)
    if dtype in _EXPONENT_AT:
        np.right_shift(values, _EXPONENT_AT[dtype], out=keys, casting="unsafe")
    return keys


def _zigzag(differences: Bits) -> Bits:
    """Map 0, -1, 1, -2 to 0, 1, 2, 3. Differences wrap, so any pattern reaches any other."""
    return differences << 1 ^ -(differences >> 8 * differences.itemsize - 1)


def _unzigzag(steps: Bits) -> Bits:
    return steps >> 1 ^ -(steps & 1)


def _planes(values: Bits) -> Bytes:
    """Split into all first bytes, all second bytes and so on: each has its own statistics."""
    return np.ascontiguousarray(values.view(np.uint8).reshape(-1, values.itemsize).T)


def _as_planes(data: bytes, planes: int, length: int) -> Bytes:
    if len(data) != planes * length:
        raise MalformedError("a chunk of the delta does not have its stated size")
    return np.frombuffer(data, np.uint8).reshape(planes, length)


def _from_planes(planes: Bytes, dtype: np.dtype[Any]) -> Bits:
    values: Bits = planes[0].astype(dtype)
    for index in range(1, len(planes)):
        values |= planes[index].astype(dtype) << 8 * index
    return values


def _block_ends(counts: list[int]) -> list[int]:
    """Cut one block, and so one Huffman table, for each class. Small classes share one."""
    ends = [0]
    for end in accumulate(counts[:-1]):
        if end - ends[-1] >= _MIN_BLOCK:
            ends.append(end)
    return ends[1:]


def _deflate(blocks: Iterable[Bytes]) -> bytes:
    """Compress by runs and Huffman codes alone: other repeats are chance, and cost bytes."""
    stream = zlib.compressobj(1, wbits=-zlib.MAX_WBITS, memLevel=9, strategy=zlib.Z_RLE)
    parts = [stream.compress(block.data) + stream.flush(zlib.Z_BLOCK) for block in blocks]
    return b"".join([*parts, stream.flush()])


class Ranking:
    """Numbers the members of `classes` from 0: class by class, and within each by position.

    A class is the weights of one exponent. A step moves all weights about equally far, so the
    small ones change and the large ones do not. The receiver holds the old exponents. Ranks tell
    it which weights of each size changed, at a far lower cost than which weights of all. Bit sets
    give ranks without sorting the weights.
    """

    def __init__(self, keys: NDArray[np.uint8], classes: list[int]) -> None:
        self._size = len(keys)
        self._words = -(-len(keys) // 64)
        planes = np.zeros((CLASS_BITS, self._words * 8), np.uint8)
        for bit, plane in enumerate(planes):
            plane[: -(-len(keys) // 8)] = np.packbits(keys & (1 << bit), bitorder="little")
        bits = planes.view("<u8")
        either = (~bits, bits)
        members = np.empty((len(classes), self._words), np.uint64)
        for row, key in zip(members, classes, strict=True):
            row[:] = either[key & 1][0]
            for bit in range(1, CLASS_BITS):
                row &= either[key >> bit & 1][bit]
        self._members = members.ravel()
        self._through = np.bitwise_count(self._members).astype(np.int32).cumsum(dtype=np.int32)
        self._rows = np.zeros(1 << CLASS_BITS, np.int64)
        self._rows[classes] = np.arange(len(classes)) * self._words

    def ranks(self, positions: Indices, keys: NDArray[np.uint8]) -> Indices:
        """Return the ranks of the weights at these positions, whose classes are `keys`."""
        words = self._rows[keys] + (positions >> 6)
        from_here = np.bitwise_count(self._members[words] >> (positions & 63).astype(np.uint64))
        return np.asarray(self._through[words] - from_here, np.int64)

    def positions(self, ranks: Indices) -> Indices:
        """Return the positions of the weights that have these ranks, which must ascend."""
        if not len(self._through) or ranks[-1] >= self._through[-1]:
            raise MalformedError("the delta changes a weight that the base does not have")
        words = np.searchsorted(self._through, ranks.astype(np.int32), side="right")
        members = self._members[words]
        nth = (ranks - self._through[words] + np.bitwise_count(members)).astype(np.uint64)
        # Each byte of `running` counts the set bits up to its own end. Those that have not
        # reached `nth` keep their top bit in the subtraction, and their number finds the byte.
        running = np.bitwise_count(members.view(np.uint8)).view("<u8") * _ONES
        shift = np.bitwise_count((nth * _ONES | _TOPS) - running & _TOPS).astype(np.uint64) << 3
        nth -= running << 8 >> shift & _BYTE
        bit = _NTH_BIT[((members >> shift & _BYTE) << 3 | nth).view(np.int64)]
        positions: Indices = (words % self._words << 6) + shift.view(np.int64) + bit
        if positions.max() >= self._size:
            raise MalformedError("the delta changes a weight that the base does not have")
        return positions


def inflate(frame: bytes, limit: int, what: str) -> bytes:
    """Decompress one zstd frame in no more memory than `limit`, whatever size it declares."""
    try:
        data = zstandard.ZstdDecompressor().stream_reader(frame).read(limit + 1)
    except zstandard.ZstdError:
        raise MalformedError(f"{what} does not decompress") from None
    if len(data) > limit:
        raise MalformedError(f"{what} inflates to over {limit:,} bytes")
    return data
