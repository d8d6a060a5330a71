"""Calibration: measure honest drift and cheats on a model, and propose tolerances."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from itertools import count, islice
from pathlib import Path
from statistics import fmean

import numpy as np

from grail.envs.task import Task
from grail.generate.admission import admit
from grail.generate.config import EngineConfig
from grail.generate.engine import SamplingParams
from grail.generate.launch import EnginePlan
from grail.generate.rollouts import GroupRequest, claim_rewards, generate_tokens
from grail.generate.torch_engine import TorchEngine
from grail.memory.sizes import Shape
from grail.miner.prover import prove, with_evidence
from grail.model.device import DeviceConfig
from grail.model.files import resolve_model
from grail.network.wallet import Hotkey
from grail.ops.scenarios import BF16, CHEATING, FP32, HONEST, Batch, Scenario
from grail.proof import PROOFS, proof_for
from grail.proof.base import logprob_error, raw_logprobs
from grail.proof.draw import GROSS_MARGIN
from grail.proof.v6 import challenged_positions, compare_sketch
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Call, Episode, Floats, Group
from grail.protocol.errors import ConfigError, ProtocolViolationError
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import OUTLIER_RATE_BOUNDS, TOLERANCE_BOUNDS, Policy
from grail.protocol.revision import Tally, revision_for
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Outcome, Verdict
from grail.submissions.writer import sign_group
from grail.trainer.config import RunConfig
from grail.trainer.run import Run
from grail.verifier import Verifier

# A calibration sees thousands of tokens, and a validator billions: the tail needs room.
_HEADROOM = {"margin": 2, "mean_margin": 4, "sketch_error": 2, "outlier_rate": 4}
_BOUNDS = TOLERANCE_BOUNDS | {"outlier_rate": OUTLIER_RATE_BOUNDS}
_UNSEEN_OUTLIERS = 3  # a rate that predicts more than this would hardly have given none
_TAIL = 1e-3  # the share of a mixture's margins that are left to the outlier rate
_AUDITS = 200  # of each size, for the credit that a scenario loses


@dataclass(frozen=True, eq=False)
class Measurement:
    """One episode's verdict, with the distances that its checks compare with their limits."""

    verdict: Verdict
    margins: Floats
    sketch_error: float | None = None  # under a proof that has evidence
    logprob_error: float | None = None


@dataclass(frozen=True)
class ScenarioResult:
    """A scenario's statistics. Margins are at temperature 1, like the tolerances."""

    set_up: str
    honest: bool
    rollouts: int
    tokens: int
    shortest: int
    longest: int
    draw_match: float
    mean_margin: float
    margin: float  # the largest
    sketch_error: float | None  # the largest
    median_sketch_error: float | None
    logprob_error: float | None  # the largest
    # Under the tolerances in force:
    outliers: int  # tokens over the margin
    rejected: int
    rejected_by: dict[str, int]
    strained_stops: int
    audits: int
    failed_audits: int
    credit_lost: float  # a share, in the smallest or the largest audits, whichever lose more


@dataclass(frozen=True)
class Calibration:
    """Each scenario's result, and the tolerances that the honest ones call for."""

    model: str
    engine: str
    device: str
    policy: Policy
    results: list[ScenarioResult]
    margins: Sequence[Floats]  # each honest scenario's, at temperature 1
    has_experts: bool = False

    @property
    def tolerances(self) -> dict[str, float]:
        """The proposal: what honest drift needs, rounded up to two digits and within bounds."""
        return {name: _proposed(name, needed) for name, needed in self._needs().items()}

    @property
    def over_bounds(self) -> list[str]:
        """The tolerances of which honest drift needs more than the protocol allows."""
        return [name for name, needed in self._needs().items() if needed > _BOUNDS[name][1]]

    @property
    def in_force(self) -> dict[str, float]:
        """The tolerances that the policy's proof reads."""
        stated = self.policy.tolerances.model_dump()
        if market := self.policy.market:
            del stated["sketch_error"]
            stated["outlier_rate"] = market.outlier_rate
        return stated

    @property
    def credit_lost(self) -> float:
        """The share of their credit that the honest scenarios lose, on average."""
        return fmean(result.credit_lost for result in self.results if result.honest)

    def as_json(self) -> dict[str, object]:
        """Return what `grail calibrate --json` prints."""
        return {
            "model": self.model,
            "engine": self.engine,
            "device": self.device,
            "temperature": self.policy.sampling.temperature,
            "revision": self.policy.revision,
            "in_force": self.in_force,
            "set_ups": [asdict(result) for result in self.results],
            "credit_lost": self.credit_lost,
            "tolerances": self.tolerances,
        }

    def _needs(self) -> dict[str, float]:
        """The others are measured against the margin that is proposed.

        A token that changes its expert has a margin far beyond the rest. Where the revision allows
        outliers, the margin leaves that tail to them, and only keeps it from being gross.
        """

        def need(name: str, seen: float) -> float:
            return max(_BOUNDS[name][0], _HEADROOM[name] * float(seen))

        pooled = np.concatenate(self.margins)
        seen = {"margin": float(pooled.max())}
        if self.has_experts and "outlier_rate" in self.in_force:
            bulk = max(float(np.quantile(each, 1 - _TAIL)) for each in self.margins)
            seen["margin"] = max(bulk, seen["margin"] / GROSS_MARGIN)
        margin = _proposed("margin", need("margin", seen["margin"]))
        seen["mean_margin"] = max(float(each.clip(max=margin).mean()) for each in self.margins)
        seen["outlier_rate"] = (int((pooled > margin).sum()) + _UNSEEN_OUTLIERS) / len(pooled)
        seen["sketch_error"] = max(r.sketch_error or 0 for r in self.results if r.honest)
        return {name: need(name, seen[name]) for name in self.in_force}


def _proposed(name: str, needed: float) -> float:
    """Round a tolerance up to two digits, within its bound."""
    unit = 10 ** (math.floor(math.log10(needed)) - 1)
    return min(_BOUNDS[name][1], float(f"{math.ceil(needed / unit - 1e-9) * unit:.2g}"))


def calibrate(
    config: RunConfig,
    engine: EngineConfig,
    device: DeviceConfig,
    log_folder: Path,
    rollouts: int,
    seed: int,
    cheats: bool,
    progress: Callable[[Sequence[Scenario]], Iterable[Scenario]] = iter,
    long_rollouts: int | None = None,
) -> Calibration:
    """Measure about this many honest rollouts, and a few of each cheat if `cheats`.

    Every second scenario, which is one of each kind of miner, has its share of `long_rollouts`.
    """
    if "draw" not in PROOFS[config.proof].checks:
        raise ConfigError(
            f"proof {config.proof}'s tolerances are fixed, so there is nothing to calibrate"
        )
    run = Run.of(config.model_copy(update={"train_model_mode": "hf"}))
    plan = EnginePlan.of(engine, device).beside()
    bf16 = plan.device.model_copy(update={"dtype": "bfloat16"}).activate()
    folder = resolve_model(str(run.origin))
    task, results, margins = run.task(folder), [], []
    # Drift is the same in every turn, so an agent's problems are answered once.
    task = replace(task, policy=task.policy.model_copy(update={"episode": None}))
    admit(folder)
    with closing(plan.open(log_folder)) as opened:
        server = None if isinstance(opened, TorchEngine) else opened
        served = [Scenario(BF16, verifier, 0, server=server) for verifier in (BF16, FP32)]
        honest = list(served if server else HONEST)
        if long_rollouts is not None:
            share = math.ceil(long_rollouts / len(honest[::2]))
            honest = [replace(s, long_rollouts=0 if n % 2 else share) for n, s in enumerate(honest)]
        size = revision_for(MAINNET.preset, config.revision).constants_for(task.policy).group_size
        groups = math.ceil(rollouts / size / len(honest))
        for scenario in progress([*honest, *(CHEATING if cheats else ())]):
            batches = scenario.batches(groups, size, task.policy.sampling.max_tokens)
            measured = dict(_measure(scenario, task, folder, bf16, batches, seed))
            results.append(_summarize(scenario, measured, task.policy))
            if not scenario.cheat:
                margins.append(_margins(measured, task.policy))
    has_experts = bool(Shape.of_folder(folder).routed)
    name = server.noise if server else "torch"
    return Calibration(
        str(run.origin), name, device.device, task.policy, results, margins, has_experts
    )


def _measure(
    scenario: Scenario,
    task: Task,
    folder: Path,
    device: DeviceConfig,
    batches: Sequence[Batch],
    seed: int,
) -> Iterator[tuple[Group, list[Measurement]]]:
    """Mine and verify a scenario's groups."""
    miner, auditor = scenario.miner.load(folder, device), scenario.verifier.load(folder, device)
    engine = scenario.server or TorchEngine(miner, scenario.batch_groups)
    engine.load(folder, task.policy.context_length)
    hotkey, randomness = (
        Hotkey.from_seed(bytes(32)),
        tagged_hash("calibration", seed, str(scenario)),
    )
    assignment = Assignment(hotkey.address, 0, randomness, "", engine.noise)
    sampling, numbers = task.policy.sampling, count()

    for batch in batches:
        limited = task.resampled(max_tokens=batch.max_tokens)
        mined = limited.resampled(temperature=scenario.temperature_scale * sampling.temperature)
        stop_ids = task.tokenizer.stop_ids if batch.stops else frozenset()
        proof = proof_for(limited.policy, stop_ids)
        requests = [
            GroupRequest.assigned(limited, assignment, number, batch.size)
            for number in islice(numbers, batch.groups)
        ]
        asked = [(r.prompt.tokens, r.seeds[:: -1 if scenario.swaps_seeds else 1]) for r in requests]
        params, images = (
            SamplingParams(mined.policy.sampling, stop_ids),
            [r.prompt.images for r in requests],
        )
        generated = generate_tokens(engine, asked, params, images)
        for request, (prompt, seeds), completions in zip(requests, asked, generated, strict=True):
            pairs = zip(completions, seeds, strict=True)
            calls = (Call(prompt, *pair, images=request.prompt.images) for pair in pairs)
            group = Group(request.number, tuple(Episode((call,)) for call in calls))
            if proof.has_claims:
                evidence = prove(miner, proof, group.calls, assignment)
                proved = with_evidence(claim_rewards(mined, request.prompt, group), evidence)
                group = sign_group(hotkey, proof, assignment, proved)
            # Uneven passes, unlike the miner's. Brief rollouts take one: their prompt is the cost.
            slots = range(batch.size)
            passes = (
                [slots[:1], slots[1:5], slots[5:]] if scenario.long_rollouts is None else [slots]
            )
            yield group, list(_verify(Verifier(auditor, proof, limited), assignment, group, passes))


def _verify(
    verifier: Verifier, assignment: Assignment, group: Group, passes: Iterable[range]
) -> Iterator[Measurement]:
    challenge = tagged_hash("calibration", assignment.randomness)
    for slots in filter(None, passes):
        for result in verifier.verify(assignment, group, slots, challenge):
            verdict, scores = result.verdict, result.scores
            if scores is None or scores.margins is None:
                raise ProtocolViolationError(f"our own rollout failed {verdict.breaches[0]}")
            episode = group.episodes[verdict.slot]
            if (evidence := episode.evidence) is None:
                yield Measurement(verdict, scores.margins.numpy())
                continue
            binding = verifier.proof.binding(assignment, group.number, verdict.slot, episode)
            positions = challenged_positions(verdict.tokens, challenge, binding)
            yield Measurement(
                verdict,
                scores.margins.numpy(),
                compare_sketch(evidence.sketch, scores.predicting_states).error,
                logprob_error(evidence.logprobs, raw_logprobs(scores), positions),
            )


def _margins(measured: Mapping[Group, Sequence[Measurement]], policy: Policy) -> Floats:
    """Return every token's margin, at temperature 1."""
    margins = np.concatenate([each.margins for group in measured.values() for each in group])
    return margins * np.float32(policy.sampling.temperature)


def _summarize(
    scenario: Scenario, measured: Mapping[Group, Sequence[Measurement]], policy: Policy
) -> ScenarioResult:
    measurements = [each for group in measured.values() for each in group]
    margins = _margins(measured, policy)
    sketches = [each.sketch_error for each in measurements if each.sketch_error is not None]
    logprobs = [each.logprob_error for each in measurements if each.logprob_error is not None]
    verdicts = [each.verdict for each in measurements]
    failures = _failures(verdicts, policy)
    return ScenarioResult(
        set_up=str(scenario),
        honest=scenario.cheat is None,
        rollouts=len(measurements),
        tokens=len(margins),
        shortest=min(verdict.tokens for verdict in verdicts),
        longest=max(verdict.tokens for verdict in verdicts),
        draw_match=float((margins == 0).mean()),
        mean_margin=float(margins.mean()),
        margin=float(margins.max()),
        sketch_error=max(sketches, default=None),
        median_sketch_error=float(np.median(sketches)) if sketches else None,
        logprob_error=max(logprobs, default=None),
        outliers=int((margins > policy.tolerances.margin).sum()),
        rejected=sum(verdict.outcome == Outcome.REJECTED for verdict in verdicts),
        rejected_by=dict(Counter(breach.check for v in verdicts for breach in v.breaches)),
        strained_stops=sum(verdict.strained_stop for verdict in verdicts),
        audits=len(failures),
        failed_audits=sum(failures),
        credit_lost=_credit_lost(measured, policy),
    )


def _credit_lost(measured: Mapping[Group, Sequence[Measurement]], policy: Policy) -> float:
    """Audit the groups as one window's, as a miner's on a full subnet and on an empty one."""
    revision, groups = revision_for(MAINNET.preset, policy.revision), list(measured)
    honest_rate = proof_for(policy, None).honest_rejection_rate
    work = [revision.group_work(group, policy) for group in groups]

    def loss(budget: int, trial: int) -> float:
        sample = revision.audit_sample(tagged_hash("calibration", trial), "", work, budget, policy)
        verdicts = []
        for number, points in sample.items():
            own, slots = measured[groups[number]], revision.slots_at(groups[number], points, policy)
            verdicts += [own[slot % len(own)].verdict for slot in slots]  # a long one may be small
        if revision.find_failure(verdicts, Tally(), policy, honest_rate):
            return 1
        return 1 - (revision.window_credit(1, verdicts, policy) or 0)

    budgets = MAINNET.audit_min, revision.audit_sizes({"": len(groups)}, policy)[""]
    return max(fmean(loss(budget, trial) for trial in range(_AUDITS)) for budget in budgets)


def _failures(verdicts: Sequence[Verdict], policy: Policy) -> list[bool]:
    """Judge the verdicts as one miner's audits: by slot across groups, then group by group."""
    revision = revision_for(MAINNET.preset, policy.revision)
    honest_rate = proof_for(policy, None).honest_rejection_rate
    by_slot, by_group = defaultdict(list), defaultdict(list)
    for verdict in verdicts:
        by_slot[verdict.slot].append(verdict)
        by_group[verdict.group].append(verdict)
    failures = []
    for windows in (list(by_slot.values()), list(by_group.values())):
        for index, audit in enumerate(windows):
            recent = windows[max(0, index + 1 - MAINNET.history_windows) : index]
            earlier = sum(map(Tally.of, recent), Tally())
            failures.append(revision.find_failure(audit, earlier, policy, honest_rate) is not None)
    return failures
