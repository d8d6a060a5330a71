"""Settings of every role, and of the validator."""

from pathlib import Path
from typing import Annotated, Literal

from grail.cli.settings.network import NetworkSettings
from grail.config import AnyCase, Config, DeviceName, Folder, Listed, setting
from grail.protocol.schema import Address


class NodeSettings(NetworkSettings):
    """Every role"""

    local_dir: Folder | None = setting(None, "A local network to join. It outranks the live one")
    wallet_path: Folder = setting(Path("~/.bittensor/wallets"), "Where wallets are")
    wallet_cold: str = setting("default", "The wallet's name")
    wallet_hot: str = setting("default", "The hotkey's name. It must be sr25519")
    trainer_hotkey: Address | None = setting(
        None, "Whose checkpoints to use. By default, the subnet's owner's"
    )
    cache_dir: Folder = setting(
        Path("~/.cache/grail"), "Holds the 4 checkpoints used last. Nodes may share it"
    )
    state_dir: Folder | None = setting(
        None, "One node's events and history. By default, under the cache or the local network"
    )
    prune: bool | None = setting(
        None, "Delete old submissions and reports. By default, except on a local network"
    )
    device: DeviceName = setting("cuda", "`cpu`, `cuda` or `cuda:N`. A missing GPU is an error")
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], AnyCase] = setting(
        "auto", "`bfloat16` or `float32`. `auto` is bfloat16, except on a CPU without it"
    )
    threads: int | None = setting(
        None, "CPU threads per process. `grail localnet` shares the cores out", ge=1, le=1024
    )


class ValidatorSettings(Config):
    """Validator"""

    validator_devices: Annotated[tuple[DeviceName, ...], Listed] = setting(
        (), "A list. Each holds a copy of the model. By default, all GPUs for the device `cuda`"
    )
