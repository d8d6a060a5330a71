"""One server, kept running on the wanted weights by a thread of its own."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from threading import Condition, Thread
from typing import Any

from grail.generate.engine import EngineError
from grail.generate.servers.api import Api, Ask
from grail.generate.servers.endpoint import Calls, UnavailableError
from grail.generate.servers.process import ServerProcess
from grail.model.files import CONFIG_FILE, read_json, weight_files
from grail.protocol.errors import GrailError, OutageError
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import Sampling
from grail.runtime.threads import in_background

_START_SECONDS = 1800  # compiling kernels for a large model takes many minutes
PAUSED_SECONDS = 120
TRIAL_SECONDS = 60
_ONE_TOKEN = Ask(
    [0],
    0,
    1,
    Sampling(max_tokens=1, temperature=1, top_p=1, top_k=0, repetition_penalty=1),
    frozenset(),
)
_POLL_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Served:
    folder: Path
    config: dict[str, Any]
    context_length: int
    version: str

    @classmethod
    def of(cls, folder: Path, context_length: int | None) -> "Served":
        folder, config = folder.absolute(), read_json(folder / CONFIG_FILE)
        stamps = (file.stat().st_mtime_ns for file in weight_files(folder))
        version = "grail-" + tagged_hash("served", bytes(folder), *stamps).hex()[:16]
        return cls(folder, config, context_length or config["max_position_embeddings"], version)


class Host:
    """`changed` guards the public fields, and is shared by all hosts of an engine."""

    def __init__(self, api: Api, process: ServerProcess | None, changed: Condition) -> None:
        self.api = api
        self.is_ready = False
        self.failure: GrailError | None = None  # of the last attempt to make it ready
        self.in_flight = 0
        self.epoch = 0  # counts repairs, so that a late report of an old fault is ignored
        self._process, self._changed = process, changed
        self._wanted: Served | None = None
        self._launched: Served | None = None
        self._closed = self._is_suspect = False
        Thread(target=self._supervise, name="engine-host", daemon=True).start()

    def want(self, served: Served) -> None:
        with self._changed:
            self._wanted, self.is_ready, self.failure = served, False, None
            self._changed.notify_all()

    def suspect(self, epoch: int, why: object) -> None:
        with self._changed:
            if self.is_ready and epoch == self.epoch:
                log.warning("%s; checking the engine", why)
                self.is_ready, self._is_suspect = False, True
                self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._process:
            self._process.close()

    def _supervise(self) -> None:
        pause = _POLL_SECONDS
        while True:
            with self._changed:
                while not (self._closed or (self._wanted and not self.is_ready)):
                    self._changed.wait()
                served = self._wanted
            if self._closed or served is None:
                return
            failure: GrailError | None = None
            try:
                self._bring_up(served)
            except Exception as error:  # noqa: BLE001 (`load` raises it, or would wait for ever)
                failure = error if isinstance(error, GrailError) else EngineError(repr(error))
                self._launched = None  # a server of ours that misbehaves is started anew
            with self._changed:
                if served is not self._wanted or self._closed:
                    continue
                self.is_ready, self.failure, self.epoch = not failure, failure, self.epoch + 1
                self._changed.notify_all()
                pause = min(2 * pause, _MAX_PAUSE_SECONDS) if failure else _POLL_SECONDS
                if failure:
                    log.info("the engine is not ready: %s", failure)
                    self._pause(served, pause)

    def _pause(self, served: Served, seconds: float) -> None:
        self._changed.wait_for(lambda: self._closed or served is not self._wanted, seconds)

    def _bring_up(self, served: Served) -> None:
        if self._process:
            self._process.trim_log()
            if not self._can_serve(self._process, served):
                self._launch(self._process, served)
        if not self._becomes_ready() or self.api.version() != served.version:
            self.api.update(served.folder, served.version)
            if (version := self.api.version()) != served.version:
                raise OutageError(f"the engine has weights {version!r:.80}, not {served.version}")
        if self._is_suspect:
            self._require_a_token()
            self._is_suspect = False

    def _require_a_token(self) -> None:
        """A broken server may still answer all that is not a completion."""
        calls = Calls()
        try:
            in_background(lambda: self.api.complete(_ONE_TOKEN, calls)).result(TRIAL_SECONDS)
        except TimeoutError:
            raise OutageError(f"the engine at {self.api.endpoint.url} gives no token") from None
        finally:
            calls.drop()

    def _becomes_ready(self) -> bool:
        """If not, a miner that was killed has left it paused, and an update will resume it."""
        deadline = time.monotonic() + PAUSED_SECONDS
        while time.monotonic() < deadline:
            try:
                self.api.require_ready()
            except UnavailableError:
                time.sleep(_POLL_SECONDS)
            else:
                return True
        return False

    def _can_serve(self, process: ServerProcess, served: Served) -> bool:
        """Whether the running server answers, and needs no more than new weights."""
        old = self._launched
        if not old or (old.config, old.context_length) != (served.config, served.context_length):
            return False
        try:
            self.api.require_ready()
        except OutageError:
            return False
        return process.is_alive

    def _launch(self, process: ServerProcess, served: Served) -> None:
        _require_divisible(served.config, len(process.options.gpus) or 1)
        process.start(self.api, served.folder, served.context_length)
        deadline = time.monotonic() + _START_SECONDS
        while process.is_alive and time.monotonic() < deadline:
            try:
                self.api.require_ready()
            except OutageError:
                time.sleep(_POLL_SECONDS)
            else:
                self._launched = served
                return
        process.stop()
        raise EngineError(f"{self.api.NAME} did not start: {process.last_words()}")


def _require_divisible(config: dict[str, Any], parts: int) -> None:
    heads = config["num_attention_heads"]
    key_heads = config.get("num_key_value_heads") or heads
    if heads % parts or (key_heads % parts and parts % key_heads):
        raise EngineError(
            f"tensor parallelism of {parts} does not fit a model with {heads} attention heads and "
            f"{key_heads} key heads: change GRAIL_PIPELINE_VLLM_TP"
        )
