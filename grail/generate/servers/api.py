"""What we need of an inference server, whichever it is."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from pydantic import BaseModel

from grail.generate.servers.endpoint import Calls, Endpoint
from grail.protocol.episode import Noise
from grail.protocol.policy import Sampling

QUICK_SECONDS = 30
UPDATE_SECONDS = 600
COMPLETION_SECONDS = 1800


@dataclass(frozen=True)
class Ask:
    tokens: Sequence[int]
    seed: int
    budget: int
    sampling: Sampling
    stop_ids: frozenset[int]

    def shared_parameters(self) -> dict[str, object]:
        """Every value is sent: a server fills gaps from its flags or the model's files."""
        return {
            "n": 1,
            "temperature": self.sampling.temperature,
            "top_p": self.sampling.top_p,
            "top_k": self.sampling.top_k or -1,
            "min_p": 0,
            "repetition_penalty": self.sampling.repetition_penalty,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "ignore_eos": False,
            "stop_token_ids": sorted(self.stop_ids),
        }


@dataclass(frozen=True)
class Answer:
    tokens: list[int]
    aborted: bool
    versions: set[str]  # of the weights that drew the tokens


class Span(BaseModel):
    version: str


class VersionReply(BaseModel):
    weight_version: str | None = None


@dataclass(frozen=True)
class LaunchOptions:
    python: str  # of the engine's own environment
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them; none for the CPU
    memory_fraction: float
    max_running: int
    arguments: tuple[str, ...] = ()


class Api(Protocol):
    NAME: ClassVar[Noise]  # also the name of its Python package

    endpoint: Endpoint

    def __init__(self, endpoint: Endpoint) -> None: ...

    def command(
        self, options: LaunchOptions, folder: Path, context_length: int, port: int
    ) -> tuple[list[str], dict[str, str]]:
        """The arguments and variables that launch a server for this endpoint."""

    def require_ready(self) -> None:
        """Raises `OutageError` until requests can be sent."""

    def require_alive(self) -> None:
        """Raises `OutageError` if it hangs. Only for a server that has requests of ours."""

    def version(self) -> str | None: ...

    def update(self, folder: Path, version: str) -> None:
        """Pause, swap the weights, flush the prefix cache, and resume whatever happened."""

    def complete(self, ask: Ask, calls: Calls) -> Answer: ...
