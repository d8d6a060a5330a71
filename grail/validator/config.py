"""The validator's settings."""

from typing import Annotated

from grail.config import Config, DeviceName, Listed, setting
from grail.model.device import DeviceConfig, every_device, require_devices


class ValidatorConfig(Config):
    """Validator"""

    validator_devices: Annotated[tuple[DeviceName, ...], Listed] = setting(
        (),
        "A list. Each holds a copy of the model. `cuda` is all GPUs. By default, `GRAIL_DEVICE`",
    )

    def devices(self, default: DeviceConfig) -> list[DeviceConfig]:
        """Return the devices that verify. Raises `ConfigError` if one does not exist."""
        require_devices(listed := self.validator_devices or (default.device,))
        return [default.on(name) for each in listed for name in every_device(each)]
