"""The validator's loop."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar

from grail.checkpoint.feed import Checkpoint, CheckpointFeed, NoCheckpointError
from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.protocol.errors import (
    GrailError,
    MalformedError,
    MissingObjectError,
    OutageError,
    SetUpError,
    UnknownRevisionError,
)
from grail.protocol.revision import Tally
from grail.protocol.verdict import Outcome
from grail.reports import MinerAudit, Report, publish_report, read_report
from grail.runtime.threads import in_parallel
from grail.telemetry.events import Events
from grail.telemetry.logs import now_working_on
from grail.validator.audit import Audit
from grail.validator.config import ValidatorConfig
from grail.validator.history import DONE, History
from grail.validator.weights import WeightSetter
from grail.validator.workers import WorkerModel, load_verifier
from grail.window import WindowContext

_RETRY_BLOCKS = 3  # for what fails when there is no deadline left to try until

_Result = TypeVar("_Result")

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
        self._is_restored = False

    def run(self) -> NoReturn:
        """Validate window after window, through outages."""
        is_findable = False
        while True:
            with self.subnet.retry_on_outage():
                is_findable = is_findable or self._publish_credentials()
                self.validate(self.next_window())

    def next_window(self) -> int:
        """Return the window to do next: after downtime, the oldest that still bears on weights."""
        self._restore_history()
        constants, current = self.subnet.constants, self.subnet.current_window()
        done = self.history.mark(DONE)
        if done is None:
            return max(0, current - constants.window_blocks)
        return max(done + constants.window_blocks, current - constants.history_blocks)

    def validate(self, window: int) -> None:
        """Wait for a window's challenge and validate it. Safe to repeat after any interruption."""
        now_working_on(window)
        self._restore_history()
        ready = window + self.subnet.constants.audit_offset
        if self.subnet.chain.finalized() < ready:  # an old block may be pruned, which is a skip
            self.subnet.chain.wait_for(ready)
        started = time.monotonic()
        if (audit := self._try_to_open(window)) is None:
            self._weights.update(window, None)
        else:
            report = self._report(audit, self._run_proven(audit))
            self._weights.update(window, report)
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
        self.history.set_mark(DONE, window)

    def _restore_history(self) -> None:
        """Once, take from our own reports the windows that the history lacks."""
        if self._is_restored:
            return
        head = self.subnet.chain.head()
        done, last = self.history.mark(DONE), self.history.last_judged()
        if done is not None and done > head:
            raise SetUpError(
                f"the history reaches window {done}, and this chain is at block {head}: if it is "
                "the right chain and in sync, move the state folder away"
            )
        try:
            reports = self._own_reports(after=-1 if last is None else last)
        except OutageError as error:
            if last is None:
                raise OutageError(
                    f"we have no history, and cannot read our reports: {error}"
                ) from None
            log.warning("the history is not held against our reports: %s", error)
            reports = []
        if reports:
            self.history.restore(reports)
            first, newest = reports[0].window, reports[-1].window
            log.warning(
                "the history lacked windows %d to %d: rebuilt from our reports", first, newest
            )
            self.events.emit("history_rebuilt", window=newest, reports=len(reports))
        elif last is None:
            log.warning(
                "we have no history, and no recent report to rebuild it from: starting anew"
            )
        self._is_restored = True

    def _own_reports(self, after: int) -> list[Report]:
        """Read those of our reports that still bear on weights, oldest first."""
        subnet, step = self.subnet, self.subnet.constants.window_blocks
        newest = subnet.current_window() - step
        reports, can_check = [], True
        for window in range(newest, max(after, newest - self.history.kept_blocks - step), -step):
            try:
                report = read_report(subnet.store, subnet.hotkey.address, window)
            except MissingObjectError:
                continue
            except (MalformedError, UnknownRevisionError) as error:
                log.warning("our report of window %d is left out: %s", window, error)
                continue
            try:
                if can_check and not self._is_of_this_subnet(report):
                    log.warning("our report of window %d is another subnet's", window)
                    continue
            except OutageError:  # the block is pruned, as are all before it
                can_check = False
            reports.append(report)
        return reports[::-1]

    def _is_of_this_subnet(self, report: Report) -> bool:
        """A report names no subnet, but its checkpoint does. One bucket may have served several."""
        block = max(0, report.window + self.subnet.constants.checkpoint_offset)
        try:
            return self.feed.as_of(block).newest.digest == report.checkpoint
        except NoCheckpointError:
            return False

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

    def _try_to_open(self, window: int) -> Audit | None:
        try:
            return self.subnet.retry_until(
                partial(self._open_audit, window), self._last_try(window)
            )
        except SetUpError:
            raise
        except GrailError as error:
            log.warning("skipping window %d, which costs no miner anything: %s", window, error)
            return None

    def _run_proven(self, audit: Audit) -> list[MinerAudit]:
        """Run an audit, and let it count against a miner only if our own checkpoint is sound."""
        context, results = audit.context, audit.run()
        if self._can_trust(context, results):
            return results
        if again := self._try_to_open(context.window):
            results = again.run()
            if self._can_trust(again.context, results):
                return results
        return [m if m.void else MinerAudit(hotkey=m.hotkey, credit=None) for m in results]

    def _can_trust(self, context: WindowContext, results: Sequence[MinerAudit]) -> bool:
        """A proof reads every weight, which is spared when no verdict could cost anybody."""
        verdicts = (verdict for miner in results for verdict in miner.verdicts)
        is_clean = all(v.outcome == Outcome.ACCEPTED and not v.strained_stop for v in verdicts)
        if is_clean and not any(context.find_failure(m.verdicts, Tally()) for m in results):
            return True
        return self._prove(context.window, context.checkpoint, self.models)

    def _prove(self, window: int, checkpoint: Checkpoint, loaded: Sequence[LanguageModel]) -> bool:
        """Check the cached files, and then memory against them. If either is damaged, drop both."""
        try:
            folder = checkpoint.folder
            if self.feed.prove(checkpoint) and all(_on_each(lambda m: m.holds(folder), loaded)):
                return True
        except Exception:  # a file that went meanwhile, or our device, in any way
            log.exception("cannot prove our checkpoint")
        log.error("our copy of the checkpoint is damaged: it judges nobody, and is fetched again")
        self.events.emit("checkpoint_damaged", window=window)
        for model in self.models:
            model.unload()
        return False

    def _open_audit(self, window: int) -> Audit:
        checkpoint = self.feed.for_window(window)
        try:
            context = WindowContext.on(self.subnet, checkpoint, window)
            verifiers = _on_each(partial(load_verifier, context), self.models)
        except Exception as error:  # a damaged file raises anything at all
            if not isinstance(error, OutageError) and not self._prove(window, checkpoint, ()):
                raise OutageError(f"the cached checkpoint was damaged: {error}") from error
            raise
        copy = None
        if context.revision.pays_for_delivery:
            copy = self.feed.as_of(max(0, window + context.constants.checkpoint_offset)).bucket
        return Audit(
            self.subnet,
            context,
            self.subnet.sealed_miners(window),
            verifiers,
            self.subnet.challenge_randomness(window),
            # Looking the checkpoint up again reads a bucket that is known to hold what we ask for.
            control_read=partial(self.feed.for_window, window),
            copy=copy,
        )

    def _report(self, audit: Audit, results: list[MinerAudit]) -> Report:
        context, window = audit.context, audit.context.window
        judged = self.history.judge(context, results)
        for miner in judged:
            if miner.failure:
                log.info("window %d fails %s: %s", window, miner.hotkey, miner.failure)
        graph = self.subnet.chain.metagraph(window + context.constants.seal_offset)
        owner = graph.owner_hotkey if graph.owner_hotkey in graph.neurons else None
        return Report(
            format=2 if context.policy.market else 1,
            hotkey=self.subnet.hotkey.address,
            window=window,
            revision=context.policy.revision,
            checkpoint=context.checkpoint.digest,
            challenge=audit.challenge.hex(),
            miners=tuple(judged),
            gated=self.history.gated(window),
            weights=self.history.weights(window, owner, graph.neurons),
            market=context.policy.market,
        )

    def _publish(self, report: Report) -> None:
        try:
            self.subnet.retry_until(
                partial(publish_report, self.subnet, report), self._last_try(report.window)
            )
        except OutageError as error:
            log.error("the report of window %d is not published: %s", report.window, error)


def _on_each(
    work: Callable[[LanguageModel], _Result], models: Sequence[LanguageModel]
) -> list[_Result]:
    """Map `work` over the models, at once if there are several: each reads all the weights."""
    return in_parallel(work, models, len(models)) if len(models) > 1 else [*map(work, models)]


@contextmanager
def open_validator(
    subnet: Subnet,
    feed: CheckpointFeed,
    config: ValidatorConfig,
    device: DeviceConfig,
    state_dir: Path,
    events: Events,
) -> Iterator[Validator]:
    """Yield a validator with its history in `state_dir`. Several devices get a process each."""
    devices = config.devices(device)
    with ExitStack() as stack:
        path = state_dir / "history.sqlite"
        history = stack.enter_context(closing(History(path, subnet.constants)))
        models: Sequence[LanguageModel]
        if len(devices) == 1:
            models = [LanguageModel(devices[0].activate())]
        else:
            log.info("a worker each verifies on %s", ", ".join(each.device for each in devices))
            models = [stack.enter_context(closing(WorkerModel(each))) for each in devices]
        yield Validator(subnet, feed, models, history, events)
