"""What a node did, as JSON lines that can be queried afterwards."""

import json
import logging
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

EVENTS_FILE = "events.jsonl"
_FILE_BYTES = 64 << 20  # after which it takes the place of the file before it

Fields = Mapping[str, float | str | None]
Sink = Callable[[str, Fields], None]

log = logging.getLogger(__name__)


class Events:
    """A node's event log. Each event goes to a file, to the log and to every sink."""

    def __init__(self, folder: Path, sinks: Sequence[Sink] = ()) -> None:
        self.folder = folder
        self._path = folder / EVENTS_FILE
        self._sinks = (self._append, *sinks)

    def emit(self, event: str, **fields: float | str | None) -> None:
        """Record an event. A sink that fails is only logged."""
        shown = {k: f"{v:.4g}" if isinstance(v, float) else v for k, v in fields.items()}
        log.info("%s %s", event, " ".join(f"{key}={value}" for key, value in shown.items()))
        for sink in self._sinks:
            try:
                sink(event, fields)
            except Exception as error:  # noqa: BLE001 (no sink is worth a node)
                log.warning("cannot write the event %s to an output: %r", event, error)

    def read(self, event: str) -> list[dict[str, Any]]:
        """Return the recorded events of one name, oldest first."""
        return [record for record in EventReader(self.folder).new() if record["event"] == event]

    def _append(self, event: str, fields: Fields) -> None:
        line = json.dumps({"event": event, "time": round(time.time(), 3), **fields}) + "\n"
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            if file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n":
                line = "\n" + line  # a kill or a full disk cut the last one short
            file.write(line.encode())
            is_full = file.tell() > _FILE_BYTES
        if is_full:
            self._path.replace(self._path.with_suffix(".old.jsonl"))


class EventReader:
    """Follows a node's events while they are written, and reads each line once."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / EVENTS_FILE
        self._inode: int | None = None
        self._offset = 0

    def new(self) -> list[dict[str, Any]]:
        """Return the events since the last call. Damaged lines are left out, with a warning."""
        try:
            with self.path.open("rb") as file:
                status = os.fstat(file.fileno())
                if status.st_ino != self._inode or status.st_size < self._offset:
                    self._inode, self._offset = status.st_ino, 0
                file.seek(self._offset)
                *lines, unfinished = file.read().split(b"\n")
                self._offset = file.tell() - len(unfinished)
        except FileNotFoundError:
            return []
        records = [record for record in map(_parse, lines) if record]
        if damaged := len(lines) - len(records):
            log.warning("leaving out damaged lines of %s: %d", self.path, damaged)
        return records


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and isinstance(record.get("event"), str) else None
