"""The trainer's copy of a submission: the miner's own files, under `copies/WINDOW/HOTKEY/`."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from grail.network.store import Bucket, Store
from grail.protocol.errors import MalformedError, OutageError
from grail.submissions.delivery import Delivery, Numbers
from grail.submissions.manifest import (
    COPIES,
    MANIFEST_FILE,
    copies_prefix,
    copy_prefix,
    part_name,
)
from grail.submissions.reader import Source, Submission
from grail.window import WindowContext

__all__ = ["COPIES", "Copy", "copied_hotkeys", "open_copy"]

# A copy has zeros where the miner's part has groups beyond a gap. We store this many of them, and
# as many again as there are bytes of groups.
_FREE_PADDING = 16 << 20


class Copy(Delivery):
    """A delivery that writes what it has checked to our bucket. A group counts once it is there."""

    def __init__(self, submission: Submission, store: Store) -> None:
        super().__init__(submission)
        self._store = store
        self._prefix = copy_prefix(submission.assignment.hotkey, submission.context.window)
        self._has_manifest = False
        self._sizes: dict[str, int] = {}  # of the parts that we have stored

    def read(self, keep_going: Callable[[], object] = lambda: None) -> None:
        if not self._has_manifest:
            keep_going()
            try:
                manifest = self.submission.manifest_file()
            except MalformedError as error:
                raise OutageError(f"the manifest has been replaced: {error}") from None
            self._store.write(self._prefix + MANIFEST_FILE, manifest)
            self._has_manifest = True
        super().read(keep_going)

    def _read_part(self, numbers: Numbers, keep_going: Callable[[], object]) -> None:
        """An object cannot be added to, so a part that was copied short is read whole again."""
        places, copied = self.submission.places, list[int]()
        had = set(numbers[self._checked[numbers]].tolist())
        name = part_name(int(places["part"][numbers[0]]))
        room = _FREE_PADDING + 2 * int(places["length"][self._checked].sum())
        room -= sum(self._sizes.values()) - self._sizes.get(name, 0)
        try:
            with tempfile.NamedTemporaryFile(prefix="grail-copy-") as file:
                for span in self._spans(numbers[numbers < self._horizon]):
                    keep_going()
                    for number, data in self._read_span(span).items():
                        offset = int(places["offset"][number])
                        if offset > room:
                            self._end_at(number, MalformedError(f"{name} is mostly padding"))
                            continue
                        file.seek(offset)
                        file.write(data)
                        room += 0 if number in had else 2 * len(data)
                        copied.append(number)
                if had < set(copied):
                    file.flush()
                    self._store.upload(self._prefix + name, Path(file.name))
                    self._sizes[name] = Path(file.name).stat().st_size
                    self._checked[copied] = True
        except OSError as error:
            raise OutageError(f"cannot stage a part for the copy: {error.strerror}") from None


def open_copy(bucket: Bucket, hotkey: str, context: WindowContext) -> Submission:
    """Open a submission in the trainer's bucket alone, without its seal on chain."""
    return Submission([Source(bucket, copy_prefix(hotkey, context.window))], hotkey, None, context)


def copied_hotkeys(bucket: Bucket, window: int) -> list[str]:
    """Return the miners whose submissions of a window the trainer's bucket has."""
    prefix = copies_prefix(window)
    paths = (key.removeprefix(prefix).partition("/") for key in bucket.keys(prefix))
    return [hotkey for hotkey, _, name in paths if name == MANIFEST_FILE]
