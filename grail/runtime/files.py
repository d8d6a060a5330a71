"""Paths, outputs that appear whole or not at all, and locks on folders."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from grail.protocol.errors import ConfigError, MalformedError

_WAIT_SECONDS = 3  # for a process that is on its way out


@contextmanager
def staged(target: Path) -> Iterator[Path]:
    """Yield a path at which to make a file or folder, which becomes `target` if all goes well."""
    if target.is_dir() and any(target.iterdir()):
        raise ConfigError(f"{target} is a folder that is not empty: name another output")
    target = target.absolute()
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".grail-", dir=target.parent) as scratch:
        draft = Path(scratch) / "draft"
        yield draft
        draft.replace(target)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Hold a folder of state, which only one process at a time may use."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock").acquire(_WAIT_SECONDS)
    except Timeout:
        raise ConfigError(f"another grail process is using {folder}: stop it first") from None
    except OSError as error:
        raise ConfigError(f"cannot use {folder} as a folder: {error.strerror}") from None
    with held:
        yield


def expand_home(path: str | Path) -> Path:
    """Expand a leading `~`. Unlike pathlib, leave that of an unknown user as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_limited(path: Path, limit: int) -> bytes:
    """Read a file that another party wrote, unless it has over `limit` bytes."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise MalformedError(f"{path.name} is over its limit of {limit:,} bytes")
    return data
