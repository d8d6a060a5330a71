"""Mines and audits groups under one set-up, and keeps each rollout's raw measurements."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import count, cycle, islice
from pathlib import Path

import torch

from grail.envs.task import Task
from grail.generate.engine import Engine
from grail.generate.groups import assigned_order, generate_groups
from grail.generate.torch_engine import TorchEngine
from grail.miner.proof import ProofJob, assemble, prove, rewards_of
from grail.model.device import Placement
from grail.network.wallet import Hotkey
from grail.ops.calibration.variants import Variant
from grail.protocol.binding import binding
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Floats, Group
from grail.protocol.errors import ProtocolViolationError
from grail.protocol.hashing import tagged_hash
from grail.protocol.logprobs import challenged_positions, logprob_error
from grail.protocol.seeds import Assignment
from grail.protocol.sketch import compare_sketch
from grail.protocol.verdict import Verdict
from grail.submissions.writer import sign_group
from grail.verify.examine import Rules
from grail.verify.verifier import Verifier, examine_group

_SHORT = (1, 2, 3, 8, 16, 32, 64, 128)
_CHEAT_TOKENS = 64


@dataclass(frozen=True)
class SetUp:
    miner: Variant
    verifier: Variant
    batch_groups: int
    cheat: str | None = None
    cooling: float = 1
    reseeded: bool = False
    server: Engine | None = None  # generates in the miner's place

    def __str__(self) -> str:
        return self.cheat or f"{self.server.noise if self.server else self.miner} / {self.verifier}"


_BF16, _FP32 = Variant(), Variant(torch.float32)
HONEST = (
    SetUp(_BF16, _BF16, 4),
    SetUp(_BF16, _FP32, 3),
    SetUp(_FP32, _BF16, 2),
    SetUp(Variant(eager=True), _BF16, 1),
    SetUp(Variant(eager=True), Variant(torch.float32, eager=True), 4),
    SetUp(_BF16, Variant(eager=True), 2),
)
CHEATING = (
    SetUp(Variant(bits=8), _BF16, 4, "int8"),
    SetUp(Variant(bits=4), _BF16, 4, "int4"),
    SetUp(_BF16, _BF16, 4, "0.7 of the temperature", cooling=0.7),
    SetUp(_BF16, _BF16, 4, "another seed", reseeded=True),
)


def honest_set_ups(engine: Engine) -> tuple[SetUp, ...]:
    if isinstance(engine, TorchEngine):
        return HONEST
    return tuple(SetUp(_BF16, verifier, 0, server=engine) for verifier in (_BF16, _FP32))


@dataclass(frozen=True, eq=False)
class Trial:
    verdict: Verdict
    margins: Floats
    sketch_error: float
    logprob_error: float


def group_lengths(set_up: SetUp, groups: int, max_tokens: int) -> Mapping[int, int]:
    """Groups by token limit: one at the longest, one at a quarter of it, and the rest short."""
    if set_up.cheat:
        return {min(_CHEAT_TOKENS, max_tokens): min(groups, set_up.batch_groups)}
    short = [length for length in reversed(_SHORT) if length <= max_tokens]
    long = [max_tokens, max(1, max_tokens // 4)]
    return Counter([*long, *islice(cycle(short), groups)][:groups])


def run_trials(
    set_up: SetUp, task: Task, folder: Path, placement: Placement, groups: int, seed: int
) -> Iterator[Trial]:
    miner, auditor = set_up.miner.load(folder, placement), set_up.verifier.load(folder, placement)
    engine, hotkey = (
        set_up.server or TorchEngine(miner, set_up.batch_groups),
        Hotkey.from_seed(bytes(32)),
    )
    engine.load(folder, task.policy.context_length)
    randomness = tagged_hash("calibration", seed, str(set_up))
    assignment = Assignment(hotkey.address, 0, randomness, "", engine.noise, "v6")
    sampling, numbers = task.policy.sampling, count()

    for length, number in group_lengths(set_up, groups, sampling.max_tokens).items():
        limited = task.resampled(max_tokens=length)
        mined = limited.resampled(temperature=set_up.cooling * sampling.temperature)
        orders = [
            assigned_order(limited, assignment, n, MAINNET.group_size)
            for n in islice(numbers, number)
        ]
        if set_up.reseeded:
            orders = [replace(order, seeds=order.seeds[::-1]) for order in orders]
        for draft in generate_groups(engine, mined, orders):
            job = ProofJob.pack(folder, assignment, draft.order.prompt.tokens, draft.completions)
            group = sign_group(
                hotkey, assignment, assemble(draft, rewards_of(draft), prove(miner, job))
            )
            yield from _audit(Verifier(auditor, limited), assignment, group)


def _audit(verifier: Verifier, assignment: Assignment, group: Group) -> Iterator[Trial]:
    rules, challenge = Rules.of(verifier.task), tagged_hash("calibration", assignment.randomness)
    # Uneven batches, as an audit never has the prover's.
    for slots in (range(1), range(1, 5), range(5, len(group.rollouts))):
        results = examine_group(verifier.model, rules, assignment, group, slots, challenge)
        for slot, result in zip(slots, results, strict=True):
            rollout, scores = group.rollouts[slot], result.scores
            if scores is None or scores.margins is None:
                raise ProtocolViolationError(f"our own rollout failed {result.breaches[0]}")
            signed = binding(assignment, group, slot)
            positions = challenged_positions(len(rollout.tokens), challenge, signed)
            yield Trial(
                verifier.verdict(group.number, slot, result),
                scores.margins,
                compare_sketch(rollout.sketch, scores.states).error,
                logprob_error(rollout.logprobs, scores.logprobs, positions),
            )
