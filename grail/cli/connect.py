"""From the settings to a network."""

import os
import secrets
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import SecretStr

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.cli.settings import Settings
from grail.config import variable_name
from grail.network.local.network import connect_local
from grail.network.shadow import ShadowStore
from grail.network.store import Store
from grail.network.subnet import Subnet
from grail.network.wallet import Hotkey, load_hotkey
from grail.ops.supervisor import Heartbeat
from grail.protocol import constants as presets
from grail.protocol.commitment import MAX_COMMITMENT_BYTES, Commitment, ReadCredentials
from grail.protocol.errors import ConfigError, ProtocolViolationError
from grail.protocol.seeds import BEACON_KEY

if TYPE_CHECKING:
    from grail.network.live.s3 import Service

_BUCKET_FIELDS = (
    "r2_account_id",
    "r2_read_access_key_id",
    "r2_read_secret_access_key",
    "r2_write_access_key_id",
    "r2_write_secret_access_key",
)
_BEACON_SECONDS = 5


def open_wallet(settings: Settings) -> Hotkey:
    return load_hotkey(settings.wallet_path, settings.wallet_cold, settings.wallet_hot)


def open_feed(settings: Settings, subnet: Subnet) -> CheckpointFeed:
    return CheckpointFeed(subnet, CheckpointCache(settings.cache_dir), settings.trainer_hotkey)


def connect(settings: Settings, heartbeat: Heartbeat | None = None) -> Subnet:
    """As the settings' wallet. Nothing is dialled until it is needed."""
    require_network(settings)
    if settings.local_dir:
        return connect_local(settings.local_dir, open_wallet(settings))
    public, heartbeat = read_credentials(settings), heartbeat or Heartbeat()
    hotkey = open_wallet(settings)
    from grail.network.live.store import S3Store

    key_id, secret = _reveal(settings.r2_write_access_key_id, settings.r2_write_secret_access_key)
    store = S3Store(_service(settings, heartbeat.beat), public, key_id, secret)
    return _connect_live(settings, hotkey, store, heartbeat)


def connect_reader(
    settings: Settings, folder: Path = Path(os.devnull), heartbeat: Heartbeat | None = None
) -> Subnet:
    """As a new hotkey, with `folder` for a bucket. This needs no wallet and no keys."""
    require_network(settings)
    hotkey, heartbeat = Hotkey.from_seed(secrets.token_bytes(32)), heartbeat or Heartbeat()
    if settings.local_dir:
        subnet = connect_local(settings.local_dir, hotkey)
        return replace(subnet, store=ShadowStore(folder, subnet.store.open))
    from grail.network.live.store import bucket_opener

    store = ShadowStore(folder, bucket_opener(_service(settings, heartbeat.beat)))
    return _connect_live(settings, hotkey, store, heartbeat)


def require_network(settings: Settings) -> None:
    if not settings.use_drand and (settings.local_dir or settings.preset != "local"):
        raise ConfigError(
            "--no-drand changes every window's randomness, so the whole subnet must agree on it: "
            "drop it, or give it and GRAIL_PRESET=local to every node of a test subnet"
        )
    if settings.local_dir:
        return
    if settings.netuid is None:
        raise ConfigError("no network to join: set NETUID, or pass --local-dir for a local one")
    if settings.drand_public_key and settings.preset != "local":
        raise ConfigError(
            "the beacon's key is pinned: unset GRAIL_DRAND_PUBLIC_KEY, or set GRAIL_PRESET=local"
        )


def read_credentials(settings: Settings) -> ReadCredentials:
    """Raises unless all of the bucket's settings are there: none ever stands in for another."""
    if missing := [variable_name(f) for f in _BUCKET_FIELDS if getattr(settings, f) is None]:
        raise ConfigError(f"the bucket is not set up: set {', '.join(missing)}, or try --dry-run")
    account = str(settings.r2_account_id)
    if settings.r2_bucket_id not in (None, account):
        raise ConfigError(
            "other nodes find a bucket by its account id alone, and R2_BUCKET_ID differs from "
            f"R2_ACCOUNT_ID: create a bucket named {account}"
        )
    keys = _reveal(settings.r2_read_access_key_id, settings.r2_read_secret_access_key)
    if set(keys) & {*_reveal(settings.r2_write_access_key_id, settings.r2_write_secret_access_key)}:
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


def is_mainnet(settings: Settings) -> bool:
    return not settings.local_dir and settings.network in ("finney", "archive")


def _connect_live(settings: Settings, hotkey: Hotkey, store: Store, heartbeat: Heartbeat) -> Subnet:
    from grail.network.live.beacon import RELAYS, DrandBeacon
    from grail.network.live.chain import LiveChain
    from grail.network.live.rpc import Connection, public_endpoints

    # Whoever names a node gets that one alone: the public ones may be of another chain.
    own = _reveal(settings.chain_endpoint)
    nodes, archives = (own, []) if own else public_endpoints(settings.network)
    archives = _reveal(*settings.archive_endpoints) or archives
    connection = Connection(nodes, archives, settings.chain_timeout)
    chain = LiveChain(connection, settings.netuid or 0, hotkey, heartbeat.beat_if_main)
    beacon = DrandBeacon(
        _reveal(*settings.drand_relays) or RELAYS,
        chain.beacon_signature,
        _BEACON_SECONDS,
        settings.drand_public_key or BEACON_KEY,
    )
    local = presets.LOCAL if settings.use_drand else presets.LOCAL_NO_DRAND
    constants = local if settings.preset == "local" else presets.MAINNET
    return Subnet(chain, store, beacon, hotkey, constants)


def _service(settings: Settings, on_progress: Callable[[], None]) -> "Service":
    from grail.network.live.s3 import Service

    return Service(
        endpoint=next(iter(_reveal(settings.r2_endpoint_url)), None),
        region=settings.r2_region,
        path_style=settings.r2_force_path_style,
        timeout=settings.store_timeout,
        on_progress=on_progress,
    )


def _reveal(*values: SecretStr | None) -> list[str]:
    return [value.get_secret_value() for value in values if value]
