"""Re-checks a submission from its files, and says which checks lack an input."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from grail.checkpoint.manifest import CheckpointManifest
from grail.checkpoint.weights import Weights
from grail.envs.data.rows import Dataset, open_rows
from grail.envs.play import PlayedEpisode
from grail.envs.task import Task
from grail.generate.admission import admit
from grail.generate.transcript import turns_of
from grail.model.device import DeviceConfig, require_devices
from grail.model.files import data_file, resolve_model
from grail.model.language_model import LanguageModel
from grail.model.tokenizer import Tokenizer
from grail.network.signed import Envelope
from grail.proof import PROOFS, Proof, proof_for
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Group
from grail.protocol.errors import (
    ConfigError,
    GrailError,
    MalformedError,
    OutageError,
    UnknownRevisionError,
)
from grail.protocol.policy import Policy
from grail.protocol.revision import revision_for
from grail.protocol.verdict import Breach, Findings
from grail.public_network.checkpoints import read_sampling
from grail.public_network.parquet import MAGIC, read_parquet
from grail.public_network.submission import EpisodeResult, PublicSubmission
from grail.runtime.files import read_limited
from grail.submissions import FORMATS, parse_manifest
from grail.submissions.manifest import CHECKPOINT_FILE, MANIFEST_FILE, GroupEntry, Manifest
from grail.submissions.reader import BrokenSealError, read_sealed
from grail.verifier import Verifier
from grail.window import resting_files

_CONTEXT_TOKENS = 8


@dataclass(frozen=True, kw_only=True)
class _PlayedResult(EpisodeResult):
    """An agent's slot, with its replay."""

    episode: PlayedEpisode


@dataclass(frozen=True)
class _SubmissionFolder:
    """A submission in our own format: a manifest, with its parts beside it."""

    folder: Path
    manifest: Manifest
    unsigned: Breach | None

    @classmethod
    def read(cls, path: Path) -> "_SubmissionFolder":
        """Read a manifest. A bad signature is a finding, and no error."""
        data = read_limited(path, max(kind.MAX_BYTES for kind in FORMATS.values()))
        manifest = parse_manifest(Envelope.decode(data, str(path)).body)
        if not manifest.groups:
            raise MalformedError("the manifest lists no groups")
        try:
            manifest.signed_body(data, manifest.hotkey, manifest.window)
        except MalformedError as error:
            return cls(path.parent, manifest, Breach(check="seal", detail=str(error)))
        return cls(path.parent, manifest, None)

    def checkpoint(self, path: Path | None) -> CheckpointManifest | None:
        """Read the checkpoint's manifest at `path`, or else the miner's copy, if it is there."""
        if path is None:
            path = self.folder / CHECKPOINT_FILE
            if not path.exists():
                return None
        data = read_limited(path, CheckpointManifest.MAX_BYTES)
        envelope = Envelope.decode(data, str(path))
        if envelope.digest != self.manifest.checkpoint:
            raise MalformedError(f"{path} is not of the checkpoint that the submission names")
        claimed = CheckpointManifest.parse(envelope.body)
        return CheckpointManifest.open(data, claimed.hotkey, claimed.window)

    def verify(self, verifier: Verifier, challenge: bytes) -> Iterator[EpisodeResult]:
        """Check every slot of every group."""
        market = verifier.task.policy.market if verifier.task else None
        slots = range((market or MAINNET).group_size)
        findings: Findings = {"seal": self.unsigned, "format": None}
        for entry in sorted(self.manifest.groups, key=lambda entry: entry.number):
            try:
                group = self._group(entry, len(slots), verifier)
            except MalformedError as error:
                check = "seal" if isinstance(error, BrokenSealError) else "format"
                broken: Findings = {check: Breach(check=check, detail=str(error))}
                yield from (EpisodeResult(entry.number, slot, broken) for slot in slots)
                continue
            results = verifier.verify(self.manifest.assignment, group, slots, challenge)
            for slot, result in enumerate(results):
                completion = group.episodes[slot].completions
                found = (entry.number, slot, findings | result.findings, completion)
                if isinstance(result.episode, PlayedEpisode):
                    yield _PlayedResult(*found, episode=result.episode)
                else:
                    yield EpisodeResult(*found)

    def _group(self, entry: GroupEntry, size: int, verifier: Verifier) -> Group:
        manifest = self.manifest
        calls, tokens = verifier.task.policy.episode_size if verifier.task else (1, 0)
        manifest.require_size(entry.length, calls, max(tokens, verifier.model.context_length), size)
        data = read_sealed(self._read_range, entry)
        if verifier.task:
            manifest.require_work(data, manifest.work(entry, size), verifier.task.policy)
        return manifest.decode_group(entry.number, data, size)

    def _read_range(self, name: str, offset: int, length: int) -> bytes:
        path = self.folder / name
        with path.open("rb") as file:
            file.seek(min(offset, path.stat().st_size))
            return file.read(length)


def verify_file(
    file: Path,
    model: str,
    policy: Path | None,
    challenge: bytes,
    device: DeviceConfig,
    cache: Path | None = None,
) -> dict[str, Any]:
    """Check a submission of either network, and return what `grail verify --json` prints.

    An exported model has no training rows, so those are also looked for in the `cache`.
    Whatever keeps us from an answer is a `ConfigError`.
    """
    try:
        return _verify(file, model, policy, challenge, device, cache)
    except ConfigError:
        raise
    except (GrailError, OSError) as error:
        raise ConfigError(f"cannot verify {file}: {error}") from None


def _verify(
    file: Path,
    model_name: str,
    policy: Path | None,
    challenge: bytes,
    device: DeviceConfig,
    cache: Path | None,
) -> dict[str, Any]:
    submission = _read(file)  # a bad one is refused before a model loads
    require_devices([device.device])
    folder = resolve_model(model_name, needs_tokenizer=False)
    notes: list[str] = []
    tokenizer, task = _tokenizer(folder, notes), None
    if isinstance(submission, PublicSubmission):
        notes.append("prompt and reward are not checked: the public network's tasks are not ours")
        if policy is None:
            notes.append("no --policy, so termination and distribution are not checked")
        sampling = read_sampling(policy) if policy else None
        proof = submission.proof(sampling, tokenizer.stop_ids if tokenizer else None)
        checks = submission.checks
    else:
        proof, task = _proof_and_task(submission, policy, folder, cache, tokenizer, notes)
        if not (task or submission.manifest.HAS_PROMPTS):
            raise ConfigError(
                f"{file} has no prompts, so it can be checked only with its policy, tokenizer and "
                f"environment: {'; '.join(notes)}"
            )
        checks = ("seal", "format", *proof.checks)

    # On a CPU, fp32 adds no drift of our own, and it is what the public network uses there.
    if (device.device, device.dtype) == ("cpu", "auto"):
        device = device.model_copy(update={"dtype": "float32"})
    admit(folder)
    model = LanguageModel(device.activate())
    model.load(folder)
    results = list(submission.verify(Verifier(model, proof, task), challenge))
    return {
        "rollouts": len(results),
        "checks": {check: _count_outcomes(results, check) for check in checks},
        "failures": [failure for result in results for failure in _failures(result, tokenizer)],
        "notes": notes,
    } | (_shown_episode(results, task) if task else {})


def _shown_episode(results: Sequence[EpisodeResult], task: Task) -> dict[str, Any]:
    """Spell out an agent's first episode that fails a check, or else its first of all."""
    if not (played := [result for result in results if isinstance(result, _PlayedResult)]):
        return {}
    shown = max(played, key=lambda result: any(result.findings.values()))
    turns = [turn.model_dump() for turn in turns_of(shown.episode, None, task.template)]
    place = {"group": shown.group, "slot": shown.slot}
    ending = None if shown.episode.mismatch else shown.episode.ending
    return {"episode": place | {"turns": turns, "ending": ending}}


def _read(file: Path) -> _SubmissionFolder | PublicSubmission:
    if file.is_dir():
        file = file / MANIFEST_FILE
    elif file.match("part-*.bin"):
        file = file.with_name(MANIFEST_FILE)
    with file.open("rb") as opened:
        is_parquet = opened.read(len(MAGIC)) == MAGIC
    return PublicSubmission(read_parquet(file)) if is_parquet else _SubmissionFolder.read(file)


def _tokenizer(folder: Path, notes: list[str]) -> Tokenizer | None:
    try:
        if (folder / "tokenizer.json").exists():
            return Tokenizer(folder)
    except ConfigError as error:
        notes.append(str(error))
    notes.append("no tokenizer, so prompt, termination and reward are not checked")
    return None


def _proof_and_task(
    submission: _SubmissionFolder,
    policy_file: Path | None,
    folder: Path,
    cache: Path | None,
    tokenizer: Tokenizer | None,
    notes: list[str],
) -> tuple[Proof, Task | None]:
    """Return as much of the window's rules as the files give, and note what is missing."""
    version, checkpoint = submission.manifest.proof, submission.checkpoint(policy_file)
    if checkpoint is None:
        notes.append("no --policy, so only proofs are checked, under the default tolerances")
        return PROOFS[version](), None
    policy, task = checkpoint.policy, None
    notes.append(
        f"the miner names this policy, by {checkpoint.hotkey}: check that it is the trainer"
    )
    if policy.proof != version:
        raise ConfigError(f"the policy is for proof {policy.proof}, and the file holds {version}")
    if (
        submission.manifest.format
        != revision_for(checkpoint.preset, policy.revision).submission_format
    ):
        raise ConfigError(f"the submission's format is not that of revision {policy.revision}")
    if Weights.open(folder).hash() != checkpoint.weights_hash:
        notes.append("the model's weights are not the checkpoint's, so honest rollouts may fail")
    try:
        if tokenizer:
            opened = Task.open(policy, folder, _cached_rows(policy, folder, cache))
            task = opened.with_resting(_cached_resting(checkpoint, folder, cache))
    except (ConfigError, MalformedError, UnknownRevisionError) as error:
        notes.append(f"prompt, termination and reward are not checked: {error}")
    return proof_for(policy, task.tokenizer.stop_ids if task else None), task


def _cached_rows(policy: Policy, model: Path, cache: Path | None) -> dict[str, Dataset]:
    """Open, by digest, the policy's data that the model's folder lacks."""
    found = {}
    for digest in filter(None, (spec.data_digest for spec in policy.envs)):
        if cache and not (model / data_file(digest)).exists():
            if not (file := next(cache.rglob(data_file(digest)), None)):
                raise ConfigError(
                    f"the policy's data is neither in {model} nor in {cache}: run grail export "
                    "on this machine, which fetches it"
                )
            found[digest] = open_rows(digest, file.parent)
    return found


def _cached_resting(
    checkpoint: CheckpointManifest, model: Path, cache: Path | None
) -> dict[str, bytes]:
    """Read which rows rest, from the model's folder or a cached checkpoint that has the same."""
    for folder in (model, *(cache.glob("checkpoints/*") if cache else ())):
        with suppress(OutageError):
            return resting_files(checkpoint, folder)
    raise ConfigError(
        f"the checkpoint's resting rows are neither in {model} nor in the cache: run grail "
        "checkpoint export for its window on this machine, which fetches them"
    )


def _count_outcomes(results: Sequence[EpisodeResult], check: str) -> dict[str, int]:
    ran = [result.findings[check] for result in results if check in result.findings]
    failed = sum(breach is not None for breach in ran)
    return {"passed": len(ran) - failed, "failed": failed, "skipped": len(results) - len(ran)}


def _failures(result: EpisodeResult, tokenizer: Tokenizer | None) -> Iterator[dict[str, Any]]:
    for breach in filter(None, result.findings.values()):
        yield {
            "group": result.group,
            "slot": result.slot,
            **breach.model_dump(exclude={"conclusive"}),
            "message": str(breach),
            "text": _excerpt(result, breach.position, tokenizer),
        }


def _excerpt(result: EpisodeResult, at: int | None, tokenizer: Tokenizer | None) -> str | None:
    """Return the text around a position, with its token between » and «."""
    if tokenizer is None or result.completion is None or at is None:
        return None
    tokens = result.completion.tolist()
    spans = ((max(0, at - _CONTEXT_TOKENS), at), (at, at + 1), (at + 1, at + _CONTEXT_TOKENS))
    before, token, after = (tokenizer.spell(tokens[start:end]) for start, end in spans)
    return f"{before}»{token}«{after}"
