"""Reading every sealed byte of a submission, to find how much of it has been delivered."""

import hashlib
import threading
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from grail.protocol.errors import MalformedError, OutageError
from grail.protocol.verdict import Breach
from grail.submissions.manifest import part_name
from grail.submissions.reader import BrokenSealError, Source, Submission, parsing

SPAN_BYTES = 2 << 20  # of one read, unless it is of one group
_SPAN_GROUPS = 256  # so that tiny groups cannot make one turn at the lock a long one
# Hashing frees the interpreter, so it can use other cores. Many threads would fight to get it back.
_hashing = threading.Semaphore(2)

Numbers = NDArray[np.intp]


class Delivery:
    """Reads a submission's credited groups, lowest first, and checks their hashes and their work.

    It holds the bytes of one read at a time. One thread reads, and any may look at the result.
    """

    def __init__(self, submission: Submission) -> None:
        self.submission = submission
        self._checked = np.zeros(submission.credited_groups, bool)
        self._malformed = submission.credited_groups  # the first that no later read can mend
        self._horizon = self._malformed  # the first that this attempt has failed on
        self._why: dict[int, str] = {}  # each group that an attempt has ended at

    @property
    def groups(self) -> int:
        """The length of the unbroken run from 0 that has been delivered."""
        return int(np.append(self._checked, False).argmin())

    @property
    def work(self) -> int:
        """The work of that run."""
        return sum(self.submission.work[: self.groups])

    @property
    def is_final(self) -> bool:
        """Whether no more reading can lengthen the run."""
        return self.groups >= self._malformed

    @property
    def shortfall(self) -> Breach | None:
        """Why the run is shorter than the sealed one, if it is."""
        if (groups := self.groups) == (sealed := self.submission.credited_groups):
            return None
        why = self._why.get(groups, "the rest was not read in time")
        return Breach(check="delivery", detail=f"{groups} of {sealed} groups: {why}"[:400])

    def read(self, keep_going: Callable[[], object] = lambda: None) -> None:
        """Read all that can lengthen the run, and raise `OutageError` if some of it is lacking.

        `keep_going` is called before each read, and may raise. A repeat asks only for the rest.
        """
        if self.is_final:
            return
        self._horizon, places = self._malformed, self.submission.places
        numbers = np.lexsort((places["offset"], places["part"]))
        parts = np.split(numbers, np.flatnonzero(np.diff(places["part"][numbers])) + 1)
        for part in sorted(parts, key=np.min):
            if len(self._wanted(part)):
                self._read_part(part, keep_going)
        if not self.is_final:
            raise OutageError(self._why.get(self.groups, "a part has changed since it was read"))

    def _wanted(self, numbers: Numbers) -> Numbers:
        """Return those of these groups that are unread, and come before any that has failed."""
        wanted: Numbers = numbers[~self._checked[numbers] & (numbers < self._horizon)]
        return wanted

    def _read_part(self, numbers: Numbers, keep_going: Callable[[], object]) -> None:
        """Read one part's groups, which are given in their order there."""
        for span in self._spans(self._wanted(numbers)):
            keep_going()
            self._checked[list(self._read_span(span))] = True

    def _spans(self, numbers: Numbers) -> list[list[int]]:
        """Cut one part's groups into reads, and order those by their lowest group."""
        spans: list[list[int]] = []
        start = 0
        places = self.submission.places[numbers][["offset", "length"]].tolist()
        for number, (offset, length) in zip(numbers.tolist(), places, strict=True):
            if not spans or offset + length - start > SPAN_BYTES or len(spans[-1]) == _SPAN_GROUPS:
                spans.append([])
                start = offset
            spans[-1].append(number)
        return sorted(spans, key=min)

    def _read_span(self, span: list[int]) -> dict[int, memoryview]:
        """Return the bytes of those groups that pass, and note the first that does not."""
        submission, found = self.submission, dict[int, memoryview]()
        for number in span:
            try:
                submission.require_size(number)
            except MalformedError as error:
                self._end_at(number, error)
        try:
            submission.from_any_source(partial(self._read_from, span, found))
        except (OutageError, MalformedError) as error:
            if lacking := self._lacking(span, found):
                self._horizon = min(lacking)
                self._why[self._horizon] = str(error)
        return found

    def _lacking(self, span: list[int], found: dict[int, memoryview]) -> list[int]:
        return [number for number in span if number < self._horizon and number not in found]

    def _read_from(self, span: list[int], found: dict[int, memoryview], source: Source) -> None:
        """Add to `found` what a source has of a span, and raise unless that completes it."""
        if not (numbers := self._lacking(span, found)):
            return
        places = self.submission.places[numbers].tolist()
        (part, start, _, _), (_, last, last_length, _) = places[0], places[-1]
        data = memoryview(source.read_range(part_name(part), start, last + last_length - start))
        sealed = {}
        with _hashing:
            for number, (_, offset, length, digest) in zip(numbers, places, strict=True):
                group = data[offset - start :][:length]
                if len(group) == length and hashlib.sha256(group).digest() == digest:
                    sealed[number] = group
        with parsing:
            for number, group in sealed.items():
                try:
                    self.submission.require_work(number, bytes(group))
                    found[number] = group
                except MalformedError as error:  # these are the very bytes that were sealed
                    self._end_at(number, error)
        if lacking := self._lacking(span, found):
            raise BrokenSealError(f"group {min(lacking)} is not the one that was sealed")

    def _end_at(self, number: int, error: MalformedError) -> None:
        self._malformed = min(self._malformed, number)
        if number < self._horizon:
            self._horizon, self._why[number] = number, f"group {number} is malformed: {error}"
