"""What the simulation's miners generate: episodes of made-up lengths, with made-up margins.

This replaces the model and nothing else. Work and verdicts come from the product's own code.
"""

import json
import math
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache

import numpy as np
import torch

from grail.model.scoring import Scores
from grail.proof import proof_for
from grail.protocol.episode import Call, Episode, Group, PromptDigest
from grail.protocol.policy import DEFAULT_OUTLIER_RATE, MAX_TOKENS, Market, Policy
from grail.protocol.revision import revision_for
from grail.protocol.verdict import Outcome, Verdict
from grail.verifier import check_prompt
from research.records import RESULTS, policy, pool, windows_of

GROUP_SIZE, PROMPT_LENGTH, COST_LENGTH = 16, 200, 1800
ATTENTION = np.array([0.5, 1, 2])  # its true cost, over the policy's
STOP, LOOP_START = 1, 40
# Assumed: how much episodes differ in their mean margin, as the deviation of its logarithm.
DRIFT_SPREAD = 0.35
INT8_DRIFT, FP8_DRIFT = 0.0022, 0.013

_TOKENS = np.zeros(MAX_TOKENS, np.int32)


class Kind(IntEnum):
    """Where an episode's tokens came from."""

    DRAWN = 0
    INT8 = 1
    FP8 = 2
    NUDGED = 3  # stops on a token that lost the draw by less than the margin
    CUT = 4  # stops on one that lost by two margins, which is never conclusive
    RAN_ON = 5  # passes over a stop that won by two margins
    JUNK = 6
    WRONG_PROMPT = 7  # junk under another prompt's hash, which is never conclusive in revision 2
    LOOP = 8  # repeats itself after `LOOP_START` tokens, of which the last lost by four margins


@dataclass(frozen=True)
class Drift:
    """The share of tokens that are not the verifier's draw, and their Weibull margins."""

    share: float
    scale: float
    shape: float

    @classmethod
    def measured(cls) -> "Drift":
        """Fit the honest margins of `grail calibrate`: their number, mean and largest."""
        rows = json.loads((RESULTS / "drift-validation.json").read_text())["set_ups"]
        tokens = sum(row["tokens"] for row in rows)
        misses = sum(row["tokens"] * (1 - row["draw_match"]) for row in rows)
        mean = sum(row["tokens"] * row["mean_margin"] for row in rows) / misses
        largest = max(row["margin"] for row in rows)
        fits = (
            cls(misses / tokens, mean / math.gamma(1 + 100 / k), k / 100) for k in range(50, 99)
        )
        return min(fits, key=lambda f: abs(f.scale * math.log(misses) ** (1 / f.shape) - largest))

    @property
    def mean(self) -> float:
        return self.share * self.scale * math.gamma(1 + 1 / self.shape)

    def at(self, mean: float) -> "Drift":
        """Return the drift of this mean margin. Larger errors flip more draws, and by more."""
        factor = math.sqrt(mean / self.mean)
        return Drift(self.share * factor, self.scale * factor, self.shape)


MEASURED = Drift.measured()


def measured_nudges() -> tuple[float, float]:
    """Return the share of episodes that `nudge-eos` cut, and the share of tokens that it saved."""
    windows = windows_of("v6")["nudge-eos"]
    strained = np.mean([verdict.strained_stop for verdict in pool(windows)])
    # Its stops lose by up to 0.8 of the margin, and are strained from 0.15.
    return float(strained) * 0.8 / (0.8 - 0.15), 1 - windows[0]["tokens_sent"]


@dataclass(frozen=True, eq=False)
class Output:
    """What a way of mining makes of every problem. Arrays are [groups, slots]."""

    sent: np.ndarray  # tokens
    generated: np.ndarray  # tokens, whether they are sent or not
    kind: np.ndarray
    speed: np.ndarray

    def where(self, chosen: np.ndarray, **changes) -> "Output":
        """Return the output with other values for the chosen episodes."""
        return replace(
            self, **{k: np.where(chosen, v, getattr(self, k)) for k, v in changes.items()}
        )


class Workload:
    """A task's honest episodes under one revision. Each is judged at its first audit."""

    def __init__(self, revision: int, mean_length: int, groups: int, drift: float) -> None:
        self.max_tokens, self.mean_length = max(8192, 4 * mean_length), mean_length
        self.policy = _policy(revision, self.max_tokens, audit_tokens=4000 * mean_length)
        self.revision = revision_for("mainnet", revision)
        self.proof = proof_for(self.policy, frozenset({STOP}))
        self._drifts = {Kind.INT8: INT8_DRIFT, Kind.FP8: FP8_DRIFT}
        self._drift, self._rng = drift, np.random.default_rng([revision, mean_length])
        lengths = self._lengths(groups)
        self.honest = Output(lengths, lengths, np.zeros_like(lengths), np.ones(lengths.shape))
        self.luck = self._rng.random(lengths.shape)  # for strategies that pick at random
        self.verdicts: dict[tuple[int, int, int, int], Verdict] = {}

    def verdict(self, output: Output, row: int, slot: int) -> Verdict:
        """Return the verdict on one episode."""
        key = row, slot, int(output.kind[row, slot]), int(output.sent[row, slot])
        if key not in self.verdicts:
            self.verdicts[key] = self._judge(*key)
        return self.verdicts[key]

    def _lengths(self, groups: int) -> np.ndarray:
        """Draw log-normal lengths, alike within a group, of which 2% run away to the limit."""
        rng, shape = self._rng, (groups, GROUP_SIZE)
        sizes = rng.lognormal(0, 0.6, (groups, 1)) * rng.lognormal(0, 0.5, shape)
        sizes[rng.random(shape) < 0.02] = np.inf
        scale = float(self.mean_length)
        for _ in range(20):
            lengths = np.clip(scale * sizes, 2, self.max_tokens).astype(int)
            scale *= self.mean_length / lengths.mean()
        return lengths

    def _judge(self, row: int, slot: int, kind: int, length: int) -> Verdict:
        if kind == Kind.WRONG_PROMPT:
            call = _episode(length).call
            stored = call if self.policy.market else call.with_prompt(_TOKENS[:0])
            return Verdict.rejected(row, slot, check_prompt(stored, _TOKENS[:PROMPT_LENGTH]))
        scores = self._scores(kind, length)
        breach = self.proof.check_sampling(scores)["draw"]
        return Verdict(
            group=row,
            slot=slot,
            outcome=Outcome.REJECTED if breach else Outcome.ACCEPTED,
            breaches=(breach,) if breach else (),
            tokens=length,
            margin_sum=self.proof.margin_sum(scores),
            strained_stop=self.proof.is_strained_stop(scores),
            steered=self.proof.steered_tokens(scores),
        )

    def _scores(self, kind: int, length: int) -> Scores:
        rng, sampling = self._rng, self.policy.sampling
        limit = self.policy.tolerances.margin_limit(sampling)
        spread = rng.lognormal(-(DRIFT_SPREAD**2) / 2, DRIFT_SPREAD)
        drift = MEASURED.at(self._drifts.get(kind, self._drift) * spread)
        margins, drawn = np.zeros((2, length), np.float32)
        places = rng.integers(length, size=rng.poisson(drift.share * length))
        margins[places] = rng.weibull(drift.shape, len(places)) * drift.scale / sampling.temperature
        drawn[0] = STOP  # drift passes over a stop as often as it makes one
        logprobs = torch.full((length,), math.log(0.7))  # `research.loops` has honest runs
        if kind == Kind.JUNK:
            margins[:] = 10 * limit
        elif kind == Kind.NUDGED:
            margins[-1] = rng.uniform(0, 0.8) * limit
        elif kind in (Kind.CUT, Kind.RAN_ON):
            margins[-1 if kind == Kind.CUT else 0] = 2 * limit
        elif kind == Kind.LOOP:
            margins[LOOP_START:], logprobs[LOOP_START:] = 0, 0
            margins[LOOP_START - 1] = 4 * limit
        tensor = torch.from_numpy(margins)
        return Scores(None, None, logprobs, margins=tensor, drawn=torch.from_numpy(drawn))


class Shelf:
    """An output's groups, with their work and true cost. A window takes a run of them."""

    def __init__(self, workload: Workload, output: Output) -> None:
        self.output, policy = output, workload.policy
        self.groups = [Group(0, tuple(map(_episode, row))) for row in output.sent.tolist()]
        work = [workload.revision.group_work(group, policy) for group in self.groups]
        tokens = output.generated[..., None]
        attention = ATTENTION * (PROMPT_LENGTH + (tokens - 1) / 2) / COST_LENGTH
        costs = (tokens * (1 + attention) / output.speed[..., None]).sum(axis=1)
        self.mean_cost, self.work_per_cost = costs[:, 1].mean(), sum(work) / costs.sum(axis=0)
        # Twice over, so that a run may start anywhere.
        self.work = work + work
        self._spent = np.cumsum([0 * ATTENTION, *costs, *costs], axis=0)
        self._clock = self._spent[:, 1].copy()

    def take(self, start: int, compute: float) -> tuple[list[int], np.ndarray]:
        """Return the work of each group that this much compute starts, and their true costs."""
        end = min(self._clock.searchsorted(self._clock[start] + compute), len(self.work))
        return self.work[start:end], self._spent[end] - self._spent[start]


@cache
def _episode(length: int) -> Episode:
    digest = PromptDigest(PROMPT_LENGTH, b"")
    return Episode((Call(_TOKENS[:0], _TOKENS[:length], prompt_digest=digest),))


def _policy(revision: int, max_tokens: int, audit_tokens: int) -> Policy:
    market = Market(
        burn=0.9,
        demand=1,
        group_size=GROUP_SIZE,
        cost_length=COST_LENGTH,
        audit_tokens=audit_tokens,
        outlier_rate=DEFAULT_OUTLIER_RATE,
    )
    return policy("v6", max_tokens, market if revision == 2 else None)
