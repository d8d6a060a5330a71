"""What `-o` may replace: an earlier output of the same kind, outside the files of any run."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from grail.checkpoint.delta import MAGIC
from grail.network.local.network import LEDGER_FILE
from grail.protocol.errors import ConfigError
from grail.runtime.files import expand_home
from grail.telemetry.events import EVENTS_FILE

# By the file that marks a run's or a node's folder: the names in it that are its own.
_OWN = {
    LEDGER_FILE: r"chain\.sqlite.*|(localnet|summary)\.json|store|cache|nodes|wallets",
    EVENTS_FILE: (
        r"events\..*|history\.sqlite.*|state|outgoing|model|adapters?|policy|rounds"
        r"|(reference|base)-.*"
    ),
}
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class OutputKind:
    """Something that a command writes, and the test of whether a file is one."""

    name: str
    is_one: Callable[[Path], bool]
    may_be_folder: bool = False


def _starts_with(pattern: bytes) -> Callable[[Path], bool]:
    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return bool(re.match(pattern, file.read(_HEAD_BYTES), re.DOTALL))

    return matches


def _is_export(path: Path) -> bool:
    if _starts_with(rb'\{"group":\d+,"slot":\d+,"env":"')(path):
        return True
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        return b"grail_export_format" in (pq.read_schema(path).metadata or {})
    except (pa.ArrowException, OSError):
        return False


EXPORT = OutputKind("an export of grail's", _is_export)
REPORT = OutputKind("a report of grail's", _starts_with(rb"<!doctype html>.*<title>grail: "))
DELTA = OutputKind("a delta of grail's", _starts_with(MAGIC))
WEIGHTS = OutputKind("a safetensors file", _starts_with(rb".{4}\0{4}\{"), may_be_folder=True)
MODEL = OutputKind("an empty folder", lambda path: False, may_be_folder=True)


def checked_output(path: Path, kind: OutputKind) -> Path:
    """Return an output's path, unless writing there would destroy something else."""
    path = expand_home(path)
    if problem := _problem(path, kind):
        raise ConfigError(f"{path} {problem}: name another output")
    return path


def _problem(path: Path, kind: OutputKind) -> str | None:
    if path.is_symlink():
        return "is a link, which the output would replace"
    place = path.parent.resolve() / path.name
    for entry in (place, *place.parents):
        for marker, own in _OWN.items():
            if re.fullmatch(own, entry.name) and (entry.parent / marker).exists():
                return f"is among the files of the run in {entry.parent}"
    if not path.exists():
        return None
    if path.is_dir():
        if not kind.may_be_folder:
            return "is a folder, and the output is a file"
        return "is a folder that is not empty" if any(path.iterdir()) else None
    if not path.is_file():
        return "is a device, pipe or socket, which the output would replace"
    is_placeholder = not path.stat().st_size and kind is not MODEL  # as from mktemp
    return None if is_placeholder or kind.is_one(path) else f"exists, and is not {kind.name}"
