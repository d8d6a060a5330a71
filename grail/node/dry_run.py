"""What a dry run prints in place of its writes."""

import secrets
from collections import Counter
from collections.abc import Mapping
from statistics import fmean

from grail.checkpoint.feed import CheckpointFeed
from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.protocol.commitment import Commitment
from grail.protocol.revision import Tally
from grail.protocol.verdict import Outcome
from grail.reports import MinerAudit
from grail.submissions.reader import Submission
from grail.telemetry.logs import printable
from grail.validator.audit import Audit
from grail.verifier import Verifier
from grail.window import WindowContext


def print_weights(weights: Mapping[int, float]) -> None:
    """Print the weights that a validator would set."""
    shares = ", ".join(f"UID {uid} {share:.4f}" for uid, share in sorted(weights.items()))
    print(f"would set weights: {shares}", flush=True)


class SelfAudit:
    """Audits each window that the miner seals, as a validator would, and prints the result."""

    def __init__(self, subnet: Subnet, feed: CheckpointFeed, device: DeviceConfig) -> None:
        self._subnet, self._feed, self._model = subnet, feed, LanguageModel(device)

    def __call__(self, committed: bytes) -> None:
        subnet, record = self._subnet, Commitment.decode(committed)
        if record.seal is None:
            return
        context = WindowContext.open(subnet, self._feed, record.seal.window)
        verifier = Verifier.load(self._model, context)
        # The real challenge does not exist yet, and any other draws as fair a sample.
        challenge = secrets.token_bytes(32)
        [audit] = Audit(
            subnet, context, {subnet.hotkey.address: record}, [verifier], challenge
        ).run()
        failure = context.find_failure(audit.verdicts, Tally())
        work = Submission.open(subnet.store, subnet.hotkey.address, record, context).work
        weight = self._expected_weight(
            context, 0 if failure else audit.credit or 0, fmean(work or [0])
        )
        verdict = f"; validators would FAIL this miner: {failure}" if failure else ""
        line = f"window {context.window}: {_summary(audit)}; expected weight {weight:.4g}{verdict}"
        print(printable(line), flush=True)

    def _expected_weight(self, context: WindowContext, credit: float, group_work: float) -> float:
        """Assume that all windows go like this one, and the others' last seals are paid in full.

        A seal counts only groups, so theirs are taken to be as much work as ours.
        """
        subnet, constants, hotkey = self._subnet, context.constants, self._subnet.hotkey.address
        sealed = subnet.sealed_miners(context.window - constants.window_blocks)
        credits = {h: record.sealed_groups * group_work for h, record in sealed.items()}
        pay = context.revision.window_pay(credits | {hotkey: credit}, context.policy)
        graph = subnet.chain.metagraph(subnet.chain.finalized())
        owner = graph.owner_hotkey if graph.owner_hotkey in graph.neurons else None
        return context.revision.weights({h: each or 0 for h, each in pay.items()}, owner)[hotkey]


def _summary(audit: MinerAudit) -> str:
    counts = ", ".join(f"{audit.count(outcome)} {outcome.value}" for outcome in Outcome)
    checks = Counter(breach.check for breach in audit.breaches())
    reasons = "".join(f" [{check}: {count}]" for check, count in checks.most_common())
    return f"{audit.claimed} rollouts, of the audited {counts}{reasons}"
