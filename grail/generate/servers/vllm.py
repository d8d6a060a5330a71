"""vLLM's token route, and its development routes for weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel, Field

from grail.generate.engine import EngineError
from grail.generate.servers.api import (
    COMPLETION_SECONDS,
    QUICK_SECONDS,
    UPDATE_SECONDS,
    Answer,
    Ask,
    LaunchOptions,
    Span,
    VersionReply,
)
from grail.generate.servers.endpoint import Calls, Endpoint, RefusedError, UnavailableError
from grail.protocol.episode import Noise
from grail.protocol.errors import OutageError


class _Choice(BaseModel):
    token_ids: list[int] | None = None
    finish_reason: str | None = None
    weight_versions: list[Span] | None = None


class _Generated(BaseModel):
    choices: list[_Choice] = Field(min_length=1, max_length=1)


class _Paused(BaseModel):
    is_paused: bool


class _Flushed(BaseModel):
    success: bool


@dataclass
class VLLM:
    NAME: ClassVar[Noise] = "vllm"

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

    def require_ready(self) -> None:
        self.endpoint.call("/health", seconds=QUICK_SECONDS)
        if self.endpoint.parse(_Paused, self._ask("/is_paused")).is_paused:
            raise UnavailableError(f"the engine at {self.endpoint.url} is paused")

    def require_alive(self) -> None:
        self.endpoint.call("/health", seconds=QUICK_SECONDS)

    def version(self) -> str | None:
        return self.endpoint.parse(VersionReply, self._ask("/weight_info")).weight_version

    def update(self, folder: Path, version: str) -> None:
        call = self.endpoint.call
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        try:
            call("/pause?mode=abort", {}, seconds=UPDATE_SECONDS)
            # If the reload fails halfway, the old label must not vouch for what is left.
            call("/update_weight_version", {"new_version": "loading"}, seconds=QUICK_SECONDS)
            call("/collective_rpc", reload, seconds=UPDATE_SECONDS)
            flushed = call("/reset_prefix_cache", {}, seconds=QUICK_SECONDS)
            if not self.endpoint.parse(_Flushed, flushed).success:
                raise OutageError(f"the engine at {self.endpoint.url} kept its prefix cache")
            call("/update_weight_version", {"new_version": version}, seconds=QUICK_SECONDS)
        finally:
            call("/resume", {}, seconds=QUICK_SECONDS)

    def complete(self, ask: Ask, calls: Calls) -> Answer:
        own = {"seed": ask.seed, "max_tokens": ask.budget, "min_tokens": 0}
        body = {"token_ids": ask.tokens, "sampling_params": ask.shared_parameters() | own}
        data = self.endpoint.call(
            "/inference/v1/generate", body, seconds=COMPLETION_SECONDS, calls=calls
        )
        [choice] = self.endpoint.parse(_Generated, data).choices
        versions = {span.version for span in choice.weight_versions or ()}
        return Answer(choice.token_ids or [], choice.finish_reason == "abort", versions)

    def _ask(self, path: str) -> bytes:
        try:
            return self.endpoint.call(path, seconds=QUICK_SECONDS)
        except RefusedError as error:
            raise EngineError(f"{error}. Start vLLM with VLLM_SERVER_DEV_MODE=1") from None
