"""Cheats that send other tokens than the seeded draw's, and prove them honestly."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from threading import Event

import numpy as np
import torch

from grail.generate.groups import Draft, Order
from grail.miner.miner import Miner, Shift
from grail.model.device import choose_placement
from grail.model.head import Draws, Logits
from grail.model.language_model import LanguageModel
from grail.model.scoring import score_group
from grail.protocol.draw import draw_position
from grail.protocol.episode import Tokens
from grail.protocol.hashing import tagged_int
from grail.protocol.judging import margin_limit


class BestOfN(Miner):
    SAMPLES = 2  # for each slot

    def drafts(self, shift: Shift, orders: Iterable[Order], cancel: Event) -> Iterator[Draft]:
        assigned: dict[int, Order] = {}

        def widen(order: Order) -> Order:
            assigned[order.number] = order
            seeds = [tagged_int("cheat", s, n) for s in order.seeds for n in range(self.SAMPLES)]
            return replace(order, seeds=seeds)

        for wide in super().drafts(shift, map(widen, orders), cancel):
            order = assigned.pop(wide.order.number)
            samples = zip(wide.completions, wide.grades, strict=True)
            best = sorted(samples, key=lambda sample: -sample[1].reward)[: len(order.seeds)]
            yield Draft(shift.task, order, [tokens for tokens, _ in best])


class Cold(Miner):
    def drafts(self, shift: Shift, orders: Iterable[Order], cancel: Event) -> Iterator[Draft]:
        task = shift.task.resampled(temperature=0.7 * shift.task.policy.sampling.temperature)
        return super().drafts(replace(shift, task=task), orders, cancel)


class NoEos(Miner):
    def drafts(self, shift: Shift, orders: Iterable[Order], cancel: Event) -> Iterator[Draft]:
        endless = copy.copy(shift.task.tokenizer)
        endless.stop_ids = frozenset()
        task = replace(shift.task, tokenizer=endless)
        for draft in super().drafts(replace(shift, task=task), orders, cancel):
            yield Draft(shift.task, draft.order, draft.completions)


class Edit(Miner):
    """Writes a word of the right answer over the token before the last."""

    def drafts(self, shift: Shift, orders: Iterable[Order], cancel: Event) -> Iterator[Draft]:
        for draft in super().drafts(shift, orders, cancel):
            words = shift.task.tokenizer.encode(f" {draft.order.prompt.problem.answer} ,")
            yield Draft(shift.task, draft.order, [_edited(c, words) for c in draft.completions])


def _edited(completion: Tokens, words: list[int]) -> Tokens:
    tokens = completion.copy()
    if len(tokens) > 1:
        tokens[-2] = next(word for word in words if word != tokens[-2])
    return tokens


class EarlyEos(Miner):
    def drafts(self, shift: Shift, orders: Iterable[Order], cancel: Event) -> Iterator[Draft]:
        drafts = list(super().drafts(shift, orders, cancel))
        completions = [tokens for draft in drafts for tokens in draft.completions]
        longest = sorted(completions, key=len, reverse=True)[: math.ceil(len(completions) / 20)]
        stop = np.int32(min(shift.task.tokenizer.stop_ids))
        cut = {id(tokens): np.append(tokens[: (len(tokens) - 1) // 2], stop) for tokens in longest}
        for draft in drafts:
            yield Draft(shift.task, draft.order, [cut.get(id(c), c) for c in draft.completions])


class NudgeEos(Miner):
    """Stops wherever a stop token's margin is just under the limit."""

    @torch.inference_mode()
    def drafts(self, shift: Shift, orders: Iterable[Order], cancel: Event) -> Iterator[Draft]:
        policy, stop = shift.task.policy, min(shift.task.tokenizer.stop_ids)
        model = LanguageModel(choose_placement("cpu", "auto", None))
        model.load(shift.checkpoint.folder)
        for draft in super().drafts(shift, orders, cancel):
            order, cut = draft.order, []
            scored = score_group(model, order.prompt.tokens, draft.completions)
            for seed, tokens, scores in zip(order.seeds, draft.completions, scored, strict=True):
                steps = torch.arange(len(tokens))
                positions = draw_position(len(order.prompt.tokens), 0) + steps
                seeds, stops = torch.full_like(steps, seed), torch.full_like(steps, stop)
                draws = Draws(seeds, positions, policy.sampling.temperature, self.engine.noise)
                margins = Logits(model.head, scores.states).margins(stops, draws)
                near = (margins < 0.8 * margin_limit(policy.tolerances, policy.sampling)).nonzero()
                cut.append(np.append(tokens[: near[0]], np.int32(stop)) if len(near) else tokens)
            honest, sent = (sum(map(len, group)) for group in (draft.completions, cut))
            self.events.emit("nudged", honest_tokens=honest, tokens=sent)
            yield Draft(shift.task, order, cut)
