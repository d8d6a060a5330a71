"""The trainer's own copy of the rows whose private columns it does not publish."""

import logging
from collections.abc import Iterable, Mapping
from pathlib import Path

from grail.checkpoint.manifest import FileEntry
from grail.envs.data.rows import Dataset, open_rows, write_rows
from grail.model.files import data_file
from grail.protocol.errors import ConfigError, GrailError
from grail.protocol.policy import EnvSpec
from grail.runtime.files import staged

log = logging.getLogger(__name__)


def keep_private_rows(
    folder: Path, specs: Iterable[EnvSpec], datasets: Mapping[str, Dataset]
) -> None:
    """Have a folder hold the whole training rows of these entries, and no others.

    Those that `datasets` lacks are of an earlier policy, and stay as they are.
    """
    files = {folder / data_file(d): d for spec in specs if (d := spec.private_digest)}
    try:
        for path in set(folder.glob(data_file("*"))) - files.keys():
            path.unlink()
        for path, digest in files.items():
            if digest in datasets and not (path.exists() and FileEntry.of(path).sha256 == digest):
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                with staged(path) as draft:
                    write_rows(datasets[digest], draft)
    except OSError as error:
        log.warning("no copy of the private columns is kept, so a restart needs --data: %s", error)


def open_private_rows(folder: Path | None, spec: EnvSpec) -> Dataset:
    """Open an entry's whole training rows. Raises `ConfigError` if they are lost or damaged."""
    why = "no copy is kept"
    if folder and spec.private_digest:
        try:
            return open_rows(spec.private_digest, folder)
        except GrailError:
            why = f"our copy in {folder} is gone or damaged"
    raise ConfigError(
        f"the answers of {spec.key} were never published, and {why}: "
        "pass its data with --data, or set GRAIL_ENV_DATA"
    )
