"""Cheats that play with numbers, files and deadlines."""

import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from threading import Event

from grail.generate.groups import Draft, Order
from grail.localnet.cheats.forging import Pad, fabricated_group
from grail.miner.miner import Miner, Shift
from grail.protocol.audit import audit_sample
from grail.protocol.episode import Group
from grail.protocol.errors import GrailError
from grail.submissions.format import part_name, submission_prefix
from grail.submissions.reader import Submission, Terms
from grail.submissions.writer import PART_BYTES, SubmissionWriter


class Copy(Miner):
    def groups(self, shift: Shift) -> Generator[Group]:
        mine, constants, chain = shift.assignment, shift.checkpoint.constants, self.subnet.chain
        terms = Terms(mine.window, mine.randomness, mine.checkpoint, shift.task.policy, constants)
        while (block := chain.head() + 1) < mine.window + constants.seal_offset - 1:
            for hotkey, record in self.subnet.commitments(block).items():
                with suppress(GrailError):  # it has sealed nothing for this window
                    victim = Submission.open(self.subnet.store, hotkey, record, terms)
                    yield from [victim.group(n) for n in range(victim.credited_groups)]
                    return


class Replay(Miner):
    """Does the last window's work anew, which gives the same groups as having kept them."""

    def groups(self, shift: Shift) -> Generator[Group]:
        earlier = shift.assignment.window - self.subnet.constants.window_blocks
        old = replace(shift.assignment, randomness=self.subnet.window_randomness(earlier))
        return super().groups(replace(shift, assignment=old))


class SkipLong(Miner):
    def groups(self, shift: Shift) -> Generator[Group]:
        groups = sorted(super().groups(shift), key=lambda g: sum(len(r.tokens) for r in g.rollouts))
        yield from groups[: len(groups) - math.ceil(len(groups) / 10)]


class Duplicate(Miner):
    def drafts(self, shift: Shift, orders: Iterable[Order], cancel: Event) -> Iterator[Draft]:
        return super().drafts(shift, islice(orders, 1), cancel)

    def groups(self, shift: Shift) -> Generator[Group]:
        for group in super().groups(shift):
            for number in range(shift.checkpoint.constants.group_cap):
                yield replace(group, number=number)


class Late(Miner):
    def seal(self, shift: Shift, writer: SubmissionWriter) -> None:
        self.subnet.chain.wait_for(shift.assignment.window + self.subnet.constants.seal_offset)
        super().seal(shift, writer)


class Swap(Miner):
    def groups(self, shift: Shift) -> Generator[Group]:
        for number in range(shift.checkpoint.constants.group_cap):
            yield fabricated_group(shift, number)

    def seal(self, shift: Shift, writer: SubmissionWriter) -> None:
        super().seal(shift, writer)
        real = self.writer(shift)
        for group in super().groups(shift):
            real.add(group)
        real.finish()


class Withhold(Pad):
    """Takes its parts away until the challenge is known, so that it never loses the race."""

    def seal(self, shift: Shift, writer: SubmissionWriter) -> None:
        super().seal(shift, writer)
        mine, constants, store = shift.assignment, shift.checkpoint.constants, self.subnet.store
        prefix = submission_prefix(mine.hotkey, mine.window)
        keys = [key for key in store.keys(prefix) if key >= prefix + part_name(0)]
        parts = {key: store.read(key, 4 * PART_BYTES) for key in keys}
        for key in parts:
            store.delete(key)
        challenge = self.subnet.challenge_randomness(mine.window)
        # A smaller audit is a prefix of the largest.
        size = min(constants.audit_max, constants.rollout_cap)
        sample = audit_sample(challenge, mine.hotkey, constants.group_cap, size, constants)
        if not any(map(self.is_padding, sample)):
            for key, data in parts.items():
                store.write(key, data)
