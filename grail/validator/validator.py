"""The validator's loop."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from grail.checkpoint.feed import CheckpointFeed
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.protocol.errors import GrailError, OutageError, SetUpError
from grail.protocol.verdict import Outcome
from grail.protocol.weights import compute_weights
from grail.reports import MinerAudit, Report, publish_report
from grail.telemetry.events import Events
from grail.telemetry.logs import now_working_on
from grail.validator.audit import Audit
from grail.validator.history import History
from grail.validator.weights import WeightSetter
from grail.verify.window import open_window

_DONE = "done"  # history's mark: the last window that we are done with
_RETRY_BLOCKS = 3  # for what fails when there is no deadline left to try until

log = logging.getLogger(__name__)


@dataclass
class Validator:
    subnet: Subnet
    feed: CheckpointFeed
    models: Sequence[LanguageModel]  # one per device
    history: History
    events: Events

    def __post_init__(self) -> None:
        self._weights = WeightSetter(self.subnet, self.history, self.events)

    def run(self) -> NoReturn:
        is_findable = False
        while True:
            with self.subnet.retry_on_outage():
                is_findable = is_findable or self._publish_credentials()
                self.validate(self.next_window())

    def next_window(self) -> int:
        """After downtime, the oldest window that can still bear on weights."""
        constants, current = self.subnet.constants, self.subnet.current_window()
        done = self.history.mark(_DONE)
        if done is None:
            return max(0, current - constants.window_blocks)
        return max(done + constants.window_blocks, current - constants.history_blocks)

    def validate(self, window: int) -> None:
        """Safe to repeat, after a kill or an outage at any point."""
        now_working_on(window)
        constants = self.subnet.constants
        self.subnet.chain.wait_for(window + constants.audit_offset)
        started = time.monotonic()
        try:
            audit = self.subnet.retry_until(
                partial(self._open_audit, window), self._last_try(window)
            )
        except SetUpError:
            raise
        except GrailError as error:
            log.warning("skipping window %d, which costs no miner anything: %s", window, error)
        else:
            report = self._report(audit, audit.run())
            self._weights.after(report)
            self._publish(report)
            seconds = time.monotonic() - started
            counts = {o.value: sum(miner.count(o) for miner in report.miners) for o in Outcome}
            self.events.emit(
                "audited",
                window=window,
                miners=len(report.miners),
                failed=len(report.gated),
                seconds=seconds,
                **counts,
            )
        self.history.set_mark(_DONE, window)

    def _publish_credentials(self) -> bool:
        own = self.subnet.own_commitment()
        if own and own.credentials == self.subnet.store.credentials:
            return True
        try:
            # A trainer on this hotkey keeps its announcement: it carries the credentials too.
            self.subnet.commit(own.seal if own else None)
        except OutageError as error:
            log.warning("our reports cannot be found yet: %s", error)
            return False
        return True

    def _last_try(self, window: int) -> int:
        """The block at which an outage is given up on."""
        end = window + self.subnet.constants.unreadable_offset
        return max(end, self.subnet.chain.head() + _RETRY_BLOCKS)

    def _open_audit(self, window: int) -> Audit:
        terms, verifiers = open_window(self.subnet, self.feed, self.models, window)
        return Audit(
            self.subnet,
            terms,
            self.subnet.sealed_miners(window),
            verifiers,
            self.subnet.challenge_randomness(window),
            # Looking the checkpoint up again reads a bucket that is known to hold what we ask for.
            control_read=partial(self.feed.for_window, window),
        )

    def _report(self, audit: Audit, results: list[MinerAudit]) -> Report:
        terms, window = audit.terms, audit.terms.window
        judged = self.history.judge(window, results, terms.policy)
        for miner in judged:
            if miner.failure:
                log.info("window %d fails %s: %s", window, miner.hotkey, miner.failure)
        graph = self.subnet.chain.metagraph(window + terms.constants.seal_offset)
        credits = {h: c for h, c in self.history.mean_credits(window).items() if h in graph.neurons}
        owner = graph.owner_hotkey if graph.owner_hotkey in graph.neurons else None
        return Report(
            hotkey=self.subnet.hotkey.address,
            window=window,
            revision=terms.policy.revision,
            checkpoint=terms.checkpoint,
            challenge=audit.challenge.hex(),
            miners=tuple(judged),
            gated=self.history.gated(window),
            weights=compute_weights(credits, owner, terms.constants),
        )

    def _publish(self, report: Report) -> None:
        try:
            self.subnet.retry_until(
                partial(publish_report, self.subnet, report), self._last_try(report.window)
            )
        except OutageError as error:
            log.error("the report of window %d is not published: %s", report.window, error)
