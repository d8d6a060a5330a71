"""The interface of an inference engine: tokens in, tokens out."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Protocol

from grail.protocol.episode import Noise, Tokens
from grail.protocol.errors import ConfigError
from grail.protocol.policy import Sampling


class EngineError(ConfigError):
    """The engine cannot do the work as it is set up. Trying again will not help."""


@dataclass(frozen=True, eq=False)
class Request:
    """One prompt, and a seed for each completion wanted."""

    number: int
    prompt: Tokens
    seeds: Sequence[int]
    # An engine may report each completion with its slot, from any thread, before the group ends.
    on_completion: Callable[[int, Tokens], None] | None = None


class Engine(Protocol):
    noise: Noise

    @property
    def needs_probe(self) -> bool:
        """Whether another program draws the tokens, so that its seeding must be tested."""

    def load(self, folder: Path, context_length: int | None = None) -> None:
        """Use these weights from now on. Never called during `generate`.

        No prompt and completion will be longer than `context_length`, by default the model's.
        """

    def generate(
        self,
        requests: Iterable[Request],
        sampling: Sampling,
        stop_ids: frozenset[int],
        cancel: Event,
    ) -> Iterator[tuple[Request, list[Tokens]]]:
        """Yield each request with its completions, stop token included, as it finishes.

        A request is taken only when there is room to start it, so the caller decides when to
        stop by ending the iterable. Once `cancel` is set, unfinished requests are dropped.
        """

    def close(self) -> None: ...
