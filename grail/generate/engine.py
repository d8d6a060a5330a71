"""The interface of an inference engine: tokens in, tokens out."""

from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from grail.protocol.episode import Images, Noise, Tokens
from grail.protocol.errors import ConfigError
from grail.protocol.policy import Sampling


class EngineError(ConfigError):
    """The engine cannot do the work as it is set up. Trying again will not help."""


class Affinity:
    """Stands for one group, and equals no other's, whatever their prompts and seeds."""


@dataclass(frozen=True)
class SamplingParams:
    """How a completion is drawn, where it ends, and the images that it is shown."""

    sampling: Sampling
    stop_ids: frozenset[int]
    # Calls with an equal object here share a prefix, and so go to one server. It is held weakly.
    affinity: object = field(default=None, compare=False)
    images: Images = ()  # in the prompt, whose tokens alone do not tell them apart


class Engine(Protocol):
    """Draws completions. Its coroutines run on the process's loop, and its other methods block."""

    noise: Noise
    needs_probe: bool  # whether another program draws the tokens, so its seeding must be tested

    @property
    def replicas(self) -> int:
        """The copies of the model that share the work."""

    def load(self, folder: Path, context_length: int | None = None) -> None:
        """Use these weights from now on. Never called while a `generate` is under way.

        No prompt and completion will be longer than `context_length`, by default the model's.
        """

    async def generate(self, prompt: Tokens, seed: int, params: SamplingParams) -> Tokens:
        """Draw one completion, stop token included. Cancelling the call aborts it."""

    def reserve(self) -> AbstractAsyncContextManager[None]:
        """Wait until there is room for another group, whose calls the block then starts."""

    def close(self) -> None:
        """Stop any server that the engine has launched."""
