"""A validator's signed account of one window, and what validators agree on."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from concurrent.futures import wait
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Annotated, ClassVar, Literal, Self

from pydantic import FailFast, Field, model_validator

from grail.network.signed import Document
from grail.network.store import Bucket
from grail.network.subnet import Subnet
from grail.protocol.commitment import Commitment
from grail.protocol.errors import (
    MalformedError,
    MissingObjectError,
    OutageError,
    UnknownRevisionError,
)
from grail.protocol.policy import Market
from grail.protocol.schema import Address, Count, Digest, Record
from grail.protocol.verdict import Breach, Outcome, Verdict
from grail.runtime.threads import in_background

_KEPT_WINDOWS = 240  # a day, for miners who want to know what became of their work
_LOOKBACK_WINDOWS = 3
_READ_SECONDS = 15  # for all validators' reports together
_LEAST_STAKE = 0.001  # of all permitted stake: below it, a report is not worth its parsing

# For what format 2 adds, which readers of format 1 refuse.
_UNLESS_NONE = Field(exclude_if=lambda value: value is None)

log = logging.getLogger(__name__)


class MinerAudit(Record):
    """One miner's result in one window."""

    hotkey: Address
    claimed: Count = 0  # rollouts in the unbroken run of groups from 0
    verdicts: Annotated[tuple[Verdict, ...], FailFast()] = ()
    credit: float | None  # None: undecided, and the window does not count for this miner
    void: Breach | None = None  # why the whole window earns nothing, though it is no failure
    failure: Breach | None = None  # why the miner has no weight for the coming windows
    work: Annotated[Count | None, _UNLESS_NONE] = None  # of the run that was delivered
    shortfall: Annotated[Breach | None, _UNLESS_NONE] = None  # why that is less than was sealed
    share: Annotated[float | None, _UNLESS_NONE] = None  # of this window's emission

    def count(self, outcome: Outcome) -> int:
        """Count the audited episodes that had this outcome."""
        return sum(verdict.outcome == outcome for verdict in self.verdicts)

    def breaches(self) -> Iterable[Breach]:
        """Yield every breach, of the seal, of the delivery and of each episode."""
        yield from filter(None, (self.void, self.shortfall))
        for verdict in self.verdicts:
            yield from verdict.breaches


class Report(Document):
    """A validator's audits of one window, and the weights that follow from its history."""

    KIND: ClassVar[str] = "report"
    MAX_BYTES: ClassVar[int] = 16 << 20  # holds 64 rejections for each of 256 miners

    format: Literal[1, 2] = 1
    revision: Count
    checkpoint: Digest
    challenge: Digest
    miners: Annotated[tuple[MinerAudit, ...], FailFast()]
    gated: dict[Address, Count]  # failed miners, and the first window that can pay them again
    weights: dict[Address, float]
    market: Annotated[Market | None, _UNLESS_NONE] = None  # the policy's

    @property
    def supply(self) -> float:
        """The credit that has a share of this window's emission."""
        return math.fsum(audit.credit or 0 for audit in self.miners if audit.share)

    @model_validator(mode="after")
    def _is_of_its_format(self) -> Self:
        if (self.market is None) != (self.format == 1):
            raise ValueError("a report has a market in format 2, and none in format 1")
        return self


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


@dataclass(frozen=True)
class Consensus:
    """What validators' recent reports say, weighed against all permitted stake.

    Stake whose reports cannot be read agrees with nothing, so a few cannot speak for the rest.
    """

    reporting_stake: float  # the share of it that had a readable report
    failed: set[str]  # by a majority
    credit: dict[
        str, float
    ]  # work a window, which revision 1 counts in rollouts, as the mean over all stake
    # By window, then hotkey and group: the reward that a majority found in its first audited slot.
    rewards: dict[int, dict[tuple[str, int], float]]


def read_consensus(subnet: Subnet, window: int) -> Consensus:
    """Read the reports of the few windows before a sealed one."""
    block = window + subnet.constants.seal_offset
    records, neurons = subnet.commitments(block), subnet.chain.metagraph(block).neurons
    stakes = {hotkey: neuron.stake for hotkey, neuron in neurons.items() if neuron.validator_permit}
    total = max(1, sum(stakes.values()))
    reads = {
        hotkey: in_background(partial(_recent_reports, subnet, hotkey, records[hotkey], window))
        for hotkey, stake in stakes.items()
        if hotkey in records and stake >= _LEAST_STAKE * total
    }
    wait(reads.values(), _READ_SECONDS)

    reporting, against = 0, Counter[str]()
    by_validator: dict[str, list[Report]] = {}
    votes = Counter[tuple[int, str, int, float]]()
    for validator, read in reads.items():
        if not read.done():
            log.warning("ignoring validator %s: its reports took %d s", validator, _READ_SECONDS)
        elif reports := read.result():
            stake = stakes[validator]
            reporting += stake
            by_validator[validator] = reports
            against.update(
                {miner: stake for miner, end in reports[0].gated.items() if end > window}
            )
            for report in reports:
                for hotkey, audit in {each.hotkey: each for each in report.miners}.items():
                    for verdict in {v.group: v for v in reversed(audit.verdicts)}.values():
                        if verdict.reward is not None:
                            reward = round(verdict.reward, 6)
                            votes[report.window, hotkey, verdict.group, reward] += stake

    rewards: dict[int, dict[tuple[str, int], float]] = defaultdict(dict)
    for (audited, hotkey, group, reward), stake in votes.items():
        if 2 * stake > total:
            rewards[audited][hotkey, group] = reward
    failed = {miner for miner, stake in against.items() if 2 * stake > total}
    credit = _credit_by_stake(by_validator, stakes, subnet.constants.rollout_cap)
    return Consensus(reporting / total, failed, credit, dict(rewards))


def _credit_by_stake(
    by_validator: dict[str, list[Report]], stakes: dict[str, int], cap: int
) -> dict[str, float]:
    """Average each miner's credit over the reports, and then over all stake.

    Work has no `cap`, so a figure in work counts only up to the median of the reporting stake.
    """
    means: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for validator, reports in by_validator.items():
        for report in reports:
            for hotkey, credit in {each.hotkey: each.credit for each in report.miners}.items():
                earned = min(max(credit or 0, 0), 2**53 if report.market else cap)
                means[hotkey][validator] += earned / len(reports)
    in_work = {v for v, reports in by_validator.items() if any(r.market for r in reports)}
    total, reporting = max(1, sum(stakes.values())), sum(stakes[v] for v in by_validator)
    credit_of = {}
    for hotkey, figures in means.items():
        ranked = sorted(figures, key=figures.__getitem__, reverse=True)
        behind = zip(ranked, accumulate(stakes[v] for v in ranked), strict=True)
        median = next((figures[v] for v, stake in behind if 2 * stake > reporting), 0.0)
        credit_of[hotkey] = math.fsum(
            (min(figure, median) if v in in_work else figure) * stakes[v] / total
            for v, figure in figures.items()
        )
    return credit_of


def _recent_reports(
    subnet: Subnet, validator: str, record: Commitment, before: int
) -> list[Report]:
    """Return those of a validator's last reports that can be read, newest first."""
    bucket, step = subnet.store.open(record.credentials), subnet.constants.window_blocks
    reports = []
    for window in range(before - step, -1, -step)[:_LOOKBACK_WINDOWS]:
        try:
            reports.append(read_report(bucket, validator, window))
        except MissingObjectError:
            continue
        except (OutageError, MalformedError, UnknownRevisionError) as error:
            log.warning("ignoring the report of %s on window %d: %s", validator, window, error)
    return reports
