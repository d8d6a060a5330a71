"""What an offline check found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grail.model.tokenizer import Tokenizer
from grail.protocol.episode import Tokens
from grail.protocol.verdict import Breach

_CONTEXT_TOKENS = 8


@dataclass(frozen=True, eq=False)
class RolloutResult:
    group: int
    slot: int
    findings: Mapping[str, Breach | None]  # None if the check passed, absent if it did not run
    completion: Tokens | None = None

    def excerpt(self, breach: Breach, tokenizer: Tokenizer | None) -> str | None:
        """The text around a breach, with its token between » and «."""
        if tokenizer is None or self.completion is None or breach.position is None:
            return None
        tokens, at = self.completion.tolist(), breach.position
        spans = ((max(0, at - _CONTEXT_TOKENS), at), (at, at + 1), (at + 1, at + _CONTEXT_TOKENS))
        before, token, after = (tokenizer.spell(tokens[start:end]) for start, end in spans)
        return f"{before}»{token}«{after}"


def count_outcomes(
    results: Sequence[RolloutResult], checks: Sequence[str]
) -> dict[str, dict[str, int]]:
    counts = {check: {"passed": 0, "failed": 0, "skipped": 0} for check in checks}
    for result in results:
        for check in checks:
            if check not in result.findings:
                counts[check]["skipped"] += 1
            else:
                counts[check]["failed" if result.findings[check] else "passed"] += 1
    return counts
