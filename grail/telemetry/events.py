"""What a node did, as JSON lines that can be queried afterwards."""

import json
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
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
        if not self._path.exists():
            return []
        records = []
        for line in self._path.read_text(encoding="utf-8").splitlines():
            with suppress(json.JSONDecodeError):  # a line cut short by a kill
                records.append(json.loads(line))
        return [record for record in records if record["event"] == event]

    def _append(self, event: str, fields: Fields) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"event": event, "time": round(time.time(), 3), **fields}) + "\n")
            is_full = file.tell() > _FILE_BYTES
        if is_full:
            self._path.replace(self._path.with_suffix(".old.jsonl"))
