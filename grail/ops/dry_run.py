"""What a dry run prints in place of its writes."""

import secrets
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from grail.checkpoint.feed import CheckpointFeed
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.protocol.commitment import Commitment
from grail.protocol.judging import Tally, find_failure
from grail.protocol.verdict import Outcome
from grail.protocol.weights import compute_weights
from grail.reports import MinerAudit
from grail.submissions.reader import Terms
from grail.telemetry.logs import printable
from grail.validator.audit import Audit
from grail.verify.window import open_window


def print_weights(weights: Mapping[int, float]) -> None:
    shares = ", ".join(f"UID {uid} {share:.4f}" for uid, share in sorted(weights.items()))
    print(f"would set weights: {shares}", flush=True)


@dataclass(frozen=True)
class SelfAudit:
    """Audits each window that the miner seals, as a validator would."""

    subnet: Subnet
    feed: CheckpointFeed
    model: LanguageModel

    def __call__(self, committed: bytes) -> None:
        record, hotkey = Commitment.decode(committed), self.subnet.hotkey.address
        if record.seal is None:
            return
        terms, verifiers = open_window(self.subnet, self.feed, [self.model], record.seal.window)
        # The real challenge does not exist yet, and any other draws as fair a sample.
        challenge = secrets.token_bytes(32)
        records = {hotkey: record}
        [audit] = Audit(self.subnet, terms, records, verifiers, challenge, lambda: None).run()
        failure = find_failure(audit.verdicts, Tally(), terms.policy)
        weight = self._expected_weight(terms, 0 if failure else audit.credit or 0)
        verdict = f"; validators would FAIL this miner: {failure}" if failure else ""
        line = f"window {terms.window}: {_summary(audit)}; expected weight {weight:.4g}{verdict}"
        print(printable(line), flush=True)

    def _expected_weight(self, terms: Terms, credit: float) -> float:
        """If all windows went like this one, and the others' last seals were all paid in full."""
        constants, hotkey = terms.constants, self.subnet.hotkey.address
        sealed = self.subnet.sealed_miners(terms.window - constants.window_blocks)
        credits = {h: float(r.sealed_groups * constants.group_size) for h, r in sealed.items()}
        graph = self.subnet.chain.metagraph(self.subnet.chain.finalized())
        owner = graph.owner_hotkey if graph.owner_hotkey in graph.neurons else None
        return compute_weights(credits | {hotkey: credit}, owner, constants)[hotkey]


def _summary(audit: MinerAudit) -> str:
    counts = ", ".join(f"{audit.count(outcome)} {outcome.value}" for outcome in Outcome)
    checks = Counter(breach.check for breach in audit.breaches())
    reasons = "".join(f" [{check}: {count}]" for check, count in checks.most_common())
    return f"{audit.claimed} rollouts, of the audited {counts}{reasons}"
