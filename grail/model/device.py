"""Where a process computes: device, precision and threads.

Settings are read long before a model is needed, so torch is imported only on use.
"""

import logging
import time
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING, Annotated, Literal

from grail.config import AnyCase, Config, DeviceName, setting
from grail.protocol.errors import ConfigError

if TYPE_CHECKING:
    import numpy as np
    import torch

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

    @property
    def torch_device(self) -> "torch.device":
        import torch

        return torch.device(self.device)

    @property
    def torch_dtype(self) -> "torch.dtype":
        import torch

        is_emulated = self.dtype == "auto" and emulates_bfloat16(self.torch_device)
        return torch.float32 if self.dtype == "float32" or is_emulated else torch.bfloat16

    def on(self, device: str) -> "DeviceConfig":
        """Return the same precision and threads on another device."""
        return DeviceConfig(device=device, dtype=self.dtype, threads=self.threads)

    def activate(self) -> "DeviceConfig":
        """Check the device and limit this process's threads. Returns these three settings alone."""
        import torch

        require_devices([self.device])
        if self.threads:  # busy cores punish oversubscription
            torch.set_num_threads(self.threads)
        log.info("computing on %s in %s", self.device, str(self.torch_dtype).removeprefix("torch."))
        return self.on(self.device)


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
