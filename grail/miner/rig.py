"""A miner's engine and proof workers, laid out on its GPUs as each window's policy needs."""

import logging
from dataclasses import replace
from itertools import count
from pathlib import Path

import torch

from grail.generate.engine import EngineError
from grail.generate.launch import EnginePlan
from grail.generate.layout import Footprint, Gpus, Layout
from grail.generate.server import ServerProcess
from grail.generate.server_api import Api
from grail.generate.server_engine import ServerEngine
from grail.generate.torch_engine import TorchEngine
from grail.memory.roles import engine_need
from grail.memory.sizes import Shape, Work
from grail.miner.config import MinerConfig
from grail.miner.prover_pool import ProverPool
from grail.model.device import DeviceConfig, FreeMemory
from grail.model.files import CONFIG_FILE, read_json, weight_files
from grail.protocol.errors import ConfigError

_PROOF_SETTINGS = {
    "miner_proof_workers": "GRAIL_MINER_PROOF_WORKERS has no effect",
    "pipeline_share_gpu": "GRAIL_PIPELINE_SHARE_GPU has no effect",
    "pipeline_proof_gpu": "the GPUs of GRAIL_PIPELINE_PROOF_GPU are free to generate",
}

log = logging.getLogger(__name__)


class Rig:
    """Owns the engine and the proof workers. No process starts before the first `arrange`."""

    def __init__(
        self, plan: EnginePlan, config: MinerConfig, log_folder: Path, audits: bool = False
    ) -> None:
        """With `audits`, a dry run's audit keeps its GPU even if there are no proofs."""
        self.engine, self.provers = plan.open(log_folder), ProverPool([])
        self.layout = Layout((), ())
        self._plan, self._config, self._log_folder = plan, config, log_folder
        self._reserved = plan.layout.provers[-1:] if audits and plan.layout else ()
        self._servers: dict[Gpus, tuple[Api, ServerProcess]] = {}
        self._logs: dict[Gpus, int] = {}
        self._target = self.layout
        self._footprint: Footprint | None = None
        self._planned: tuple[Shape, Work] | None = None
        self._proves: bool | None = None

    def require_memory(self, folder: Path, work: Work, proves: bool) -> None:
        """Raise `ConfigError` unless an embedded engine has room. Others check for themselves."""
        if not isinstance(self.engine, TorchEngine):
            return
        layout, shape = self._plan.layout, Shape.of_folder(folder)
        if (shape, work) != self._planned:
            device = self._on(layout.generating[0]) if layout else self._plan.device.on("cpu")
            # What a running prover holds is not free any more.
            shares = bool(proves and layout and layout.shared and not self.provers.pids)
            need = engine_need(shape, device, work, self._config.miner_batch_groups, shares)
            need.require(FreeMemory.of(device), device.check_memory)
            self._planned = shape, work

    def arrange(self, folder: Path, context_length: int, group_size: int, proves: bool) -> None:
        """Take the next step towards the layout for this model. Call it between two windows."""
        if self._proves is not False and not proves:
            self._warn_of_proof_settings()
        if (split := self._plan.layout) is None:
            workers = [self._plan.device.on("cpu")] * self._config.miner_proof_workers
            self.provers.use(workers if proves else [])
        else:
            weights = sum(file.stat().st_size for file in weight_files(folder))
            model = Footprint(read_json(folder / CONFIG_FILE), weights, context_length, group_size)
            self._lay_out(self._with_proofs(split) if proves else self._alone(model), model, proves)
        self._proves = proves

    def close(self) -> None:
        """Stop every process."""
        self.engine.close()
        self.provers.close()

    def _warn_of_proof_settings(self) -> None:
        for name, consequence in _PROOF_SETTINGS.items():
            if getattr(self._config, name) != MinerConfig.model_fields[name].default:
                log.warning("the subnet's revision has no proof pass, so %s", consequence)

    def _with_proofs(self, split: Layout) -> Layout:
        # A miner that has been working is not stopped for want of a setting that it never needed.
        is_running = self._proves is not None
        try:
            self._plan.require_provable(may_share=is_running)
        except ConfigError as error:
            raise EngineError(str(error)) from None
        if self._proves is False and split.shared and not self._config.pipeline_share_gpu:
            log.warning(
                "the subnet asks for proofs again, so GPU %d now also proves: "
                "set GRAIL_PIPELINE_SHARE_GPU=true before the next start",
                split.shared[0],
            )
        return split

    def _alone(self, model: Footprint) -> Layout:
        return self._plan.without_proofs(model, self._reserved)

    def _lay_out(self, target: Layout, model: Footprint, proves: bool) -> None:
        if target != self._target and target.servers:
            used = {*target.generating, *target.provers}
            if idle := [gpu for gpu in range(torch.cuda.device_count()) if gpu not in used]:
                log.warning("the miner does not use GPUs %s: see GRAIL_PIPELINE_ENGINE_GPU", idle)
        layout = self.layout.towards(target, self._ready_for(model))
        if layout != self.layout:
            log.info("GPUs %s generate, and %s are kept free", layout.servers, layout.provers)
        # Whatever leaves a GPU is stopped before anything starts on it.
        if isinstance(self.engine, ServerEngine) and layout.servers:
            self._use_servers(self.engine, layout)
        self.provers.use([self._on(gpu) for gpu in layout.provers if proves])
        self.layout, self._target, self._footprint = layout, target, model

    def _ready_for(self, model: Footprint) -> list[Gpus]:
        """Return the servers that need only new weights. Another model restarts them anyway."""
        old, engine = self._footprint, self.engine
        if not old or not isinstance(engine, ServerEngine):
            return []
        if replace(old, weight_bytes=model.weight_bytes, group_size=model.group_size) != model:
            return []
        return [gpus for gpus, (_, process) in self._servers.items() if engine.is_ready(process)]

    def _use_servers(self, engine: ServerEngine, layout: Layout) -> None:
        kept = layout.servers if layout.shared == self.layout.shared else ()
        self._servers = {gpus: each for gpus, each in self._servers.items() if gpus in kept}
        self._logs = {gpus: self._logs[gpus] for gpus in self._servers}
        for gpus in layout.servers:
            if gpus not in self._servers:
                number = self._logs[gpus] = next(n for n in count() if n not in self._logs.values())
                self._servers[gpus] = self._plan.server(layout, gpus, self._log_folder, number)
        engine.use(list(self._servers.values()))

    def _on(self, gpu: int) -> DeviceConfig:
        return self._plan.device.on(f"cuda:{gpu}")
