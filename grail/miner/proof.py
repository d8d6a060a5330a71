"""Proving one group: the job that crosses to a worker, and what comes back."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from grail.generate.groups import Draft
from grail.model.language_model import LanguageModel
from grail.model.scoring import Replay, score_group
from grail.protocol.episode import Floats, Group, Rollout, Tokens
from grail.protocol.errors import ConfigError, OutageError
from grail.protocol.seeds import Assignment
from grail.protocol.sketch import make_sketch, make_v5_sketch

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ProofJob:
    """A group as two int32 arrays, which cost next to nothing to send."""

    checkpoint: Path
    assignment: Assignment
    tokens: Tokens  # the prompt, then each completion
    lengths: Tokens  # of the same
    replay: Replay | None  # set when the group is also self-checked

    @classmethod
    def pack(
        cls,
        checkpoint: Path,
        assignment: Assignment,
        prompt: Tokens,
        completions: Sequence[Tokens],
        replay: Replay | None = None,
    ) -> "ProofJob":
        segments = [prompt, *completions]
        lengths = np.array([len(segment) for segment in segments], dtype=np.int32)
        return cls(
            checkpoint, assignment, np.concatenate(segments, dtype=np.int32), lengths, replay
        )

    def segments(self) -> list[Tokens]:
        return np.split(self.tokens, np.cumsum(self.lengths)[:-1])

    def of(self, completions: Mapping[int, Tokens]) -> "ProofJob":
        """The job for just these slots of the group."""
        replay = self.replay
        if replay and replay.seeds is not None:
            replay = replace(replay, seeds=[replay.seeds[slot] for slot in completions])
        prompt, tokens = self.segments()[0], list(completions.values())
        return self.pack(self.checkpoint, self.assignment, prompt, tokens, replay)


@dataclass(frozen=True, eq=False)
class Proof:
    logprobs: Floats
    sketch: bytes
    # For the self-check:
    margins: Floats | None = None
    penalized_logprobs: Floats | None = None


def prove(model: LanguageModel, job: ProofJob) -> list[Proof]:
    """A group that does not fit the device's memory is proved in halves."""
    model.load(job.checkpoint)
    with suppress(torch.OutOfMemoryError):  # leaving the handler frees what the attempt held
        return _prove_at_once(model, job)
    if len(job.lengths) == 2:
        raise ConfigError(
            f"{model.placement.device} has no memory for one rollout of {len(job.tokens)} tokens: "
            "give the proof worker a device of its own, or a larger one"
        )
    log.warning("%s is out of memory: proving the group in halves", model.placement.device)
    slots = list(enumerate(job.segments()[1:]))
    halves = (slots[: len(slots) // 2], slots[len(slots) // 2 :])
    return [proof for half in halves for proof in prove(model, job.of(dict(half)))]


def _prove_at_once(model: LanguageModel, job: ProofJob) -> list[Proof]:
    prompt, *completions = job.segments()
    is_v5, proofs = job.assignment.proof == "v5", []
    for scores in score_group(model, prompt, completions, job.replay, every_token=is_v5):
        if is_v5:
            sketch = make_v5_sketch(scores.sequence_states(), job.assignment.randomness)
        else:
            sketch = make_sketch(scores.states)
        proofs.append(Proof(scores.logprobs, sketch, scores.margins, scores.penalized_logprobs))
    return proofs


def rewards_of(draft: Draft) -> list[float]:
    """If our grader fails, a claim of 0 risks this group alone. A gap would cost all after it."""
    try:
        return [grade.reward for grade in draft.grades]
    except OutageError as error:
        log.error("group %d claims no reward: %s", draft.order.number, error)
        return [0.0] * len(draft.completions)


def assemble(draft: Draft, rewards: Sequence[float], proofs: Sequence[Proof]) -> Group:
    """The unsigned group."""
    rollouts = tuple(
        Rollout(tokens, proof.logprobs, proof.sketch, reward)
        for tokens, reward, proof in zip(draft.completions, rewards, proofs, strict=True)
    )
    return Group(draft.order.number, draft.order.prompt.tokens, rollouts)
