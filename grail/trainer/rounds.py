"""The rollouts that an offline run keeps of its newest rounds, for its report and its export."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from grail.generate.graded import Rollout
from grail.protocol.schema import describe
from grail.runtime.files import staged

ROUNDS_FOLDER = "rounds"
KEPT_ROUNDS = 200

log = logging.getLogger(__name__)


class Round(BaseModel, frozen=True):
    """All that was sampled in one round, whether or not it was trained on."""

    format: Literal[1] = 1
    number: int
    rollouts: list[Rollout] = Field(min_length=1)


class Rounds:
    """A run's kept rounds, a file for each."""

    def __init__(self, run_folder: Path) -> None:
        self._folder = run_folder / ROUNDS_FOLDER

    def numbers(self) -> list[int]:
        """Return the numbers of the kept rounds, oldest first."""
        files = self._folder.glob(f"round-{'[0-9]' * 8}.json")
        return sorted(int(file.stem.removeprefix("round-")) for file in files)

    def keep(self, new: Round) -> None:
        """Write a round, and delete the oldest, and later ones that a restart has undone."""
        try:
            for number in self.numbers():
                if not new.number - KEPT_ROUNDS < number <= new.number:
                    self._path(number).unlink()
            with staged(self._path(new.number)) as draft:
                draft.write_text(new.model_dump_json(), encoding="utf-8")
        except OSError as error:
            log.error("the rollouts of round %d are not kept: %s", new.number, error)

    def read(self, numbers: Sequence[int]) -> Iterator[Round]:
        """Yield these rounds. One that cannot be read is left out, with a warning."""
        for path in map(self._path, numbers):
            try:
                yield Round.model_validate_json(path.read_bytes())
            except ValidationError as error:
                log.warning("leaving out %s, which is damaged: %s", path, describe(error))
            except OSError as error:
                log.warning("leaving out %s: %s", path, error.strerror)

    def _path(self, number: int) -> Path:
        return self._folder / f"round-{number:08}.json"
