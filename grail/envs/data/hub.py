"""Data sets on the Hugging Face hub, and which of their files are for what."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from grail.envs.data.tables import MAX_FILE_BYTES, SUFFIXES
from grail.model.hub import DATASET_REMEDY, open_repository
from grail.protocol.errors import ConfigError

_HUB_NAME = re.compile(
    r"(?P<name>\w[\w.-]*/\w[\w.-]*)(/(?P<folder>\w[\w./-]*))?(@(?P<revision>\w[\w./-]*))?", re.ASCII
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Hub:
    """A data set on the hub.

    `train` and `held_out` are patterns of file names. Without any, files with `train` in their
    name are trained on, and those with `test` held out.
    """

    name: str
    train: tuple[str, ...] = ()
    held_out: tuple[str, ...] = ()
    folder: str | None = None
    revision: str | None = None

    @classmethod
    def named(cls, text: str) -> "Hub | None":
        """Parse `OWNER/NAME[/FOLDER][@REVISION]`. Other text, or a file's name, gives None."""
        match = _HUB_NAME.fullmatch(text)
        if not match or text.lower().endswith(SUFFIXES):
            return None
        return cls(match["name"], folder=match["folder"], revision=match["revision"])


@dataclass(frozen=True)
class Download:
    """The downloaded files of a data set, by split."""

    source: str  # NAME@COMMIT
    train: list[Path]
    held_out: list[Path]


def download(hub: Hub) -> Download:
    """Download a data set's training and held-out files, all from one commit."""
    with open_repository("dataset", hub.name, hub.revision, shown_as=hub.name) as repository:
        commit, sizes = repository.commit, repository.sizes
        if not re.fullmatch(r"[0-9a-f]{40}", commit or ""):
            raise ConfigError(f"the hub names no commit of {hub.name}: {DATASET_REMEDY}")
        splits = _choose_files(hub, sorted(sizes))
        if sum(sizes[name] for names in splits for name in names) > MAX_FILE_BYTES:
            raise ConfigError(f"{hub.name} is over {MAX_FILE_BYTES:,} bytes: pass a part as a file")
        train, held_out = ([repository.fetch(name, commit) for name in names] for names in splits)
    source = f"{hub.name}{f'/{hub.folder}' if hub.folder else ''}@{commit}"
    log.info("the data is %s", source)
    return Download(source, train, held_out)


def _choose_files(hub: Hub, names: Sequence[str]) -> tuple[list[str], list[str]]:
    if hub.train:
        train, held_out = (
            [name for name in names if any(fnmatchcase(name, each) for each in patterns)]
            for patterns in (hub.train, hub.held_out)
        )
    else:
        paths = [PurePosixPath(name) for name in names if name.endswith(SUFFIXES)]
        paths = [p for p in paths if p.is_relative_to(hub.folder or "") and "info" not in p.stem]
        if len(folders := sorted({str(path.parent) for path in paths})) > 1:
            raise ConfigError(
                f"{hub.name} has data in several folders ({', '.join(folders[:8])}): "
                f"name one, as in {hub.name}/{folders[-1]}"
            )
        train = [str(path) for path in paths if "train" in path.name]
        held_out = [str(path) for path in paths if train and "test" in path.name]
        held_out = [name for name in held_out if name not in train]
        train = train or [str(path) for path in paths]
    if not train:
        raise ConfigError(f"{hub.name} has none of the files expected: pass a file with --data")
    return train, held_out
