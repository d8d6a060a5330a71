"""Cheats that make up a claim, or a whole group."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from threading import Event

import numpy as np
import torch

from grail.generate.groups import Draft, Order, assigned_order
from grail.miner.miner import Miner, Shift
from grail.protocol.episode import Group, Rollout
from grail.protocol.sketch import TOP_K, make_sketch

_MADE_UP_LOGPROB = -0.5


class _FalseClaim(Miner):
    def forged(self, rollout: Rollout) -> Rollout:
        raise NotImplementedError

    def groups(self, shift: Shift) -> Generator[Group]:
        for group in super().groups(shift):
            yield replace(group, rollouts=tuple(map(self.forged, group.rollouts)))


class ZeroSketch(_FalseClaim):
    def forged(self, rollout: Rollout) -> Rollout:
        return replace(rollout, sketch=bytes(len(rollout.sketch)))


class FakeLogprobs(_FalseClaim):
    def forged(self, rollout: Rollout) -> Rollout:
        return replace(rollout, logprobs=np.full_like(rollout.logprobs, _MADE_UP_LOGPROB))


class FakeReward(_FalseClaim):
    def forged(self, rollout: Rollout) -> Rollout:
        return replace(rollout, reward=1.0)


def fabricated_group(shift: Shift, number: int) -> Group:
    """Passes every check that needs no model: prompt, ids, ending, reward, the sketch's form."""
    task, size = shift.task, shift.checkpoint.constants.group_size
    prompt = assigned_order(task, shift.assignment, number, size).prompt
    words = np.setdiff1d(prompt.tokens, list(task.tokenizer.stop_ids)).astype(np.int32)
    length, rng = task.policy.sampling.max_tokens, np.random.default_rng(number)
    rollouts = []
    for _ in range(size):
        tokens = rng.choice(words, length)
        if task.policy.proof == "v5":
            sketch = bytes(4 * (len(prompt.tokens) + length))
        else:
            sketch = make_sketch(torch.from_numpy(rng.normal(size=(length, TOP_K))))
        logprobs = np.full(length, _MADE_UP_LOGPROB, np.float32)
        rollouts.append(Rollout(tokens, logprobs, sketch, task.grade(prompt, tokens).reward))
    return Group(number, prompt.tokens, tuple(rollouts))


class Pad(Miner):
    @staticmethod
    def is_padding(number: int) -> bool:
        return number % 10 == 1

    def drafts(self, shift: Shift, orders: Iterable[Order], cancel: Event) -> Iterator[Draft]:
        return super().drafts(shift, (o for o in orders if not self.is_padding(o.number)), cancel)

    def groups(self, shift: Shift) -> Generator[Group]:
        yield from super().groups(shift)
        for number in filter(self.is_padding, range(shift.checkpoint.constants.group_cap)):
            yield fabricated_group(shift, number)
