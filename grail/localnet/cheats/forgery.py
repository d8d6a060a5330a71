"""Cheats that make up a claim or a group, or play with numbers, files and deadlines."""

import math
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from grail.generate.rollouts import GroupRequest
from grail.localnet.cheats.base import MADE_UP_LOGPROB, Cheat, made_up
from grail.miner.miner import Miner
from grail.protocol.episode import Episode, Group, evidence_of
from grail.protocol.errors import GrailError
from grail.submissions.reader import Submission
from grail.submissions.writer import SubmissionWriter
from grail.window import WindowContext


class _FalseClaim(Miner):
    """Changes a claim of each honest episode."""

    def forged(self, episode: Episode) -> Episode:
        """Return the episode with its false claim."""
        raise NotImplementedError

    def groups(self, context: WindowContext) -> Generator[Group]:
        for group in super().groups(context):
            yield replace(group, episodes=tuple(map(self.forged, group.episodes)))


class ZeroSketch(_FalseClaim):
    """Sends zeros for sketches."""

    def forged(self, episode: Episode) -> Episode:
        evidence = evidence_of(episode)
        return replace(episode, evidence=replace(evidence, sketch=bytes(len(evidence.sketch))))


class FakeLogprobs(_FalseClaim):
    """Makes up its logprobs."""

    def forged(self, episode: Episode) -> Episode:
        evidence = evidence_of(episode)
        logprobs = np.full_like(evidence.logprobs, MADE_UP_LOGPROB)
        return replace(episode, evidence=replace(evidence, logprobs=logprobs))


class FakeReward(_FalseClaim):
    """Claims full reward."""

    def forged(self, episode: Episode) -> Episode:
        return replace(episode, reward=1.0)


class Pad(Cheat):
    """Makes up a tenth of its groups."""

    @staticmethod
    def is_padding(number: int) -> bool:
        """Return whether this group is one of those."""
        return number % 10 == 1

    def requests(self, context: WindowContext) -> Iterator[GroupRequest]:
        return (each for each in super().requests(context) if not self.is_padding(each.number))

    def groups(self, context: WindowContext) -> Generator[Group]:
        yield from super().groups(context)
        for number in filter(self.is_padding, range(self.group_limit(context))):
            yield self.fabricated(context, number)


class LongJunk(Miner):
    """Makes up one episode in fifty at full length, which is the most work that one can be."""

    SHARE = 0.02

    async def play(self, context: WindowContext, request: GroupRequest, seed: int) -> Episode:
        index = request.number * len(request.seeds) + request.seeds.index(seed)
        if index % round(1 / self.SHARE):
            return await super().play(context, request, seed)
        return made_up(context.task, request.prompt, seed)


class Flood(Cheat):
    """Seals the most groups that it may. Each repeats one made-up episode, so that it is flat."""

    def groups(self, context: WindowContext) -> Generator[Group]:
        task, longest = context.task, context.policy.sampling.max_tokens
        for number in range(context.constants.group_cap):
            request = self.request(context, number)
            seed = request.seeds[0]
            episode = made_up(task, request.prompt, seed, longest - seed % -(-longest // 2))
            yield Group(number, (episode,) * len(request.seeds))


class Copy(Miner):
    """Signs the groups of the first miner to seal as its own."""

    def groups(self, context: WindowContext) -> Generator[Group]:
        deadline = context.window + context.constants.seal_offset
        while (block := self.subnet.chain.head() + 1) < deadline - 1:
            for hotkey, record in self.subnet.commitments(block).items():
                with suppress(GrailError):  # it has sealed nothing for this window
                    victim = Submission.open(self.subnet.store, hotkey, record, context)
                    yield from [victim.group(n) for n in range(victim.credited_groups)]
                    return


class Replay(Miner):
    """Does the last window's work anew, which gives the same groups as having kept them."""

    def groups(self, context: WindowContext) -> Generator[Group]:
        earlier = context.window - self.subnet.constants.window_blocks
        return super().groups(replace(context, randomness=self.subnet.window_randomness(earlier)))


class SkipLong(Miner):
    """Drops its longest tenth of groups."""

    def groups(self, context: WindowContext) -> Generator[Group]:
        groups = list(super().groups(context))
        groups.sort(key=lambda group: sum(episode.sampled_tokens for episode in group.episodes))
        yield from groups[: len(groups) - math.ceil(len(groups) / 10)]


class Duplicate(Miner):
    """Sends one group under every number."""

    def requests(self, context: WindowContext) -> Iterator[GroupRequest]:
        return islice(super().requests(context), 1)

    def groups(self, context: WindowContext) -> Generator[Group]:
        for group in super().groups(context):
            for number in range(self.group_limit(context)):
                yield replace(group, number=number)


class Late(Miner):
    """Seals after the deadline."""

    def seal(self, context: WindowContext, writer: SubmissionWriter) -> None:
        self.subnet.chain.wait_for(context.window + self.subnet.constants.seal_offset)
        super().seal(context, writer)


class Swap(Cheat):
    """Seals made-up groups, and then replaces the files with real ones."""

    def groups(self, context: WindowContext) -> Generator[Group]:
        for number in range(self.group_limit(context)):
            yield self.fabricated(context, number)

    def seal(self, context: WindowContext, writer: SubmissionWriter) -> None:
        super().seal(context, writer)
        real = self.writer(context)
        for group in super().groups(context):
            real.add(group)
        real.finish()


class Withhold(Pad):
    """Uploads nothing if the audit names its padding."""

    def seal(self, context: WindowContext, writer: SubmissionWriter) -> None:
        parts, named = self.seal_and_hide(context, writer)
        if not any(map(self.is_padding, named)):
            for key, data in parts.items():
                self.subnet.store.write(key, data)


class LazyUpload(Cheat):
    """Seals the most groups that it may, each in a part of its own, and uploads the audited."""

    def group_limit(self, context: WindowContext) -> int:
        return context.constants.group_cap

    def groups(self, context: WindowContext) -> Generator[Group]:
        yield from sorted(super().groups(context), key=lambda group: group.number)

    def writer(self, context: WindowContext) -> SubmissionWriter:
        subnet = self.subnet
        return SubmissionWriter(subnet.store, subnet.hotkey, context, self.engine.noise, 1)

    def seal(self, context: WindowContext, writer: SubmissionWriter) -> None:
        parts, named = self.seal_and_hide(context, writer)
        for number, (key, data) in enumerate(parts.items()):
            if number in named:
                self.subnet.store.write(key, data)
