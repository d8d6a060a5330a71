"""A checkpoint's manifest, where its objects are kept, and the lineage that links them."""

import hashlib
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BaseModel, Field, field_validator, model_validator

from grail.model.files import CONFIG_FILE, is_model_file
from grail.network.signed import Document, Envelope
from grail.network.store import Bucket
from grail.protocol.commitment import Seal, SealKind
from grail.protocol.constants import Preset
from grail.protocol.errors import MalformedError, MissingObjectError
from grail.protocol.policy import Policy
from grail.protocol.revision import revision_for
from grail.protocol.schema import Count, Digest, Record, parse_json

PREFIX = "checkpoints/"
MANIFEST_FILE = "manifest.json"
DELTA_FILE = "delta.bin"
# What a missing or a damaged object raises. Unlike an outage, neither passes.
LOSSES = (MissingObjectError, MalformedError)

_KEY = re.compile(rf"{PREFIX}([0-9]{{10}})-[0-9a-f]{{16}}/")

log = logging.getLogger(__name__)


class FileEntry(Record):
    """A file's size and hash."""

    size: Annotated[int, Field(ge=0, le=2**40)]
    sha256: Digest

    @classmethod
    def of(cls, path: Path) -> "FileEntry":
        """Hash a file."""
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        return cls(size=path.stat().st_size, sha256=digest)

    @classmethod
    def of_folder(cls, folder: Path) -> dict[str, "FileEntry"]:
        """Hash each file of a folder."""
        return {path.name: cls.of(path) for path in sorted(folder.iterdir())}


class Link(Record):
    """A reference to a checkpoint: its window and its manifest's hash, which give its address."""

    window: Annotated[int, Field(ge=0, lt=2**32)]
    digest: Digest

    @classmethod
    def of(cls, seal: Seal) -> "Link":
        """Return the reference that a seal on chain holds."""
        return cls(window=seal.window, digest=seal.digest)

    @property
    def seal(self) -> Seal:
        return Seal(SealKind.CHECKPOINT, self.window, self.digest)

    @property
    def prefix(self) -> str:
        """Where its objects are. With the hash in the key, no later publishing overwrites them."""
        return f"{PREFIX}{self.window:010}-{self.digest[:16]}/"


class _Revised(BaseModel):
    """The one field of a policy that every revision has."""

    revision: Count


class _Heading(BaseModel):
    """The fields of a manifest that say which revision can read the rest."""

    preset: Preset
    policy: _Revised


class CheckpointManifest(Document):
    """A checkpoint's signed description: its policy, its files and its parent.

    `window` is the first that the trainer meant it for. The chain decides which ones use it.
    """

    KIND: ClassVar[str] = "checkpoint manifest"
    MAX_BYTES: ClassVar[int] = 1 << 20

    format: Literal[1, 2] = 1  # 2 only if the policy needs it, so that older nodes can go on
    preset: Preset
    policy: Policy
    step: Count  # optimizer steps since the run began
    trained_through: Count | None  # the last window whose rollouts it learned from
    parent: Link | None
    depth: Count  # deltas since the last anchor: 0 if the files are published in full
    delta: FileEntry | None  # from the parent
    weights_hash: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    files: dict[str, FileEntry]

    @field_validator("files")
    @classmethod
    def _are_model_files(cls, files: dict[str, FileEntry]) -> dict[str, FileEntry]:
        # These names become paths in the cache.
        if CONFIG_FILE not in files or not all(map(is_model_file, files)):
            raise ValueError("must be the files of a safetensors model, and no others")
        return files

    @model_validator(mode="after")
    def _can_be_fetched(self) -> Self:
        if (self.delta and not self.parent) or not (self.delta or self.is_anchor):
            raise ValueError("a checkpoint must be an anchor, or a delta from its parent")
        if self.format < self.policy.format:
            raise ValueError(f"its policy needs format {self.policy.format}")
        return self

    @classmethod
    def parse(cls, body: bytes) -> Self:
        # A later revision may have other fields, and must read as "upgrade", not as malformed.
        cls.require_format(body)
        heading = parse_json(_Heading, body, f"the {cls.KIND}")
        revision_for(heading.preset, heading.policy.revision)
        return super().parse(body)

    @property
    def size(self) -> int:
        return sum(entry.size for entry in self.files.values())

    @property
    def is_anchor(self) -> bool:
        return self.depth == 0

    @property
    def download_size(self) -> int:
        """The bytes that a node which holds the parent must fetch."""
        return self.delta.size if self.delta else self.size

    def describes(self, folder: Path) -> bool:
        """Return whether a folder holds exactly this checkpoint's files."""
        try:
            return FileEntry.of_folder(folder) == self.files
        except OSError:
            return False


@dataclass(frozen=True)
class Published:
    """A checkpoint as its bucket lists it: the checked manifest, and none of the files."""

    link: Link
    manifest: CheckpointManifest
    signed_manifest: bytes


@dataclass(frozen=True)
class Lineage:
    """A trainer's chain of checkpoints. Iterating reads their manifests, newest first.

    Each manifest names its parent's hash, so one announcement vouches for all before it. The
    newest must be readable. Older ones may be lost or pruned, and are then passed over.
    """

    bucket: Bucket
    trainer: str
    newest: Link

    def __iter__(self) -> Iterator[Published]:
        yield (newest := self.read(self.newest))
        if newest.manifest.parent:
            yield from self.back_to(newest.manifest.parent).surviving()

    def read(self, link: Link) -> Published:
        """Read one manifest, and check its hash and signature."""
        data = self.bucket.read(link.prefix + MANIFEST_FILE, CheckpointManifest.MAX_BYTES)
        manifest = CheckpointManifest.open(data, self.trainer, link.window, link.digest)
        return Published(link, manifest, data)

    def surviving(self) -> Iterator[Published]:
        """Yield the manifests that can be read, newest first, even if the newest cannot.

        After a gap, only the trainer's signature vouches for them.
        """
        link: Link | None = self.newest
        stored: dict[str, int] | None = None
        while link:
            try:
                published = self.read(link)
            except LOSSES as error:
                log.info("the lineage has a gap at window %d: %s", link.window, error)
                stored = stored_windows(self.bucket) if stored is None else stored
                link = self._before(link.window, stored)
            else:
                yield published
                link = published.manifest.parent

    def back_to(self, link: Link) -> "Lineage":
        """Return the lineage that ends at an earlier checkpoint."""
        return Lineage(self.bucket, self.trainer, link)

    def _before(self, window: int, stored: dict[str, int]) -> Link | None:
        for key, older in reversed(stored.items()):
            if older < window and key.endswith(f"/{MANIFEST_FILE}"):
                with suppress(*LOSSES):
                    data = self.bucket.read(key, CheckpointManifest.MAX_BYTES)
                    CheckpointManifest.open(data, self.trainer, older)
                    return Link(window=older, digest=Envelope.decode(data).digest)
        return None


def stored_windows(bucket: Bucket) -> dict[str, int]:
    """Return the window of each checkpoint's object in a bucket, by key, oldest first."""
    return {key: int(match[1]) for key in bucket.keys(PREFIX) if (match := _KEY.match(key))}
