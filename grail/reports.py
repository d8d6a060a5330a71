"""A validator's signed account of one window, and what validators agree on."""

import logging
from collections import Counter
from collections.abc import Iterable
from typing import Annotated, ClassVar, Literal

from pydantic import FailFast

from grail.network.chain import Neuron
from grail.network.signed import Document
from grail.network.store import Bucket
from grail.network.subnet import Subnet
from grail.protocol.errors import (
    MalformedError,
    MissingObjectError,
    OutageError,
    UnknownRevisionError,
)
from grail.protocol.schema import Address, Count, Digest, Record
from grail.protocol.verdict import Breach, Outcome, Verdict
from grail.runtime.threads import in_parallel

_KEPT_WINDOWS = 240  # a day, for miners who want to know what became of their work
_LOOKBACK_WINDOWS = 3
_AT_ONCE = 16  # so that slow buckets do not add up

log = logging.getLogger(__name__)


class MinerAudit(Record):
    """One miner's result in one window."""

    hotkey: Address
    claimed: Count = 0  # rollouts in the unbroken run of groups from 0
    verdicts: Annotated[tuple[Verdict, ...], FailFast()] = ()
    credit: float | None  # None: undecided, and the window does not count for this miner
    void: Breach | None = None  # why the whole window earns nothing, though it is no failure
    failure: Breach | None = None  # why the miner has no weight for the coming windows

    def count(self, outcome: Outcome) -> int:
        """Count the audited episodes that had this outcome."""
        return sum(verdict.outcome == outcome for verdict in self.verdicts)

    def breaches(self) -> Iterable[Breach]:
        """Yield every breach, of the seal and of each episode."""
        if self.void:
            yield self.void
        for verdict in self.verdicts:
            yield from verdict.breaches


class Report(Document):
    """A validator's audits of one window, and the weights that follow from its history."""

    KIND: ClassVar[str] = "report"
    MAX_BYTES: ClassVar[int] = 6 << 20

    format: Literal[1] = 1
    revision: Count
    checkpoint: Digest
    challenge: Digest
    miners: Annotated[tuple[MinerAudit, ...], FailFast()]
    gated: dict[Address, Count]  # failed miners, and the first window that can pay them again
    weights: dict[Address, float]


def _prefix(validator: str) -> str:
    return f"reports/{validator}/"


def _key(validator: str, window: int) -> str:
    return f"{_prefix(validator)}{window:010}.json"


def prune_reports(subnet: Subnet, window: int) -> None:
    """Delete our reports that are over a day older than `window`."""
    kept = _KEPT_WINDOWS * subnet.constants.window_blocks
    subnet.prune(_prefix(subnet.hotkey.address), before=window - kept)


def publish_report(subnet: Subnet, report: Report) -> None:
    """Sign a report, and write it to our bucket."""
    subnet.store.write(_key(report.hotkey, report.window), report.sign(subnet.hotkey).encode())


def read_report(bucket: Bucket, validator: str, window: int) -> Report:
    """Read a validator's report of a window, and check its signature."""
    return Report.open(bucket.read(_key(validator, window), Report.MAX_BYTES), validator, window)


def failed_miners(subnet: Subnet, window: int) -> set[str]:
    """Return those whom a stake majority of reporting validators had failed before `window`."""
    block = window + subnet.constants.seal_offset
    records = subnet.commitments(block)
    against: Counter[str] = Counter()
    reporting = 0
    neurons = subnet.chain.metagraph(block).neurons.values()
    validators = [n for n in neurons if n.validator_permit and n.hotkey in records]

    def gated_by(validator: Neuron) -> dict[str, int] | None:
        bucket = subnet.store.open(records[validator.hotkey].credentials)
        report = _latest(bucket, validator.hotkey, window, subnet.constants.window_blocks)
        return report.gated if report else None

    for neuron, gated in zip(validators, in_parallel(gated_by, validators, _AT_ONCE), strict=True):
        if gated is not None:
            reporting += neuron.stake
            against.update({miner: neuron.stake for miner, end in gated.items() if end > window})
    return {miner for miner, stake in against.items() if 2 * stake > reporting}


def _latest(bucket: Bucket, validator: str, before: int, step: int) -> Report | None:
    for window in range(before - step, -1, -step)[:_LOOKBACK_WINDOWS]:
        try:
            return read_report(bucket, validator, window)
        except MissingObjectError:
            continue
        except (OutageError, MalformedError, UnknownRevisionError) as error:
            log.warning("ignoring validator %s: %s", validator, error)
            break
    return None
