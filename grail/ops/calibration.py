"""Calibration: measure honest drift and cheats on a model, and propose tolerances."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from grail.envs.task import Task
from grail.generate.config import EngineConfig
from grail.generate.engine import Engine
from grail.generate.launch import open_engine
from grail.generate.rollouts import GroupRequest, claim_rewards, generate_groups
from grail.generate.torch_engine import TorchEngine
from grail.miner.prover import prove, with_evidence
from grail.model.attention import Attend
from grail.model.device import DeviceConfig
from grail.model.files import resolve_model
from grail.model.language_model import LanguageModel
from grail.model.quantization import is_layer_matrix, rounded
from grail.network.wallet import Hotkey
from grail.proof import PROOFS, proof_for
from grail.proof.base import logprob_error, raw_logprobs
from grail.proof.v6 import challenged_positions, compare_sketch
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Floats, Group, evidence_of
from grail.protocol.errors import ConfigError, ProtocolViolationError
from grail.protocol.hashing import tagged_hash
from grail.protocol.policy import TOLERANCE_BOUNDS, Policy
from grail.protocol.revision import Tally, revision_for
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Outcome, Verdict
from grail.submissions.writer import sign_group
from grail.trainer.config import RunConfig
from grail.trainer.run import Run
from grail.verifier import Verifier

_SHORT_LENGTHS = (1, 2, 3, 8, 16, 32, 64, 128)
_CHEAT_TOKENS = 64
# A calibration sees thousands of tokens, and a validator billions: the tail needs room.
_HEADROOM = {"margin": 2, "mean_margin": 4, "sketch_error": 2}


@dataclass(frozen=True)
class Numerics:
    """A way to compute a model, such as other people's software or a shortcut has."""

    dtype: Literal["bfloat16", "float32"] = "bfloat16"
    eager: bool = False  # attention
    bits: int | None = None  # of quantised weights

    def __str__(self) -> str:
        if self.bits:
            return f"int{self.bits}"
        precision = "bf16" if self.dtype == "bfloat16" else "fp32"
        return f"{precision} {'eager' if self.eager else 'sdpa'}"

    def load(self, folder: Path, device: DeviceConfig) -> LanguageModel:
        """Load a model that computes in this way."""
        kind = _EagerModel if self.eager else LanguageModel
        model = kind(device.model_copy(update={"dtype": self.dtype}), may_upcast=not self.bits)
        model.load(folder)
        for name, weight in model.module.named_parameters():
            if self.bits and is_layer_matrix(name, weight):
                weight.data = rounded(weight.data, self.bits)
        return model


@dataclass(frozen=True)
class Scenario:
    """How a miner and its verifier compute, and how the miner cheats, if it does."""

    miner: Numerics
    verifier: Numerics
    batch_groups: int
    cheat: str | None = None
    temperature_scale: float = 1
    swaps_seeds: bool = False
    server: Engine | None = None  # generates in the miner's place

    def __str__(self) -> str:
        return self.cheat or f"{self.server.noise if self.server else self.miner} / {self.verifier}"

    def group_lengths(self, groups: int, max_tokens: int) -> Mapping[int, int]:
        """Count groups by token limit: one at the longest, one at a quarter, and the rest short."""
        if self.cheat:
            return {min(_CHEAT_TOKENS, max_tokens): min(groups, self.batch_groups)}
        short = [length for length in reversed(_SHORT_LENGTHS) if length <= max_tokens]
        long = [max_tokens, max(1, max_tokens // 4)]
        return Counter([*long, *islice(cycle(short), groups)][:groups])


_BF16, _FP32 = Numerics(), Numerics("float32")
_HONEST = (
    Scenario(_BF16, _BF16, 4),
    Scenario(_BF16, _FP32, 3),
    Scenario(_FP32, _BF16, 2),
    Scenario(Numerics(eager=True), _BF16, 1),
    Scenario(Numerics(eager=True), Numerics("float32", eager=True), 4),
    Scenario(_BF16, Numerics(eager=True), 2),
)
_CHEATING = (
    Scenario(Numerics(bits=8), _BF16, 4, "int8"),
    Scenario(Numerics(bits=4), _BF16, 4, "int4"),
    Scenario(_BF16, _BF16, 4, "0.7 of the temperature", temperature_scale=0.7),
    Scenario(_BF16, _BF16, 4, "another seed", swaps_seeds=True),
)


@dataclass(frozen=True, eq=False)
class Measurement:
    """One episode's verdict, with the distances that its checks compare with their limits."""

    verdict: Verdict
    margins: Floats
    sketch_error: float
    logprob_error: float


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
    sketch_error: float  # the largest
    median_sketch_error: float
    logprob_error: float  # the largest
    # Under the tolerances in force:
    rejected: int
    rejected_by: dict[str, int]
    strained_stops: int
    audits: int
    failed_audits: int


@dataclass(frozen=True)
class Calibration:
    """Each scenario's result, and the tolerances that the honest ones call for."""

    model: str
    engine: str
    device: str
    policy: Policy
    results: list[ScenarioResult]

    @property
    def tolerances(self) -> dict[str, float]:
        """The proposal: what honest drift needs, rounded up to two digits and within bounds."""
        proposal = {}
        for name, (_, high) in TOLERANCE_BOUNDS.items():
            needed = self._needed(name)
            unit = 10 ** (math.floor(math.log10(needed)) - 1)
            proposal[name] = min(high, float(f"{math.ceil(needed / unit - 1e-9) * unit:.2g}"))
        return proposal

    @property
    def over_bounds(self) -> list[str]:
        """The tolerances of which honest drift needs more than the protocol allows."""
        return [name for name, (_, high) in TOLERANCE_BOUNDS.items() if self._needed(name) > high]

    def as_json(self) -> dict[str, object]:
        """Return what `grail calibrate --json` prints."""
        return {
            "model": self.model,
            "engine": self.engine,
            "device": self.device,
            "temperature": self.policy.sampling.temperature,
            "in_force": self.policy.tolerances.model_dump(),
            "set_ups": [asdict(result) for result in self.results],
            "tolerances": self.tolerances,
        }

    def _needed(self, name: str) -> float:
        worst: float = max(getattr(result, name) for result in self.results if result.honest)
        return max(TOLERANCE_BOUNDS[name][0], _HEADROOM[name] * worst)


def calibrate(
    config: RunConfig,
    engine: EngineConfig,
    device: DeviceConfig,
    log_folder: Path,
    rollouts: int,
    seed: int,
    cheats: bool,
    progress: Callable[[Sequence[Scenario]], Iterable[Scenario]] = iter,
) -> Calibration:
    """Measure about this many honest rollouts, and a few of each cheat if `cheats`."""
    if "draw" not in PROOFS[config.proof].checks:
        raise ConfigError(
            f"proof {config.proof}'s tolerances are fixed, so there is nothing to calibrate"
        )
    run = Run.of(config.model_copy(update={"train_model_mode": "hf"}))
    bf16 = device.model_copy(update={"dtype": "bfloat16"}).activate()
    folder = resolve_model(str(run.origin))
    task, results = run.task(folder), []
    with open_engine(engine, device, log_folder) as opened:
        server = None if isinstance(opened, TorchEngine) else opened
        served = [Scenario(_BF16, verifier, 0, server=server) for verifier in (_BF16, _FP32)]
        honest = served if server else _HONEST
        groups = math.ceil(rollouts / MAINNET.group_size / len(honest))
        for scenario in progress([*honest, *(_CHEATING if cheats else ())]):
            measurements = list(_measure(scenario, task, folder, bf16, groups, seed))
            results.append(_summarize(scenario, measurements, task.policy))
    name = server.noise if server else "torch"
    return Calibration(str(run.origin), name, device.device, task.policy, results)


def _measure(
    scenario: Scenario, task: Task, folder: Path, device: DeviceConfig, groups: int, seed: int
) -> Iterator[Measurement]:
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

    for length, size in scenario.group_lengths(groups, sampling.max_tokens).items():
        limited = task.resampled(max_tokens=length)
        mined = limited.resampled(temperature=scenario.temperature_scale * sampling.temperature)
        verifier = Verifier(auditor, proof_for(limited.policy, task.tokenizer.stop_ids), limited)
        requests = [
            GroupRequest.assigned(limited, assignment, number, MAINNET.group_size)
            for number in islice(numbers, size)
        ]
        if scenario.swaps_seeds:
            requests = [replace(request, seeds=request.seeds[::-1]) for request in requests]
        # The engine ends first, since the prover shares its model and its cores.
        for request, group in list(generate_groups(engine, mined, requests)):
            graded = claim_rewards(mined, request.prompt, group)
            evidence = prove(miner, verifier.proof, group.calls, assignment)
            signed = sign_group(hotkey, verifier.proof, assignment, with_evidence(graded, evidence))
            yield from _verify(verifier, assignment, signed)


def _verify(verifier: Verifier, assignment: Assignment, group: Group) -> Iterator[Measurement]:
    challenge = tagged_hash("calibration", assignment.randomness)
    # Uneven batches, as an audit never has the prover's.
    for slots in (range(1), range(1, 5), range(5, len(group.episodes))):
        for result in verifier.verify(assignment, group, slots, challenge):
            verdict, scores = result.verdict, result.scores
            if scores is None or scores.margins is None:
                raise ProtocolViolationError(f"our own rollout failed {verdict.breaches[0]}")
            episode = group.episodes[verdict.slot]
            binding = verifier.proof.binding(assignment, group.number, verdict.slot, episode)
            positions = challenged_positions(verdict.tokens, challenge, binding)
            evidence = evidence_of(episode)
            yield Measurement(
                verdict,
                scores.margins.numpy(),
                compare_sketch(evidence.sketch, scores.predicting_states).error,
                logprob_error(evidence.logprobs, raw_logprobs(scores), positions),
            )


def _summarize(
    scenario: Scenario, measurements: Sequence[Measurement], policy: Policy
) -> ScenarioResult:
    margins = np.concatenate([each.margins for each in measurements]) * policy.sampling.temperature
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
        sketch_error=max(each.sketch_error for each in measurements),
        median_sketch_error=float(np.median([each.sketch_error for each in measurements])),
        logprob_error=max(each.logprob_error for each in measurements),
        rejected=sum(verdict.outcome == Outcome.REJECTED for verdict in verdicts),
        rejected_by=dict(Counter(breach.check for v in verdicts for breach in v.breaches)),
        strained_stops=sum(verdict.strained_stop for verdict in verdicts),
        audits=len(failures),
        failed_audits=sum(failures),
    )


def _failures(verdicts: Sequence[Verdict], policy: Policy) -> list[bool]:
    """Judge the verdicts as one miner's audits: by slot across groups, then group by group."""
    revision = revision_for(MAINNET.preset, policy.revision)
    honest_rate = PROOFS[policy.proof].honest_rejection_rate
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


class _EagerModel(LanguageModel):
    """A model whose attention rounds as that of `transformers`' eager implementation does."""

    @property
    def attention_dtype(self) -> torch.dtype:
        return self.dtype

    def hidden_states(self, input_ids: Tensor, position_ids: Tensor, attend: Attend) -> Tensor:
        def eagerly(layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
            with _EagerAttention(self.dtype):
                return attend(layer, query, key, value, scale)

        return super().hidden_states(input_ids, position_ids, eagerly)


class _EagerAttention(TorchFunctionMode):
    """Replaces the fused kernel with `transformers`' eager steps, which round the scores."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not torch.nn.functional.scaled_dot_product_attention:
            return function(*args, **(kwargs or {}))
        query, key, value = (tensor.to(self._dtype) for tensor in args[:3])
        key, value = (t.repeat_interleave(query.shape[1] // t.shape[1], 1) for t in (key, value))
        scores = query @ key.transpose(2, 3) * kwargs["scale"]
        rows, columns = scores.shape[2:]  # our only mask is the causal one
        visible = scores.new_ones((rows, columns), dtype=torch.bool).tril_(columns - rows)
        scores.masked_fill_(~visible, -torch.inf)
        return scores.softmax(dim=3, dtype=torch.float32).to(self._dtype) @ value
