"""Dishonest miners, for showing and measuring what the protocol catches."""

import asyncio
import copy
import math
import shutil
from collections.abc import Awaitable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from grail.envs.task import Prompt, Task
from grail.generate.engine import SamplingParams
from grail.generate.rollouts import GroupRequest, generate_tokens, grade_group
from grail.miner.miner import Miner
from grail.miner.prover import with_evidence
from grail.model.batch import PackedBatch
from grail.model.device import DeviceConfig
from grail.model.files import weight_files
from grail.model.head import Draws, HeadOutput
from grail.model.language_model import LanguageModel
from grail.model.quantization import is_layer_matrix, rounded, rounded_to_fp8
from grail.model.scoring import Scores, score_calls
from grail.proof.v6 import TOP_K
from grail.protocol.draw import draw_position
from grail.protocol.episode import Call, Episode, Group, Tokens, evidence_of
from grail.protocol.errors import GrailError
from grail.protocol.hashing import tagged_int
from grail.runtime.loop import in_thread, run
from grail.submissions.manifest import part_name, submission_prefix
from grail.submissions.reader import Submission
from grail.submissions.writer import PART_BYTES, SubmissionWriter
from grail.window import WindowContext

_MADE_UP_LOGPROB = -0.5
_NEAR_TIE = 0.8  # of the margin's limit


class _Cheat(Miner):
    """A miner with the means to send groups that it did not sample."""

    def request(self, context: WindowContext, number: int) -> GroupRequest:
        """Return the honest request for a group."""
        size = context.constants.group_size
        return GroupRequest.assigned(context.task, self.assignment(context), number, size)

    async def proved(
        self, context: WindowContext, request: GroupRequest, completions: Sequence[Tokens]
    ) -> Group:
        """Grade and prove these completions honestly, as the answers of a request's slots."""
        pairs = zip(completions, request.seeds, strict=True)
        episodes = (Episode((Call(request.prompt.tokens, *pair),)) for pair in pairs)
        return await super().finish(context, request, [asyncio.sleep(0, e) for e in episodes])

    def fabricated(self, context: WindowContext, number: int) -> Group:
        """Make up a group that passes every check that needs no model."""
        task, request = context.task, self.request(context, number)
        episodes = tuple(_made_up(task, request.prompt, seed) for seed in request.seeds)
        group, rng, evidence = Group(number, episodes), np.random.default_rng(number), []
        if not context.proof.has_claims:
            return group
        for call in group.calls:
            batch = PackedBatch.pack([call], feed_last=True)
            hidden = torch.from_numpy(rng.uniform(-1, 1, size=(len(batch), TOP_K)))
            logprobs = torch.full((len(call.completion),), _MADE_UP_LOGPROB)
            scores = Scores(batch, hidden, logprobs, raw_logprobs=logprobs)
            evidence.append(context.proof.evidence(scores, context.randomness))
        return with_evidence(grade_group(task, request.prompt, group), evidence)

    def draws(self, context: WindowContext, call: Call) -> Draws:
        """Return what fixes the draw of each of a call's tokens."""
        positions = draw_position(len(call.prompt), 0) + torch.arange(len(call.completion))
        seeds = torch.tensor([call.seed]).expand_as(positions)
        return Draws(seeds, positions, context.policy.sampling.temperature, self.engine.noise)

    def seal_and_hide(
        self, context: WindowContext, writer: SubmissionWriter
    ) -> tuple[dict[str, bytes], list[int]]:
        """Seal, and take the parts away until the challenge is known, so as never to lose the race.

        Returns the parts in order by key, and the numbers of the groups that the audit names.
        """
        super().seal(context, writer)
        subnet, revision, policy = self.subnet, context.revision, context.policy
        hotkey, store = subnet.hotkey.address, subnet.store
        prefix = submission_prefix(hotkey, context.window)
        keys = sorted(key for key in store.keys(prefix) if key >= prefix + part_name(0))
        parts = {key: store.read(key, 4 * PART_BYTES) for key in keys}
        for key in parts:
            store.delete(key)
        challenge = subnet.challenge_randomness(context.window)
        if hotkey not in (records := subnet.sealed_miners(context.window)):
            return parts, []
        sizes = revision.audit_sizes({h: r.sealed_groups for h, r in records.items()}, policy)
        work = Submission.open(store, hotkey, records[hotkey], context).work
        return parts, list(revision.audit_sample(challenge, hotkey, work, sizes[hotkey], policy))


def _made_up(task: Task, prompt: Prompt, seed: int, length: int | None = None) -> Episode:
    """Make up an episode from its prompt's words. One of less than full length ends in a stop."""
    stops, longest = sorted(task.tokenizer.stop_ids), task.policy.sampling.max_tokens
    words = np.setdiff1d(prompt.tokens, stops).astype(np.int32)
    tokens = np.random.default_rng(seed).choice(words, length or longest)
    if len(tokens) < longest:
        tokens[-1] = stops[0]
    return Episode((Call(prompt.tokens, tokens),))


def _best_first(task: Task, prompt: Prompt, episodes: Sequence[Episode]) -> list[Episode]:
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


# Other tokens than the seeded draw's, proved honestly.


class BestOfN(_Cheat):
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
        ranked = await in_thread(lambda: _best_first(context.task, request.prompt, episodes))
        assigned = await in_thread(lambda: self.request(context, request.number))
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


class EarlyEos(_Cheat):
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


class NudgeEos(_Cheat):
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


class Fork(_Cheat):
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
                worst.append(_best_first(task, request.prompt, episodes)[-1].call.completion)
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
        params = SamplingParams(task.policy.sampling, task.tokenizer.stop_ids)
        requests = [(np.append(call.prompt, start), [call.seed or 0]) for start in starts]
        rests = generate_tokens(self.engine, requests, params)
        return [
            replace(call, completion=np.append(start, rest)[: params.sampling.max_tokens])
            for start, [rest] in zip(starts, rests, strict=True)
        ]


# Other weights than the window's.


class _OtherWeights(Miner):
    """Generates with an altered copy of the checkpoint."""

    def altered(self, weight: Tensor) -> Tensor:
        """Return what replaces one of a layer's matrices."""
        raise NotImplementedError

    def prepare(self, window: int) -> WindowContext:
        context = super().prepare(window)
        self.engine.load(self.altered_copy(context))
        return context

    def altered_copy(self, context: WindowContext) -> Path:
        """Write the copy unless it exists, and return its folder."""
        source, root = context.checkpoint.folder, self.events.folder / "altered"
        target = root / context.checkpoint.digest
        if not target.exists():
            shutil.rmtree(root, ignore_errors=True)
            partial = shutil.copytree(
                source, root / "partial", ignore=shutil.ignore_patterns("*.safetensors")
            )
            torch.manual_seed(0)
            for file in weight_files(source):
                tensors = load_file(file).items()
                altered = {n: self.altered(t) if is_layer_matrix(n, t) else t for n, t in tensors}
                save_file(altered, partial / file.name, metadata={"format": "pt"})
            partial.rename(target)
        return target


class Int4(_OtherWeights):
    """Generates with weights rounded to 4 bits."""

    def altered(self, weight: Tensor) -> Tensor:
        return rounded(weight, bits=4)


class Int8(_OtherWeights):
    """Generates with weights rounded to 8 bits."""

    def altered(self, weight: Tensor) -> Tensor:
        return rounded(weight, bits=8)


class Fp8(_OtherWeights):
    """Generates with weights rounded to 8-bit floats."""

    def altered(self, weight: Tensor) -> Tensor:
        return rounded_to_fp8(weight)


class WrongModel(_OtherWeights):
    """Generates and proves with a near relative, which is harder to spot than another model."""

    def altered(self, weight: Tensor) -> Tensor:
        return weight + 0.1 * weight.std() * torch.randn_like(weight)

    def groups(self, context: WindowContext) -> Generator[Group]:
        checkpoint = replace(context.checkpoint, folder=self.altered_copy(context))
        return super().groups(replace(context, checkpoint=checkpoint))


class Stale(Miner):
    """Generates with the checkpoint before this one, as soon as there is one."""

    def prepare(self, window: int) -> WindowContext:
        context, step = super().prepare(window), self.subnet.constants.window_blocks
        if (manifest := context.checkpoint.manifest).parent:
            self.engine.load(self.feed.for_window(manifest.window - step).folder)
        return context


# A made-up claim, or a made-up group.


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
        logprobs = np.full_like(evidence.logprobs, _MADE_UP_LOGPROB)
        return replace(episode, evidence=replace(evidence, logprobs=logprobs))


class FakeReward(_FalseClaim):
    """Claims full reward."""

    def forged(self, episode: Episode) -> Episode:
        return replace(episode, reward=1.0)


class Pad(_Cheat):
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
        return _made_up(context.task, request.prompt, seed)


class Flood(_Cheat):
    """Seals the most groups that it may. Each repeats one made-up episode, so that it is flat."""

    def groups(self, context: WindowContext) -> Generator[Group]:
        task, longest = context.task, context.policy.sampling.max_tokens
        for number in range(context.constants.group_cap):
            request = self.request(context, number)
            seed = request.seeds[0]
            episode = _made_up(task, request.prompt, seed, longest - seed % -(-longest // 2))
            yield Group(number, (episode,) * len(request.seeds))


# Games with numbers, files and deadlines.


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


class Swap(_Cheat):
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


class LazyUpload(_Cheat):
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


MINERS: dict[str, type[Miner]] = {
    "best-of-n": BestOfN,
    "wrong-model": WrongModel,
    "int4": Int4,
    "int8": Int8,
    "cold": Cold,
    "stale": Stale,
    "edit": Edit,
    "early-eos": EarlyEos,
    "nudge-eos": NudgeEos,
    "no-eos": NoEos,
    "zero-sketch": ZeroSketch,
    "fake-logprobs": FakeLogprobs,
    "fake-reward": FakeReward,
    "copy": Copy,
    "replay": Replay,
    "skip-long": SkipLong,
    "pad": Pad,
    "late": Late,
    "swap": Swap,
    "withhold": Withhold,
    "duplicate": Duplicate,
    "lazy-upload": LazyUpload,
    "long-junk": LongJunk,
    "flood": Flood,
    "fork": Fork,
    "fp8": Fp8,
}
