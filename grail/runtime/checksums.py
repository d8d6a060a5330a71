"""Fast checksums of a folder's files. They show accidental damage, and stop no forger."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import xxhash

_THREADS = 8


def checksums(folder: Path) -> dict[str, str]:
    """Return the XXH3-128 of each file in a folder, by name."""
    files = sorted(folder.iterdir())
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="checksum") as pool:
        return dict(zip((file.name for file in files), pool.map(checksum, files), strict=True))


def damaged_files(folder: Path, expected: Mapping[str, str]) -> list[str]:
    """Return the names of the expected files that are missing, unreadable or changed."""

    def is_damaged(name: str) -> bool:
        try:
            return checksum(folder / name) != expected[name]
        except (OSError, ValueError):
            return True

    with ThreadPoolExecutor(_THREADS, thread_name_prefix="checksum") as pool:
        found = zip(expected, pool.map(is_damaged, expected), strict=True)
        return [name for name, damaged in found if damaged]


def checksum(path: Path) -> str:
    """Return the XXH3-128 of one file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
