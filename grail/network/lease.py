"""One miner or trainer per hotkey, on whatever hosts: they would overwrite each other's record.

The holder keeps a lease fresh in its bucket. The chain says where the last holder's bucket is, and
its blocks are the clock.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from grail.network.store import Bucket
from grail.network.subnet import Subnet
from grail.protocol.errors import ConfigError, MalformedError, MissingObjectError, OutageError
from grail.protocol.schema import Count, Digest, Record, parse_json

RENEWAL_BLOCKS = 3
LIFE_BLOCKS = 10
_MAX_BYTES = 1024

log = logging.getLogger(__name__)


class _Claim(Record):
    """The lease as it is stored: who held the hotkey at which block."""

    format: Literal[1] = 1
    holder: Digest
    role: Literal["miner", "trainer"]
    block: Count


@dataclass(frozen=True)
class Lease:
    """One node's exclusive use of its hotkey, which lapses unless it is renewed."""

    subnet: Subnet
    role: Literal["miner", "trainer"]
    holder: str  # stays the same across one node's restarts, so that they never wait

    def acquire(self) -> None:
        """Take the lease, waiting for a dead holder's to lapse. Raise if its holder renews it."""
        chain = self.subnet.chain
        if first := self._other_holder():
            log.warning(
                "another %s used this hotkey at block %d: waiting to see that it has stopped",
                first.role,
                first.block,
            )
            while (other := self._other_holder()) and other == first:
                chain.wait_for(chain.finalized() + 1)
        self.renew()

    def renew(self) -> None:
        """Refresh our claim. Raises `ConfigError` if another node holds the lease."""
        if other := self._other_holder():
            raise ConfigError(
                f"another {other.role} is running with hotkey {self.subnet.hotkey.address}: "
                "stop it, or give each node a hotkey of its own"
            )
        claim = _Claim(holder=self.holder, role=self.role, block=self.subnet.chain.head())
        self.subnet.store.write(self._key, claim.model_dump_json().encode())

    def release(self) -> None:
        """Give up the lease, if it is still ours."""
        with suppress(OutageError):  # it expires by itself
            claim = self._read(self.subnet.store)
            if claim and claim.holder == self.holder:
                self.subnet.store.delete(self._key)

    @property
    def _key(self) -> str:
        return f"leases/{self.subnet.hotkey.address}.json"

    def _other_holder(self) -> _Claim | None:
        store, record = self.subnet.store, self.subnet.own_commitment()
        claims = [self._read(store)]
        if record and record.credentials.account != store.credentials.account:
            with suppress(OutageError):  # a bucket that was given up
                claims.append(self._read(store.open(record.credentials)))
        head = self.subnet.chain.head()
        others = (claim for claim in claims if claim and claim.holder != self.holder)
        # One from the far future is of another chain, which this bucket served before.
        return next((claim for claim in others if abs(head - claim.block) < LIFE_BLOCKS), None)

    def _read(self, bucket: Bucket) -> _Claim | None:
        try:
            return parse_json(_Claim, bucket.read(self._key, _MAX_BYTES), "a lease", _MAX_BYTES)
        except (MissingObjectError, MalformedError):
            return None
