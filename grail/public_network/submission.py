"""Checks a submission in the public network's v5 layout, by that network's rules."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from grail.model.language_model import LanguageModel
from grail.ops.offline.results import RolloutResult
from grail.protocol import v5
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Rollout
from grail.protocol.policy import read_proof
from grail.protocol.verdict import Breach
from grail.public_network.parquet import ParquetSubmission, Row
from grail.verify.checks import check_signature
from grail.verify.examine import CHECKS, Case, Examination, Rules

_MIN_COMPLETION = 32
_ADVANTAGE_SLACK = 1e-3
_ADVANTAGE_SUM_SLACK = 0.01
_HEX = re.compile(r"[0-9a-fA-F]+")


@dataclass(frozen=True)
class PublicSubmission:
    file: ParquetSubmission
    checks = ("format", "advantage", *CHECKS["v5"])

    def verify(
        self, model: LanguageModel, rules: Rules, challenge: bytes
    ) -> Iterator[RolloutResult]:
        groups = defaultdict(list)
        for row in self.file.rows:
            groups[row.group].append(row)
        nonces = Counter(row.nonce for row in self.file.rows)

        for rows in groups.values():
            advantages = dict(zip(rows, _check_advantages(rows), strict=True))
            by_prompt = defaultdict(list)
            for row in rows:
                if fault := self._file_fault(row, len(rows), nonces) or _row_fault(row):
                    breach = Breach(check="format", detail=fault)
                    yield RolloutResult(row.group, row.index, {"format": breach})
                else:
                    by_prompt[row.tokens[: row.prompt_length].tobytes()].append(row)

            for alike in by_prompt.values():
                prompt = alike[0].tokens[: alike[0].prompt_length]
                cases = [_case(row) for row in alike]
                results = Examination(model, rules, prompt, None, "sglang", challenge).run(cases)
                for row, case, result in zip(alike, cases, results, strict=True):
                    findings = {"format": None, "advantage": advantages[row], **result.findings}
                    findings["signature"] = findings["signature"] or check_signature(
                        row.hotkey, row.challenge.encode(), _signature(row.row_signature)
                    )
                    yield RolloutResult(row.group, row.index, findings, case.rollout.tokens)

    def _file_fault(self, row: Row, group_rows: int, nonces: Counter[int]) -> str | None:
        if (row.hotkey, str(row.window)) != (self.file.wallet, self.file.window):
            return "its hotkey or window is not the file's"
        if row.block_hash != self.file.rows[0].block_hash:
            return "its block hash is not that of the first row"
        if nonces[row.nonce] > 1:
            return "its nonce is repeated"
        if group_rows != MAINNET.group_size:
            return f"its group has {group_rows} rows, not {MAINNET.group_size}"
        return None


def _row_fault(row: Row) -> str | None:
    try:
        if read_proof(row.proof_version) != "v5":
            return "this layout cannot hold proof v6"
    except ValueError as error:
        return str(error)
    length = len(row.tokens)
    if row.prompt_length < 1 or row.prompt_length + row.completion_length != length:
        return "its prompt and completion lengths do not add up to its tokens"
    if not _MIN_COMPLETION <= row.completion_length <= MAINNET.token_cap:
        return f"its completion is not of {_MIN_COMPLETION} to {MAINNET.token_cap} tokens"
    if not len(row.sketches) == len(row.logprobs) == length:
        return "it does not have one sketch and one logprob for each token"
    if row.layer != v5.LAYER:
        return "its sketches are not of the last layer"
    if not _HEX.fullmatch(row.randomness):
        return "its beacon is not bare hex"
    return None


def _case(row: Row) -> Case:
    start, randomness = row.prompt_length, v5.unhex(row.randomness)
    rollout = Rollout(
        row.tokens[start:],
        row.logprobs[start:],
        row.sketches.astype("<i4").tobytes(),
        row.reward,
        _signature(row.commit_signature),
    )
    binding = v5.commit_binding(row.tokens, randomness, row.model_name, row.sketches)
    return Case(rollout, row.hotkey, binding, randomness)


def _signature(text: str) -> bytes:
    return v5.unhex(text) if _HEX.fullmatch(text) else b""


def _check_advantages(rows: list[Row]) -> list[Breach | None]:
    """The claims must be GRPO's estimator on the claimed rewards. NaN fails."""
    rewards, claims = np.array([(row.reward, row.advantage) for row in rows]).T
    with np.errstate(all="ignore"):
        gaps = np.abs(claims - (rewards - rewards.mean()) / max(rewards.std(), 1e-8))
        balanced = abs(claims.sum()) <= _ADVANTAGE_SUM_SLACK
    breach = Breach(check="advantage", detail="not what its group's rewards give")
    return [None if balanced and gap <= _ADVANTAGE_SLACK else breach for gap in gaps]
