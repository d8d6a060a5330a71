"""The validator's settings."""

from typing import Annotated

from grail.config import Config, DeviceName, Listed, setting
from grail.model.device import DeviceConfig, every_device, require_devices
from grail.protocol.errors import ConfigError


class ValidatorConfig(Config):
    """Validator"""

    validator_devices: Annotated[tuple[DeviceName, ...], Listed] = setting(
        (),
        "A list. Each holds a copy of the model. `cuda` is all GPUs. By default, `GRAIL_DEVICE`",
    )

    def devices(self, default: DeviceConfig) -> list[DeviceConfig]:
        """Return the first device of each copy of the model. Raises `ConfigError` if one lacks."""
        size, devices = default.gpus_per_model, list[DeviceConfig]()
        for listed in self.validator_devices or (default.device,):
            require_devices(default.on(listed).spread)
            names = every_device(listed)
            if listed == "cuda" and len(names) % size:
                raise ConfigError(
                    f"GRAIL_GPUS_PER_MODEL={size} does not divide the {len(names)} GPUs: name the "
                    "first of each copy in GRAIL_VALIDATOR_DEVICES"
                )
            devices += map(default.on, names[::size])
        used = [name for device in devices for name in device.spread]
        if size > 1 and len(set(used)) < len(used):
            raise ConfigError(
                f"with GRAIL_GPUS_PER_MODEL={size}, two copies of the model would share a GPU: "
                "name only the first of each in GRAIL_VALIDATOR_DEVICES"
            )
        return devices
