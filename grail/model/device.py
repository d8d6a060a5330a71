"""Where a process computes: device, precision and threads.

Settings are read long before a model is needed, so torch is imported only on use.
"""

import ctypes
import logging
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from grail.config import AnyCase, Config, DeviceName, setting
from grail.protocol.errors import ConfigError

if TYPE_CHECKING:
    import numpy as np
    import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3

log = logging.getLogger(__name__)


class DeviceConfig(Config):
    """The device, precision and threads of a model."""

    device: DeviceName = setting("cuda", "`cpu`, `cuda` or `cuda:N`. A missing GPU is an error")
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], AnyCase] = setting(
        "auto", "`bfloat16` or `float32`. `auto` is bfloat16, except on a CPU without it"
    )
    threads: int | None = setting(
        None, "CPU threads per process. `grail localnet` shares the cores out", ge=1, le=1024
    )
    gpus_per_model: int = setting(
        1,
        "GPUs in a row over which a model that verifies [is spread](validator.md#devices)",
        ge=1,
        le=64,
    )
    check_memory: bool = setting(
        True, "Refuse a GPU that [the plan](trainer.md#memory) does not fit. If false, only warn"
    )

    @property
    def torch_device(self) -> "torch.device":
        import torch

        return torch.device(self.device)

    @property
    def torch_dtype(self) -> "torch.dtype":
        import torch

        is_emulated = self.dtype == "auto" and emulates_bfloat16(self.torch_device)
        return torch.float32 if self.dtype == "float32" or is_emulated else torch.bfloat16

    @property
    def spread(self) -> list[str]:
        """The devices of a model that is not trained. Raises `ConfigError` for several CPUs."""
        if self.gpus_per_model == 1:
            return [self.device]
        if self.device == "cpu":
            raise ConfigError(
                f"GRAIL_GPUS_PER_MODEL={self.gpus_per_model} needs GPUs, and the device is cpu: "
                "unset it"
            )
        first = self.torch_device.index or 0
        return [f"cuda:{first + n}" for n in range(self.gpus_per_model)]

    @property
    def unspread(self) -> "DeviceConfig":
        """The same settings, for a model that is on this device alone."""
        return self.model_copy(update={"gpus_per_model": 1})

    def on(self, device: str) -> "DeviceConfig":
        """Return the same settings on another device."""
        return DeviceConfig.model_validate(dict(DeviceConfig.of(self)) | {"device": device})

    def activate(self) -> "DeviceConfig":
        """Check the device and limit this process's threads. Returns these settings alone."""
        import torch

        require_devices(self.spread)
        if self.threads:  # busy cores punish oversubscription
            torch.set_num_threads(self.threads)
        if self.device == "cpu":
            _reuse_freed_tensors()
        log.info("computing on %s in %s", self.device, str(self.torch_dtype).removeprefix("torch."))
        return self.on(self.device)


def _reuse_freed_tensors() -> None:
    """Have glibc keep some freed memory. Faulting it in again is a seventh of a pass's time."""
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)
    if mallopt and "MALLOC_TRIM_THRESHOLD_" not in os.environ:
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 256 << 20)


@dataclass(frozen=True)
class FreeMemory:
    """The bytes that this process can have, with those that it holds already."""

    device: str
    on_device: int
    on_host: int

    @classmethod
    def of(cls, device: DeviceConfig) -> "FreeMemory":
        """Ask the system. For a GPU, that gives this process a CUDA context there."""
        import torch

        on_device = on_host = _free_on_host()
        if device.device != "cpu":
            gpu = device.torch_device
            on_device = torch.cuda.mem_get_info(gpu)[0] + torch.cuda.memory_reserved(gpu)
        return cls(device.device, on_device, on_host)


def _free_on_host(root: Path = Path("/")) -> int:
    """Mapped files count as free, since the system drops their pages when it needs the room."""
    if not (root / "proc/meminfo").exists():
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    text = "".join((root / "proc" / name).read_text() for name in ("meminfo", "self/status"))
    sizes = re.findall(r"(?m)^(?:MemAvailable|SwapFree|RssAnon):\s*(\d+) kB", text)
    files = (root / "sys/fs/cgroup" / n for n in ("memory.max", "memory/memory.limit_in_bytes"))
    limits = (file.read_text().strip() for file in files if file.exists())  # a container's
    return min([1024 * sum(map(int, sizes)), *(int(n) for n in limits if n.isdigit())])


def require_devices(names: Iterable[str]) -> None:
    """Raise unless every named device exists. For the CPU, this does not import torch."""
    for name in (name for name in names if name != "cpu"):
        import torch

        if (torch.device(name).index or 0) >= (count := torch.cuda.device_count()):
            raise ConfigError(
                f"device {name} is not available ({count} CUDA devices found): "
                "choose another, or pass --device cpu"
            )


def every_device(name: str) -> list[str]:
    """Expand plain `cuda` to all visible GPUs."""
    import torch

    return [f"cuda:{n}" for n in range(torch.cuda.device_count())] if name == "cuda" else [name]


@cache
def emulates_bfloat16(device: "torch.device") -> bool:
    """Return whether this is a CPU with no bf16 instructions."""
    import torch

    native = any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name)
    return device.type == "cpu" and not native


def to_device(values: "np.ndarray", device: "torch.device") -> "torch.Tensor":
    """Copy an array to a device, without waiting for the work that is queued there."""
    import torch

    tensor = torch.from_numpy(values.copy())
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def gemm_rate(config: DeviceConfig) -> float:
    """Measure the FLOP/s of a large product. MFU is a share of it, and so needs no table."""
    import torch

    device, size = config.torch_device, 1024 if config.device == "cpu" else 8192
    # Constants would multiply faster than weights do, since they draw less power.
    noise = torch.Generator(device).manual_seed(0)
    matrix = torch.randn((size, size), generator=noise, device=device, dtype=config.torch_dtype)
    times = []
    for _ in range(3):
        started = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)
