"""Inference servers as one `Engine`. Each completion is carried through aborts and faults."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import lru_cache
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np

from grail.generate.collective import HeldWeights
from grail.generate.endpoint import UnavailableError
from grail.generate.engine import EngineError, SamplingParams
from grail.generate.server import CancelScope, ServedModel, Server, ServerProcess, silence
from grail.generate.server_api import Api, Request, Response
from grail.model.images import data_url
from grail.model.vision import Vision, no_images
from grail.protocol.episode import Images, Picture, Tokens
from grail.protocol.errors import OutageError, ProtocolViolationError
from grail.runtime.loop import Notifier, cancel, in_thread, run

_QUEUED_SHARE = 0.125  # of a server's running requests, waiting there so that it never runs dry
_FAULTS = 6  # in a row, before a completion is given up
_PAUSE_SECONDS = 0.05
_KEPT_IMAGES = 128
HOPELESS_SECONDS = 900

log = logging.getLogger(__name__)


class ServerEngine:
    """Sends one request for each completion to the least busy of its servers."""

    def __init__(
        self, servers: Sequence[tuple[Api, ServerProcess | None]], max_running: int
    ) -> None:
        """A server without a process is somebody else's to run."""
        self.noise, self.needs_probe = servers[0][0].NAME, True
        self._changed = Notifier()
        self._servers = [Server(api, process, self._changed) for api, process in servers]
        self._joining: list[Server] = []
        self._room = max_running * (1 + _QUEUED_SHARE)
        self._model: ServedModel | None = None
        self._routes = WeakKeyDictionary[object, Server]()  # by affinity
        self._callers = CancelScope()
        self._unfinished = 0  # completions, whether in flight or between two requests
        self._watches: list[asyncio.Task[None]] = []

    @property
    def replicas(self) -> int:
        return len(self._servers)

    def is_ready(self, process: ServerProcess) -> bool:
        """Return whether a server of ours is up."""
        return any(s.process is process and s.is_ready for s in self._servers + self._joining)

    def use(self, servers: Sequence[tuple[Api, ServerProcess]]) -> None:
        """Stop the servers that are not among these. The next `load` starts the new ones.

        If others go on meanwhile, a new one gets work only from the first `load` that finds it
        ready: a group that starts late on a slow server would leave a gap before all that follow.
        """
        wanted, old = [process for _, process in servers], self._servers + self._joining
        for server in old:
            if server.process not in wanted:
                server.close()
        known = [server.process for server in old]
        new = [Server(api, each, self._changed) for api, each in servers if each not in known]
        self._servers = [server for server in self._servers if server.process in wanted]
        self._joining = [server for server in self._joining if server.process in wanted] + new

    def load(self, folder: Path, context_length: int | None = None) -> None:
        """At first all servers must work. Later, one is enough while the others are repaired."""
        run(self._load(ServedModel.of(folder, context_length)))

    def load_held(self, folder: Path, context_length: int | None, held: HeldWeights) -> None:
        """Load, by collectives, weights of the folder's config. Only servers of ours read that."""
        run(self._load(ServedModel.of(folder, context_length, held)))

    async def generate(self, prompt: Tokens, seed: int, params: SamplingParams) -> Tokens:
        model, ids = self._loaded(), prompt.tolist()
        _require_known(model, ids, "a prompt")  # such an id kills SGLang
        ids, urls = await _with_images(model, ids, params.images)
        tokens: list[int] = []
        faults, limit = 0, params.sampling.max_tokens
        async with self._watched(), self._counted():
            # The noise depends on the position alone, so a cut completion goes on unchanged.
            while len(tokens) < limit and not (tokens and tokens[-1] in params.stop_ids):
                server = await self._server_for(params.affinity)
                request = Request(ids + tokens, seed, limit - len(tokens), params, urls)
                epoch, more = server.epoch, []
                try:
                    more = _usable(model, request, await server.complete(request))
                except OutageError as error:
                    faults += not isinstance(error, UnavailableError)
                    if faults == _FAULTS:
                        raise
                    server.suspect(epoch, error)
                if more:
                    tokens, faults, server.heard = tokens + more, 0, time.monotonic()
                else:
                    await asyncio.sleep(_PAUSE_SECONDS * 2**faults)
        return np.array(tokens, np.int32)

    @asynccontextmanager
    async def reserve(self) -> AsyncIterator[None]:
        self._loaded()
        async with self._watched():
            await self._changed.wait_for(self._has_room)
        yield

    def close(self) -> None:
        for server in self._servers + self._joining:
            server.close()

    async def _load(self, model: ServedModel) -> None:
        self._join()
        servers, is_first = self._servers, self._model is None
        for server in servers + self._joining:
            server.want(model)
        await self._changed.wait_for(
            lambda: (
                all(server.is_ready or server.failure for server in servers)
                or (not is_first and any(server.is_ready for server in servers))
            )
        )
        failures = [server.failure for server in servers if server.failure]
        if failures and is_first:
            raise EngineError(str(failures[0]))
        if len(failures) == len(servers):
            raise failures[0]
        self._model = model

    def _join(self) -> None:
        self._servers += [server for server in self._joining if server.is_ready]
        self._joining = [server for server in self._joining if not server.is_ready]
        if not any(server.is_ready for server in self._servers):
            self._servers, self._joining = self._servers + self._joining, []
        for server in self._joining:
            if server.failure:
                log.warning("a new server is not in use: %s", server.failure)

    def _loaded(self) -> ServedModel:
        if self._model is None:
            raise ProtocolViolationError("the engine was asked to generate before any load")
        return self._model

    def _has_room(self) -> bool:
        """A completion that was aborted or refused still takes room, on whichever server."""
        paused = self._unfinished - sum(server.in_flight for server in self._servers)
        return any(s.is_ready and s.in_flight + paused < self._room for s in self._servers)

    @asynccontextmanager
    async def _counted(self) -> AsyncIterator[None]:
        self._unfinished += 1
        try:
            yield
        finally:
            self._unfinished -= 1
            self._changed.notify()

    async def _server_for(self, affinity: object) -> Server:
        """A whole group goes to one server, whose cache then holds each call's prefix."""
        await self._changed.wait_for(lambda: any(server.is_ready for server in self._servers))
        ready = [server for server in self._servers if server.is_ready]
        least_busy = min(ready, key=lambda server: server.in_flight)
        if affinity is None:
            return least_busy
        if self._routes.get(affinity) not in ready:
            self._routes[affinity] = least_busy
        return self._routes[affinity]

    @asynccontextmanager
    async def _watched(self) -> AsyncIterator[None]:
        """For as long as anybody waits on the servers, look out for their silence."""
        if not self._callers:
            watches = (self._give_up_when_hopeless(), *(s.watch() for s in self._servers))
            self._watches = [asyncio.create_task(watch) for watch in watches]
        try:
            async with self._callers.including():
                yield
        finally:
            if not self._callers:
                cancel(self._watches)

    async def _give_up_when_hopeless(self) -> None:
        while True:
            await silence(lambda: max(server.heard for server in self._servers), HOPELESS_SECONDS)
            self._callers.drop(f"no engine has given a token for {HOPELESS_SECONDS} s")


def _usable(model: ServedModel, request: Request, response: Response) -> list[int]:
    """The tokens up to the first stop id or the budget, whatever made the server stop."""
    tokens = response.tokens
    if not (tokens or response.aborted):
        raise EngineError(
            f"the engine cannot go past {len(request.tokens)} tokens: start it with a context of "
            f"over {model.context_length}, and with memory for that"
        )
    if tokens and response.versions != {model.version}:
        raise OutageError(f"the engine drew from other weights: {response.versions!r:.100}")
    if tokens and request.image_urls:
        _require_same_images(request, response)
    _require_known(model, tokens, "the engine's reply")
    ends = (tokens.index(stop) + 1 for stop in request.params.stop_ids if stop in tokens)
    return tokens[: min([request.max_tokens, *ends])]


async def _with_images(
    model: ServedModel, prompt: list[int], images: Images
) -> tuple[list[int], list[str]]:
    """Return a prompt as a server takes it, with images that need no more resampling."""
    if not images:
        return prompt, []
    if not (vision := model.vision):
        raise no_images()
    urls = await in_thread(lambda: [_fitted_url(vision, image.picture) for image in images])
    return vision.collapsed(prompt, images), urls


@lru_cache(_KEPT_IMAGES)
def _fitted_url(vision: Vision, picture: Picture) -> str:
    return data_url(vision.fitted(picture))


def _require_same_images(request: Request, response: Response) -> None:
    """A server that tiles an image, or drops it, would draw from another prompt in silence."""
    added = sum(image.length + sum(image.frame) - 1 for image in request.params.images)
    if response.prompt_tokens != (expected := len(request.tokens) + added):
        raise EngineError(
            f"the engine has made {response.prompt_tokens} tokens of a prompt with images, which "
            f"has {expected}: start it on a checkpoint's own folder, or use --engine torch"
        )


def _require_known(model: ServedModel, tokens: list[int], what: str) -> None:
    size = (model.config.get("text_config") or model.config)["vocab_size"]
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        raise EngineError(
            f"{what} has ids outside the model's vocabulary of {size}: "
            "they are of another tokenizer"
        )
