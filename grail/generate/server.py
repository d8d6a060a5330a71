"""One inference server: launched if it is ours, kept on the wanted weights, and repaired."""

import asyncio
import logging
import os
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from shutil import which
from threading import Lock
from typing import Any

from grail.generate.collective import HeldWeights, Sender
from grail.generate.endpoint import Endpoint, UnavailableError
from grail.generate.engine import EngineError, SamplingParams
from grail.generate.layout import attention_heads, is_divisible
from grail.generate.server_api import Api, LaunchOptions, Request, Response
from grail.model.files import CONFIG_FILE, read_json, text_config, weight_files
from grail.model.vision import Vision
from grail.protocol.errors import GrailError, OutageError
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import Sampling
from grail.runtime.loop import Notifier, call_soon, in_thread
from grail.runtime.process import Child, last_line, python_module

PAUSED_SECONDS = 120
QUIET_SECONDS = 20  # after which a busy server is asked whether it lives
TRIAL_SECONDS = 60
_START_SECONDS = 1800  # compiling kernels for a large model takes many minutes
_POLL_SECONDS = 0.25
_MAX_PAUSE_SECONDS = 10
_MAX_LOG_BYTES = 64 << 20
_SECRET_PREFIXES = ("GRAIL_", "BT_", "R2_", "AWS_", "WANDB_", "HF_TOKEN")
_PLAIN = Sampling(max_tokens=1, temperature=1, top_p=1, top_k=0, repetition_penalty=1)
_ONE_TOKEN = Request([0], 0, 1, SamplingParams(_PLAIN, frozenset()))

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    """The weights that a server should have, and the version that labels its replies."""

    folder: Path
    config: dict[str, Any]
    context_length: int
    version: str
    vision: Vision | None
    held: HeldWeights | None = None  # to send, in place of the folder's

    @classmethod
    def of(
        cls, folder: Path, context_length: int | None, held: HeldWeights | None = None
    ) -> "ServedModel":
        """Describe the model in a folder, or one of its config with weights that we hold."""
        folder, config = folder.absolute(), read_json(folder / CONFIG_FILE)
        stamps = (file.stat().st_mtime_ns for file in weight_files(folder))
        version = "grail-" + tagged_hash("served", bytes(folder), *stamps).hex()[:16]
        if held:
            version = "grail-" + secrets.token_hex(8)
        longest = context_length or text_config(config)["max_position_embeddings"]
        return cls(folder, config, longest, version, Vision.read(folder), held)


class CancelScope:
    """Waits that can be dropped together, each of which then raises `OutageError`."""

    def __init__(self) -> None:
        self._open: set[asyncio.Timeout] = set()
        self._why = ""

    def __len__(self) -> int:
        return len(self._open)

    @asynccontextmanager
    async def including(self) -> AsyncIterator[None]:
        """Count the block among these waits."""
        timeout = asyncio.timeout(None)
        try:
            async with timeout:
                self._open.add(timeout)
                yield
        except TimeoutError:
            raise OutageError(self._why) from None
        finally:
            self._open.discard(timeout)

    def drop(self, why: str) -> None:
        """Interrupt every wait that is under way."""
        self._why = why
        for timeout in self._open:
            if not timeout.expired():
                timeout.reschedule(0)


async def silence(last_heard: Callable[[], float], seconds: float) -> None:
    """Return once nothing has been heard for `seconds`, counted from now at the earliest."""
    left = seconds
    while left > 0:
        await asyncio.sleep(left)
        left = last_heard() + seconds - time.monotonic()


class ServerProcess:
    """A server that we launch under a watchdog, from the engine's own Python environment."""

    def __init__(self, options: LaunchOptions, log_file: Path) -> None:
        self.options = options
        self._log_file = log_file
        self._lock = Lock()
        self._watchdog: Child | None = None
        self._closed = False

    @property
    def is_alive(self) -> bool:
        return self._watchdog is not None and self._watchdog.is_alive

    def start(self, api: Api, model: ServedModel) -> None:
        """Launch it on a new loopback port and with a new key, to which `api` is pointed."""
        self.stop()
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            port = placeholder.getsockname()[1]
        key = secrets.token_hex(24)
        api.endpoint = Endpoint(f"http://127.0.0.1:{port}", key)
        arguments, variables = api.command(self.options, model.folder, model.context_length, port)
        command = [self.options.python, "-P", *arguments, *self.options.arguments]
        environment = {
            **{k: v for k, v in os.environ.items() if not k.upper().startswith(_SECRET_PREFIXES)},
            **variables,
            "CUDA_VISIBLE_DEVICES": ",".join(self.options.gpus),
            # Its compilers, such as ninja, lie beside its Python.
            "PATH": os.pathsep.join(
                [str(Path(which(command[0]) or ".").parent), *os.get_exec_path()]
            ),
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
        }
        log.info("starting %s, whose log is %s", api.NAME, self._log_file)
        with self._lock:
            if self._closed:
                raise EngineError("the engine was closed")
            watched = python_module("grail.generate.watchdog", *command)
            self._watchdog = Child(watched, env=environment, log=self._log_file, own_group=True)
            if self._watchdog.stdin:
                os.write(self._watchdog.stdin.fileno(), f"{key}\n".encode())

    def trim_log(self) -> None:
        """Empty the log if it has grown too large."""
        with suppress(FileNotFoundError):
            if self._log_file.stat().st_size > _MAX_LOG_BYTES:
                os.truncate(self._log_file, 0)

    def last_words(self) -> str:
        """Return the log's last line, and where the rest is."""
        return f"{last_line(self._log_file)[:400]} (its log is {self._log_file})"

    def stop(self) -> None:
        """Kill the server with all that it started."""
        with self._lock:
            if self._watchdog:
                self._watchdog.stop()

    def close(self) -> None:
        """Stop the server, and refuse to start it again."""
        self._closed = True
        self.stop()


class Server:
    """A server's state, and the task that keeps it ready. All but `close` runs on the loop."""

    def __init__(self, api: Api, process: ServerProcess | None, changed: Notifier) -> None:
        self.is_ready = False
        self.failure: GrailError | None = None  # of the last attempt to make it ready
        self.epoch = 0  # counts repairs, so that a late report of an old fault is ignored
        self.heard = 0.0  # when it last gave tokens
        self.process = process
        self._api, self._changed = api, changed
        self._requests, self._sender = CancelScope(), Sender(api)
        self._wanted: ServedModel | None = None
        self._launched: ServedModel | None = None
        self._closed = self._is_suspect = False
        self._supervisor: asyncio.Task[None] | None = None

    @property
    def in_flight(self) -> int:
        return len(self._requests)

    def want(self, model: ServedModel) -> None:
        """Start bringing the server to these weights."""
        self._wanted, self.is_ready, self.failure = model, False, None
        self._repair()

    async def complete(self, request: Request) -> Response:
        """Send one request, which `watch` drops if the server hangs."""
        async with self._requests.including():
            return await self._api.complete(request)

    def suspect(self, epoch: int, why: object) -> None:
        """Take the server out of use until it has been checked, unless it was since `epoch`."""
        if self.is_ready and epoch == self.epoch:
            log.warning("%s; checking the engine", why)
            self.is_ready, self._is_suspect = False, True
            self._repair()

    async def watch(self) -> None:
        """Ask a silent server whether it lives, until cancelled at the end of the work."""
        began, was_asked = time.monotonic(), False
        try:
            while True:
                await silence(lambda: self.heard, QUIET_SECONDS)
                if self.in_flight and self.is_ready:
                    epoch, was_asked = self.epoch, True
                    try:
                        await self._api.require_alive()
                    except GrailError as error:
                        if epoch == self.epoch:
                            self.suspect(epoch, error)
                            self._requests.drop(str(error))  # its completions go elsewhere
        finally:
            if was_asked and self.heard < began:
                self.suspect(self.epoch, "no completion has ended in this window")

    def close(self) -> None:
        """End the supervision, and the server too if it is ours."""
        self._closed = True
        call_soon(self._changed.notify)
        call_soon(self._sender.close)
        if self.process:
            self.process.close()

    def _repair(self) -> None:
        if self._supervisor is None or self._supervisor.done():
            self._supervisor = asyncio.create_task(self._supervise())
        self._changed.notify()

    async def _supervise(self) -> None:
        pause = _POLL_SECONDS
        while not (self._closed or self.is_ready) and (model := self._wanted):
            failure: GrailError | None = None
            try:
                await self._bring_up(model)
            except Exception as error:  # noqa: BLE001 (`load` raises it, or would wait for ever)
                failure = error if isinstance(error, GrailError) else EngineError(repr(error))
                self._launched = None  # a server of ours that misbehaves is started anew
            if model is not self._wanted or self._closed:
                continue
            self.is_ready, self.failure, self.epoch = not failure, failure, self.epoch + 1
            self._changed.notify()
            if failure:
                pause = min(2 * pause, _MAX_PAUSE_SECONDS)
                log.info("the engine is not ready: %s", failure)
                await self._pause(model, pause)

    async def _pause(self, model: ServedModel, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait_for(lambda: self._closed or model is not self._wanted)

    async def _bring_up(self, model: ServedModel) -> None:
        if self.process:
            self.process.trim_log()
            if not await self._can_serve(self.process, model):
                await self._launch(self.process, model)
        if not await self._becomes_ready() or await self._api.version() != model.version:
            if model.held:
                await self._sender.send(model.held, model.version)
            else:
                await self._api.update(model.folder, model.version)
            if (version := await self._api.version()) != model.version:
                raise OutageError(f"the engine has weights {version!r:.80}, not {model.version}")
        if self._is_suspect:
            await self._require_a_token()
            self._is_suspect = False

    async def _require_a_token(self) -> None:
        """A broken server may still answer all that is not a completion."""
        try:
            await asyncio.wait_for(self._api.complete(_ONE_TOKEN), TRIAL_SECONDS)
        except TimeoutError:
            raise OutageError(f"the engine at {self._api.endpoint.url} gives no token") from None

    async def _becomes_ready(self) -> bool:
        """If not, a miner that was killed has left it paused, and an update will resume it."""
        deadline = time.monotonic() + PAUSED_SECONDS
        while time.monotonic() < deadline:
            with suppress(UnavailableError):
                await self._api.require_ready()
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    async def _can_serve(self, process: ServerProcess, model: ServedModel) -> bool:
        """Whether the running server answers, and needs no more than new weights."""
        old = self._launched
        if not old or (old.config, old.context_length) != (model.config, model.context_length):
            return False
        try:
            await self._api.require_ready()
        except OutageError:
            return False
        return process.is_alive

    async def _launch(self, process: ServerProcess, model: ServedModel) -> None:
        _require_divisible(model.config, len(process.options.gpus) or 1)
        await in_thread(lambda: process.start(self._api, model))
        deadline = time.monotonic() + _START_SECONDS
        while process.is_alive and time.monotonic() < deadline:
            with suppress(OutageError):
                await self._api.require_ready()
                self._launched = model
                return
            await asyncio.sleep(_POLL_SECONDS)
        await in_thread(process.stop)
        raise EngineError(f"{self._api.NAME} did not start: {process.last_words()}")


def _require_divisible(config: dict[str, Any], parts: int) -> None:
    if not is_divisible(config, parts):
        heads, key_heads = attention_heads(config)
        raise EngineError(
            f"tensor parallelism of {parts} does not fit a model with {heads} attention heads and "
            f"{key_heads} key heads: change GRAIL_PIPELINE_ENGINE_TP"
        )
