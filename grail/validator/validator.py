"""The validator's loop."""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from grail.checkpoint.feed import CheckpointFeed
from grail.model.device import DeviceConfig, every_device
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.protocol.errors import GrailError, OutageError, SetUpError
from grail.protocol.verdict import Outcome
from grail.reports import MinerAudit, Report, publish_report
from grail.telemetry.events import Events
from grail.telemetry.logs import now_working_on
from grail.validator.audit import Audit
from grail.validator.config import ValidatorConfig
from grail.validator.history import History
from grail.validator.weights import WeightSetter
from grail.verifier import Verifier
from grail.window import WindowContext

_DONE = "done"  # history's mark: the last window that we are done with
_RETRY_BLOCKS = 3  # for what fails when there is no deadline left to try until

log = logging.getLogger(__name__)


@dataclass
class Validator:
    """Audits each window, publishes its report and sets weights."""

    subnet: Subnet
    feed: CheckpointFeed
    models: Sequence[LanguageModel]  # one per device
    history: History
    events: Events

    def __post_init__(self) -> None:
        self._weights = WeightSetter(self.subnet, self.history, self.events)

    def run(self) -> NoReturn:
        """Validate window after window, through outages."""
        is_findable = False
        while True:
            with self.subnet.retry_on_outage():
                is_findable = is_findable or self._publish_credentials()
                self.validate(self.next_window())

    def next_window(self) -> int:
        """Return the window to do next: after downtime, the oldest that still bears on weights."""
        constants, current = self.subnet.constants, self.subnet.current_window()
        done = self.history.mark(_DONE)
        if done is None:
            return max(0, current - constants.window_blocks)
        return max(done + constants.window_blocks, current - constants.history_blocks)

    def validate(self, window: int) -> None:
        """Wait for a window's challenge and validate it. Safe to repeat after any interruption."""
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
            self._weights.update(report)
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
        """Return the block at which an outage is given up on."""
        end = window + self.subnet.constants.unreadable_offset
        return max(end, self.subnet.chain.head() + _RETRY_BLOCKS)

    def _open_audit(self, window: int) -> Audit:
        context = WindowContext.open(self.subnet, self.feed, window)
        verifiers = [Verifier.load(model, context) for model in self.models]
        return Audit(
            self.subnet,
            context,
            self.subnet.sealed_miners(window),
            verifiers,
            self.subnet.challenge_randomness(window),
            # Looking the checkpoint up again reads a bucket that is known to hold what we ask for.
            control_read=partial(self.feed.for_window, window),
        )

    def _report(self, audit: Audit, results: list[MinerAudit]) -> Report:
        context, window = audit.context, audit.context.window
        judged = self.history.judge(window, results, context.find_failure)
        for miner in judged:
            if miner.failure:
                log.info("window %d fails %s: %s", window, miner.hotkey, miner.failure)
        graph = self.subnet.chain.metagraph(window + context.constants.seal_offset)
        credits = {h: c for h, c in self.history.mean_credits(window).items() if h in graph.neurons}
        owner = graph.owner_hotkey if graph.owner_hotkey in graph.neurons else None
        return Report(
            hotkey=self.subnet.hotkey.address,
            window=window,
            revision=context.policy.revision,
            checkpoint=context.checkpoint.digest,
            challenge=audit.challenge.hex(),
            miners=tuple(judged),
            gated=self.history.gated(window),
            weights=context.revision.weights(credits, owner),
        )

    def _publish(self, report: Report) -> None:
        try:
            self.subnet.retry_until(
                partial(publish_report, self.subnet, report), self._last_try(report.window)
            )
        except OutageError as error:
            log.error("the report of window %d is not published: %s", report.window, error)


@contextmanager
def open_validator(
    subnet: Subnet,
    feed: CheckpointFeed,
    config: ValidatorConfig,
    device: DeviceConfig,
    state_dir: Path,
    events: Events,
) -> Iterator[Validator]:
    """Yield a validator with a model on each of its devices, and its history in `state_dir`."""
    with closing(History(state_dir / "history.sqlite", subnet.constants)) as history:
        names = config.validator_devices or every_device(device.device)
        models = [LanguageModel(device.on(name).activate()) for name in names]
        yield Validator(subnet, feed, models, history, events)
