"""Putting the history's weights on chain, and seeing that they arrive."""

import logging
from dataclasses import dataclass, field

from grail.network.chain import RateLimitedError
from grail.network.subnet import Subnet
from grail.protocol.errors import ConfigError, OutageError, UnknownRevisionError
from grail.reports import Report
from grail.telemetry.events import Events
from grail.validator.history import History

_WEIGHTED = "weighted"  # history's mark: the last window that set weights
_BURNED = "burned"  # history's mark: the UID that got their burn, or -1
_FRESH_WINDOWS = 3
_TOLERANCE = 0.002  # what 16-bit rounding can do to one of 256 shares

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SentWeights:
    """Weights that the chain took, and has yet to show."""

    window: int
    shares: dict[int, float]
    due: int  # the block by which the chain should show them

    def matches(self, stored: dict[int, float]) -> bool:
        """Return whether the chain's stored weights are these, up to its rounding."""
        return all(
            abs(self.shares.get(uid, 0) - stored.get(uid, 0)) <= _TOLERANCE
            for uid in self.shares.keys() | stored.keys()
        )


@dataclass
class WeightSetter:
    """Sets weights once an interval and for each new owner, and reads them back."""

    subnet: Subnet
    history: History
    events: Events

    _deferrals: int = field(default=0, init=False)
    _unconfirmed: list[_SentWeights] = field(default_factory=list, init=False)

    def update(self, window: int, report: Report | None) -> None:
        """Check earlier weights, and set new ones if they are due. A skipped window has no report.

        A refusal is only logged, and stops no audit: a permit comes and goes with each epoch.
        """
        try:
            self._read_back()
            self._set(window, report)
        except RateLimitedError as error:
            log.info("%s: they wait for the first window after that", error)
        except (OutageError, ConfigError, UnknownRevisionError) as error:
            log.error("weights are not set, and will be after the next window: %s", error)
            self.events.emit("weights_refused", window=window, why=str(error))

    def _set(self, window: int, report: Report | None) -> None:
        chain, constants, history = self.subnet.chain, self.subnet.constants, self.history
        # A skipped window costs nobody anything, so the last judged one's credits still hold.
        judged = report.window if report else history.last_judged()
        if judged is None:
            return
        head = chain.head()
        graph = chain.metagraph(head)
        neurons, owner = graph.neurons, graph.neurons.get(graph.owner_hotkey)
        burned = owner.uid if owner else -1
        interval = constants.weight_interval_windows * constants.window_blocks
        last = history.mark(_WEIGHTED)
        is_due = last is None or last // interval != window // interval
        if not is_due and history.mark(_BURNED) in (None, burned):
            return

        paid = report.weights if report else neurons
        weights = history.weights(judged, owner.hotkey if owner else None, paid)
        # A weight of 0 for want of a verdict would be our outage at a miner's cost.
        sealed = history.credits(judged)
        unknown = [h for h, credit in sealed.items() if credit is None and not weights.get(h)]
        all_unknown = unknown and len(unknown) == len(sealed)
        behind = head >= window + _FRESH_WINDOWS * constants.window_blocks
        if (all_unknown or behind) and self._deferrals < constants.history_windows:
            self._deferrals += 1
            log.info("weights wait for a window that is recent and decided")
            return

        by_uid = {neurons[h].uid: w for h, w in weights.items() if h in neurons and w}
        if not by_uid:
            log.warning("no weights to set: no miner has credit, and the owner has no UID")
            return
        due = chain.set_weights(by_uid, version_key=history.revision_of(judged))
        self._deferrals = 0
        if not unknown:  # otherwise they are set again, as soon as the chain allows
            history.set_mark(_WEIGHTED, window)
            history.set_mark(_BURNED, burned)
        self.events.emit("weights", window=window, uids=len(by_uid))
        total = sum(by_uid.values())
        self._unconfirmed.append(
            _SentWeights(window, {u: w / total for u, w in by_uid.items()}, due)
        )

    def _read_back(self) -> None:
        """Look for sent weights on chain. Those that fail at their reveal leave no other trace."""
        if not self._unconfirmed:
            return
        head = self.subnet.chain.head()
        stored = self.subnet.chain.weights(self.subnet.hotkey.address)
        shown = [sent for sent in self._unconfirmed if sent.matches(stored)]
        if shown:
            self.events.emit("weights_confirmed", window=shown[-1].window)
            del self._unconfirmed[: self._unconfirmed.index(shown[-1]) + 1]
        while self._unconfirmed and self._unconfirmed[0].due <= head:
            lost = self._unconfirmed.pop(0)
            self.events.emit("weights_lost", window=lost.window)
            log.error(
                "the chain took the weights of window %d, and does not show them: check this "
                "host's clock, the hotkey's stake, and the subnet's limits on weights",
                lost.window,
            )
