"""The engine and the devices that the settings ask for, checked before any work."""

import os
import resource
import shlex
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from grail.cli.settings import Settings
from grail.cli.settings.miner import EngineName
from grail.generate.engine import Engine
from grail.generate.servers.api import Api, LaunchOptions
from grail.generate.servers.endpoint import Endpoint
from grail.generate.servers.engine import ServerEngine
from grail.generate.servers.process import ServerProcess, require_installed
from grail.generate.servers.sglang import SGLang
from grail.generate.servers.vllm import VLLM
from grail.generate.torch_engine import TorchEngine
from grail.miner.layout import Layout, plan_layout
from grail.model.device import Placement, choose_placement
from grail.model.language_model import LanguageModel
from grail.protocol.errors import ConfigError
from grail.runtime.files import expand_home

_APIS: dict[str, type[Api]] = {"sglang": SGLang, "vllm": VLLM}
_MEMORY_FRACTION, _SHARED_MEMORY_FRACTION = 0.88, 0.5


@dataclass(frozen=True)
class EnginePlan:
    settings: Settings
    name: EngineName
    layout: Layout | None  # None on a CPU

    @classmethod
    def of(cls, settings: Settings) -> "EnginePlan":
        is_cpu, urls = settings.device == "cpu", settings.pipeline_url
        name = settings.pipeline_backend or ("torch" if is_cpu and not urls else "sglang")
        if name == "torch" and urls:
            raise ConfigError("the torch engine has no URL: pass --engine sglang or vllm")
        plan = cls(settings, name, None if is_cpu else _layout(settings, name))
        if name != "torch" and not urls:
            require_installed(name, plan._python)
        return plan

    def provers(self) -> list[Placement]:
        if self.layout is None:
            return [self._placement("cpu")] * self.settings.miner_proof_workers
        return [self._placement(f"cuda:{gpu}") for gpu in self.layout.provers]

    def open(self, log_folder: Path) -> Engine:
        settings = self.settings
        if self.name == "torch":
            device = f"cuda:{self.layout.servers[0][0]}" if self.layout else "cpu"
            return TorchEngine(LanguageModel(self._placement(device)), settings.miner_batch_groups)
        with suppress(ValueError):  # each request in flight holds a socket
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        kind, key = _APIS[self.name], settings.pipeline_admin_key
        servers: list[tuple[Api, ServerProcess | None]] = [
            (kind(Endpoint(url, key.get_secret_value() if key else None)), None)
            for url in settings.pipeline_url
        ]
        if not servers:
            for n, gpus in enumerate(self.layout.servers if self.layout else [()]):
                process = ServerProcess(self._options(gpus), log_folder / f"engine-{n}.log")
                servers.append((kind(Endpoint("")), process))
        return ServerEngine(servers, settings.pipeline_max_running)

    @property
    def _python(self) -> str:
        return str(expand_home(self.settings.pipeline_python or sys.executable))

    def _placement(self, device: str) -> Placement:
        return choose_placement(device, self.settings.dtype, self.settings.threads)

    def _options(self, gpus: tuple[int, ...]) -> LaunchOptions:
        names, is_shared = (
            os.environ.get("CUDA_VISIBLE_DEVICES"),
            self.layout and self.layout.is_shared,
        )
        usual = _SHARED_MEMORY_FRACTION if is_shared else _MEMORY_FRACTION
        return LaunchOptions(
            python=self._python,
            gpus=tuple(names.split(",")[gpu].strip() if names else str(gpu) for gpu in gpus),
            memory_fraction=self.settings.pipeline_memory_fraction or usual,
            max_running=self.settings.pipeline_max_running,
            arguments=tuple(shlex.split(self.settings.pipeline_args)),
        )


@contextmanager
def open_sole_engine(settings: Settings) -> Iterator[Engine]:
    """For a measurement, which runs no proof workers beside it."""
    plan = EnginePlan.of(settings.model_copy(update={"pipeline_share_gpu": True}))
    settings.cache_dir.mkdir(parents=True, exist_ok=True)
    with closing(plan.open(settings.cache_dir)) as engine:
        yield engine


def _layout(settings: Settings, name: EngineName) -> Layout:
    generating, proving = settings.pipeline_vllm_gpu, settings.pipeline_proof_gpu
    parallelism = settings.pipeline_vllm_tp
    if one := tuple(int(index) for index in settings.device.split(":")[1:]):
        generating, proving = generating or one, proving or one
    if name == "torch":
        if len(generating) > 1 or (parallelism or 1) > 1:
            raise ConfigError("the torch engine runs on one GPU: name one, or use --engine sglang")
        spare = (gpu for gpu in range(torch.cuda.device_count()) if gpu not in proving)
        generating = generating or (next(spare, 0),)
    layout = plan_layout(
        torch.cuda.device_count(),
        None if settings.pipeline_url else generating,
        parallelism,
        proving,
        settings.pipeline_share_gpu,
    )
    if settings.dtype == "float32" or any(
        torch.cuda.get_device_capability(gpu) < (8, 0) for gpu in layout.provers
    ):
        raise ConfigError(
            "proofs on CUDA use FlashAttention 2, which needs bfloat16 and compute capability 8.0: "
            "unset GRAIL_DTYPE, or use a newer GPU"
        )
    return layout
