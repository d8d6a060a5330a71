"""From the settings to an open engine, and the GPUs that are left for proofs."""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import DEVNULL, TimeoutExpired

import torch

from grail.generate.config import EngineConfig, EngineName
from grail.generate.endpoint import Endpoint
from grail.generate.engine import Engine, EngineError
from grail.generate.layout import Footprint, Gpus, Layout, run_of, servers_of, split_layout
from grail.generate.server import ServerProcess
from grail.generate.server_api import VLLM, Api, LaunchOptions, SGLang
from grail.generate.server_engine import ServerEngine
from grail.generate.torch_engine import TorchEngine
from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.protocol.errors import ConfigError
from grail.runtime.files import expand_home
from grail.runtime.isolation import allow_many_files
from grail.runtime.process import Child

_APIS: dict[str, type[Api]] = {"sglang": SGLang, "vllm": VLLM}
_MEMORY_FRACTION, _SHARED_MEMORY_FRACTION = 0.88, 0.5
_IMPORT_SECONDS = 60


@dataclass(frozen=True)
class EnginePlan:
    """The engine and the GPUs that the settings ask for, checked before any work."""

    config: EngineConfig
    device: DeviceConfig
    name: EngineName
    layout: Layout | None  # for a policy that has proofs. None on a CPU
    is_collective: bool = False  # whether servers get weights from our memory

    @classmethod
    def of(cls, config: EngineConfig, device: DeviceConfig) -> "EnginePlan":
        """Choose the engine and lay out the GPUs. Raises `ConfigError` if no policy could work."""
        is_cpu, urls = device.device == "cpu", config.pipeline_url
        name = config.pipeline_backend or ("torch" if is_cpu and not urls else "sglang")
        if name == "torch" and urls:
            raise ConfigError("the torch engine has no URL: pass --engine sglang or vllm")
        plan = cls(config, device, name, None if is_cpu else _layout(config, device, name))
        if name == "torch" and plan.layout:
            _require_flash_attention(device, plan.layout.generating)
        if name != "torch" and not urls:
            _require_installed(name, plan._python)
        return plan

    @property
    def audit_device(self) -> DeviceConfig:
        """Where a dry run audits, since a server fills its own GPUs."""
        return self.device.on(f"cuda:{self.layout.provers[-1]}" if self.layout else "cpu")

    def require_provable(self, may_share: bool = False) -> None:
        """Raise `ConfigError` unless proofs can run where `layout` puts them."""
        if self.layout is None:
            return
        if self.layout.shared and not (may_share or self.config.pipeline_share_gpu):
            raise ConfigError(
                f"GPU {min(self.layout.shared)} would both generate and prove: give each its "
                "own, or allow it with GRAIL_PIPELINE_SHARE_GPU=true"
            )
        _require_flash_attention(self.device, self.layout.provers)

    def beside(self, ranks: int | None = None, may_move: bool = True) -> "EnginePlan":
        """Return the plan for a process that has models of its own, on a run of `ranks` GPUs.

        Its `device` is the first of those. By default they are the ones that a miner proves on,
        if they may move from GPU 0. Raises `ConfigError` if a server would share one, unasked.
        """
        config, split = self.config, self.layout
        if not (split and self.own_gpus):
            self.require_provable(may_share=True)
            return self
        visible, index = torch.cuda.device_count(), self.device.torch_device.index
        if index is not None:
            own = range(index, index + (ranks or 1))
        else:
            is_named = config.pipeline_engine_gpu or config.pipeline_proof_gpu
            own = run_of(split.provers if may_move and (is_named or not ranks) else (0,), ranks)
        if own.stop > visible:
            raise ConfigError(
                f"{len(own)} ranks need a GPU each, from cuda:{own.start} of the {visible} "
                "visible: lower GRAIL_DIST_NPROC, or name their first GPU with --device"
            )
        # One device by name leaves us no other GPU to take, and SGLang refuses to span GPUs of
        # which some are fuller than others.
        is_crowded = not config.pipeline_engine_gpu and (index is not None or len(own) == visible)
        generating = tuple(own) if is_crowded else config.pipeline_engine_gpu
        size = config.pipeline_engine_tp or (1 if is_crowded else None)
        layout = split_layout(visible, generating, size, own)
        if layout.shared and not config.pipeline_share_gpu:
            apart = (
                "give the server its own in GRAIL_PIPELINE_ENGINE_GPU, and leave them out of "
                "--device and GRAIL_DIST_NPROC; or "
            )
            raise ConfigError(
                f"GPU {min(layout.shared)} would hold both {self.name} and our own models: "
                f"{apart if visible > 1 else ''}pass --engine torch, which needs no server; or "
                "let the server take half of its memory with GRAIL_PIPELINE_SHARE_GPU=true"
            )
        _require_flash_attention(self.device, own)
        return replace(self, device=self.device.on(f"cuda:{own.start}"), layout=layout)

    def with_collectives(self) -> "EnginePlan":
        """Return the plan for servers that take broadcasts. Raises `ConfigError` if they cannot."""
        if self.name == "torch":
            problem = "the torch engine is no server: pass --engine sglang or vllm"
        elif self.name == "vllm" and self.device.device == "cpu":
            problem = "vLLM takes weights only over NCCL: train on a GPU"
        elif self.layout and self.layout.shared:
            problem = "NCCL cannot join two processes on one GPU: give the server its own"
        else:
            if self.name == "sglang":  # which sets this for itself, and both ends must agree
                os.environ.setdefault("NCCL_CUMEM_ENABLE", "0")
            return replace(self, is_collective=True)
        raise ConfigError(f"{problem}, or set GRAIL_TRAINER_WEIGHT_SYNC=file")

    @property
    def own_gpus(self) -> int | None:
        """How many GPUs the servers that we launch leave to our models. None without those."""
        if self.name == "torch" or not (self.layout and self.layout.servers):
            return None
        return len(self.layout.provers)

    def without_proofs(self, model: Footprint, reserved: Gpus = ()) -> Layout:
        """Lay the GPUs out as the smallest servers that hold a model.

        `reserved` are left out if the others make a server, and are otherwise shared.
        """
        config, split = self.config, self.layout or Layout((), ())
        if self.name == "torch" or not split.servers:
            return Layout(split.servers, reserved)
        gpus = list(range(torch.cuda.device_count()))
        if config.pipeline_engine_gpu or self.device.device != "cuda":
            gpus = list(dict.fromkeys([*split.generating, *config.pipeline_proof_gpu]))
        memory = min(torch.cuda.get_device_properties(gpu).total_memory for gpu in gpus)
        usable = memory * (config.pipeline_memory_fraction or _MEMORY_FRACTION)
        size = config.pipeline_engine_tp or model.server_size(len(gpus), usable)
        others = [gpu for gpu in gpus if gpu not in reserved]
        return Layout(servers_of(others, size) or servers_of(gpus, size), reserved)

    def open(self, log_folder: Path) -> Engine:
        """Return the engine, whose first `load` launches any servers."""
        config, layout = self.config, self.layout or Layout(((),), ())
        if self.name == "torch":
            device = f"cuda:{layout.generating[0]}" if self.layout else "cpu"
            model = LanguageModel(self.device.on(device).activate())
            return TorchEngine(model, config.miner_batch_groups)
        allow_many_files()  # each request in flight holds one
        log_folder.mkdir(parents=True, exist_ok=True)
        kind, key = _APIS[self.name], config.pipeline_admin_key
        attached = [
            (kind(Endpoint(url, key.get_secret_value() if key else None)), None)
            for url in config.pipeline_url
        ]
        own = [self.server(layout, gpus, log_folder, n) for n, gpus in enumerate(layout.servers)]
        return ServerEngine(attached or own, config.pipeline_max_running)

    def server(
        self, layout: Layout, gpus: Gpus, log_folder: Path, number: int
    ) -> tuple[Api, ServerProcess]:
        """Return one of a layout's servers, not yet started. `number` names its log."""
        names = os.environ.get("CUDA_VISIBLE_DEVICES")
        usual = _SHARED_MEMORY_FRACTION if layout.shared else _MEMORY_FRACTION
        transfer = [VLLM.TRANSFER_FLAG] if self.is_collective and self.name == "vllm" else []
        options = LaunchOptions(
            python=self._python,
            gpus=tuple(names.split(",")[gpu].strip() if names else str(gpu) for gpu in gpus),
            memory_fraction=self.config.pipeline_memory_fraction or usual,
            max_running=self.config.pipeline_max_running,
            arguments=(*transfer, *shlex.split(self.config.pipeline_args)),
        )
        process = ServerProcess(options, log_folder / f"engine-{number}.log")
        return _APIS[self.name](Endpoint("")), process

    @property
    def _python(self) -> str:
        return str(expand_home(self.config.pipeline_python or sys.executable))


@contextmanager
def open_engine(config: EngineConfig, device: DeviceConfig, log_folder: Path) -> Iterator[Engine]:
    """Open an engine that has no proof workers beside it, and close it when the block ends."""
    plan = EnginePlan.of(config, device)
    plan.require_provable(may_share=True)  # the caller may score on the other GPUs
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
    own = None if config.pipeline_url else generating
    return split_layout(torch.cuda.device_count(), own, parallelism, proving)


def _require_flash_attention(device: DeviceConfig, gpus: Sequence[int]) -> None:
    if device.dtype == "float32" or any(torch.cuda.get_device_capability(n) < (8, 0) for n in gpus):
        raise ConfigError(
            "our forward passes on CUDA use FlashAttention 2, which needs bfloat16 and compute "
            "capability 8.0: unset GRAIL_DTYPE, or use a newer GPU"
        )
