"""The measured verdicts of `research.detection`, as pools to draw audits from."""

import json
from collections.abc import Sequence
from pathlib import Path

from grail.proof import PROOFS
from grail.protocol.policy import DEFAULT_TOLERANCES, EnvSpec, Market, Policy, Sampling
from grail.protocol.revision import Tally, revision_for
from grail.protocol.verdict import Breach, Outcome, Verdict

RESULTS = Path(__file__).parent / "results"
REVISION = revision_for("mainnet", 1)


def windows_of(proof: str) -> dict[str, list[dict]]:
    """Read each miner's recorded windows under a proof."""
    return json.loads((RESULTS / f"verdicts-{proof}.json").read_text())


def verdict(tokens: int, margin_sum: float, checks: dict[str, bool], strained: int = 0) -> Verdict:
    """Rebuild a verdict from its record. `checks` says of each breach if it is conclusive."""
    breaches = tuple(
        Breach(check=name, detail="", conclusive=sure) for name, sure in checks.items()
    )
    outcome = Outcome.REJECTED if breaches else Outcome.ACCEPTED
    return Verdict(
        group=0,
        slot=0,
        outcome=outcome,
        breaches=breaches,
        tokens=tokens,
        margin_sum=margin_sum,
        strained_stop=bool(strained),
    )


def pool(windows: list[dict], group: int | None = None) -> list[Verdict]:
    """Return the verdicts of these windows, or of one group in each."""
    rows = (row for window in windows for row in window["verdicts"])
    return [verdict(*row[1:]) for row in rows if group in (None, row[0])]


def policy(proof: str, max_tokens: int = 64, market: Market | None = None) -> Policy:
    """Return the policy that the verdicts were measured under, as far as judging reads it."""
    return Policy(
        run_id="0" * 16,
        revision=2 if market else 1,
        market=market,
        proof=proof,
        envs=(EnvSpec(id="open_ended", version=1),),
        sampling=Sampling(
            max_tokens=max_tokens, temperature=0.7, top_p=1, top_k=0, repetition_penalty=1
        ),
        context_length=2 * max_tokens,
        thinking_mode="instructed",
        tolerances=DEFAULT_TOLERANCES,
        tokenizer_digest="0" * 64,
    )


def find_failure(policy: Policy, verdicts: Sequence[Verdict], earlier: Tally) -> Breach | None:
    """Judge an audit as a validator does under this policy."""
    rate = PROOFS[policy.proof].honest_rejection_rate
    return REVISION.find_failure(verdicts, earlier, policy, rate)
