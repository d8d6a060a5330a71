"""Signing and uploading a window's groups."""

import logging
from dataclasses import replace

from grail.network.store import Store
from grail.network.subnet import Subnet
from grail.network.wallet import Hotkey
from grail.proof import Proof
from grail.protocol.commitment import Seal, SealKind
from grail.protocol.episode import Group, Noise
from grail.protocol.errors import OutageError
from grail.protocol.hashing import sha256_hex
from grail.protocol.revision import unbroken_run
from grail.protocol.seeds import Assignment
from grail.submissions import FORMATS
from grail.submissions.manifest import (
    CHECKPOINT_FILE,
    MANIFEST_FILE,
    GroupEntry,
    miner_prefix,
    part_name,
    submission_prefix,
)
from grail.window import WindowContext

PART_BYTES = 4 << 20

log = logging.getLogger(__name__)


def sign_group(hotkey: Hotkey, proof: Proof, assignment: Assignment, group: Group) -> Group:
    """Return the group with each episode signed."""
    episodes = tuple(
        replace(each, signature=hotkey.sign(proof.binding(assignment, group.number, slot, each)))
        for slot, each in enumerate(group.episodes)
    )
    return replace(group, episodes=episodes)


def prune_submissions(subnet: Subnet, window: int) -> None:
    """Delete our submissions that no validator can still ask for, even after its downtime."""
    kept = subnet.constants.history_blocks + subnet.constants.unreadable_offset
    subnet.prune(miner_prefix(subnet.hotkey.address), before=window - kept)


class SubmissionWriter:
    """Signs a window's groups, and uploads each part as it fills, to leave little for the end."""

    def __init__(
        self,
        store: Store,
        hotkey: Hotkey,
        context: WindowContext,
        noise: Noise,
        part_bytes: int = PART_BYTES,
    ) -> None:
        self._store = store
        self._hotkey = hotkey
        self._context = context
        self.assignment = context.assignment(hotkey.address, noise)
        self._format = FORMATS[context.revision.submission_format]
        self._part_bytes = part_bytes
        self._prefix = submission_prefix(hotkey.address, context.window)
        self._part = 0
        self._buffer = bytearray()
        self._entries: list[GroupEntry] = []

    @property
    def groups(self) -> int:
        return len(self._entries)

    @property
    def size(self) -> int:
        return sum(entry.length for entry in self._entries)

    def add(self, group: Group) -> None:
        """Add a group. If it has claims, they are signed."""
        context = self._context
        if context.proof.has_claims:
            group = sign_group(self._hotkey, context.proof, self.assignment, group)
        work = context.revision.group_work(group, context.policy)
        self.add_encoded(group.number, self._format.encode_group(group), work)

    def add_encoded(self, number: int, data: bytes, work: int = 1) -> None:
        """Add a group's bytes to the current part, and upload that if it is full."""
        place = GroupEntry(
            number=number,
            part=self._part,
            offset=len(self._buffer),
            length=len(data),
            sha256=sha256_hex(data),
        )
        self._entries.append(self._format.entry(place, work))
        self._buffer += data
        if len(self._buffer) >= self._part_bytes:
            try:
                self._flush()
            except OutageError as error:
                log.warning("a part is kept, to be uploaded with the next group: %s", error)

    def finish(self) -> Seal:
        """Upload the rest and the manifest. The seal counts once it is on chain."""
        self._flush()
        assignment = self.assignment
        envelope = self._format(
            format=self._context.revision.submission_format,
            hotkey=assignment.hotkey,
            window=assignment.window,
            checkpoint=assignment.checkpoint,
            randomness=assignment.randomness.hex(),
            noise=assignment.noise,
            proof=self._context.proof.version,
            groups=tuple(self._entries),
        ).sign(self._hotkey)
        self._store.write(self._prefix + CHECKPOINT_FILE, self._context.checkpoint.signed_manifest)
        self._store.write(self._prefix + MANIFEST_FILE, envelope.encode())
        groups = unbroken_run(entry.number for entry in self._entries)
        return Seal(SealKind.SUBMISSION, assignment.window, envelope.digest, groups)

    def _flush(self) -> None:
        if self._buffer:
            self._store.write(self._prefix + part_name(self._part), bytes(self._buffer))
            self._part += 1
            self._buffer.clear()
