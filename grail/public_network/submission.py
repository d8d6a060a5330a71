"""Checks a submission in the public network's v5 layout, by that network's rules."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from grail.proof import PROOFS, Proof
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Group, Tokens
from grail.protocol.policy import Sampling
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Breach, Findings
from grail.public_network.parquet import PROOF, ParquetRow, ParquetSubmission
from grail.verifier import Verifier, check_signature

_ADVANTAGE_SLACK = 1e-3
_ADVANTAGE_SUM_SLACK = 0.01


@dataclass(frozen=True, eq=False)
class EpisodeResult:
    """What an offline check found in one slot of a submission, of either network."""

    group: int
    slot: int
    findings: Findings
    completion: Tokens | None = None  # None if the slot's format is broken


@dataclass(frozen=True)
class PublicSubmission:
    """A parquet file, which is held to the layout's own rules and then to its proof."""

    file: ParquetSubmission
    checks = ("format", "advantage", *PROOFS[PROOF].checks)

    def proof(self, sampling: Sampling | None, stop_ids: frozenset[int] | None) -> Proof:
        """Return the file's proof, under as much of the network's policy as is known."""
        return PROOFS[PROOF](sampling, stop_ids)

    def verify(self, verifier: Verifier, challenge: bytes) -> Iterator[EpisodeResult]:
        """Check every row. Those of a group that share assignment and prompt are scored at once."""
        groups = defaultdict(list)
        for row in self.file.rows:
            groups[row.group].append(row)
        nonces = Counter(row.nonce for row in self.file.rows)

        for rows in groups.values():
            advantages = dict(zip(rows, _check_advantages(rows), strict=True))
            batches: dict[tuple[Assignment, bytes], list[ParquetRow]] = defaultdict(list)
            for row in rows:
                if fault := self._file_fault(row, len(rows), nonces) or row.fault:
                    breach = Breach(check="format", detail=fault)
                    yield EpisodeResult(row.group, row.slot, {"format": breach})
                else:
                    batches[row.assignment, row.episode.call.prompt.tobytes()].append(row)

            for (assignment, _), batch in batches.items():
                # The proof binds no group or slot, and a file may number them in any way.
                group = Group(0, tuple(row.episode for row in batch))
                results = verifier.verify(assignment, group, range(len(batch)), challenge)
                for row, result in zip(batch, results, strict=True):
                    findings = {"format": None, "advantage": advantages[row], **result.findings}
                    findings["signature"] = findings["signature"] or check_signature(
                        assignment.hotkey, row.challenge.encode(), row.signature
                    )
                    yield EpisodeResult(row.group, row.slot, findings, row.episode.call.completion)

    def _file_fault(self, row: ParquetRow, group_rows: int, nonces: Counter[int]) -> str | None:
        claimed = row.assignment
        if (claimed.hotkey, str(claimed.window)) != (self.file.wallet, self.file.window):
            return "its hotkey or window is not the file's"
        if row.block_hash != self.file.rows[0].block_hash:
            return "its block hash is not that of the first row"
        if nonces[row.nonce] > 1:
            return "its nonce is repeated"
        if group_rows != MAINNET.group_size:
            return f"its group has {group_rows} rows, not {MAINNET.group_size}"
        return None


def _check_advantages(rows: list[ParquetRow]) -> list[Breach | None]:
    """Require the claims to be GRPO's estimator on the claimed rewards. NaN fails."""
    rewards, claims = np.array([(row.episode.reward, row.advantage) for row in rows]).T
    with np.errstate(all="ignore"):
        gaps = np.abs(claims - (rewards - rewards.mean()) / max(rewards.std(), 1e-8))
        balanced = abs(claims.sum()) <= _ADVANTAGE_SUM_SLACK
    breach = Breach(check="advantage", detail="not what its group's rewards give")
    return [None if balanced and gap <= _ADVANTAGE_SLACK else breach for gap in gaps]
