"""What the cheats share: the means to send groups that were not sampled."""

import asyncio
from collections.abc import Sequence

import numpy as np
import torch

from grail.envs.task import Prompt, Task
from grail.generate.rollouts import GroupRequest, grade_group
from grail.miner.miner import Miner
from grail.miner.prover import with_evidence
from grail.model.batch import PackedBatch
from grail.model.head import Draws
from grail.model.scoring import Scores
from grail.proof.v6 import TOP_K
from grail.protocol.draw import draw_position
from grail.protocol.episode import Call, Episode, Group, Tokens
from grail.submissions.manifest import part_name, submission_prefix
from grail.submissions.reader import Submission
from grail.submissions.writer import PART_BYTES, SubmissionWriter
from grail.window import WindowContext

MADE_UP_LOGPROB = -0.5


class Cheat(Miner):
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
        tokens, images = request.prompt.tokens, request.prompt.images
        episodes = (Episode((Call(tokens, *pair, images=images),)) for pair in pairs)
        return await super().finish(context, request, [asyncio.sleep(0, e) for e in episodes])

    def fabricated(self, context: WindowContext, number: int) -> Group:
        """Make up a group that passes every check that needs no model."""
        task, request = context.task, self.request(context, number)
        episodes = tuple(made_up(task, request.prompt, seed) for seed in request.seeds)
        group, rng, evidence = Group(number, episodes), np.random.default_rng(number), []
        if not context.proof.has_claims:
            return group
        for call in group.calls:
            batch = PackedBatch.pack([call], feed_last=True)
            hidden = torch.from_numpy(rng.uniform(-1, 1, size=(len(batch), TOP_K)))
            logprobs = torch.full((len(call.completion),), MADE_UP_LOGPROB)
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


def made_up(task: Task, prompt: Prompt, seed: int, length: int | None = None) -> Episode:
    """Make up an episode from its prompt's words. One of less than full length ends in a stop."""
    stops, longest = sorted(task.tokenizer.stop_ids), task.policy.sampling.max_tokens
    words = np.setdiff1d(prompt.tokens, stops).astype(np.int32)
    tokens = np.random.default_rng(seed).choice(words, length or longest)
    if len(tokens) < longest:
        tokens[-1] = stops[0]
    return Episode((Call(prompt.tokens, tokens, images=prompt.images),))
