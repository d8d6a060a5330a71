"""What roles ask of a proof, and the logprob test that both proofs have."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from torch import Tensor

from grail.model.batch import Indices
from grail.model.language_model import LanguageModel
from grail.model.scoring import Scores
from grail.protocol.episode import Call, Episode, Evidence, Floats, Noise, ProofVersion
from grail.protocol.errors import ProtocolViolationError
from grail.protocol.policy import DEFAULT_TOLERANCES, Sampling, Tolerances
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Breach, Findings

CHALLENGES = 32  # positions of a completion that the logprob test reads
LOGPROB_LIMIT = 0.10
SHARED_CHECKS = ("signature", "prompt", "tokens", "termination", "sketch", "logprobs", "reward")


@dataclass(frozen=True, eq=False)
class Claim:
    """An episode that has passed the exact checks, with all that those on the model need."""

    episode: Episode
    calls: tuple[Call, ...]  # those that our own replay makes, with our prompts and seeds
    assignment: Assignment
    challenge: bytes
    binding: bytes

    @property
    def call(self) -> Call:
        """The only call of a one-turn episode."""
        [call] = self.calls
        return call


@dataclass(frozen=True)
class Proof(ABC):
    """A way to prove and to check episodes, under a policy's rules.

    A node knows all of the rules. Offline, a check whose rule is None is not run.
    """

    version: ClassVar[ProofVersion]
    checks: ClassVar[tuple[str, ...]]
    honest_rejection_rate: ClassVar[float]  # the most that the test of a miner's record assumes
    has_claims: ClassVar[bool] = True  # whether episodes carry evidence, a reward and a signature
    reward_tolerance: ClassVar[float] = 0  # relative
    # Checks that honest episodes often fail, so the trainer drops those and keeps their group.
    unreliable_checks: ClassVar[tuple[str, ...]] = ()
    rejects_copies: ClassVar[bool] = False  # whether equal episodes count once

    sampling: Sampling | None = None
    stop_ids: frozenset[int] | None = None
    tolerances: Tolerances = DEFAULT_TOLERANCES

    @abstractmethod
    def score(self, model: LanguageModel, calls: Sequence[Call], noise: Noise) -> list[Scores]:
        """Run the scoring pass, for all that the evidence and the known rules need."""

    @abstractmethod
    def sketch(self, scores: Scores, randomness: bytes) -> bytes:
        """Sketch one call's activations."""

    def evidence(self, scores: Scores, randomness: bytes) -> Evidence:
        """Return what a miner attaches to the episode of a scored call."""
        return Evidence(raw_logprobs(scores), self.sketch(scores, randomness))

    @abstractmethod
    def binding(self, assignment: Assignment, group: int, slot: int, episode: Episode) -> bytes:
        """Return the message that an episode's signature signs."""

    @abstractmethod
    def check_ending(self, call: Call) -> Findings:
        """Check where a completion ends, as far as that needs no model."""

    def checked_places(self, claim: Claim, scores: Scores) -> Indices:
        """Return the places in the scored row whose hidden states `check_evidence` reads."""
        return np.empty(0, np.int64)

    @abstractmethod
    def check_evidence(self, claim: Claim, scores: Scores, states: Tensor) -> Findings:
        """Run every check that needs the model, `check_sampling` among them.

        `states` are those of `checked_places`, on the CPU: no check may wait for the device.
        """

    @abstractmethod
    def check_sampling(self, scores: Scores) -> Findings:
        """Check that the tokens are the policy's samples. A miner can run this on itself."""

    def margin_sum(self, scores: Scores) -> float:
        """Return a call's part in the pooled test of margins, if the proof has one."""
        return 0.0

    def steered_tokens(self, scores: Scores) -> int:
        """Return how many of a call's tokens are unpaid, if the proof looks for steered runs."""
        return 0

    def is_strained_stop(self, scores: Scores) -> bool:
        """Return whether a completion ends early on a token that clearly lost the draw."""
        return False


def raw_logprobs(scores: Scores) -> Floats:
    """Return the logprobs at temperature 1, which `score_calls` always gives."""
    if scores.raw_logprobs is None:
        raise ProtocolViolationError("a proof needs the scores of `score_calls`")
    return scores.raw_logprobs.numpy()


def logprob_error(claimed: Floats, own: Floats, positions: Sequence[int]) -> float:
    """Return median(exp|claimed - own| - 1), or inf if any claim is missing or not finite."""
    if len(claimed) != len(own) or not positions or not np.isfinite(claimed).all():
        return float("inf")
    chosen = list(positions)
    gaps = np.abs(claimed[chosen].astype(np.float64) - own[chosen])
    return float(np.median(np.expm1(np.minimum(gaps, 100))))


def check_logprobs(
    claimed: Floats, own: Floats, positions: list[int], limit: float
) -> Breach | None:
    """Compare logprobs by their median error at the challenged positions, ignoring rare drift."""
    error = logprob_error(claimed, own, positions)
    if error <= limit:
        return None
    if not math.isfinite(error):
        return Breach(check="logprobs", detail="missing or not finite")
    return Breach(
        check="logprobs",
        detail="not this model's, median error",
        value=error,
        limit=limit,
        position=positions[int(np.abs(claimed - own)[positions].argmax())],
    )
