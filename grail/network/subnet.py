"""The protocol's questions to the outside world, which all roles must ask the same way."""

import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from grail.network.chain import Beacon, Chain, Neuron
from grail.network.store import Store
from grail.network.wallet import Hotkey
from grail.protocol import seeds
from grail.protocol.commitment import Commitment, Seal, SealKind
from grail.protocol.constants import Constants
from grail.protocol.errors import ConfigError, MalformedError, OutageError, UnknownRevisionError

_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Subnet:
    """One node's chain, store and beacon. Methods that read a block wait until it is final."""

    chain: Chain
    store: Store
    beacon: Beacon
    hotkey: Hotkey
    constants: Constants
    only_miner: str | None = None  # in test mode, no other seal is looked at

    def require_registration(self) -> Neuron:
        """Return our neuron, or raise `ConfigError` if the hotkey is not registered."""
        neuron = self.chain.metagraph(self.chain.head()).neurons.get(self.hotkey.address)
        if neuron is None:
            raise ConfigError(
                f"hotkey {self.hotkey.address} is not registered on this subnet: "
                "register it with btcli, or try --dry-run"
            )
        return neuron

    def current_window(self) -> int:
        """Return the window that the newest block is in."""
        return self.constants.window_at(self.chain.head())

    def retry_until(self, action: Callable[[], _Result], until: int) -> _Result:
        """Try again each block through an outage, which is raised once block `until` is reached.

        While the chain itself is down, nobody knows that it is too late, so the attempts go on.
        """
        while True:
            try:
                return action()
            except OutageError as error:
                if not self._await_retry(error, until):
                    raise

    def _await_retry(self, error: OutageError, until: int) -> bool:
        with self.retry_on_outage():
            if self.chain.head() >= until:
                return False
            log.warning("%s; trying again until block %d", error, until)
            # The head's successor would be final only several blocks from now.
            self.chain.wait_for(self.chain.finalized() + 1)
        return True

    @contextmanager
    def retry_on_outage(self) -> Iterator[None]:
        """Log an outage and sleep for a block, so that the enclosing loop tries again.

        It sleeps since the chain itself may be down, and then no block can be waited for.
        """
        try:
            yield
        except OutageError as error:
            log.error("%s; trying again in %g s", error, self.chain.block_seconds)
            time.sleep(self.chain.block_seconds)

    def window_randomness(self, window: int) -> bytes:
        """Wait for the randomness that fixes a window's problems and seeds."""
        block = self.chain.wait_for(window + self.constants.randomness_offset)
        return seeds.window_randomness(block.hash, self.pulse(block.timestamp))

    def challenge_randomness(self, window: int) -> bytes:
        """Wait for the randomness that picks the sample of a window's audit."""
        self.chain.wait_for(window + self.constants.audit_offset)
        block = self.chain.wait_for(window + self.constants.challenge_offset)
        due = block.timestamp + self.constants.challenge_delay_seconds
        return seeds.challenge_randomness(block.hash, self.pulse(due))

    def pulse(self, timestamp: int) -> bytes:
        """Return the beacon's round at a Unix time, or zeros on a subnet that has no beacon."""
        if not self.constants.uses_beacon:
            return bytes(32)
        return self.beacon.randomness(seeds.beacon_round(timestamp))

    def commitments(self, block: int) -> dict[str, Commitment]:
        """Return the records of registered hotkeys. A malformed one hurts only its writer."""
        self.chain.wait_for(block)
        stored = self.chain.commitments(block).items()
        return {hotkey: record for hotkey, data in stored if (record := _decode(hotkey, data))}

    def commitment(self, hotkey: str, block: int) -> Commitment | None:
        """Return what `commitments` holds for one hotkey, without reading the others' records."""
        self.chain.wait_for(block)
        is_registered = hotkey in self.chain.metagraph(block).neurons
        data = self.chain.commitment(hotkey, block) if is_registered else None
        return _decode(hotkey, data) if data else None

    def sealed_miners(self, window: int) -> dict[str, Commitment]:
        """Return the record of each miner that had sealed this window by its deadline."""
        return {
            hotkey: record
            for hotkey, record in self.commitments(window + self.constants.seal_offset).items()
            if record.seal
            and self.only_miner in (None, hotkey)
            and (record.seal.kind, record.seal.window) == (SealKind.SUBMISSION, window)
        }

    def own_commitment(self) -> Commitment | None:
        """Return the record that we wrote last, finalized or not."""
        data = self.chain.own_commitment()
        return _decode(self.hotkey.address, data) if data else None

    def own_seal(self, kind: SealKind) -> Seal | None:
        """Return the seal in our last record, if it is of this kind."""
        record = self.own_commitment()
        return record.seal if record and record.seal and record.seal.kind == kind else None

    def renew_read_keys(self) -> None:
        """Put our bucket's read keys in our record, if it has former ones, and keep its seal."""
        own, keys = self.own_commitment(), self.store.credentials
        if own and own.credentials.account == keys.account and own.credentials != keys:
            log.info("our read keys have changed: putting the new ones on chain")
            self.commit(own.seal)

    def prune(self, prefix: str, before: int) -> None:
        """Delete our objects under `prefix` whose keys go on with an earlier window's number."""
        for key in self.store.keys(prefix):
            window = re.match(r"[0-9]{10}\b", key.removeprefix(prefix))
            if window and int(window[0]) < before:
                self.store.delete(key)

    def commit(self, seal: Seal | None) -> int:
        """Put our read keys and a seal on chain, and return the block that they land in."""
        return self.chain.commit(Commitment(self.store.credentials, seal).encode())


def _decode(hotkey: str, data: bytes) -> Commitment | None:
    try:
        return Commitment.decode(data)
    except (MalformedError, UnknownRevisionError) as error:
        log.debug("ignoring the commitment of %s: %s", hotkey, error)
        return None
