"""A chain in a SQLite file, and a beacon that follows its clock."""

import json
import math
import sqlite3
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from grail.network.chain import Block, Metagraph, Neuron, require_valid_weights
from grail.protocol.errors import ConfigError, OutageError
from grail.protocol.hashing import tagged_hash
from grail.protocol.seeds import beacon_round

_FORMAT = 1
_BLOCK_SECONDS = 12
_GENESIS_TIME = 1_767_225_600
_LOCK_TIMEOUT_SECONDS = 60

_SCHEMA = f"""
PRAGMA journal_mode = WAL;
CREATE TABLE chain (secret BLOB NOT NULL, owner TEXT NOT NULL, head INTEGER NOT NULL);
CREATE TABLE neurons (
    uid INTEGER, block INTEGER, hotkey TEXT, stake INTEGER, permit INTEGER,
    PRIMARY KEY (uid, block));
CREATE TABLE commitments (hotkey TEXT, block INTEGER, data BLOB, PRIMARY KEY (hotkey, block));
CREATE TABLE weights (hotkey TEXT PRIMARY KEY, block INTEGER, version_key INTEGER, u16 TEXT);
CREATE TABLE waiters (hotkey TEXT PRIMARY KEY, block INTEGER);
PRAGMA user_version = {_FORMAT};
"""
_NEWEST_RECORD = (
    "SELECT data FROM commitments WHERE block <= ? AND hotkey = ? ORDER BY block DESC LIMIT 1"
)
_POLL_SECONDS = 0.05
_U16_MAX = 65535


class Ledger:
    """The state of a local chain. Blocks are final at once, and a write lands after the head."""

    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise ConfigError(
                f"{path.parent} holds no local network: start one with grail localnet"
            )
        self._path = path
        self._lock = threading.Lock()
        self._db = sqlite3.connect(
            path, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        if self.query("PRAGMA user_version") != [(_FORMAT,)]:
            raise ConfigError(f"{path} is from another release of grail: upgrade, or use a new one")
        [(self._secret, self.owner)] = self.query("SELECT secret, owner FROM chain")

    @classmethod
    def create(cls, path: Path, secret: bytes, owner: str) -> "Ledger":
        """Create a chain whose hashes and beacon follow from `secret`, so that a run can repeat."""
        db = sqlite3.connect(path)
        db.executescript(_SCHEMA)
        with db:
            db.execute("INSERT INTO chain VALUES (?, ?, 0)", (secret, owner))
        db.close()
        return cls(path)

    def close(self) -> None:
        """Close the database."""
        self._db.close()

    def query(self, sql: str, values: Sequence[object] = ()) -> list[Any]:
        """Run one statement and return its rows. A failure is an outage."""
        try:
            with self._lock:
                return self._db.execute(sql, values).fetchall()
        except sqlite3.DatabaseError as error:
            raise OutageError(f"the local chain in {self._path} failed: {error}") from error

    def head(self) -> int:
        """Return the newest block."""
        return int(self.query("SELECT head FROM chain")[0][0])

    def block(self, number: int) -> Block:
        """Return the hash and the time that a block has, or will have."""
        block_hash = self.derive("block", number % 2**64)
        return Block(number, block_hash, _GENESIS_TIME + number * _BLOCK_SECONDS)

    def derive(self, purpose: str, number: int) -> bytes:
        """Derive 32 bytes from the chain's secret."""
        return tagged_hash("localnet", self._secret, purpose, number)

    def advance(self, block: int) -> None:
        """Move the head forward to a block."""
        self.query("UPDATE chain SET head = max(head, ?)", (block,))

    def register(self, uid: int, hotkey: str, *, stake: int = 0, permit: bool = False) -> None:
        """Give a UID to a hotkey from the next block on, replacing whoever held it."""
        self.query(
            "INSERT OR REPLACE INTO neurons SELECT ?, head + 1, ?, ?, ? FROM chain",
            (uid, hotkey, stake, permit),
        )

    def waiters(self) -> dict[str, int]:
        """Return the hotkeys that can do nothing until a later block, with that block."""
        return dict(self.query("SELECT hotkey, block FROM waiters, chain WHERE block > head"))

    def forget_waiters(self, hotkey: str | None = None) -> None:
        """Forget what one hotkey waits for, or by default what all do."""
        self.query("DELETE FROM waiters WHERE hotkey = coalesce(?, hotkey)", (hotkey,))


class LocalChain:
    """`Chain` on a ledger, as one hotkey sees it."""

    block_seconds = 12.0

    def __init__(self, ledger: Ledger, hotkey: str) -> None:
        self._ledger = ledger
        self._hotkey = hotkey

    def identity(self) -> str:
        return f"{self._ledger.block(0).hash.hex()}/local"

    def head(self) -> int:
        return self._ledger.head()

    def finalized(self) -> int:
        return self.head()

    def wait_for(self, number: int) -> Block:
        if self.head() < number:
            # This is how the driver learns that we are done, with no help from the roles.
            self._ledger.query(
                "INSERT OR REPLACE INTO waiters VALUES (?, ?)", (self._hotkey, number)
            )
            while self.head() < number:
                time.sleep(_POLL_SECONDS)
        return self._ledger.block(number)

    def metagraph(self, block: int) -> Metagraph:
        rows = self._as_of(
            block,
            "SELECT uid, hotkey, stake, permit, max(block) FROM neurons "
            "WHERE block <= ? GROUP BY uid",
        )
        neurons = {
            key: Neuron(uid, key, stake, bool(permit)) for uid, key, stake, permit, _ in rows
        }
        return Metagraph(neurons, self._ledger.owner)

    def commitments(self, block: int) -> dict[str, bytes]:
        rows = self._as_of(
            block,
            "SELECT hotkey, data, max(block) FROM commitments WHERE block <= ? GROUP BY hotkey",
        )
        registered = self.metagraph(block).neurons
        return {hotkey: data for hotkey, data, _ in rows if hotkey in registered}

    def commitment(self, hotkey: str, block: int) -> bytes | None:
        rows = self._as_of(block, _NEWEST_RECORD, hotkey)
        return bytes(rows[0][0]) if rows else None

    def own_commitment(self) -> bytes | None:
        rows = self._ledger.query(_NEWEST_RECORD, (math.inf, self._hotkey))
        return bytes(rows[0][0]) if rows else None

    def commit(self, data: bytes) -> int:
        self._own_neuron()
        [(block,)] = self._ledger.query(
            "INSERT OR REPLACE INTO commitments SELECT ?, head + 1, ? FROM chain RETURNING block",
            (self._hotkey, data),
        )
        return int(block)

    def set_weights(self, weights: Mapping[int, float], version_key: int) -> int:
        if not self._own_neuron().validator_permit and self._hotkey != self._ledger.owner:
            raise ConfigError(f"hotkey {self._hotkey} has no validator permit: add stake to it")
        require_valid_weights(weights)
        largest = max(weights.values())
        # As the SDK does: the largest becomes 65535, and what rounds to 0 is dropped.
        rounded = {uid: round(weight / largest * _U16_MAX) for uid, weight in weights.items()}
        [(block,)] = self._ledger.query(
            "INSERT OR REPLACE INTO weights SELECT ?, head + 1, ?, ? FROM chain RETURNING block",
            (self._hotkey, version_key, json.dumps({u: w for u, w in rounded.items() if w})),
        )
        return int(block)

    def weights(self, validator: str) -> dict[int, float]:
        rows = self._ledger.query("SELECT u16 FROM weights WHERE hotkey = ?", (validator,))
        stored: dict[str, int] = json.loads(rows[0][0]) if rows else {}
        return {int(uid): weight / sum(stored.values()) for uid, weight in stored.items()}

    def _as_of(self, block: int, sql: str, *values: object) -> list[Any]:
        if block > self.head():
            raise OutageError(f"block {block} does not exist yet")
        return self._ledger.query(sql, (block, *values))

    def _own_neuron(self) -> Neuron:
        neuron = self.metagraph(self.head()).neurons.get(self._hotkey)
        if neuron is None:
            raise ConfigError(f"hotkey {self._hotkey} is not registered: register it")
        return neuron


class LocalBeacon:
    """`Beacon` on a ledger, whose rounds appear as its blocks do."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def randomness(self, round_number: int) -> bytes:
        now = self._ledger.block(self._ledger.head()).timestamp
        if not 1 <= round_number <= beacon_round(now):
            raise OutageError(f"beacon round {round_number} does not exist yet")
        return self._ledger.derive("beacon", round_number)
