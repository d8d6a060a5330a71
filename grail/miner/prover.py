"""The proof pass, and the jobs that a proof worker is given."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from grail.memory.roles import require_scorer
from grail.model.language_model import LanguageModel
from grail.proof import Proof
from grail.protocol.episode import Call, Evidence, Floats, Group
from grail.protocol.errors import ConfigError
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Breach

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ProofJob:
    """Calls to prove. If the proof knows the policy's sampling, they are self-checked too."""

    checkpoint: Path
    proof: Proof
    calls: Sequence[Call]
    assignment: Assignment


@dataclass(frozen=True, eq=False)
class ProofResult:
    """One call's evidence, and what the self-check found."""

    evidence: Evidence
    breach: Breach | None = None
    margins: Floats | None = None


def prove(
    model: LanguageModel, proof: Proof, calls: Sequence[Call], assignment: Assignment
) -> list[Evidence]:
    """Return each call's evidence, without a self-check."""
    results = _prove(model, replace(proof, sampling=None), calls, assignment)
    return [result.evidence for result in results]


def with_evidence(group: Group, evidence: Sequence[Evidence]) -> Group:
    """Return the group with each episode's evidence."""
    pairs = zip(group.episodes, evidence, strict=True)
    return replace(group, episodes=tuple(replace(each, evidence=own) for each, own in pairs))


def run_job(model: LanguageModel, job: ProofJob | Path) -> list[ProofResult]:
    """Load the job's checkpoint, and prove its calls. A path is only a checkpoint to load."""
    if isinstance(job, Path):
        require_scorer("a prover", model.device_config, job, None)  # it halves what does not fit
        model.load(job)
        return []
    model.load(job.checkpoint)
    return _prove(model, job.proof, job.calls, job.assignment)


def _prove(
    model: LanguageModel, proof: Proof, calls: Sequence[Call], assignment: Assignment
) -> list[ProofResult]:
    """Calls that do not fit the device's memory together are proved in halves."""
    with suppress(torch.OutOfMemoryError):  # leaving the handler frees what the attempt held
        return [
            ProofResult(
                proof.evidence(scores, assignment.randomness),
                next(filter(None, proof.check_sampling(scores).values()), None),
                None if scores.margins is None else scores.margins.numpy(),
            )
            for scores in proof.score(model, calls, assignment.noise)
        ]
    if len(calls) == 1:
        tokens = len(calls[0].prompt) + len(calls[0].completion)
        raise ConfigError(
            f"{model.device} has no memory for one rollout of {tokens} tokens: "
            "give the proof worker a device of its own, or a larger one"
        )
    log.warning("%s is out of memory: proving the group in halves", model.device)
    halves = (calls[: len(calls) // 2], calls[len(calls) // 2 :])
    return [result for half in halves for result in _prove(model, proof, half, assignment)]
