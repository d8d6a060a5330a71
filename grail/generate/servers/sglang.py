"""SGLang's native routes."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from pydantic import BaseModel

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
from grail.generate.servers.endpoint import Calls, Endpoint, RefusedError
from grail.protocol.episode import Noise

# SGLang keeps the last few positions of its context for itself, and would clamp the budget.
_SPARE_POSITIONS = 8


class _Finish(BaseModel):
    type: str


class _Meta(VersionReply):
    finish_reason: _Finish
    weight_versions: list[Span] | None = None


class _Generated(BaseModel):
    output_ids: list[int]
    meta_info: _Meta


@dataclass
class SGLang:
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
        return arguments, {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}

    def require_ready(self) -> None:
        # Not /health: it sends a greedy request, which changes the noise of its whole batch.
        try:
            self.endpoint.call("/ready", seconds=QUICK_SECONDS)
        except RefusedError as error:
            if error.status != 404:  # older releases lack the route
                raise

    def require_alive(self) -> None:
        self.endpoint.call("/health", seconds=2 * QUICK_SECONDS)  # a busy server skips its request

    def version(self) -> str | None:
        data = self.endpoint.call("/model_info", seconds=QUICK_SECONDS)
        return self.endpoint.parse(VersionReply, data).weight_version

    def update(self, folder: Path, version: str) -> None:
        body = {"model_path": str(folder), "weight_version": version, "flush_cache": True}
        try:
            try:
                self.endpoint.call("/pause_generation", {"mode": "abort"}, seconds=UPDATE_SECONDS)
                self.endpoint.call("/update_weights_from_disk", body, seconds=UPDATE_SECONDS)
            finally:
                self.endpoint.call("/continue_generation", {}, seconds=QUICK_SECONDS)
        except RefusedError as error:
            remedy = (
                "Start the server with --admin-api-key, and give that as GRAIL_PIPELINE_ADMIN_KEY"
                if error.status in (401, 403)
                else f"The server must be able to read {folder}, and run the same architecture"
            )
            raise EngineError(f"{error}. {remedy}") from None

    def complete(self, ask: Ask, calls: Calls) -> Answer:
        own = {"sampling_seed": ask.seed, "max_new_tokens": ask.budget, "min_new_tokens": 0}
        body = {"input_ids": ask.tokens, "sampling_params": ask.shared_parameters() | own}
        data = self.endpoint.call("/generate", body, seconds=COMPLETION_SECONDS, calls=calls)
        reply = self.endpoint.parse(_Generated, data)
        meta = reply.meta_info
        versions = {span.version for span in meta.weight_versions or ()}
        return Answer(
            reply.output_ids,
            aborted=meta.finish_reason.type == "abort",
            versions=versions or {str(meta.weight_version)},
        )
