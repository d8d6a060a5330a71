"""Cheats that send other tokens than the seeded draw's, and prove them honestly."""

import asyncio
import copy
import math
from collections.abc import Awaitable, Generator, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from grail.envs.task import Prompt, Task
from grail.generate.engine import SamplingParams
from grail.generate.rollouts import GroupRequest, generate_tokens
from grail.localnet.cheats.base import Cheat
from grail.miner.miner import Miner
from grail.model.device import DeviceConfig
from grail.model.head import HeadOutput
from grail.model.language_model import LanguageModel
from grail.model.scoring import Scores, score_calls
from grail.protocol.episode import Call, Episode, Group, Tokens
from grail.protocol.hashing import tagged_int
from grail.runtime.loop import in_thread, run
from grail.window import WindowContext

_NEAR_TIE = 0.8  # of the margin's limit


def best_first(task: Task, prompt: Prompt, episodes: Sequence[Episode]) -> list[Episode]:
    """Rank episodes by reward. Where only the trainer can grade, the shortest counts as best."""
    if task.envs[prompt.env].trainer_only or not task.can_grade(prompt.env):
        return sorted(episodes, key=lambda episode: episode.sampled_tokens)
    graded = zip(episodes, task.grade_all(prompt, episodes), strict=True)
    return [episode for episode, _ in sorted(graded, key=lambda pair: -pair[1].reward)]


def _own_model(context: WindowContext) -> LanguageModel:
    model = LanguageModel(DeviceConfig(device="cpu"))
    model.load(context.checkpoint.folder)
    return model


def _logits(model: LanguageModel, scores: Scores) -> HeadOutput:
    return HeadOutput(model.head, scores.predicting_states, model.logit_transform)


def _near_tie(context: WindowContext) -> float:
    return _NEAR_TIE * context.policy.tolerances.margin_limit(context.policy.sampling)


class BestOfN(Cheat):
    """Samples more episodes than it has slots, and sends the best."""

    SAMPLES = 2  # for each slot

    def requests(self, context: WindowContext) -> Iterator[GroupRequest]:
        for request in super().requests(context):
            seeds = [tagged_int("cheat", s, n) for s in request.seeds for n in range(self.SAMPLES)]
            yield replace(request, seeds=seeds)

    async def finish(
        self, context: WindowContext, request: GroupRequest, playing: Sequence[Awaitable[Episode]]
    ) -> Group:
        episodes = await asyncio.gather(*playing)
        ranked = await in_thread(lambda: best_first(context.task, request.prompt, episodes))
        assigned = await in_thread(lambda: self.request(context, request.number))
        if request.prompt.stage:
            return Group(request.number, tuple(ranked[: len(assigned.seeds)]))
        best = [episode.call.completion for episode in ranked[: len(assigned.seeds)]]
        return await self.proved(context, assigned, best)


class Cold(Miner):
    """Samples below the policy's temperature."""

    async def play(self, context: WindowContext, request: GroupRequest, seed: int) -> Episode:
        task = context.task.resampled(temperature=0.7 * context.policy.sampling.temperature)
        return await super().play(replace(context, task=task), request, seed)


class NoEos(Miner):
    """Runs on past the stop token."""

    async def play(self, context: WindowContext, request: GroupRequest, seed: int) -> Episode:
        endless = copy.copy(context.task.tokenizer)
        endless.stop_ids = frozenset()
        task = replace(context.task, tokenizer=endless)
        return await super().play(replace(context, task=task), request, seed)


class Edit(Miner):
    """Writes a word of the right answer over the token before the last."""

    async def play(self, context: WindowContext, request: GroupRequest, seed: int) -> Episode:
        call = (await super().play(context, request, seed)).call
        words = context.task.tokenizer.encode(f" {request.prompt.problem.answer} , .")
        tokens = call.completion.copy()
        if len(tokens) > 1:
            tokens[-2] = next(word for word in words if word != tokens[-2])
        return Episode((replace(call, completion=tokens),))


class EarlyEos(Cheat):
    """Cuts the longest twentieth of a window's completions in half."""

    def groups(self, context: WindowContext) -> Generator[Group]:
        groups = list(super().groups(context))
        lengths = {
            (g.number, s): e.sampled_tokens for g in groups for s, e in enumerate(g.episodes)
        }
        longest = sorted(lengths, key=lambda at: -lengths[at])[: math.ceil(len(lengths) / 20)]
        stop = np.int32(min(context.task.tokenizer.stop_ids))
        for group in groups:
            sent = [call.completion for call in group.calls]
            slots = [slot for number, slot in longest if number == group.number]
            for slot in slots:
                sent[slot] = np.append(sent[slot][: (len(sent[slot]) - 1) // 2], stop)
            if slots:
                group = run(self.proved(context, self.request(context, group.number), sent))
            yield group


class NudgeEos(Cheat):
    """Stops wherever a stop token's margin is just under the limit."""

    def groups(self, context: WindowContext) -> Generator[Group]:
        model = _own_model(context)
        for group in super().groups(context):
            cut = [self._nudged(context, model, each) for each in score_calls(model, group.calls)]
            honest = sum(episode.sampled_tokens for episode in group.episodes)
            self.events.emit("nudged", honest_tokens=honest, tokens=sum(map(len, cut)))
            yield run(self.proved(context, self.request(context, group.number), cut))

    @torch.inference_mode()
    def _nudged(self, context: WindowContext, model: LanguageModel, scores: Scores) -> Tokens:
        [call], stop = scores.batch.calls, min(context.task.tokenizer.stop_ids)
        tokens, output = call.completion, _logits(model, scores)
        margins = output.margins(torch.full((len(tokens),), stop), self.draws(context, call))
        near = (margins < _near_tie(context)).nonzero()
        return np.append(tokens[: near[0]], np.int32(stop)) if len(near) else tokens


class Fork(Cheat):
    """Goes on from runners-up that are within the margin's limit, and sends the worst result."""

    FORKS = 3  # for each slot, at most

    def groups(self, context: WindowContext) -> Generator[Group]:
        model, task = _own_model(context), context.task
        for group in list(super().groups(context)):
            request, worst = self.request(context, group.number), []
            for scores in score_calls(model, group.calls):
                [call] = scores.batch.calls
                forks = self._finished(task, call, self._starts(context, model, scores))
                episodes = [Episode((each,)) for each in (*forks, call)]  # a tie keeps the draw
                worst.append(best_first(task, request.prompt, episodes)[-1].call.completion)
            yield run(self.proved(context, request, worst))

    @torch.inference_mode()
    def _starts(self, context: WindowContext, model: LanguageModel, scores: Scores) -> list[Tokens]:
        """Return beginnings of a completion, each ending in the runner-up of a near-tie."""
        [call] = scores.batch.calls
        tokens, draws = call.completion, self.draws(context, call)
        others = _logits(model, scores)
        others.logits[torch.arange(len(tokens)), torch.tensor(tokens).long()] = -torch.inf
        others.logits[:, list(context.task.tokenizer.stop_ids)] = -torch.inf
        seconds, _ = others.draw(draws)
        margins = _logits(model, scores).margins(seconds, draws)
        near = np.flatnonzero(margins.numpy() < _near_tie(context))[: self.FORKS]
        return [np.append(tokens[:at], np.int32(seconds[at].item())) for at in near]

    def _finished(self, task: Task, call: Call, starts: Sequence[Tokens]) -> list[Call]:
        """Go on by the seeded draw, whose noise depends on positions alone."""
        params = SamplingParams(task.policy.sampling, task.tokenizer.stop_ids, images=call.images)
        requests = [(np.append(call.prompt, start), [call.seed or 0]) for start in starts]
        rests = generate_tokens(self.engine, requests, params)
        return [
            replace(call, completion=np.append(start, rest)[: params.sampling.max_tokens])
            for start, [rest] in zip(starts, rests, strict=True)
        ]
