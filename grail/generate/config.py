"""The settings of the inference engine."""

import shlex
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr

from grail.config import AnyCase, Config, Listed, setting

EngineName = Literal["sglang", "vllm", "torch"]


def _server_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must look like http://127.0.0.1:30000")
    if parts.username is not None or parts.query or not url.isascii() or not url.isprintable():
        raise ValueError("must be a plain URL: a key goes in GRAIL_PIPELINE_ADMIN_KEY")
    return url


def _header_value(key: SecretStr) -> SecretStr:
    if not (key.get_secret_value().isascii() and key.get_secret_value().isprintable()):
        raise ValueError("must be printable ASCII")
    return key


def _shell_words(text: str) -> str:
    shlex.split(text)
    return text


_Gpus = Annotated[tuple[Annotated[int, Field(ge=0, le=99)], ...], Listed]
_Urls = Annotated[tuple[Annotated[str, AfterValidator(_server_url)], ...], Listed]


class EngineConfig(Config):
    """Which engine generates, and on which GPUs."""

    pipeline_backend: Annotated[EngineName | None, AnyCase] = setting(
        None, "`sglang`, `vllm` or `torch`. By default `sglang`, or on a CPU without a URL `torch`"
    )
    pipeline_url: _Urls = setting((), "Running servers to use, instead of launching one")
    pipeline_admin_key: Annotated[SecretStr, AfterValidator(_header_value)] | None = setting(
        None, "The admin key of those servers"
    )
    pipeline_python: str | None = setting(
        None, "The Python of the engine's own environment. By default, grail's"
    )
    pipeline_args: Annotated[str, AfterValidator(_shell_words)] = setting(
        "", "More arguments for a launched server, quoted as in a shell"
    )
    pipeline_engine_gpu: _Gpus = setting(
        (), "The GPUs that generate. One number starts a run of TP of them"
    )
    pipeline_engine_tp: int | None = setting(
        None,
        "GPUs per server. Under revision 2, by default the fewest that hold the model",
        ge=1,
        le=64,
    )
    pipeline_proof_gpu: _Gpus = setting(
        (), "The GPUs that prove under revision 1, or train offline. By default, all the others"
    )
    pipeline_share_gpu: bool = setting(False, "Allow a GPU to generate, and to prove or train too")
    pipeline_memory_fraction: float | None = setting(
        None, "Of a GPU, for a launched server. By default 0.88, or 0.5 if shared", gt=0, lt=1
    )
    pipeline_max_running: int = setting(512, "Requests that a server runs at once", ge=1, le=4096)
    miner_batch_groups: int = setting(
        4, "Groups that the `torch` engine runs at once", ge=1, le=256
    )
