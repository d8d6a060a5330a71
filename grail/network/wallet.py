"""sr25519 hotkeys, from the wallet files that `btcli` makes."""

from pathlib import Path

from bittensor.sp_core import CRYPTO_SR25519, KeyfileError, Keypair
from bittensor.wallet import Wallet

from grail.protocol.errors import ConfigError


class Hotkey:
    """The key that a node signs with."""

    def __init__(self, keypair: Keypair) -> None:
        self.keypair = keypair
        self.address: str = keypair.ss58_address

    @classmethod
    def from_seed(cls, seed: bytes) -> "Hotkey":
        """Make a key that has no wallet, for readers and measurements."""
        return cls(Keypair.create_from_seed(seed))

    def sign(self, message: bytes) -> bytes:
        """Sign a message. Signatures are randomised, so never use one as an id or a seed."""
        return bytes(self.keypair.sign(message))


def load_hotkey(folder: Path, wallet: str, name: str) -> Hotkey:
    """Open a wallet's hotkey, which must be sr25519."""
    try:
        keypair = Wallet(wallet, name, path=str(folder)).hotkey
    except (OSError, ValueError, KeyfileError) as error:
        raise ConfigError(
            f"cannot open hotkey {name!r} of wallet {wallet!r} in {folder} "
            f"({type(error).__name__}): check BT_WALLET_COLD, BT_WALLET_HOT and BT_WALLET_PATH, "
            "or create it with btcli"
        ) from None
    # An address does not show its key type, so other nodes can only assume one.
    if keypair.crypto_type != CRYPTO_SR25519:
        raise ConfigError(f"hotkey {name!r} is not sr25519: create an sr25519 hotkey with btcli")
    return Hotkey(keypair)


def write_hotkey(folder: Path, wallet: str, name: str, seed: bytes) -> Hotkey:
    """Write the wallet file of a key that anyone with the seed can rebuild: for local use only."""
    files = Wallet(wallet, name, path=str(folder))
    return Hotkey(files.regenerate_hotkey(seed=seed, overwrite=True, suppress=True).hotkey)


def is_signed_by(address: str, message: bytes, signature: bytes) -> bool:
    """Return whether an address signed a message. A malformed one has signed nothing."""
    try:
        return bool(Keypair(ss58_address=address).verify(message, signature))
    except ValueError:  # a bad address, or a signature of the wrong length
        return False
