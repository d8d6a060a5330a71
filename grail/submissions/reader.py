"""Reading a sealed submission, from the miner's bucket or from the trainer's copy of it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from grail.network.store import Bucket, Store
from grail.protocol.commitment import Commitment, Seal
from grail.protocol.episode import Group
from grail.protocol.errors import (
    MalformedError,
    MissingObjectError,
    OutageError,
    ProtocolViolationError,
    UnknownRevisionError,
)
from grail.protocol.hashing import sha256_hex
from grail.protocol.revision import unbroken_run
from grail.submissions import FORMATS
from grail.submissions.manifest import (
    MANIFEST_FILE,
    GroupEntry,
    Manifest,
    copy_prefix,
    part_name,
    submission_prefix,
)
from grail.window import WindowContext

_Result = TypeVar("_Result")
# A full subnet's manifests would take gigabytes as records.
_PLACE = np.dtype([("part", "u2"), ("offset", "i8"), ("length", "i4"), ("sha256", "V32")])

# Python runs one thread at a time anyway. With this, only one holds a parsed manifest, and only
# one competes with the threads that drive forward passes.
parsing = threading.Lock()


class BrokenSealError(MalformedError):
    """The bucket does not hold what was sealed."""


@dataclass(frozen=True)
class Source:
    """A place that may hold a submission's files."""

    bucket: Bucket
    prefix: str

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        """Read from one of the files."""
        return self.bucket.read_range(self.prefix + name, offset, length)


class Submission:
    """A miner's sealed window. The seal's hash makes a copy as good as the original.

    Raises `OutageError` for what cannot be read, and `MalformedError` for what is wrong.
    """

    def __init__(
        self, sources: Sequence[Source], hotkey: str, seal: Seal | None, context: WindowContext
    ) -> None:
        """Read the manifest, and hold it to the window, and to the seal if that is known."""
        self.context, self._hotkey, self._seal = context, hotkey, seal
        self._digest = seal.digest if seal else None
        self._format = FORMATS[context.revision.submission_format]
        self._sources, self._last_good = sources, sources[0]
        self.from_any_source(self._load)
        self._unseen_parts = _part_sizes(self.places)

    @classmethod
    def open(
        cls,
        store: Store,
        hotkey: str,
        record: Commitment,
        context: WindowContext,
        copy: Bucket | None = None,
    ) -> "Submission":
        """Open what a miner's record seals. `copy` is the trainer's bucket, to fall back on."""
        if record.seal is None:
            raise ProtocolViolationError(f"{hotkey} has sealed nothing to open")
        own = Source(store.open(record.credentials), submission_prefix(hotkey, context.window))
        copies = [Source(copy, copy_prefix(hotkey, context.window))] if copy else []
        return cls([own, *copies], hotkey, record.seal, context)

    def from_any_source(self, read: Callable[[Source], _Result]) -> _Result:
        """Try `read` on each source, from the one that worked last. Raise the miner's own error."""
        errors = {}
        for source in sorted(self._sources, key=lambda source: source is not self._last_good):
            try:
                result = read(source)
            except (OutageError, MalformedError) as error:
                errors[id(source)] = error.with_traceback(None)  # which holds what was read
            else:
                self._last_good = source
                return result
        raise errors.pop(id(self._sources[0]))

    def manifest_file(self) -> bytes:
        """Fetch the manifest's file again, since it is too large to keep."""

        def read(source: Source) -> bytes:
            data = source.bucket.read(source.prefix + MANIFEST_FILE, self._format.MAX_BYTES)
            self._format.signed_body(data, self._hotkey, self.context.window, self._digest)
            return data

        return self.from_any_source(read)

    def group(self, number: int) -> Group:
        """Fetch and decode one of the credited groups."""
        return self.decode(number, self.group_bytes(number))

    def group_bytes(self, number: int) -> bytes:
        """Fetch one of the credited groups, and check its hash."""
        entry = self._entry(number)
        self.require_size(number)
        return self.from_any_source(lambda source: read_sealed(source.read_range, entry))

    def decode(self, number: int, data: bytes) -> Group:
        """Decode a group's sealed bytes, which must be the work that the manifest says."""
        self.require_work(number, data)
        return self._format.decode_group(number, data, self.context.constants.group_size)

    def require_size(self, number: int) -> None:
        """Raise `MalformedError` if a group is listed as larger than any honest one."""
        length, size = int(self.places["length"][number]), self.context.constants.group_size
        self._format.require_size(length, *self.context.policy.episode_size, size)

    def require_work(self, number: int, data: bytes) -> None:
        """Raise `MalformedError` unless a group's sealed bytes are the work that is listed."""
        self._format.require_work(data, self.work[number], self.context.policy)

    def require_delivered(self, keep_going: Callable[[], object] = lambda: None) -> None:
        """Raise `OutageError` unless each part of the credited groups is there at its full size.

        It takes one listing, and a read of the last byte of each part that this does not show.
        `keep_going` is called before each read, and may raise. A repeat asks only for the rest.
        """
        own = self._sources[0]
        try:
            listed = own.bucket.sizes(own.prefix)
        except OutageError:  # keys that may read need not be allowed to list
            listed = {}
        for part, size in list(self._unseen_parts.items()):
            if listed.get(own.prefix + (name := part_name(part)), 0) < size:
                keep_going()
                if not own.read_range(name, size - 1, 1):
                    raise MissingObjectError(f"{name} has less than the {size:,} bytes sealed")
            del self._unseen_parts[part]

    def uploaded(self, number: int) -> float:
        """Return when the miner uploaded the part that holds a group."""
        own = self._sources[0]
        return own.bucket.modified(own.prefix + part_name(self._entry(number).part))

    def _entry(self, number: int) -> GroupEntry:
        part, offset, length, digest = self.places[number].item()
        return GroupEntry(
            number=number, part=part, offset=offset, length=length, sha256=digest.hex()
        )

    def _load(self, source: Source) -> None:
        data = source.bucket.read(source.prefix + MANIFEST_FILE, self._format.MAX_BYTES)
        with parsing:
            self._take(self._parse(data))

    def _parse(self, data: bytes) -> Manifest:
        try:
            return self._format.open(data, self._hotkey, self.context.window, self._digest)
        except UnknownRevisionError:
            # We know the policy's revision, so we know every format that it allows.
            raise MalformedError("the manifest's format is not this revision's") from None

    def _take(self, manifest: Manifest) -> None:
        entries = {entry.number: entry for entry in manifest.groups}
        run, constants = unbroken_run(entries), self.context.constants
        if self._seal and run != self._seal.groups:
            raise MalformedError(f"the seal claims {self._seal.groups} groups, and has {run}")
        _require_context(manifest, self.context)
        self.assignment = manifest.assignment
        self.credited_groups = min(run, constants.group_cap)
        credited = [entries[number] for number in range(self.credited_groups)]
        # Both by group number.
        self.work = [manifest.work(entry, constants.group_size) for entry in credited]
        self.places: NDArray[np.void] = np.array(
            [(e.part, e.offset, e.length, bytes.fromhex(e.sha256)) for e in credited], _PLACE
        )


def read_sealed(read_range: Callable[[str, int, int], bytes], entry: GroupEntry) -> bytes:
    """Read a group's bytes by its entry, and check them against the sealed hash."""
    try:
        data = read_range(part_name(entry.part), entry.offset, entry.length)
    except MalformedError as error:  # a server that sends more than it is asked for
        raise BrokenSealError(str(error)) from None
    if sha256_hex(data) != entry.sha256:
        raise BrokenSealError(f"group {entry.number} is not the one that was sealed")
    return data


def _require_context(manifest: Manifest, context: WindowContext) -> None:
    if manifest.checkpoint != context.checkpoint.digest:
        raise MalformedError(
            f"mined on checkpoint {manifest.checkpoint[:16]}, not {context.checkpoint.digest[:16]}"
        )
    if manifest.randomness != context.randomness.hex():
        raise MalformedError("mined on other randomness than the window's")
    if manifest.proof != context.policy.proof:
        raise MalformedError(f"proved with {manifest.proof}, not {context.policy.proof}")


def _part_sizes(places: NDArray[np.void]) -> dict[int, int]:
    """Return the size that each part needs to hold these groups, of which no two may overlap."""
    numbers = np.lexsort((places["offset"], places["part"]))
    parts, starts, lengths = (places[name][numbers] for name in ("part", "offset", "length"))
    ends = starts + lengths
    overlaps = np.flatnonzero((parts[1:] == parts[:-1]) & (starts[1:] < ends[:-1])) + 1
    if len(overlaps):
        number, name = numbers[overlaps[0]], part_name(parts[overlaps[0]])
        raise MalformedError(f"group {number} shares bytes of {name} with another")
    return dict(zip(parts.tolist(), ends.tolist(), strict=True))
