"""Checks a submission in our own format: a manifest, with its parts beside it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from grail.checkpoint.manifest import CheckpointManifest
from grail.model.language_model import LanguageModel
from grail.network.signed import Envelope
from grail.ops.offline.results import RolloutResult
from grail.protocol.constants import MAINNET
from grail.protocol.errors import MalformedError
from grail.protocol.verdict import Breach
from grail.submissions.format import CHECKPOINT_FILE, SubmissionManifest, max_group_bytes
from grail.submissions.reader import BrokenSealError, read_group
from grail.verify.examine import CHECKS, Rules
from grail.verify.verifier import examine_group


def read_limited(path: Path, limit: int) -> bytes:
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise MalformedError(f"{path.name} is over its limit of {limit:,} bytes")
    return data


@dataclass(frozen=True)
class OwnSubmission:
    folder: Path
    manifest: SubmissionManifest
    unsigned: Breach | None

    @classmethod
    def read(cls, path: Path) -> "OwnSubmission":
        data = read_limited(path, SubmissionManifest.MAX_BYTES)
        manifest = SubmissionManifest.parse(Envelope.decode(data).body)
        if not manifest.groups:
            raise MalformedError("the manifest lists no groups")
        try:
            SubmissionManifest.open(data, manifest.hotkey, manifest.window)
        except MalformedError as error:
            return cls(path.parent, manifest, Breach(check="seal", detail=str(error)))
        return cls(path.parent, manifest, None)

    @property
    def checks(self) -> tuple[str, ...]:
        return ("seal", "format", *CHECKS[self.manifest.proof])

    def checkpoint(self, path: Path | None) -> CheckpointManifest | None:
        """The checkpoint's manifest at `path`, or else the miner's copy, if it is there."""
        if path is None:
            path = self.folder / CHECKPOINT_FILE
            if not path.exists():
                return None
        data = read_limited(path, CheckpointManifest.MAX_BYTES)
        envelope = Envelope.decode(data)
        if envelope.digest != self.manifest.checkpoint:
            raise MalformedError(f"{path} is not of the checkpoint that the submission names")
        claimed = CheckpointManifest.parse(envelope.body)
        return CheckpointManifest.open(data, claimed.hotkey, claimed.window)

    def verify(
        self, model: LanguageModel, rules: Rules, challenge: bytes
    ) -> Iterator[RolloutResult]:
        slots = range(MAINNET.group_size)
        limit = max_group_bytes(model.context_length, len(slots))
        for entry in sorted(self.manifest.groups, key=lambda entry: entry.number):
            findings = {"seal": self.unsigned}
            try:
                group = read_group(self._read_range, entry, len(slots), limit)
            except MalformedError as error:
                check = "seal" if isinstance(error, BrokenSealError) else "format"
                broken = {check: Breach(check=check, detail=str(error))}
                yield from (RolloutResult(entry.number, slot, broken) for slot in slots)
                continue
            findings["format"] = None
            results = examine_group(model, rules, self.manifest.assignment, group, slots, challenge)
            for slot, result in enumerate(results):
                tokens = group.rollouts[slot].tokens
                yield RolloutResult(entry.number, slot, findings | result.findings, tokens)

    def _read_range(self, name: str, offset: int, length: int) -> bytes:
        path = self.folder / name
        with path.open("rb") as file:
            file.seek(min(offset, path.stat().st_size))
            return file.read(length)
