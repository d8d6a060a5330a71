"""The seeded draw as a proof of its own, which is all that revision 2 asks for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from grail.model.language_model import LanguageModel
from grail.model.scoring import Scores, score_calls
from grail.proof.base import Claim, Proof
from grail.proof.runs import count_steered
from grail.protocol.episode import Call, Episode, Noise
from grail.protocol.policy import DEFAULT_OUTLIER_RATE, OUTLIER_RATE_BOUNDS
from grail.protocol.revision.base import binomial_limit
from grail.protocol.revision.two import FABRICATED_DRIFT
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Breach, Findings

_FALSE_REJECTION = 1e-4  # the chance that an episode has more outliers than its rate explains
# A margin of this many limits is no outlier of drift, however few there are.
GROSS_MARGIN = 8


@dataclass(frozen=True)
class DrawProof(Proof):
    """An episode is its tokens, and they must be the seeded draw. A miner attaches nothing."""

    version = "v6"
    checks: ClassVar[tuple[str, ...]] = ("prompt", "tokens", "termination", "draw")
    honest_rejection_rate = _FALSE_REJECTION
    has_claims = False
    fabricated_drift: ClassVar[float] = FABRICATED_DRIFT

    outlier_rate: float = DEFAULT_OUTLIER_RATE

    def score(self, model: LanguageModel, calls: Sequence[Call], noise: Noise) -> list[Scores]:
        return score_calls(model, calls, self.sampling, noise)

    def sketch(self, scores: Scores, randomness: bytes) -> bytes:
        return b""

    def binding(self, assignment: Assignment, group: int, slot: int, episode: Episode) -> bytes:
        return b""

    def check_ending(self, call: Call) -> Findings:
        """Require an end at the first stop token or at the limit. The draw judges the stop."""
        if self.sampling is None or self.stop_ids is None:
            return {}
        length, max_tokens = len(call.completion), self.sampling.max_tokens
        stops = np.flatnonzero(np.isin(call.completion, list(self.stop_ids)))
        expected = min(int(stops[0]) + 1, max_tokens) if len(stops) else max_tokens
        if length == expected:
            return {"termination": None}
        breach = Breach(
            check="termination",
            detail="runs past its end, length" if length > expected else "cut short, length",
            value=length,
            limit=expected,
            position=min(length, expected) - 1,
            conclusive=True,
        )
        return {"termination": breach}

    def check_evidence(self, claim: Claim, scores: Scores, states: Tensor) -> Findings:
        return self.check_sampling(scores, [len(call.completion) for call in claim.calls])

    def check_sampling(self, scores: Scores, lengths: Sequence[int] = ()) -> Findings:
        """Require the seeded draw, but for as many outliers as drift explains at this length.

        A stop that was made up or passed over is never such an outlier: it sets the length.
        `lengths` are those of an episode's calls, if it has several.
        """
        if self.sampling is None or scores.margins is None:
            return {}
        margins, limit = scores.margins.numpy(), self.tolerances.margin_limit(self.sampling)
        worst, outliers = int(margins.argmax()), np.flatnonzero(margins > limit)
        if not len(outliers):
            return {"draw": None}
        mean_limit = self.tolerances.mean_margin_limit(self.sampling, len(margins))
        drift = self.margin_sum(scores) / len(margins) / mean_limit
        allowed = allowed_outliers(len(margins), self.outlier_rate, drift)
        stop = self._worst_stop(scores, lengths)
        bound: float
        if len(outliers) > allowed:
            detail, value, bound = "tokens over the margin", float(len(outliers)), allowed
        elif stop is not None and margins[stop] > limit:
            detail, value, bound, worst = "the stop's margin", margins[stop], limit, stop
        elif passed := self._drawn_stops(scores, outliers):
            worst = passed[0]
            detail, value, bound = "passes over a stop, margin", margins[worst], limit
        elif margins[worst] > GROSS_MARGIN * limit:
            detail, value, bound = "margin", margins[worst], GROSS_MARGIN * limit
        else:
            return {"draw": None}
        breach = Breach(
            check="draw",
            detail=f"not the seeded draw, {detail}",
            value=float(value),
            limit=bound,
            position=worst,
            conclusive=self._is_fabricated(scores, GROSS_MARGIN, lengths),
        )
        return {"draw": breach}

    def margin_sum(self, scores: Scores) -> float:
        """Sum the margins, clipped at their limit so that no single token can fail a miner."""
        if self.sampling is None or scores.margins is None:
            return 0.0
        clipped = np.minimum(scores.margins.numpy(), self.tolerances.margin_limit(self.sampling))
        return float(clipped.sum(dtype=np.float64))

    def steered_tokens(self, scores: Scores) -> int:
        if self.sampling is None or scores.margins is None:
            return 0
        limit = self.tolerances.margin_limit(self.sampling)
        mean_limit = self.tolerances.mean_margin / self.sampling.temperature
        return count_steered(scores.logprobs.numpy(), scores.margins.numpy(), limit, mean_limit)

    def _drawn_stops(self, scores: Scores, positions: NDArray[np.intp]) -> list[int]:
        """Return those of these positions at which the draw is a stop token."""
        if scores.drawn is None or not self.stop_ids:
            return []
        stops = np.isin(scores.drawn.numpy()[positions], list(self.stop_ids))
        return [int(position) for position in positions[stops]]

    def _is_fabricated(
        self, scores: Scores, stop_limits: float, lengths: Sequence[int] = ()
    ) -> bool:
        """A forged stop is the one edit of a single token that saves the miner work."""
        if self.sampling is None:
            return False
        length = len(scores.logprobs)
        limit = self.tolerances.mean_margin_limit(self.sampling, length, self.fabricated_drift)
        is_forged = self._stop_exceeds(scores, stop_limits, lengths)
        return is_forged or self.margin_sum(scores) > limit * length

    def _stop_exceeds(self, scores: Scores, limits: float, lengths: Sequence[int] = ()) -> bool:
        """Return whether a completion ends early, on a margin of more than this many limits."""
        stop = self._worst_stop(scores, lengths)
        if self.sampling is None or scores.margins is None or stop is None:
            return False
        return bool(scores.margins[stop] > limits * self.tolerances.margin_limit(self.sampling))

    def _worst_stop(self, scores: Scores, lengths: Sequence[int]) -> int | None:
        """Return the place of the early end that has the largest margin, if a call ends early."""
        if self.sampling is None or scores.margins is None:
            return None
        margins = scores.margins.numpy()
        sizes = np.array(lengths or [len(margins)])
        stops = (sizes.cumsum() - 1)[sizes < self.sampling.max_tokens]
        return int(stops[margins[stops].argmax()]) if len(stops) else None


def allowed_outliers(tokens: int, rate: float, drift: float) -> int:
    """Return the most outliers that an episode may have, at `drift` times its mean margin's limit.

    Drift over that limit already costs in proportion. Its outliers must not reject on top, or a
    tolerance that is too tight for everyone would reject every long episode.
    """
    widened = min(rate * max(1, drift * drift), OUTLIER_RATE_BOUNDS[1])
    return binomial_limit(tokens, widened, _FALSE_REJECTION)
