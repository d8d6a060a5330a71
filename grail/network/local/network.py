"""Where a local network keeps its parts, and how a hotkey connects to it."""

from pathlib import Path

from grail.network.local.chain import Ledger, LocalBeacon, LocalChain
from grail.network.local.store import FolderStore
from grail.network.subnet import Subnet
from grail.network.wallet import Hotkey
from grail.protocol.constants import LOCAL
from grail.protocol.hashing import tagged_hash

LEDGER_FILE = "chain.sqlite"


def local_store(folder: Path, address: str) -> FolderStore:
    """Return a hotkey's own store in the local network at `folder`."""
    return FolderStore(folder / "store", tagged_hash("local-account", address).hex()[:32])


def connect_local(folder: Path, hotkey: Hotkey) -> Subnet:
    """Connect a hotkey to the local network at `folder`."""
    ledger = Ledger(folder / LEDGER_FILE)
    return Subnet(
        chain=LocalChain(ledger, hotkey.address),
        store=local_store(folder, hotkey.address),
        beacon=LocalBeacon(ledger),
        hotkey=hotkey,
        constants=LOCAL,
    )
