"""`Chain` on Bittensor. A write's outcome is always known: it has landed, or it never will."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import bittensor as bt

from grail.network.chain import (
    Block,
    Metagraph,
    Neuron,
    RateLimitedError,
    require_valid_weights,
)
from grail.network.live.backoff import ThrottledError
from grail.network.live.client import Client
from grail.network.live.rpc import Connection, NoAnswerError, Operation, urgently
from grail.network.wallet import Hotkey
from grail.protocol.errors import ConfigError, OutageError, ProtocolViolationError

_POLL_SECONDS = 0.05  # of the subscribed heads, which is no request
_PATIENCE_TIMEOUTS = 10  # how long `wait_for` bears a node that is silent or stuck
_CACHED_BLOCKS = 16
_SUBTENSOR = bt.storage.SubtensorModule
_COMMITMENTS: Any = bt.storage.Commitments.CommitmentOf

# Only `RawN` fields always reach us as hex. The SDK checks neither limit.
_FIELD_BYTES = 128
_FIELDS = 3


# The chain refuses an extrinsic this many blocks after its signing.
MORTALITY_BLOCKS = 16
# A write waits for a block, as well as for the node.
_WRITE_TIMEOUTS = 2
# After these the extrinsic may still be in some node's pool. No name: the connection failed.
_UNCLEAR = (None, "Retracted", "FinalityTimeout", "Dropped")


_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


class RefusedError(OutageError):
    """The chain refused a write, which therefore has not landed."""

    def __init__(self, what: str, cause: bt.ChainError) -> None:
        super().__init__(f"the chain refuses to {what}: {cause.name}, {cause.message[:200]}")
        self.name, self.code = cause.name, cause.code


@dataclass(frozen=True)
class SubnetLimits:
    """The settings of a subnet that decide whether grail can run on it."""

    tempo: int  # blocks in an epoch
    commitment_bytes: int  # that a hotkey may write in an epoch
    min_weights: int
    max_weight: int  # of 65,535
    max_uids: int


class LiveChain:
    """One subnet on a live node. Threads may share it, and each request calls `on_use`."""

    def __init__(
        self, connection: Connection, netuid: int, hotkey: Hotkey, on_use: Callable[[], None]
    ) -> None:
        self._connection, self._netuid, self._hotkey = connection, netuid, hotkey
        self._on_use = on_use
        self._heights = (0, 0)
        self._heights_lock, self._write_lock = threading.Lock(), threading.Lock()
        self._final_block = lru_cache(_CACHED_BLOCKS)(self._block)
        self._final_metagraph = lru_cache(_CACHED_BLOCKS)(self._metagraph)
        self._final_commitments = lru_cache(_CACHED_BLOCKS)(self._commitments)
        self._final_commitment = lru_cache(_CACHED_BLOCKS)(self._commitment)

    @property
    def block_seconds(self) -> float:
        return self._connection.block_seconds

    def identity(self) -> str:
        genesis = self._read("read the genesis hash", lambda client: client.transport.block_hash(0))
        return f"{str(genesis).removeprefix('0x')}/{self._netuid}"

    def head(self) -> int:
        return self._recent_heights()[0]

    def finalized(self) -> int:
        return self._recent_heights()[1]

    def wait_for(self, number: int) -> Block:
        patience = _PATIENCE_TIMEOUTS * self._connection.timeout
        answered = moved = time.monotonic()
        height = self._heights[1]
        while True:
            self._on_use()
            try:
                if self._is_final(number) or self.finalized() >= number:
                    return self._final_block(number)
            except (NoAnswerError, ThrottledError) as error:
                if time.monotonic() - answered > patience:
                    raise
                log.warning("%s; still waiting for block %d", error, number)
                time.sleep(self.block_seconds)
                continue
            answered = time.monotonic()
            if self._heights[1] > height:
                height, moved = self._heights[1], answered
            elif answered - moved > patience:  # a node can answer, and have lost its peers
                log.warning("the node is stuck at finalized block %d: dialling again", height)
                self._connection.close()
                moved = answered
            time.sleep(_POLL_SECONDS)

    def timestamp(self) -> float:
        """Return the Unix time of the newest block."""
        return float(self._query(bt.storage.Timestamp.Now)) / 1000

    def limits(self) -> SubnetLimits:
        """Return the subnet's present settings."""
        return SubnetLimits(
            tempo=self._setting(_SUBTENSOR.Tempo),
            commitment_bytes=self._query(bt.storage.Commitments.MaxSpace),
            min_weights=self._setting(_SUBTENSOR.MinAllowedWeights),
            max_weight=self._setting(_SUBTENSOR.MaxWeightsLimit),
            max_uids=self._setting(_SUBTENSOR.MaxAllowedUids),
        )

    def metagraph(self, block: int) -> Metagraph:
        return self._final_metagraph(block) if self._is_final(block) else self._metagraph(block)

    def commitments(self, block: int) -> dict[str, bytes]:
        read = self._final_commitments if self._is_final(block) else self._commitments
        return dict(read(block))

    def commitment(self, hotkey: str, block: int) -> bytes | None:
        read = self._final_commitment if self._is_final(block) else self._commitment
        return read(hotkey, block)

    def own_commitment(self) -> bytes | None:
        return from_record(self._query(_COMMITMENTS, self._netuid, self._hotkey.address))

    def commit(self, data: bytes) -> int:
        call = bt.calls.Commitments.set_commitment(netuid=self._netuid, info=to_info(data))

        async def compose(_: bt.Client) -> Any:
            return call

        def landed() -> int | None:
            record = self._query(_COMMITMENTS, self._netuid, self._hotkey.address)
            return int(record["block"]) if from_record(record) == data else None

        with self._write_lock, urgently():  # a seal has a deadline
            self._own_uid()
            try:
                # Writes come out of a budget of bytes per epoch, so none is spent on a repeat.
                return landed() or self._submit("commit", compose, landed)
            except RefusedError as error:
                if error.name != "SpaceLimitExceeded":
                    raise
        epoch = self._setting(_SUBTENSOR.LastEpochBlock) + self._setting(_SUBTENSOR.Tempo)
        raise RateLimitedError("a commitment", epoch + 1)

    def set_weights(self, weights: Mapping[int, float], version_key: int) -> int:
        require_valid_weights(weights)
        intent = bt.SetWeights(
            netuid=self._netuid,
            uids=sorted(weights),
            weights=[weights[uid] for uid in sorted(weights)],
            version_key=version_key,
        )

        async def compose(client: bt.Client) -> Any:
            return (await client.plan(intent, self._hotkey.keypair)).call

        with self._write_lock:
            uid = self._require_weights_allowed(version_key)
            last = self._setting(_SUBTENSOR.LastUpdate)[uid]
            allowed = last + self._setting(_SUBTENSOR.WeightsSetRateLimit)
            if last and self._read("read the head", bt.Client.block) < allowed:
                raise RateLimitedError("weights", allowed)
            delay = self._reveal_blocks()

            def landed() -> int | None:
                block: int = self._setting(_SUBTENSOR.LastUpdate)[uid]
                return block if block > last else None

            return self._submit("set weights", compose, landed) + delay

    def weights(self, validator: str) -> dict[int, float]:
        uid = self._query(_SUBTENSOR.Uids, self._netuid, validator)
        stored = [] if uid is None else self._query(_SUBTENSOR.Weights, self._netuid, uid)
        total = sum(weight for _, weight in stored)
        return {target: weight / total for target, weight in stored if weight}

    def beacon_signature(self, round_number: int) -> str | None:
        """Return the chain's copy of a drand round, in hex and unverified."""
        pulse = self._query(bt.storage.Drand.Pulses, round_number)
        return str(pulse["signature"]).removeprefix("0x") if pulse else None

    def close(self) -> None:
        """Hang up on the node."""
        self._connection.close()

    def _is_final(self, block: int) -> bool:
        return block <= self._heights[1]

    def _recent_heights(self) -> tuple[int, int]:
        self._on_use()
        return self._advance(*self._connection.heights())

    def _advance(self, head: int, finalized: int = 0) -> tuple[int, int]:
        """Never go back: another endpoint may be a little behind the last one."""
        with self._heights_lock:
            finalized = max(finalized, self._heights[1])
            self._heights = max(head, finalized, self._heights[0]), finalized
            return self._heights

    def _block(self, number: int) -> Block:
        return Block(number, *self._read(f"read block {number}", lambda c: c.stamp(number)))

    def _metagraph(self, block: int) -> Metagraph:
        # With commitments, the SDK would fail on any hotkey's record that it cannot decode.
        graph = self._read(
            f"read the metagraph of block {block}",
            lambda client: client.subnets.metagraph(self._netuid, block, commitments=False),
        )
        if graph is None:
            raise ConfigError(f"this chain has no subnet {self._netuid}: check NETUID, BT_NETWORK")
        neurons = (Neuron(n.uid, n.hotkey, n.total_stake.rao, n.validator_permit) for n in graph)
        return Metagraph({neuron.hotkey: neuron for neuron in neurons}, graph.owner_hotkey)

    def _commitments(self, block: int) -> dict[str, bytes]:
        # By key: a scan takes pages of 100, and meets every hotkey that was ever registered.
        hotkeys = list(self.metagraph(block).neurons)
        keys = [[self._netuid, hotkey] for hotkey in hotkeys]
        records = self._read(
            f"read the commitments of block {block}",
            lambda client: client.query_batch(_COMMITMENTS, keys, block=block),
        )
        found = zip(hotkeys, map(from_record, records), strict=True)
        return {hotkey: data for hotkey, data in found if data}

    def _commitment(self, hotkey: str, block: int) -> bytes | None:
        keys = [self._netuid, hotkey]
        return from_record(
            self._read("read a commitment", lambda c: c.query(_COMMITMENTS, keys, block=block))
        )

    def _own_uid(self) -> int:
        uid = self._query(_SUBTENSOR.Uids, self._netuid, self._hotkey.address)
        if uid is None:
            raise ConfigError(f"hotkey {self._hotkey.address} is not registered: register it")
        return int(uid)

    def _require_weights_allowed(self, version_key: int) -> int:
        """Return our UID, or refuse weights that commit-reveal would take and silently drop."""
        address = self._hotkey.address
        uid = self._own_uid()
        has_permit = any(self._setting(_SUBTENSOR.ValidatorPermit)[uid : uid + 1])
        if not has_permit and self.metagraph(self.head()).owner_hotkey != address:
            raise ConfigError(f"hotkey {address} has no validator permit: add stake to it")
        if version_key < (least := self._setting(_SUBTENSOR.WeightsVersionKey)):
            raise ConfigError(
                f"the subnet takes weights of version {least} or later, and the policy's revision "
                f"is {version_key}: its owner must lower weights_version, or name a later revision"
            )
        return uid

    def _reveal_blocks(self) -> int:
        if not self._setting(_SUBTENSOR.CommitRevealWeightsEnabled):
            return 0
        epochs = self._setting(_SUBTENSOR.RevealPeriodEpochs) + 1
        return int(epochs * (self._setting(_SUBTENSOR.Tempo) + 1))

    def _submit(self, what: str, compose: Operation[Any], landed: Callable[[], int | None]) -> int:
        """Send a call until it lands or expires, and return the block that holds it.

        `landed` reads that block from the chain's state. The call is signed once, so however often
        it is sent, its nonce lets it land only once.
        """

        async def prepare(client: Client) -> Any:
            call = await compose(client)
            # This asks the node for the nonce, and so never trusts the SDK's cached one.
            return await client.prepare_call(
                call, address=self._hotkey.address, period=MORTALITY_BLOCKS
            )

        unsigned = self._connection.read(what, prepare)
        expiry = unsigned.era["current"] + MORTALITY_BLOCKS
        signature, is_first = self._hotkey.sign(unsigned.payload), True

        async def send(client: bt.Client) -> bt.ExtrinsicResult:
            return await client.submit_signature(unsigned, signature, wait_for_finalization=False)

        while True:
            try:
                result = self._connection.call(
                    what, send, _WRITE_TIMEOUTS * self._connection.timeout
                )
            except OutageError as error:
                log.warning("%s; checking whether it landed", error)
            else:
                if result.success and result.extrinsic_id:
                    included = int(result.extrinsic_id.partition("-")[0])
                    self._advance(included)  # its header may still be on its way
                    return included
                # A repeat is refused precisely when the first one got through.
                cause = result.error
                if cause and (result.block_hash or (is_first and cause.name not in _UNCLEAR)):
                    raise RefusedError(what, cause)
                log.debug("the attempt to %s is in doubt: %s", what, result.message[:200])
            is_first = False

            try:
                has_expired = self.finalized() >= expiry
                if block := landed():
                    return block
            except OutageError as error:
                log.warning("%s; a write is in doubt until the chain answers", error)
            else:
                if has_expired:
                    raise OutageError(f"cannot {what}: no block took it by block {expiry}")
            time.sleep(self.block_seconds / 2)

    def _setting(self, item: Any) -> Any:
        return self._query(item, self._netuid)

    def _query(self, item: Any, *keys: object) -> Any:
        return self._read(f"read {item[1]}", lambda client: client.query(item, list(keys)))

    def _read(self, what: str, operation: Operation[_Result]) -> _Result:
        self._on_use()
        return self._connection.read(what, operation)


def to_info(data: bytes) -> dict[str, Any]:
    """Split a record into the fields of a commitment."""
    if not 0 < len(data) <= _FIELDS * _FIELD_BYTES:
        raise ProtocolViolationError(f"the chain has no record of {len(data)} bytes")
    chunks = (data[start : start + _FIELD_BYTES] for start in range(0, len(data), _FIELD_BYTES))
    return {"fields": [{f"Raw{len(chunk)}": chunk} for chunk in chunks]}


def from_record(record: Any) -> bytes | None:
    """Join a commitment's fields. None for no record, or other fields: anybody may write those."""
    try:
        fields = [next(iter(field.items())) for field in record["info"]["fields"]]
        if not all(kind.startswith("Raw") for kind, _ in fields):
            return None
        return b"".join(bytes.fromhex(value.removeprefix("0x")) for _, value in fields)
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
