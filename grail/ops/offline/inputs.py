"""Gathers what the checks need, and says what is missing."""

from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel

from grail.checkpoint.manifest import CheckpointManifest
from grail.checkpoint.weights import Weights
from grail.envs.task import Task
from grail.model.tokenizer import Tokenizer
from grail.ops.offline.own import OwnSubmission, read_limited
from grail.protocol.constants import MAINNET
from grail.protocol.errors import ConfigError, MalformedError, UnknownRevisionError
from grail.protocol.policy import Policy, Sampling
from grail.protocol.schema import parse_json
from grail.public_network.submission import PublicSubmission
from grail.verify.examine import Rules


class _PublicParameters(BaseModel):
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    repetition_penalty: float


class _PublicMetadata(BaseModel):
    generation_params: _PublicParameters


@dataclass
class Inputs:
    rules: Rules
    tokenizer: Tokenizer | None
    notes: list[str] = field(default_factory=list)


def gather_inputs(
    submission: OwnSubmission | PublicSubmission, model_folder: Path, policy_file: Path | None
) -> Inputs:
    tokenizer, notes = None, []
    try:
        tokenizer = Tokenizer(model_folder) if (model_folder / "tokenizer.json").exists() else None
    except ConfigError as error:
        notes.append(str(error))
    if tokenizer is None:
        notes.append("no tokenizer, so prompt, termination and reward are not checked")
    stop_ids = tokenizer.stop_ids if tokenizer else None

    if isinstance(submission, PublicSubmission):
        notes.append("prompt and reward are not checked: the public network's tasks are not ours")
        if policy_file is None:
            notes.append("no --policy, so termination and distribution are not checked")
        sampling = _public_sampling(policy_file) if policy_file else None
        return Inputs(Rules("v5", sampling=sampling, stop_ids=stop_ids), tokenizer, notes)

    proof = submission.manifest.proof
    checkpoint = submission.checkpoint(policy_file)
    if checkpoint is None:
        notes.append("no --policy, so only proofs are checked, under the default tolerances")
        return Inputs(Rules(proof), tokenizer, notes)
    policy = checkpoint.policy
    notes.append(
        f"the miner names this policy, by {checkpoint.hotkey}: check that it is the trainer"
    )
    if policy.proof != proof:
        raise ConfigError(f"the policy is for proof {policy.proof}, and the file holds {proof}")
    if Weights.open(model_folder).hash() != checkpoint.weights_hash:
        notes.append("the model's weights are not the checkpoint's, so honest rollouts may fail")
    task = _task(policy, model_folder, notes) if tokenizer else None
    rules = Rules(proof, policy.tolerances, policy.sampling, stop_ids if task else None, task)
    return Inputs(rules, tokenizer, notes)


def _task(policy: Policy, model_folder: Path, notes: list[str]) -> Task | None:
    try:
        return Task.open(policy, model_folder)
    except (ConfigError, MalformedError, UnknownRevisionError) as error:
        notes.append(f"prompt, termination and reward are not checked: {error}")
        return None


def _public_sampling(path: Path) -> Sampling:
    """From the `metadata.json` of one of the public network's checkpoints."""
    data = read_limited(path, CheckpointManifest.MAX_BYTES).removeprefix(b"\xef\xbb\xbf")
    given = parse_json(_PublicMetadata, data, path.name).generation_params
    given.max_tokens = min(given.max_tokens, MAINNET.token_cap)
    return parse_json(Sampling, given.model_dump_json().encode(), path.name)
