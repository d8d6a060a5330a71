"""Reading a sealed submission, one group at a time."""

from collections.abc import Callable, Iterable

from grail.network.store import Bucket, Store
from grail.protocol.commitment import Commitment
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
    part_name,
    submission_prefix,
)
from grail.window import WindowContext


class BrokenSealError(MalformedError):
    """The bucket does not hold what was sealed."""


class Submission:
    """A miner's sealed window in its bucket.

    Raises `OutageError` for what cannot be read, and `MalformedError` for what is wrong.
    """

    def __init__(
        self, bucket: Bucket, prefix: str, manifest: Manifest, context: WindowContext
    ) -> None:
        self._bucket = bucket
        self._prefix = prefix
        self.context = context
        self._format = type(manifest)
        self._entries = {entry.number: entry for entry in manifest.groups}
        self.assignment = manifest.assignment
        self.credited_groups = min(unbroken_run(self._entries), context.constants.group_cap)
        credited = [self._entries[number] for number in range(self.credited_groups)]
        self.work = [manifest.work(entry, context.constants.group_size) for entry in credited]
        self._unseen_parts = _part_sizes(credited)

    @classmethod
    def open(
        cls, store: Store, hotkey: str, record: Commitment, context: WindowContext
    ) -> "Submission":
        """Read the manifest that a miner's record seals, and hold it to the window."""
        if record.seal is None:
            raise ProtocolViolationError(f"{hotkey} has sealed nothing to open")
        bucket, prefix = store.open(record.credentials), submission_prefix(hotkey, context.window)
        kind = FORMATS[context.revision.submission_format]
        data = bucket.read(prefix + MANIFEST_FILE, kind.MAX_BYTES)
        try:
            manifest = kind.open(data, hotkey, context.window, record.seal.digest)
        except UnknownRevisionError:
            # We know the policy's revision, so we know every format that it allows.
            raise MalformedError("the manifest's format is not this revision's") from None
        if (run := unbroken_run(entry.number for entry in manifest.groups)) != record.seal.groups:
            raise MalformedError(f"the seal claims {record.seal.groups} groups, and has {run}")
        if manifest.checkpoint != context.checkpoint.digest:
            raise MalformedError(
                f"mined on checkpoint {manifest.checkpoint[:16]}, "
                f"not {context.checkpoint.digest[:16]}"
            )
        if manifest.randomness != context.randomness.hex():
            raise MalformedError("mined on other randomness than the window's")
        if manifest.proof != context.policy.proof:
            raise MalformedError(f"proved with {manifest.proof}, not {context.policy.proof}")
        return cls(bucket, prefix, manifest, context)

    def group(self, number: int) -> Group:
        """Fetch one of the credited groups, which must be the work that the manifest says."""
        policy, size = self.context.policy, self.context.constants.group_size
        entry = self._entries[number]
        group = read_group(self._read_range, self._format, entry, size, policy.context_length)
        if (work := self.context.revision.group_work(group, policy)) != self.work[number]:
            raise MalformedError(f"its work is {work:,}, and {self.work[number]:,} was sealed")
        return group

    def require_delivered(self, keep_going: Callable[[], object] = lambda: None) -> None:
        """Raise `OutageError` unless each part of the credited groups is there at its full size.

        It takes one listing, and a read of the last byte of each part that this does not show.
        `keep_going` is called before each read, and may raise. A repeat asks only for the rest.
        """
        try:
            listed = self._bucket.sizes(self._prefix)
        except OutageError:  # keys that may read need not be allowed to list
            listed = {}
        for name, size in list(self._unseen_parts.items()):
            if listed.get(self._prefix + name, 0) < size:
                keep_going()
                if not self._read_range(name, size - 1, 1):
                    raise MissingObjectError(f"{name} has less than the {size:,} bytes sealed")
            del self._unseen_parts[name]

    def uploaded(self, number: int) -> float:
        """Return when the part that holds a group was uploaded."""
        return self._bucket.modified(self._prefix + part_name(self._entries[number].part))

    def _read_range(self, name: str, offset: int, length: int) -> bytes:
        return self._bucket.read_range(self._prefix + name, offset, length)


def _part_sizes(entries: Iterable[GroupEntry]) -> dict[str, int]:
    """Return the size that each part needs to hold these groups, of which no two may overlap."""
    sizes: dict[str, int] = {}
    for entry in sorted(entries, key=lambda entry: entry.offset):
        name = part_name(entry.part)
        if entry.offset < sizes.get(name, 0):
            raise MalformedError(f"group {entry.number} shares bytes of {name} with another")
        sizes[name] = entry.offset + entry.length
    return sizes


def read_group(
    read_range: Callable[[str, int, int], bytes],
    kind: type[Manifest],
    entry: GroupEntry,
    group_size: int,
    context_length: int,
) -> Group:
    """Read a group by its entry, and check it against the sealed hash."""
    if entry.length > (limit := kind.max_group_bytes(context_length, group_size)):
        raise MalformedError(f"the group has {entry.length:,} bytes, over {limit:,}")
    data = read_range(part_name(entry.part), entry.offset, entry.length)
    if sha256_hex(data) != entry.sha256:
        raise BrokenSealError(f"group {entry.number} is not the one that was sealed")
    return kind.decode_group(entry.number, data, group_size)
