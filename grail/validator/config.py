"""The validator's settings."""

from typing import Annotated

from grail.config import Config, DeviceName, Listed, setting


class ValidatorConfig(Config):
    """Validator"""

    validator_devices: Annotated[tuple[DeviceName, ...], Listed] = setting(
        (), "A list. Each holds a copy of the model. By default, all GPUs for the device `cuda`"
    )
