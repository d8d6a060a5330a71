"""Object storage, as a node sees it. It moves bytes and knows no formats."""

import re
from pathlib import Path
from typing import Protocol

from grail.protocol.commitment import ReadCredentials
from grail.protocol.errors import MalformedError, ProtocolViolationError

PAGE_KEYS = 1000

# No segment starts with a dot, which rules out ".." and a folder store's unfinished writes.
_KEY = re.compile(r"[\w-][\w.-]*(/[\w-][\w.-]*)*", re.ASCII)


class Bucket(Protocol):
    """Anybody's objects, for reading.

    An absent key raises `MissingObjectError`, any other failure `OutageError`. An object over
    `limit` bytes raises `MalformedError` without being read whole.
    """

    def read(self, key: str, limit: int) -> bytes:
        """Return an object's bytes."""

    def read_range(self, key: str, offset: int, length: int) -> bytes:
        """Return `length` bytes from `offset`, or fewer if the object ends sooner."""

    def download(self, key: str, target: Path, limit: int) -> None:
        """Copy an object to a file."""

    def modified(self, key: str) -> float:
        """Return the Unix time of the upload, by the store's clock. It never decides a deadline."""

    def keys(self, prefix: str) -> list[str]:
        """Return the sorted keys under a prefix that ends in a slash."""

    def sizes(self, prefix: str) -> dict[str, int]:
        """Return the bytes of each key directly under such a prefix, by one request.

        That gives at most `PAGE_KEYS`, and a store may give fewer than it has.
        """


class Store(Bucket, Protocol):
    """Our own bucket, and the way to others'. A reader sees a whole object or none."""

    @property
    def credentials(self) -> ReadCredentials:
        """The keys with which others read our bucket."""

    def write(self, key: str, data: bytes) -> None:
        """Create or replace an object."""

    def upload(self, key: str, source: Path) -> None:
        """Create or replace an object from a file of any size."""

    def delete(self, key: str) -> None:
        """Delete an object. An absent key is no error."""

    def open(self, credentials: ReadCredentials) -> Bucket:
        """Open another node's bucket, with the keys that it published."""


def require_valid_key(key: str) -> str:
    """Return a key if it is safe both as a path and in a URL, or raise."""
    if not _KEY.fullmatch(key):
        raise ProtocolViolationError(f"{key!r} is not a valid object key")
    return key


def require_within_limit(key: str, size: int, limit: int) -> None:
    """Raise `MalformedError` if an object is larger than its reader allows."""
    if size > limit:
        raise MalformedError(f"{key} has {size:,} bytes, over its limit of {limit:,}")
