"""The settings that every role has."""

from pathlib import Path
from typing import Literal

from grail.config import Folder, setting
from grail.model.device import DeviceConfig
from grail.network.config import NetworkConfig
from grail.protocol.schema import Address
from grail.telemetry.config import TelemetryConfig

Role = Literal["miner", "validator", "trainer"]


class NodeConfig(TelemetryConfig, DeviceConfig, NetworkConfig):
    """A node's wallet and folders, beside its network, device and telemetry."""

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
        None,
        "One node's events, history and saves. By default, under `~/.local/state/grail` or the "
        "local network",
    )
    prune: bool | None = setting(
        None, "Delete old submissions and reports. By default, except on a local network"
    )

    @property
    def is_mainnet(self) -> bool:
        return not self.local_dir and self.network in ("finney", "archive")
