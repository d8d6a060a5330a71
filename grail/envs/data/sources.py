"""Where an environment's rows come from: files, a folder, the hub, or the environment itself."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from grail.envs.data.backslashes import require_backslashes
from grail.envs.data.columns import Columns, Fields
from grail.envs.data.hub import Hub, download
from grail.envs.data.rows import Row, Source
from grail.envs.data.tables import SUFFIXES, read_table, require_within_limits
from grail.protocol.errors import ConfigError
from grail.runtime.files import expand_home

_TRAIN = {"train", "training", "trainset"}
_TEST = {"test", "testing", "testset"}
_VALIDATION = {"validation", "valid", "val", "dev", "eval"}
_SPLITS = _TRAIN | _TEST | _VALIDATION
# What `datasets` saves beside the tables.
_NOT_TABLES = {"dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json"}
_MAX_FILES = 10_000

log = logging.getLogger(__name__)


def local_paths(data: str) -> list[Path] | None:
    """Return the files and folders that a source lists, or None if it is on the hub."""
    if (path := expand_home(data)).exists():
        return [path]
    if Hub.named(data):
        return None
    return [expand_home(part.strip()) for part in data.split(",") if part.strip()] or [path]


@dataclass
class Reader:
    """Reads one source into an environment's rows."""

    columns: Columns
    read_row: Callable[[Fields], Row]
    _unused: dict[str, None] = field(default_factory=dict)
    _noted: set[str] = field(default_factory=set)

    def read(self, data: str | None, default: Hub | None) -> tuple[Source, str | None]:
        """Return the rows, and their name on the hub. A file's path is nobody else's business."""
        if data and (paths := local_paths(data)):
            (train, held_out), name = _files(paths), None
        else:
            hub = Hub.named(data) if data else default
            if hub is None:
                raise ConfigError("the data has no name: pass a file with --data")
            if default and (hub.name, hub.folder) == (default.name, None):
                hub, data = replace(default, revision=hub.revision), None
            files = download(hub)
            train, held_out, name = files.train, files.held_out, files.source
        require_within_limits([*train, *held_out])
        skips = name is not None  # an operator can correct a file, but not the hub
        source = Source.store(self._rows(train, skips), self._rows(held_out, skips))
        if data and self._unused:
            names = ", ".join(repr(column[:40]) for column in list(self._unused)[:32])
            log.warning("%s has columns that go unused: %s. --columns can name them", data, names)
        return source, name

    def _rows(self, paths: Sequence[Path], skips: bool) -> Iterator[Row]:
        rows, faults, first = 0, 0, ""
        for path in paths:
            for fields in read_table(path, self.columns, self._unused):
                try:
                    require_backslashes(fields.values)
                    row = self.read_row(fields)
                    row.model_dump_json()  # half of a surrogate pair fails here, with its line
                except ValueError as error:
                    faults, first = faults + 1, first or f"{fields.where}: {str(error)[:300]}"
                    if not skips:
                        raise ConfigError(f"{first}: correct or remove that row") from None
                else:
                    for note in sorted(set(fields.notes) - self._noted):
                        self._noted.add(note)
                        log.warning("%s, and any row like it: %s", fields.where, note)
                    rows += 1
                    yield row
        if paths and not rows:
            raise ConfigError(f"no usable row in {first or paths[0]}")
        if faults:
            log.warning("left out %d rows that cannot be graded, such as %s", faults, first)


def _files(paths: Sequence[Path]) -> tuple[list[Path], list[Path]]:
    """Return the files to train on, and those to hold out."""
    splits = [_folder(path) if path.is_dir() else ([path], []) for path in paths]
    return [f for train, _ in splits for f in train], [f for _, test in splits for f in test]


def _folder(folder: Path) -> tuple[list[Path], list[Path]]:
    """Sort a folder's tables by the last part of their paths that names a split."""
    words: dict[Path, set[str]] = {}
    for count, path in enumerate(folder.rglob("*")):
        if count == _MAX_FILES:
            raise ConfigError(f"{folder} holds over {_MAX_FILES:,} files: name the data's own")
        parts = path.relative_to(folder).parts
        is_hidden = any(part.startswith((".", "__MACOSX", "~$")) for part in parts)
        if path.name.lower().endswith(SUFFIXES) and not (is_hidden or path.name in _NOT_TABLES):
            splits = (_SPLITS.intersection(re.findall("[a-z]+", p.lower())) for p in parts[::-1])
            words[path] = next(filter(None, splits), set())
    tables = [path for path in sorted(words) if not path.is_dir()]
    if not tables:
        raise ConfigError(f"{folder} holds no file that ends in {', '.join(SUFFIXES)}")

    def named(names: set[str], among: Sequence[Path]) -> list[Path]:
        return [path for path in among if words[path] & names]

    train = named(_TRAIN, tables)
    rest = [path for path in tables if path not in train]
    held_out = named(_TEST, rest) or named(_VALIDATION, rest)
    train = train or [path for path in rest if not words[path] & (_TEST | _VALIDATION)]
    if not train:
        train, held_out = held_out, []
    if left := [str(p.relative_to(folder)) for p in tables if p not in (*train, *held_out)]:
        log.warning("%s has files that go unused: %.500r", folder, left)
    return train, held_out
