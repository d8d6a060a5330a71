"""The routes and launch commands of SGLang and vLLM."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Protocol

from pydantic import BaseModel, Field

from grail.generate.endpoint import Endpoint, RefusedError, UnavailableError
from grail.generate.engine import EngineError, SamplingParams
from grail.protocol.episode import Noise
from grail.protocol.errors import OutageError

QUICK_SECONDS = 30
UPDATE_SECONDS = 600
_COMPLETION_SECONDS = 1800
# SGLang keeps the last few positions of its context for itself, and would clamp the budget.
_SPARE_POSITIONS = 8


@dataclass(frozen=True)
class Request:
    """One request to a server. After an abort, it has the prompt and the tokens so far."""

    tokens: Sequence[int]
    seed: int
    max_tokens: int
    params: SamplingParams
    image_urls: Sequence[str] = ()  # for each of which `tokens` has one placeholder

    def shared_parameters(self) -> dict[str, object]:
        """Return every value, since a server fills gaps from its flags or the model's files."""
        sampling = self.params.sampling
        return {
            "n": 1,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k or -1,
            "min_p": 0,
            "repetition_penalty": sampling.repetition_penalty,
            "frequency_penalty": 0,
            "presence_penalty": 0,
            "ignore_eos": False,
            "stop_token_ids": sorted(self.params.stop_ids),
        }


@dataclass(frozen=True)
class Response:
    """What a server drew for a request."""

    tokens: list[int]
    aborted: bool
    versions: set[str]  # of the weights that drew the tokens
    prompt_tokens: int | None = None  # with its images' placeholders


class _Span(BaseModel):
    """The weights that drew a run of tokens."""

    version: str


class _VersionReply(BaseModel):
    """Either server's label for its weights."""

    weight_version: str | None = None


@dataclass(frozen=True)
class LaunchOptions:
    """How to launch a server."""

    python: str  # of the engine's own environment
    gpus: tuple[str, ...]  # as CUDA_VISIBLE_DEVICES names them; none for the CPU
    memory_fraction: float
    max_running: int
    arguments: tuple[str, ...] = ()


class Api(Protocol):
    """What we need of an inference server, whichever it is."""

    NAME: ClassVar[Noise]  # also the name of its Python package

    endpoint: Endpoint

    def __init__(self, endpoint: Endpoint) -> None: ...

    def command(
        self, options: LaunchOptions, folder: Path, context_length: int, port: int
    ) -> tuple[list[str], dict[str, str]]:
        """Return the arguments and variables that launch a server for this endpoint."""

    async def require_ready(self) -> None:
        """Raise `OutageError` until requests can be sent."""

    async def require_alive(self) -> None:
        """Raise `OutageError` if it hangs. Only for a server that has requests of ours."""

    async def version(self) -> str | None:
        """Return the label of the weights that the server has."""

    async def update(self, folder: Path, version: str) -> None:
        """Pause, swap the weights, flush the prefix cache, and resume whatever happened."""

    async def complete(self, request: Request) -> Response:
        """Send one request, and wait for all of its tokens."""


class _Finish(BaseModel):
    """Why SGLang stopped."""

    type: str


class _Meta(_VersionReply):
    """What SGLang says of a completion."""

    finish_reason: _Finish
    prompt_tokens: int | None = None
    weight_versions: list[_Span] | None = None


class _SGLangReply(BaseModel):
    """SGLang's completion."""

    output_ids: list[int]
    meta_info: _Meta


@dataclass
class SGLang:
    """SGLang's native routes."""

    NAME: ClassVar[Noise] = "sglang"

    endpoint: Endpoint

    def command(
        self, options: LaunchOptions, folder: Path, context_length: int, port: int
    ) -> tuple[list[str], dict[str, str]]:
        flags = {
            "model-path": folder,
            "host": "127.0.0.1",
            "port": port,
            "admin-api-key": self.endpoint.key,
            "context-length": context_length + _SPARE_POSITIONS,
            "max-running-requests": options.max_running,
            "log-level-http": "warning",
        }
        if options.gpus:
            flags |= {"tp-size": len(options.gpus), "mem-fraction-static": options.memory_fraction}
        else:
            flags["device"] = "cpu"
        arguments = ["-m", "sglang.launch_server", *(f"--{k}={v}" for k, v in flags.items())]
        # Logits in bf16 use up to a quarter of the mean margin. On a CPU the flag would convert
        # the whole head for each token.
        if options.gpus:
            arguments.append("--enable-fp32-lm-head")
        return arguments, {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}

    async def require_ready(self) -> None:
        # Not /health: it sends a greedy request, which changes the noise of its whole batch.
        try:
            await self.endpoint.call("/ready", seconds=QUICK_SECONDS)
        except RefusedError as error:
            if error.status != 404:  # older releases lack the route
                raise

    async def require_alive(self) -> None:
        await self.endpoint.call(
            "/health", seconds=2 * QUICK_SECONDS
        )  # a busy server skips its request

    async def version(self) -> str | None:
        data = await self.endpoint.call("/model_info", seconds=QUICK_SECONDS)
        return self.endpoint.parse(_VersionReply, data).weight_version

    async def update(self, folder: Path, version: str) -> None:
        body = {"model_path": str(folder), "weight_version": version, "flush_cache": True}
        async with self.paused(
            f"The server must be able to read {folder}, and run the same architecture"
        ):
            await self.endpoint.call("/update_weights_from_disk", body, seconds=UPDATE_SECONDS)

    @asynccontextmanager
    async def paused(self, remedy: str) -> AsyncIterator[None]:
        """Pause for the block, and resume whatever happened. `remedy` is for a refusal in it."""
        try:
            try:
                await self.endpoint.call(
                    "/pause_generation", {"mode": "abort"}, seconds=UPDATE_SECONDS
                )
                yield
            finally:
                await self.endpoint.call("/continue_generation", {}, seconds=QUICK_SECONDS)
        except RefusedError as error:
            if error.status in (401, 403):
                remedy = (
                    "Start the server with --admin-api-key, and give that as "
                    "GRAIL_PIPELINE_ADMIN_KEY"
                )
            raise EngineError(f"{error}. {remedy}") from None

    async def complete(self, request: Request) -> Response:
        own = {
            "sampling_seed": request.seed,
            "max_new_tokens": request.max_tokens,
            "min_new_tokens": 0,
        }
        body = {"input_ids": request.tokens, "sampling_params": request.shared_parameters() | own}
        body |= {"image_data": request.image_urls} if request.image_urls else {}
        data = await self.endpoint.call("/generate", body, seconds=_COMPLETION_SECONDS)
        reply = self.endpoint.parse(_SGLangReply, data)
        meta = reply.meta_info
        versions = {span.version for span in meta.weight_versions or ()}
        return Response(
            reply.output_ids,
            aborted=meta.finish_reason.type == "abort",
            versions=versions or {str(meta.weight_version)},
            prompt_tokens=meta.prompt_tokens,
        )


class _Choice(BaseModel):
    """vLLM's completion."""

    token_ids: list[int] | None = None
    finish_reason: str | None = None
    weight_versions: list[_Span] | None = None


class _Usage(BaseModel):
    """What vLLM has counted."""

    prompt_tokens: int | None = None


class _VLLMReply(BaseModel):
    """vLLM's reply to a request for one completion."""

    choices: list[_Choice] = Field(min_length=1, max_length=1)
    usage: _Usage | None = None


class _Paused(BaseModel):
    """Whether vLLM is paused."""

    is_paused: bool


class _Flushed(BaseModel):
    """Whether vLLM emptied its prefix cache."""

    success: bool


@dataclass
class VLLM:
    """vLLM's token route, and its development routes for weights."""

    NAME: ClassVar[Noise] = "vllm"
    TRANSFER_FLAG: ClassVar[str] = '--weight-transfer-config={"backend":"nccl"}'

    endpoint: Endpoint

    def command(
        self, options: LaunchOptions, folder: Path, context_length: int, port: int
    ) -> tuple[list[str], dict[str, str]]:
        flags = {
            "host": "127.0.0.1",
            "port": port,
            "max-model-len": context_length,
            "max-num-seqs": options.max_running,
            "generation-config": "vllm",
            "uvicorn-log-level": "warning",
        }
        if options.gpus:
            flags["tensor-parallel-size"] = len(options.gpus)
            flags["gpu-memory-utilization"] = options.memory_fraction
        arguments = ["-m", "vllm.entrypoints.cli.main", "serve", str(folder), "--enable-scale-out"]
        variables = {
            "VLLM_API_KEY": str(self.endpoint.key),
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_NO_USAGE_STATS": "1",
        }
        return arguments + [f"--{k}={v}" for k, v in flags.items()], variables

    async def require_ready(self) -> None:
        await self.endpoint.call("/health", seconds=QUICK_SECONDS)
        if self.endpoint.parse(_Paused, await self._get("/is_paused")).is_paused:
            raise UnavailableError(f"the engine at {self.endpoint.url} is paused")

    async def require_alive(self) -> None:
        await self.endpoint.call("/health", seconds=QUICK_SECONDS)

    async def version(self) -> str | None:
        return self.endpoint.parse(_VersionReply, await self._get("/weight_info")).weight_version

    async def update(self, folder: Path, version: str) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        async with self.updating(version):
            await self.endpoint.call("/collective_rpc", reload, seconds=UPDATE_SECONDS)

    @asynccontextmanager
    async def updating(self, version: str) -> AsyncIterator[None]:
        """Pause while the block swaps the weights. Then flush the cache, label them, and resume."""
        call = self.endpoint.call
        try:
            await call("/pause?mode=abort", {}, seconds=UPDATE_SECONDS)
            # If the reload fails halfway, the old label must not vouch for what is left.
            await call("/update_weight_version", {"new_version": "loading"}, seconds=QUICK_SECONDS)
            yield
            flushed = await call("/reset_prefix_cache", {}, seconds=QUICK_SECONDS)
            if not self.endpoint.parse(_Flushed, flushed).success:
                raise OutageError(f"the engine at {self.endpoint.url} kept its prefix cache")
            await call("/update_weight_version", {"new_version": version}, seconds=QUICK_SECONDS)
        finally:
            await call("/resume", {}, seconds=QUICK_SECONDS)

    async def complete(self, request: Request) -> Response:
        own = {"seed": request.seed, "max_tokens": request.max_tokens, "min_tokens": 0}
        body = {"token_ids": request.tokens, "sampling_params": request.shared_parameters() | own}
        if request.image_urls:
            body["content_parts"] = [{"type": "image_url", "url": u} for u in request.image_urls]
        data = await self.endpoint.call("/inference/v1/generate", body, seconds=_COMPLETION_SECONDS)
        reply = self.endpoint.parse(_VLLMReply, data)
        [choice], counted = reply.choices, reply.usage.prompt_tokens if reply.usage else None
        versions = {span.version for span in choice.weight_versions or ()}
        return Response(choice.token_ids or [], choice.finish_reason == "abort", versions, counted)

    async def _get(self, path: str) -> bytes:
        try:
            return await self.endpoint.call(path, seconds=QUICK_SECONDS)
        except RefusedError as error:
            raise EngineError(f"{error}. Start vLLM with VLLM_SERVER_DEV_MODE=1") from None
