"""What a node on the live network does beside its role: keep its lease, and prune its bucket."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from grail.network.lease import RENEWAL_BLOCKS, Lease
from grail.network.subnet import Subnet
from grail.protocol.errors import ConfigError, GrailError, OutageError
from grail.reports import prune_reports
from grail.runtime.threads import in_background
from grail.submissions.writer import prune_submissions

_RELEASE_SECONDS = 5
# The trainer prunes its checkpoints as it publishes them.
_PRUNERS = {"miner": prune_submissions, "validator": prune_reports}

log = logging.getLogger(__name__)


@contextmanager
def holding(lease: Lease, on_lost: Callable[[GrailError], None]) -> Iterator[None]:
    def renew() -> None:
        try:
            lease.renew()
        except ConfigError as error:
            on_lost(error)

    def release() -> None:
        renewer.join()  # a renewal under way would write the lease again
        lease.release()

    lease.acquire()
    try:
        with _every(RENEWAL_BLOCKS, lease.subnet, renew, "the lease is not renewed") as renewer:
            yield
    finally:
        with suppress(TimeoutError):
            in_background(release).result(_RELEASE_SECONDS)


@contextmanager
def pruning(subnet: Subnet, role: str) -> Iterator[None]:
    pruned = None

    def prune() -> None:
        nonlocal pruned
        if role in _PRUNERS and (window := subnet.current_window()) != pruned:
            _PRUNERS[role](subnet, window)
            pruned = window

    with _every(1, subnet, prune, "old objects are not pruned"):
        yield


@contextmanager
def _every(
    blocks: int, subnet: Subnet, chore: Callable[[], None], failed: str
) -> Iterator[threading.Thread]:
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(blocks * subnet.chain.block_seconds):
            try:
                chore()
            except OutageError as error:
                log.warning("%s this time: %s", failed, error)

    thread = threading.Thread(target=repeat, name="janitor", daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        stop.set()
