"""What validators made of our windows, in our own log and with the remedy."""

import logging
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from grail.network.store import Bucket
from grail.network.subnet import Subnet
from grail.protocol.errors import GrailError, MissingObjectError
from grail.protocol.policy import Policy
from grail.protocol.revision import Revision
from grail.protocol.verdict import Outcome
from grail.reports import MinerAudit, Report, read_report
from grail.runtime.threads import in_background

_VALIDATORS = 3  # those with the most stake
_AWAITED_WINDOWS = 4  # from a window's first block, after which its reports are given up on
_SHOWN_CHECKS = 3

_ENGINE = (
    "serve the checkpoint in bfloat16, with no quantised weights or KV cache, no speculative "
    "decoding and no other client"
)
_BUCKET = (
    "check the bucket and its read keys with grail doctor miner, and let nothing else change or "
    "delete its files"
)
_SOFTWARE = "upgrade grail and any environment's package"
_PROVER = "check the proof workers' GPUs, and unset GRAIL_DTYPE"
_GRADER = "upgrade grail, and see that the grader has the cores to finish in time"
_REMEDIES = {
    **dict.fromkeys(("draw", "termination", "distribution", "rejections"), _ENGINE),
    **dict.fromkeys(("sketch", "logprobs"), _PROVER),
    **dict.fromkeys(("reward", "timed_reward"), _GRADER),
    "seal": _BUCKET,
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sealed:
    """A window that we have sealed, and its rules."""

    window: int
    revision: Revision
    policy: Policy


class Feedback:
    """Reads the largest validators' reports of each sealed window, once and in the background."""

    def __init__(self, subnet: Subnet) -> None:
        self._subnet = subnet
        self._awaited: dict[int, tuple[Sealed, set[str]]] = {}  # with the validators that we heard
        self._reading: Future[None] | None = None

    def expect(self, sealed: Sealed) -> None:
        """Look out for the reports of a window."""
        self._awaited[sealed.window] = (sealed, set())

    def poll(self) -> None:
        """Start a `read`, unless one is under way."""
        if self._reading is None or self._reading.done():
            self._reading = in_background(self.read)

    def read(self) -> None:
        """Log the reports that have appeared since the last call."""
        constants = self._subnet.constants
        try:
            block = self._subnet.chain.finalized()
            due = [w for w in list(self._awaited) if w + constants.audit_offset <= block]
            buckets = self._validators(block) if due else {}
        except GrailError as error:
            log.info("validators' reports cannot be looked up: %s", error)
            return
        for window in due:
            sealed, heard = self._awaited[window]
            heard.update(v for v in buckets.keys() - heard if self._hear(buckets[v], v, sealed))
            is_late = block >= window + _AWAITED_WINDOWS * constants.window_blocks
            if is_late and not heard:
                log.warning("no report of window %d could be read, so its pay is unknown", window)
            if is_late or (buckets and heard >= buckets.keys()):
                del self._awaited[window]

    def _validators(self, block: int) -> dict[str, Bucket]:
        subnet = self._subnet
        permitted = [
            n for n in subnet.chain.metagraph(block).neurons.values() if n.validator_permit
        ]
        largest = sorted(permitted, key=lambda neuron: -neuron.stake)[:_VALIDATORS]
        records = {neuron.hotkey: subnet.commitment(neuron.hotkey, block) for neuron in largest}
        return {h: subnet.store.open(record.credentials) for h, record in records.items() if record}

    def _hear(self, bucket: Bucket, validator: str, sealed: Sealed) -> bool:
        try:
            report = read_report(bucket, validator, sealed.window)
        except MissingObjectError:
            return False
        except GrailError as error:
            log.info("the report of %s on window %d is unread: %s", validator, sealed.window, error)
            return False
        hotkey, source = self._subnet.hotkey.address, f"validator {validator[:8]}"
        losses = list(find_losses(report, hotkey, sealed))
        for loss in losses:
            log.warning("%s, window %d: %s", source, sealed.window, loss)
        if not losses:
            weight = report.weights.get(hotkey, 0)
            log.info("%s, window %d: no fault, and weight %.4g", source, sealed.window, weight)
        return True


def find_losses(report: Report, hotkey: str, sealed: Sealed) -> Iterator[str]:
    """Yield each way in which a report pays a miner less than it sealed, with the remedy."""
    audit = next((each for each in report.miners if each.hotkey == hotkey), None)
    if audit is None:
        yield "our seal was not on chain by the deadline: raise GRAIL_MINER_SAFETY_BLOCKS"
    elif audit.void:
        yield f"the window is void ({audit.void}): {_BUCKET}"
    elif audit.failure:
        yield f"we FAILED ({audit.failure}): {_remedy(audit.failure.check)}"
    elif audit.credit is not None:
        yield from _deductions(audit, sealed)
    if end := report.gated.get(hotkey):
        yield f"we have no weight until window {end}, for a failure"


def _deductions(audit: MinerAudit, sealed: Sealed) -> Iterator[str]:
    if audit.shortfall:
        yield f"not all that we sealed was delivered ({audit.shortfall}): {_BUCKET}"
    rejected = [verdict for verdict in audit.verdicts if verdict.outcome == Outcome.REJECTED]
    breaches = [verdict.breaches[0] for verdict in rejected if verdict.breaches]
    for check, times in Counter(breach.check for breach in breaches).most_common(_SHOWN_CHECKS):
        example = next(breach for breach in breaches if breach.check == check)
        audited = len(audit.verdicts)
        yield f"{times} of {audited} audited rollouts were rejected ({example}): {_remedy(check)}"
    # What the audit would still cost if it had rejected nothing is the deduction for drift.
    forgiven = [
        verdict.model_copy(update={"outcome": Outcome.ACCEPTED}) for verdict in audit.verdicts
    ]
    scale = sealed.revision.window_credit(1, forgiven, sealed.policy)
    if forgiven and scale is not None and scale < 1:
        yield f"our margins are too high, and scale our credit by {scale:.2f}: {_ENGINE}"


def _remedy(check: str) -> str:
    return _REMEDIES.get(check, _SOFTWARE)
