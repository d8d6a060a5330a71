"""What a trainer saves: the ranks' tensors, and all else in one JSON file, of format 1."""

import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError, field_serializer, field_validator

from grail.protocol.episode import ASSISTANT, Call, Episode, Group
from grail.protocol.errors import ConfigError
from grail.protocol.schema import Record, describe
from grail.rl.buffer import BufferedGroup, ReplayBuffer, sampling_logprobs
from grail.rl.config import Strategy

_PROGRESS_FILE = "progress.json"
_SAVE = "save-"
_STORED_ROLES = {ASSISTANT: "solver"}
_ROLES = {stored: role for role, stored in _STORED_ROLES.items()}


class _StoredGroup(Record):
    """Format 1 holds one-turn episodes that share their prompt and role."""

    window: int
    hotkey: str
    number: int
    sampled_at: int
    env: str
    role: str = "solver"
    temperature: float
    max_tokens: int
    prompt: list[int]
    completions: list[list[int]]
    rewards: list[float]
    sampling_logprobs: list[list[float]]


class _StoredEntry(BaseModel):
    group: _StoredGroup
    uses: int = 0


class _StoredBuffer(BaseModel):
    entries: list[_StoredEntry] = []


class Progress(BaseModel):
    """All of a run's state that is not a tensor."""

    format: Literal[1] = 1
    run_id: str
    strategy: Strategy
    ranks: int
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
        return _with_roles(stored, _ROLES)

    @field_serializer("baselines")
    def _encode_baselines(self, baselines: dict[str, float]) -> dict[str, float]:
        return _with_roles(baselines, _STORED_ROLES)

    @field_validator("buffer", mode="plain")
    @classmethod
    def _decode_buffer(cls, stored: object) -> ReplayBuffer:
        return ReplayBuffer([_decode(e) for e in _StoredBuffer.model_validate(stored).entries])

    @field_serializer("buffer")
    def _encode_buffer(self, buffer: ReplayBuffer) -> _StoredBuffer:
        return _StoredBuffer(entries=[_encode(entry) for entry in buffer.entries])


def newest_save(root: Path) -> tuple[Path, Progress] | None:
    """Return the folder and the progress of the newest save under `root`, if there is one."""
    folder = max(root.glob(f"{_SAVE}*"), default=None)
    if folder is None:
        return None
    try:
        return folder, Progress.model_validate_json((folder / _PROGRESS_FILE).read_bytes())
    except (OSError, ValidationError) as error:
        why = describe(error) if isinstance(error, ValidationError) else error.strerror
        raise ConfigError(
            f"cannot resume from {folder} ({why}): upgrade grail, or move it away to go without"
        ) from None


def save(root: Path, progress: Progress, write_tensors: Callable[[Path], None]) -> Path:
    """Write a save under `root`, and return its folder. The last stays until this one is whole."""
    root.mkdir(parents=True, exist_ok=True)
    for leftover in root.glob(".draft-*"):
        shutil.rmtree(leftover)
    older = sorted(root.glob(f"{_SAVE}*"))
    number = int(older[-1].name.removeprefix(_SAVE)) + 1 if older else 0
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=root) as scratch:
        draft = Path(scratch, "new")
        write_tensors(draft)
        with (draft / _PROGRESS_FILE).open("w", encoding="utf-8") as file:
            file.write(progress.model_dump_json())
            file.flush()
            os.fsync(file.fileno())
        folder = draft.rename(root / f"{_SAVE}{number:08}")
        for old in older:
            old.rename(Path(scratch, old.name))
    return folder


def _encode(entry: BufferedGroup) -> _StoredEntry:
    calls = entry.group.calls
    prompt, role = calls[0].prompt, calls[0].role
    if len(calls) > len(entry.group.episodes) or not all(
        call.role == role and np.array_equal(call.prompt, prompt) for call in calls
    ):
        raise ValueError("format 1 holds only one-turn episodes that share a prompt")
    group = _StoredGroup(
        window=entry.window,
        hotkey=entry.hotkey,
        number=entry.group.number,
        sampled_at=entry.step,
        env=entry.env,
        role=_STORED_ROLES.get(role, role),
        temperature=entry.temperature,
        max_tokens=entry.max_tokens,
        prompt=prompt.tolist(),
        completions=[call.completion.tolist() for call in calls],
        rewards=entry.group.rewards,
        sampling_logprobs=[sampling_logprobs(call).tolist() for call in calls],
    )
    return _StoredEntry(group=group, uses=entry.uses)


def _decode(entry: _StoredEntry) -> BufferedGroup:
    stored, episodes = entry.group, []
    prompt, role = np.array(stored.prompt, np.int32), _ROLES.get(stored.role, stored.role)
    for tokens, logprobs, reward in zip(
        stored.completions, stored.sampling_logprobs, stored.rewards, strict=True
    ):
        call = Call(prompt, np.array(tokens, np.int32), None, role, np.array(logprobs, np.float32))
        episodes.append(Episode((call,), reward))
    return BufferedGroup(
        Group(stored.number, tuple(episodes)),
        window=stored.window,
        hotkey=stored.hotkey,
        step=stored.sampled_at,
        env=stored.env,
        temperature=stored.temperature,
        max_tokens=stored.max_tokens,
        uses=entry.uses,
    )


def _with_roles(baselines: dict[str, float], names: dict[str, str]) -> dict[str, float]:
    parts = ((key.rpartition("/"), value) for key, value in baselines.items())
    return {env + slash + names.get(role, role): value for (env, slash, role), value in parts}
