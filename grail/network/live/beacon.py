"""`Beacon` on drand quicknet. Relays and the chain only carry a round: the key vouches for it."""

import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import as_completed
from contextlib import suppress
from functools import lru_cache, partial
from hashlib import sha256

import httpx2
from py_arkworks_bls12381 import GT, G1Point, G2Point
from pydantic import BaseModel

from grail.network.live.client import host_of
from grail.protocol.errors import ConfigError, MalformedError, OutageError
from grail.protocol.schema import parse_json
from grail.protocol.seeds import BEACON_CHAIN, BEACON_KEY
from grail.runtime.threads import in_background

RELAYS = (
    "https://api.drand.sh",
    "https://api2.drand.sh",
    "https://api3.drand.sh",
    "https://drand.cloudflare.com",
)
_DOMAIN = b"BLS_SIG_BLS12381G1_XMD:SHA-256_SSWU_RO_NUL_"
_MAX_REPLY_BYTES = 4096
_CACHED_ROUNDS = 64

log = logging.getLogger(__name__)


class _Reply(BaseModel):
    """What we need of a relay's reply."""

    signature: str


def round_point(round_number: int) -> G1Point:
    """Return the point that drand signs for a round."""
    return G1Point.hash_to_curve(sha256(round_number.to_bytes(8, "big")).digest(), _DOMAIN)


class DrandBeacon:
    """Asks all relays at once and then the chain, and verifies the round's signature."""

    def __init__(
        self,
        relays: Sequence[str],
        chain_copy: Callable[[int], str | None],
        timeout: float,
        public_key: str = BEACON_KEY,
    ) -> None:
        self._relays, self._chain_copy, self._timeout = relays, chain_copy, timeout
        try:
            self._key = G2Point.from_compressed_bytes(bytes.fromhex(public_key))
        except ValueError:
            raise ConfigError("GRAIL_DRAND_PUBLIC_KEY is no BLS key: copy it again") from None
        self._http = httpx2.Client(timeout=timeout, headers={"Accept-Encoding": "identity"})
        self._cached = lru_cache(_CACHED_ROUNDS)(self._fetch)

    def randomness(self, round_number: int) -> bytes:
        if round_number < 1:  # relays read round 0 as "latest"
            raise OutageError(f"beacon round {round_number} does not exist")
        return self._cached(round_number)

    def _fetch(self, round_number: int) -> bytes:
        # All at once, so that a silent relay costs no time.
        requests = [
            in_background(partial(self._from_relay, relay, round_number)) for relay in self._relays
        ]
        with suppress(TimeoutError):
            for request in as_completed(requests, self._timeout):
                if randomness := request.result():
                    return randomness
        signature = self._chain_copy(round_number)
        if signature and (randomness := self._verified("the chain", round_number, signature)):
            log.warning("no relay gave drand round %d: using the chain's copy", round_number)
            return randomness
        raise OutageError(
            f"neither a relay nor the chain has a valid drand round {round_number}: "
            "check GRAIL_DRAND_RELAYS, and that this host can reach them"
        )

    def _from_relay(self, relay: str, round_number: int) -> bytes | None:
        url = f"{relay.rstrip('/')}/{BEACON_CHAIN}/public/{round_number}"
        deadline, body = time.monotonic() + self._timeout, b""
        try:
            with self._http.stream("GET", url) as response:
                for chunk in response.raise_for_status().iter_raw():
                    body += chunk
                    if len(body) > _MAX_REPLY_BYTES or time.monotonic() > deadline:
                        break
            reply = parse_json(_Reply, body, "its reply", _MAX_REPLY_BYTES)
        except (httpx2.HTTPError, MalformedError) as error:
            log.debug("drand relay %s failed: %s", host_of(relay), type(error).__name__)
            return None
        return self._verified(host_of(relay), round_number, reply.signature)

    def _verified(self, source: str, round_number: int, signature: str) -> bytes | None:
        with suppress(ValueError):  # not hex, or no point of the group
            point = G1Point.from_compressed_bytes(bytes.fromhex(signature))
            if GT.pairing(point, G2Point()) == GT.pairing(round_point(round_number), self._key):
                # Encoded anew, so that a relay cannot choose among spellings of one point.
                return sha256(point.to_compressed_bytes()).digest()
        log.warning("%s gave a forged drand round %d: ignoring it", source, round_number)
        return None
