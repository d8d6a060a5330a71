"""What a trainer saves: the ranks' tensors, and all else in one JSON file, of format 1.

A second JSON file has the checksums. The first release wrote none, and its saves go unchecked.
"""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError, field_serializer, field_validator

from grail.protocol.errors import ConfigError
from grail.protocol.schema import Record, describe
from grail.rl.buffer import ReplayBuffer
from grail.rl.config import Strategy
from grail.rl.stored_buffer import ROLES, STORED_ROLES, StoredBuffer, is_one_turn
from grail.runtime.checksums import checksums, damaged_files

_PROGRESS_FILE = "progress.json"
_CHECKSUMS_FILE = "checksums.json"
_MARK_FILE = "has-checksums"  # empty. Without it, losing them would pass for the first release
_SAVE = re.compile(r"save-([0-9]{8})")

log = logging.getLogger(__name__)


class DamagedSaveError(ConfigError):
    """A save is not as it was written. The message has a remedy, and `cause` has none."""

    def __init__(self, cause: str | None, remedy: str = "") -> None:
        super().__init__(f"{cause}: {remedy}" if remedy else cause)
        self.cause = cause


class _Checksums(Record):
    format: Literal[1] = 1
    files: dict[str, str]


class _Ranks(BaseModel):
    ranks: int = Field(ge=1)


class Progress(BaseModel):
    """All of a run's state that is not a tensor."""

    format: Literal[1, 2] = 1  # it is written as 2 only if the buffer holds an agent's group
    run_id: str
    strategy: Strategy
    ranks: int  # under DiLoCo, its replicas
    steps: int = 0
    window: int | None = None  # the last whose groups were taken in; offline, a round
    due: int = 0  # steps that it has yet to give
    announced: str | None = None  # the newest checkpoint's digest at the time
    kl_coef: float
    baselines: dict[str, float] = {}  # by ENV/ROLE
    buffer: ReplayBuffer = Field(default_factory=ReplayBuffer)

    @field_validator("baselines")
    @classmethod
    def _decode_baselines(cls, stored: dict[str, float]) -> dict[str, float]:
        return _with_roles(stored, ROLES)

    @field_serializer("baselines")
    def _encode_baselines(self, baselines: dict[str, float]) -> dict[str, float]:
        return _with_roles(baselines, STORED_ROLES)

    @field_validator("buffer", mode="plain")
    @classmethod
    def _decode_buffer(cls, stored: object) -> ReplayBuffer:
        return StoredBuffer.model_validate(stored).decoded()

    @field_serializer("buffer")
    def _encode_buffer(self, buffer: ReplayBuffer) -> StoredBuffer:
        return StoredBuffer.of(buffer)

    @field_serializer("format")
    def _needed_format(self, _: int) -> int:
        return 1 if all(map(is_one_turn, self.buffer.entries)) else 2


def newest_save(root: Path) -> tuple[Path, Progress] | None:
    """Return the folder and the progress of the newest whole save under `root`, if it has saves."""
    saves = _saves(root)
    for folder in reversed(saves.values()):
        try:
            return folder, _read(folder)
        except DamagedSaveError as error:
            log.warning("%s is damaged, and is passed over: %s", folder, error)
    if saves:
        raise DamagedSaveError(f"no save in {root} is whole", "move them away to go without")
    return None


def saved_ranks(root: Path) -> int | None:
    """Return how many ranks wrote the newest save that says so, without checking its tensors."""
    for folder in reversed(_saves(root).values()):
        with suppress(OSError, ValidationError):  # `newest_save` reports that
            return _Ranks.model_validate_json((folder / _PROGRESS_FILE).read_bytes()).ranks
    return None


def save(
    root: Path, progress: Progress, write_tensors: Callable[[Path], None], keep: Path | None = None
) -> Path:
    """Write a save under `root`, and return its folder.

    One other stays: `keep`, which is known to be whole, or else the newest.
    """
    root.mkdir(parents=True, exist_ok=True)
    older = _saves(root)
    number = max(older, default=-1) + 1
    keep = keep if keep in older.values() else older.get(number - 1)
    for leftover in root.glob(".draft-*"):
        shutil.rmtree(leftover)
    for old in set(older.values()) - {keep}:  # moved first, so a kill leaves no half in place
        shutil.rmtree(old.rename(root / f".draft-{old.name}"))
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=root) as scratch:
        draft = Path(scratch, "new")
        write_tensors(draft)
        _write(draft / _PROGRESS_FILE, progress)
        _write(draft / _CHECKSUMS_FILE, _Checksums(files=checksums(draft)))
        (draft / _MARK_FILE).touch()
        return draft.rename(root / f"save-{number:08}")


def _saves(root: Path) -> dict[int, Path]:
    """Return the saves by number, oldest first. Anything of another name is the operator's."""
    named = ((_SAVE.fullmatch(path.name), path) for path in sorted(root.glob("save-*")))
    return {int(match[1]): path for match, path in named if match and path.is_dir()}


def _write(path: Path, record: BaseModel) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(record.model_dump_json())
        file.flush()
        os.fsync(file.fileno())


def _read(folder: Path) -> Progress:
    try:
        if (folder / _CHECKSUMS_FILE).exists():
            expected = _Checksums.model_validate_json((folder / _CHECKSUMS_FILE).read_bytes())
            if damaged := damaged_files(folder, expected.files):
                raise DamagedSaveError(f"{damaged[0]!r} does not have its checksum")
        elif (folder / _MARK_FILE).exists():
            raise DamagedSaveError(f"it has lost its {_CHECKSUMS_FILE}")
        return Progress.model_validate_json((folder / _PROGRESS_FILE).read_bytes())
    except OSError as error:
        raise DamagedSaveError(error.strerror) from None
    except ValidationError as error:
        if error.title == Progress.__name__ and error.errors()[0]["loc"] == ("format",):
            raise ConfigError(
                f"cannot resume from {folder} ({describe(error)}): upgrade grail, "
                "or move it away to go without"
            ) from None
        raise DamagedSaveError(describe(error)) from None


def _with_roles(baselines: dict[str, float], names: dict[str, str]) -> dict[str, float]:
    parts = ((key.rpartition("/"), value) for key, value in baselines.items())
    return {env + slash + names.get(role, role): value for (env, slash, role), value in parts}
