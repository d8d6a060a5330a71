"""From a node's config to its wallet, its network and the trainer's checkpoints."""

import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import SecretStr

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.config import variable_name
from grail.network.local.network import connect_local
from grail.network.shadow import ShadowStore
from grail.network.store import Store
from grail.network.subnet import Subnet
from grail.network.wallet import Hotkey, load_hotkey
from grail.node.config import NodeConfig
from grail.node.supervisor import Heartbeat
from grail.protocol import constants as presets
from grail.protocol.commitment import MAX_COMMITMENT_BYTES, Commitment, ReadCredentials
from grail.protocol.errors import ConfigError, ProtocolViolationError
from grail.protocol.seeds import BEACON_KEY

if TYPE_CHECKING:
    from grail.network.live.store import Service

_BUCKET_FIELDS = (
    "r2_account_id",
    "r2_read_access_key_id",
    "r2_read_secret_access_key",
    "r2_write_access_key_id",
    "r2_write_secret_access_key",
)
_BEACON_SECONDS = 5


def open_wallet(config: NodeConfig) -> Hotkey:
    """Load the node's hotkey."""
    return load_hotkey(config.wallet_path, config.wallet_cold, config.wallet_hot)


def open_feed(config: NodeConfig, subnet: Subnet) -> CheckpointFeed:
    """Return the feed of the trainer's checkpoints, on the node's cache."""
    return CheckpointFeed(subnet, CheckpointCache(config.cache_dir), config.trainer_hotkey)


def connect(config: NodeConfig, heartbeat: Heartbeat | None = None) -> Subnet:
    """Join the network with the node's wallet and bucket. Nothing is dialled until it is needed."""
    require_network(config)
    if config.local_dir:
        return connect_local(config.local_dir, open_wallet(config))
    public, heartbeat = read_credentials(config), heartbeat or Heartbeat()
    hotkey = open_wallet(config)
    from grail.network.live.store import S3Store

    key_id, secret = _reveal(config.r2_write_access_key_id, config.r2_write_secret_access_key)
    store = S3Store(_service(config, heartbeat.beat), public, key_id, secret)
    return _connect_live(config, hotkey, store, heartbeat)


def connect_reader(
    config: NodeConfig, folder: Path = Path(os.devnull), heartbeat: Heartbeat | None = None
) -> Subnet:
    """Join as a new hotkey, with `folder` for a bucket. This needs no wallet and no keys."""
    require_network(config)
    hotkey, heartbeat = Hotkey.from_seed(secrets.token_bytes(32)), heartbeat or Heartbeat()
    if config.local_dir:
        subnet = connect_local(config.local_dir, hotkey)
        return replace(subnet, store=ShadowStore(folder, subnet.store.open))
    from grail.network.live.store import bucket_opener

    store = ShadowStore(folder, bucket_opener(_service(config, heartbeat.beat)))
    return _connect_live(config, hotkey, store, heartbeat)


def require_network(config: NodeConfig) -> None:
    """Raise unless the config names a network, and a beacon that its preset allows."""
    if not config.use_drand and (config.local_dir or config.preset != "local"):
        raise ConfigError(
            "--no-drand changes every window's randomness, so the whole subnet must agree on it: "
            "drop it, or give it and GRAIL_PRESET=local to every node of a test subnet"
        )
    if config.local_dir:
        return
    if config.netuid is None:
        raise ConfigError("no network to join: set NETUID, or pass --local-dir for a local one")
    if config.drand_public_key and config.preset != "local":
        raise ConfigError(
            "the beacon's key is pinned: unset GRAIL_DRAND_PUBLIC_KEY, or set GRAIL_PRESET=local"
        )


def read_credentials(config: NodeConfig) -> ReadCredentials:
    """Return the keys that go on chain. All bucket settings are needed: none replaces another."""
    if missing := [variable_name(f) for f in _BUCKET_FIELDS if getattr(config, f) is None]:
        raise ConfigError(f"the bucket is not set up: set {', '.join(missing)}, or try --dry-run")
    account = str(config.r2_account_id)
    if config.r2_bucket_id not in (None, account):
        raise ConfigError(
            "other nodes find a bucket by its account id alone, and R2_BUCKET_ID differs from "
            f"R2_ACCOUNT_ID: create a bucket named {account}"
        )
    keys = _reveal(config.r2_read_access_key_id, config.r2_read_secret_access_key)
    if set(keys) & {*_reveal(config.r2_write_access_key_id, config.r2_write_secret_access_key)}:
        raise ConfigError(
            "the read keys go on chain, and they equal the write keys: set R2_READ_ACCESS_KEY_ID "
            "and R2_READ_SECRET_ACCESS_KEY to those of a token that can only read"
        )
    public = ReadCredentials(account, *keys)
    try:
        Commitment(public).encode()
    except ProtocolViolationError:
        raise ConfigError(
            f"the read keys do not fit a record of {MAX_COMMITMENT_BYTES} bytes: use shorter ones"
        ) from None
    return public


def _connect_live(config: NodeConfig, hotkey: Hotkey, store: Store, heartbeat: Heartbeat) -> Subnet:
    from grail.network.live.beacon import RELAYS, DrandBeacon
    from grail.network.live.chain import LiveChain
    from grail.network.live.rpc import Connection, public_endpoints

    # Whoever names a node gets that one alone: the public ones may be of another chain.
    own = _reveal(config.chain_endpoint)
    nodes, archives = (own, []) if own else public_endpoints(config.network)
    archives = _reveal(*config.archive_endpoints) or archives
    connection = Connection(nodes, archives, config.chain_timeout)
    chain = LiveChain(connection, config.netuid or 0, hotkey, heartbeat.beat_if_main)
    beacon = DrandBeacon(
        _reveal(*config.drand_relays) or RELAYS,
        chain.beacon_signature,
        _BEACON_SECONDS,
        config.drand_public_key or BEACON_KEY,
    )
    local = presets.LOCAL if config.use_drand else presets.LOCAL_NO_DRAND
    constants = local if config.preset == "local" else presets.MAINNET
    return Subnet(chain, store, beacon, hotkey, constants)


def _service(config: NodeConfig, on_progress: Callable[[], None]) -> "Service":
    from grail.network.live.store import Service

    return Service(
        endpoint=next(iter(_reveal(config.r2_endpoint_url)), None),
        region=config.r2_region,
        path_style=config.r2_force_path_style,
        timeout=config.store_timeout,
        on_progress=on_progress,
    )


def _reveal(*values: SecretStr | None) -> list[str]:
    return [value.get_secret_value() for value in values if value]
