"""Prints each cheat's detection rates, from the recorded verdicts.

    .venv/bin/python -m research.tables

An audit is 8 rollouts, which is what a miner at the cap gets on a full subnet. They are drawn from
the cheat's recorded verdicts, and judged by the protocol's own code.
"""

import random

from grail.protocol.constants import MAINNET
from grail.protocol.revision import Tally
from grail.protocol.verdict import Outcome
from research.records import REVISION, find_failure, policy, pool, windows_of

AUDIT_SIZE = 8
RUNS = 2000
PADDING = 0.1


def audit_sampler(name: str, records: dict[str, list[dict]], rng: random.Random):
    """Return a function that draws an audit's verdicts, or None if the window earns nothing."""
    windows = records[name]
    if name in ("pad", "withhold"):
        # On the local network one group in two is padding, and on a full one a tenth.
        real, padding = pool(records["honest"]), pool(records["pad"], group=1)

        def draw():
            hits = [rng.random() < PADDING for _ in range(AUDIT_SIZE)]
            if name == "withhold" and any(hits):
                return None
            return [rng.choice(padding if hit else real) for hit in hits]

        return draw
    verdicts = pool(windows)
    if name == "duplicate":  # all but one of a full window's groups are the duplicates
        verdicts = pool(windows, group=1)
    return lambda: rng.choices(verdicts, k=AUDIT_SIZE) if verdicts else None


def rates(name: str, proof: str) -> str:
    """Return a miner's cells of the table."""
    rng, rules = random.Random(0), policy(proof)
    draw = audit_sampler(name, windows_of(proof), rng)
    noticed = at_once = within_history = credit = 0
    for _ in range(RUNS):
        earlier = Tally()
        for window in range(MAINNET.history_windows):
            drawn = draw()
            audit = [v.model_copy(update={"group": n}) for n, v in enumerate(drawn or ())]
            failed = find_failure(rules, audit, earlier) is not None
            if window == 0:
                noticed += (
                    drawn is None or any(v.outcome == Outcome.REJECTED for v in audit) or failed
                )
                at_once += failed
                credit += 0 if failed else REVISION.window_credit(MAINNET.rollout_cap, audit, rules)
            if failed:
                within_history += 1
                break
            earlier += Tally.of(audit)
    shares = (noticed, at_once, within_history, credit / MAINNET.rollout_cap)
    return " | ".join(f"{100 * share / RUNS:.0f}" for share in shares)


def main() -> None:
    columns = "detect | fail | in 12 | credit"
    print(f"| Miner | v6: {columns} | v5: {columns} |\n|{'---|' * 9}")
    for name in windows_of("v6"):
        if name != "skip-long":  # no audit is needed: credit stops at the first gap
            print(f"| `{name}` | {rates(name, 'v6')} | {rates(name, 'v5')} |")


if __name__ == "__main__":
    main()
