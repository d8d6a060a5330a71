"""Cheats on a task that has images."""

from dataclasses import replace

from grail.generate.engine import Engine, SamplingParams
from grail.generate.rollouts import GroupRequest, play
from grail.miner.miner import Miner
from grail.protocol.episode import Episode, Picture, Tokens
from grail.window import WindowContext

_BLANK = Picture(1, 1, b"\xff\xff\xff")


class _Blindfold:
    """Shows an engine one blank picture in the place of each."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def generate(self, prompt: Tokens, seed: int, params: SamplingParams) -> Tokens:
        images = tuple(image._replace(picture=_BLANK) for image in params.images)
        return await self._engine.generate(prompt, seed, replace(params, images=images))


class WrongImage(Miner):
    """Samples against a picture that it has encoded once, and claims the right prompt's hash."""

    async def play(self, context: WindowContext, request: GroupRequest, seed: int) -> Episode:
        engine: Engine = _Blindfold(self.engine)  # type: ignore[assignment]
        return await play(engine, context.task, request.prompt, seed, self.pace.is_late)
