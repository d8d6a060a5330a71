"""What a trainer that starts can go on from, when any of what it published may be lost."""

import json
import logging
import shutil
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

from grail.checkpoint.feed import Checkpoint, CheckpointFeed
from grail.checkpoint.manifest import LOSSES, Lineage, Link, Published
from grail.checkpoint.publish import ANCHOR_INTERVAL, Parent
from grail.protocol.errors import ConfigError
from grail.rl.state import Progress
from grail.runtime.checksums import checksums
from grail.runtime.files import staged
from grail.trainer.publisher import own_copy, own_manifest

log = logging.getLogger(__name__)


class Recovery:
    """What our hotkey has announced, as far as the bucket, the cache and `outgoing` still have it.

    `lineage` is None if it has announced nothing, and `run_id` if any run will do. The bucket
    retains `keep` checkpoints.
    """

    def __init__(
        self,
        feed: CheckpointFeed,
        lineage: Lineage | None,
        outgoing: Path,
        run_id: str | None,
        keep: int,
    ) -> None:
        self._feed, self._lineage, self._outgoing = feed, lineage, outgoing
        self.announced = lineage.newest if lineage else None
        newest = next(self._surviving(), None)
        if newest:
            feed.require_preset(newest.manifest)
        self.policy = newest.manifest.policy if newest else None  # the newest that survives
        self.is_same_run = bool(lineage) and (
            not self.policy or run_id in (None, self.policy.run_id)
        )
        self.best = self._best(lineage, keep) if lineage and self.is_same_run else None

    @property
    def parent(self) -> Parent | Link | None:
        """The next checkpoint's parent, which is only a link unless we have its files."""
        if (best := self.best) and best.link == self.announced:
            return Parent(best.link, best.manifest, best.folder, best.signed_manifest)
        return self.announced

    def is_whole(self) -> bool:
        """Return whether the files of `best` have stayed its manifest's."""
        return self.best is None or self._feed.prove(self.best)

    def continues(self, saved: Progress) -> bool:
        """Return whether a save is of this lineage, with no rollback (a step back) since."""
        expected: Link | None = self.announced
        step = float("inf")
        for published in self._surviving():
            if expected and expected != published.link and expected.digest == saved.announced:
                return True
            if published.manifest.policy.run_id != saved.run_id or published.manifest.step > step:
                return False
            if published.link.digest == saved.announced:
                return True
            expected, step = published.manifest.parent, published.manifest.step
        return expected is not None  # the rest is lost, and nothing speaks against the save

    def _surviving(self) -> Iterator[Published]:
        if self._lineage is None:
            return iter(())
        if (own := own_manifest(self._outgoing, self._lineage)) is None:
            return self._lineage.surviving()
        parent = own.manifest.parent
        return chain([own], self._lineage.back_to(parent).surviving() if parent else [])

    def _best(self, lineage: Lineage, keep: int) -> Checkpoint | None:
        """Return the run's newest checkpoint that can be had, and that no rollback has undone."""
        lowest = float("inf")
        for place, published in enumerate(self._surviving()):
            manifest = published.manifest
            if not self.policy or manifest.policy.run_id != self.policy.run_id:
                break
            is_retained = place < keep + ANCHOR_INTERVAL or manifest.parent is None
            if (
                manifest.step <= lowest
                and is_retained
                and (found := self._fetch(lineage, published))
            ):
                return found
            lowest = min(lowest, manifest.step)
        return None

    def _fetch(self, lineage: Lineage, published: Published) -> Checkpoint | None:
        link, manifest = published.link, published.manifest
        try:
            return self._feed.fetch(lineage.back_to(link), published)
        except (*LOSSES, ConfigError) as error:
            log.warning("the checkpoint of step %d cannot be fetched: %s", manifest.step, error)
        if folder := own_copy(self._outgoing, manifest):
            log.warning("using our own copy of step %d, in %s", manifest.step, folder)
            return self._feed.held_in(folder, lineage, published)
        return None


def kept_copy(kept: Path, fetch: Callable[[], Path]) -> Path:
    """Return `kept`, a lasting copy of the folder that `fetch` gives, made again if damaged."""

    def listed(folder: Path) -> bytes:
        return json.dumps(checksums(folder)).encode()

    record = kept.with_suffix(".checksums")
    if kept.exists():
        if not record.exists() or record.read_bytes() == listed(kept):
            return kept
        log.warning("the model in %s is damaged: it is fetched again", kept)
    source = fetch()  # first, since it may be gone
    shutil.rmtree(kept, ignore_errors=True)
    with staged(kept) as copy:
        shutil.copytree(source, copy)
        record.write_bytes(listed(copy))
    return kept
