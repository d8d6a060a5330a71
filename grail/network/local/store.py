"""`Store` in a folder: one subfolder per account."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from grail.network.store import PAGE_KEYS, Bucket, require_valid_key, require_within_limit
from grail.protocol.commitment import ReadCredentials
from grail.protocol.errors import MissingObjectError, OutageError

_COPY_BYTES = 1 << 20


def _unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError | NotADirectoryError):
        raise OutageError(f"cannot list {error.filename}: {error.strerror}") from error


class FolderBucket:
    """`Bucket` in a folder, whose keys are relative paths."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def read(self, key: str, limit: int) -> bytes:
        with self._reading(key, limit) as source:
            return source.read(limit)

    def read_range(self, key: str, offset: int, length: int) -> bytes:
        with self._reading(key) as source:
            source.seek(min(offset, os.fstat(source.fileno()).st_size))
            return source.read(length)

    def download(self, key: str, target: Path, limit: int) -> None:
        with self._reading(key, limit) as source, target.open("wb") as copy:
            shutil.copyfileobj(source, copy, _COPY_BYTES)

    def modified(self, key: str) -> float:
        with self._reading(key) as source:
            return os.fstat(source.fileno()).st_mtime

    def keys(self, prefix: str) -> list[str]:
        return sorted(
            (Path(folder) / name).relative_to(self._folder).as_posix()
            for folder, _, names in os.walk(
                self._path(prefix.removesuffix("/")), onerror=_unless_gone
            )
            for name in names
        )

    def sizes(self, prefix: str) -> dict[str, int]:
        folder, sizes = self._path(prefix.removesuffix("/")), {}
        _, _, names = next(os.walk(folder, onerror=_unless_gone), ("", [], []))
        for name in sorted(names)[:PAGE_KEYS]:
            try:
                sizes[prefix + name] = (folder / name).stat().st_size
            except OSError as error:
                _unless_gone(error)
        return sizes

    def _path(self, key: str) -> Path:
        return self._folder / require_valid_key(key)

    @contextmanager
    def _reading(self, key: str, limit: int | None = None) -> Iterator[IO[bytes]]:
        try:
            with self._path(key).open("rb") as source:
                if limit is not None:
                    require_within_limit(key, os.fstat(source.fileno()).st_size, limit)
                yield source
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            raise MissingObjectError(f"{key} is not in the bucket") from None
        except OSError as error:
            raise OutageError(f"cannot fetch {key}: {error.strerror}") from error


class FolderStore(FolderBucket):
    """`Store` in one account's subfolder of `root`. Objects appear whole, by a rename."""

    def __init__(self, root: Path, account: str) -> None:
        super().__init__(root / account)
        self._root = root
        self.credentials = ReadCredentials(account, key_id="", secret="")
        self._unfinished = self._folder / ".unfinished"

    def write(self, key: str, data: bytes) -> None:
        with self._writing(key) as target:
            target.write(data)

    def upload(self, key: str, source: Path) -> None:
        with source.open("rb") as content, self._writing(key) as target:
            shutil.copyfileobj(content, target, _COPY_BYTES)

    def delete(self, key: str) -> None:
        path = self._path(key)
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise OutageError(f"cannot delete {path}: {error.strerror}") from error
        with suppress(OSError):  # the folder still holds other objects
            path.parent.rmdir()

    def open(self, credentials: ReadCredentials) -> Bucket:
        return FolderBucket(self._root / credentials.account)

    def discard_unfinished(self) -> None:
        """Remove what killed writers left. No writer may be running."""
        shutil.rmtree(self._unfinished, ignore_errors=True)

    @contextmanager
    def _writing(self, key: str) -> Iterator[IO[bytes]]:
        path = self._path(key)
        try:
            self._unfinished.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._unfinished) as scratch:
                staging = Path(scratch) / "object"
                with staging.open("wb") as target:
                    yield target
                path.parent.mkdir(parents=True, exist_ok=True)
                staging.replace(path)
        except OSError as error:
            raise OutageError(f"cannot write {path}: {error.strerror}") from error
