"""Fetches the next window's checkpoint while this one is mined."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event

from grail.checkpoint.feed import CheckpointFeed
from grail.network.subnet import Subnet
from grail.protocol.errors import GrailError
from grail.runtime.threads import in_background

_POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


class Stager:
    def __init__(self, subnet: Subnet, feed: CheckpointFeed) -> None:
        self._subnet, self._feed = subnet, feed
        self._job = in_background(lambda: None)

    @contextmanager
    def watching(self, window: int) -> Iterator[None]:
        """Start the fetch as soon as the chain has fixed the checkpoint of `window`."""
        stop = Event()

        def stage() -> None:
            fixed_at = window + self._subnet.constants.checkpoint_offset
            while not stop.wait(_POLL_SECONDS):
                try:
                    if self._subnet.chain.finalized() >= fixed_at:
                        self._feed.for_window(window)
                        return
                except GrailError as error:
                    log.info("the checkpoint of window %d is not staged yet: %s", window, error)
                    stop.wait(self._subnet.chain.block_seconds)

        self._job = in_background(stage)
        try:
            yield
        finally:
            stop.set()

    def wait(self) -> None:
        """The feed is ours alone afterwards."""
        self._job.result()
