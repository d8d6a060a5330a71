"""A window's market under revision 2, from a validator's report and the trainer's grades."""

import logging
import math
from collections.abc import Iterable
from dataclasses import dataclass

from grail.network.store import Bucket
from grail.protocol.errors import GrailError, MissingObjectError
from grail.reports import Report
from grail.trainer.grades import Grades, read_grades

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WindowMarket:
    """Supply against demand, and what the trainer did with it. Amounts are work."""

    window: int
    burn: float
    demand: int
    supply: float  # the credit that was paid for
    price: float  # the share of the emission that one unit earned
    # These are None without the trainer's grades.
    trained: float | None  # of `supply`
    used_share: float | None
    flat_share: float | None  # of the paid miners' graded groups: all rewards are equal

    @classmethod
    def of(cls, report: Report, grades: Grades | None) -> "WindowMarket | None":
        """Return a report's market, or None if its revision has none."""
        if not (market := report.market):
            return None
        supply, trained, flat = report.supply, None, []
        if grades:
            paid = [
                (a.credit or 0, grades.miners.get(a.hotkey, ())) for a in report.miners if a.share
            ]
            trained = math.fsum(
                min(credit, sum(group.work for group in groups if group.trained))
                for credit, groups in paid
            )
            flat = [len(set(group.rewards)) == 1 for _, groups in paid for group in groups]
        return cls(
            window=report.window,
            burn=market.burn,
            demand=market.demand,
            supply=supply,
            price=(1 - market.burn) / max(market.demand, supply),
            trained=trained,
            used_share=trained / supply if trained is not None and supply else None,
            flat_share=sum(flat) / len(flat) if flat else None,
        )

    def weight_for(self, work: float, in_place_of: float = 0) -> float:
        """Return the weight that this much work in every window earns, beside the others'."""
        return (1 - self.burn) * work / max(self.demand, self.supply - in_place_of + work)


def used_share(markets: Iterable[WindowMarket]) -> float | None:
    """Return the share of paid work that was trained on, over the windows that have grades."""
    graded = [market for market in markets if market.trained is not None]
    supply = math.fsum(market.supply for market in graded)
    return math.fsum(market.trained or 0 for market in graded) / supply if supply else None


def find_grades(bucket: Bucket, trainer: str, window: int) -> Grades | None:
    """Return the trainer's grades of a window, if it has any. Damage is worth a warning."""
    try:
        return read_grades(bucket, trainer, window)
    except MissingObjectError:
        return None
    except GrailError as error:
        log.warning("the trainer's grades of window %d cannot be read: %s", window, error)
        return None
