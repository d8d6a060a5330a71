"""From the settings to an open engine, and the GPUs that are left for proofs."""

import logging
import math
import os
import resource
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, TimeoutExpired

import torch

from grail.generate.config import EngineConfig, EngineName
from grail.generate.endpoint import Endpoint
from grail.generate.engine import Engine, EngineError
from grail.generate.server import ServerProcess
from grail.generate.server_api import VLLM, Api, LaunchOptions, SGLang
from grail.generate.server_engine import ServerEngine
from grail.generate.torch_engine import TorchEngine
from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.protocol.errors import ConfigError
from grail.runtime.files import expand_home
from grail.runtime.process import Child

_APIS: dict[str, type[Api]] = {"sglang": SGLang, "vllm": VLLM}
_MEMORY_FRACTION, _SHARED_MEMORY_FRACTION = 0.88, 0.5
_USUAL_PARALLELISM = 4  # divides the attention heads of nearly every model
_IMPORT_SECONDS = 60

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    """Which GPUs generate and which prove, numbered among the visible ones."""

    servers: tuple[tuple[int, ...], ...]  # each server's GPUs
    provers: tuple[int, ...]

    @property
    def is_shared(self) -> bool:
        return any(gpu in self.provers for server in self.servers for gpu in server)


@dataclass(frozen=True)
class EnginePlan:
    """The engine and the GPUs that the settings ask for, checked before any work."""

    config: EngineConfig
    device: DeviceConfig
    name: EngineName
    layout: Layout | None  # None on a CPU

    @classmethod
    def of(cls, config: EngineConfig, device: DeviceConfig) -> "EnginePlan":
        """Choose the engine and lay out the GPUs. Raises `ConfigError` if that cannot work."""
        is_cpu, urls = device.device == "cpu", config.pipeline_url
        name = config.pipeline_backend or ("torch" if is_cpu and not urls else "sglang")
        if name == "torch" and urls:
            raise ConfigError("the torch engine has no URL: pass --engine sglang or vllm")
        plan = cls(config, device, name, None if is_cpu else _layout(config, device, name))
        if name != "torch" and not urls:
            _require_installed(name, plan._python)
        return plan

    def prover_devices(self, cpu_workers: int) -> list[DeviceConfig]:
        """Return a device for each proof worker."""
        if self.layout is None:
            return [self.device.on("cpu")] * cpu_workers
        return [self.device.on(f"cuda:{gpu}") for gpu in self.layout.provers]

    def open(self, log_folder: Path) -> Engine:
        """Return the engine, whose first `load` launches any servers."""
        config = self.config
        if self.name == "torch":
            device = f"cuda:{self.layout.servers[0][0]}" if self.layout else "cpu"
            model = LanguageModel(self.device.on(device).activate())
            return TorchEngine(model, config.miner_batch_groups)
        with suppress(ValueError):  # each request in flight holds a socket
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        kind, key = _APIS[self.name], config.pipeline_admin_key
        servers: list[tuple[Api, ServerProcess | None]] = [
            (kind(Endpoint(url, key.get_secret_value() if key else None)), None)
            for url in config.pipeline_url
        ]
        if not servers:
            for n, gpus in enumerate(self.layout.servers if self.layout else [()]):
                process = ServerProcess(self._options(gpus), log_folder / f"engine-{n}.log")
                servers.append((kind(Endpoint("")), process))
        return ServerEngine(servers, config.pipeline_max_running)

    @property
    def _python(self) -> str:
        return str(expand_home(self.config.pipeline_python or sys.executable))

    def _options(self, gpus: tuple[int, ...]) -> LaunchOptions:
        names = os.environ.get("CUDA_VISIBLE_DEVICES")
        is_shared = self.layout and self.layout.is_shared
        usual = _SHARED_MEMORY_FRACTION if is_shared else _MEMORY_FRACTION
        return LaunchOptions(
            python=self._python,
            gpus=tuple(names.split(",")[gpu].strip() if names else str(gpu) for gpu in gpus),
            memory_fraction=self.config.pipeline_memory_fraction or usual,
            max_running=self.config.pipeline_max_running,
            arguments=tuple(shlex.split(self.config.pipeline_args)),
        )


@contextmanager
def open_engine(config: EngineConfig, device: DeviceConfig, log_folder: Path) -> Iterator[Engine]:
    """Open an engine that has no proof workers beside it, and close it when the block ends."""
    plan = EnginePlan.of(config.model_copy(update={"pipeline_share_gpu": True}), device)
    log_folder.mkdir(parents=True, exist_ok=True)
    with closing(plan.open(log_folder)) as engine:
        yield engine


def _require_installed(name: str, python: str) -> None:
    code = f"import importlib.util as u; raise SystemExit(not u.find_spec({name!r}))"
    with suppress(OSError, TimeoutExpired):
        child = Child([python, "-P", "-c", code], stdout=DEVNULL, stderr=DEVNULL)
        try:
            if child.wait(_IMPORT_SECONDS) == 0:
                return
        finally:
            child.stop()
    raise EngineError(
        f"{python} cannot import {name}: install it in an environment of its own and name "
        "that Python in GRAIL_PIPELINE_PYTHON, or pass --engine-url, or --engine torch"
    )


def _layout(config: EngineConfig, device: DeviceConfig, name: EngineName) -> Layout:
    generating, proving = config.pipeline_engine_gpu, config.pipeline_proof_gpu
    parallelism = config.pipeline_engine_tp
    if one := tuple(int(index) for index in device.device.split(":")[1:]):
        generating, proving = generating or one, proving or one
    if name == "torch":
        if len(generating) > 1 or (parallelism or 1) > 1:
            raise ConfigError("the torch engine runs on one GPU: name one, or use --engine sglang")
        spare = (gpu for gpu in range(torch.cuda.device_count()) if gpu not in proving)
        generating = generating or (next(spare, 0),)
    layout = _plan_layout(
        torch.cuda.device_count(),
        None if config.pipeline_url else generating,
        parallelism,
        proving,
        config.pipeline_share_gpu,
    )
    if device.dtype == "float32" or any(
        torch.cuda.get_device_capability(gpu) < (8, 0) for gpu in layout.provers
    ):
        raise ConfigError(
            "proofs on CUDA use FlashAttention 2, which needs bfloat16 and compute capability 8.0: "
            "unset GRAIL_DTYPE, or use a newer GPU"
        )
    return layout


def _plan_layout(
    visible: int,
    generating: Sequence[int] | None,
    parallelism: int | None,
    proving: Sequence[int],
    may_share: bool,
) -> Layout:
    """An empty list asks for the default. `generating` is None if the servers are not ours."""
    if not visible:
        raise ConfigError("no CUDA device is visible: check the driver, or pass --device cpu")
    everything = range(visible)
    servers: tuple[tuple[int, ...], ...] = ()
    if generating is not None:
        free = [gpu for gpu in everything if gpu not in proving] or [*everything]
        servers = _servers(generating, parallelism, free, takes_all=bool(proving))
    used = [gpu for server in servers for gpu in server]
    proving = proving or [gpu for gpu in everything if gpu not in used] or used[:1]

    for role, gpus in (("ENGINE", used), ("PROOF", proving)):
        if len(set(gpus)) != len(gpus):
            raise ConfigError(f"GRAIL_PIPELINE_{role}_GPU names a GPU twice: name each once")
        if missing := [gpu for gpu in gpus if gpu not in everything]:
            raise ConfigError(
                f"GPU {missing[0]} is not among the {visible} visible: "
                f"change GRAIL_PIPELINE_{role}_GPU or CUDA_VISIBLE_DEVICES"
            )
    layout = Layout(servers, tuple(proving))
    if layout.is_shared and not may_share:
        raise ConfigError(
            f"GPU {min(set(used) & set(proving))} would both generate and prove: give each its "
            "own, or allow it with GRAIL_PIPELINE_SHARE_GPU=true"
        )
    if idle := sorted({*everything} - {*used, *proving}):
        log.warning("the miner does not use GPUs %s", idle)
    return layout


def _servers(
    named: Sequence[int], parallelism: int | None, free: list[int], takes_all: bool
) -> tuple[tuple[int, ...], ...]:
    gpus = list(named)
    if len(named) == 1 and parallelism:  # the first of a consecutive run
        gpus = list(range(named[0], named[0] + parallelism))
    elif not named:
        share = len(free) if takes_all else -(-len(free) // 2)
        parallelism = parallelism or math.gcd(_USUAL_PARALLELISM, share)
        if parallelism > len(free):
            raise ConfigError(
                f"tensor parallelism of {parallelism} needs more than the {len(free)} free GPUs: "
                "lower GRAIL_PIPELINE_ENGINE_TP"
            )
        gpus = free[: max(parallelism, share - share % parallelism)]
    parallelism = parallelism or len(gpus)
    if len(gpus) % parallelism:
        raise ConfigError(
            f"tensor parallelism of {parallelism} does not divide the engine's {len(gpus)} GPUs: "
            "change GRAIL_PIPELINE_ENGINE_TP or GRAIL_PIPELINE_ENGINE_GPU"
        )
    return tuple(tuple(gpus[n : n + parallelism]) for n in range(0, len(gpus), parallelism))
