"""The miner's loop."""

import logging
import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from threading import Event
from typing import NoReturn

from grail.checkpoint.feed import Checkpoint, CheckpointFeed
from grail.envs.task import Task
from grail.generate.engine import Engine, EngineError
from grail.generate.groups import Draft, Order, assigned_order, generate_groups
from grail.miner.instalments import Instalments
from grail.miner.pace import ChainClock, Pace
from grail.miner.pipeline import run_pipeline
from grail.miner.probe import probe
from grail.miner.proof import ProofJob, assemble, rewards_of
from grail.miner.provers import Provers
from grail.miner.self_check import replay_if_sampled, warn_of_breaches
from grail.miner.staging import Stager
from grail.miner.worker import WorkerError
from grail.network.subnet import Subnet
from grail.protocol.commitment import SealKind
from grail.protocol.episode import Group
from grail.protocol.errors import ConfigError, GrailError, OutageError, SetUpError
from grail.protocol.policy import Policy
from grail.protocol.seeds import Assignment
from grail.runtime.threads import in_background
from grail.submissions.writer import SubmissionWriter
from grail.telemetry.events import Events
from grail.telemetry.logs import now_working_on

_LOST_WINDOWS = 3
_LAST_SEAL_SECONDS = 60
_SEAL_BLOCKS = 2  # of the safety blocks, which no straggler may use

log = logging.getLogger(__name__)


class _NotLoadedError(OutageError):
    """An engine that has worked before is worth another try."""


@dataclass(frozen=True)
class Shift:
    """One window's work."""

    checkpoint: Checkpoint
    task: Task
    assignment: Assignment


@dataclass
class Miner:
    subnet: Subnet
    feed: CheckpointFeed
    engine: Engine
    provers: Provers
    events: Events
    safety_blocks: int  # kept free before the deadline, for the last upload and the seal

    def __post_init__(self) -> None:
        self.pace = Pace(ChainClock(self.subnet.chain, self.subnet.chain.block_seconds))
        self._lost = 0  # windows in a row, for want of an engine
        self._stager = Stager(self.subnet, self.feed)
        self._sealing: Future[None] | None = None
        self._proven: str | None = None  # the last run that the pipeline was seen to work on

    def run(self) -> NoReturn:
        step, window = self.subnet.constants.window_blocks, 0
        try:
            while True:
                with self.subnet.retry_on_outage():
                    sealed = self.subnet.own_seal(SealKind.SUBMISSION)
                    current = self.subnet.current_window()
                    window = max(window, sealed.window + step if sealed else 0, current)
                    self.mine(window, overlap=True)
                    window += step
        finally:
            wait([self._sealing] if self._sealing else [], _LAST_SEAL_SECONDS)

    def mine(self, window: int, overlap: bool = False) -> None:
        """With `overlap`, the seal may still be under way when this returns."""
        now_working_on(window)
        try:
            shift = self.subnet.retry_until(partial(self.prepare, window), self._stop_block(window))
        except SetUpError:
            raise
        except GrailError as error:
            log.warning("skipping window %d: %s", window, error)
            self._lost += isinstance(error, _NotLoadedError)
            if self._lost == _LOST_WINDOWS:
                raise SetUpError(f"the engine has lost {self._lost} windows: {error}") from None
            return

        writer, following = self.writer(shift), window + self.subnet.constants.window_blocks
        started, groups, tokens = time.monotonic(), 0, 0
        fatal: BaseException | None = None
        try:
            with self._stager.watching(following), closing(self.groups(shift)) as proved:
                for group in proved:
                    writer.add(group)
                    groups += 1
                    tokens += sum(len(rollout.tokens) for rollout in group.rollouts)
        except GrailError as error:
            log.error("window %d ends early: %s", window, error)
            fatal = None if isinstance(error, OutageError) else error
        except BaseException as error:  # a signal, or a device that failed
            if not self.pace.is_past(window + self.subnet.constants.window_blocks // 2):
                raise  # a restart can still do better than this much
            fatal = error
        seconds = time.monotonic() - started
        self.events.emit("mined", window=window, groups=groups, tokens=tokens, seconds=seconds)

        self.await_seal()
        # Until the next checkpoint is fixed, there is nothing to do but seal.
        fixed_at = following + self.subnet.constants.checkpoint_offset
        if groups and overlap and not fatal and self.pace.is_past(fixed_at):
            self._sealing = in_background(partial(self.seal, shift, writer))
        elif groups:
            self.seal(shift, writer)
        if fatal:
            raise fatal

    def prepare(self, window: int) -> Shift:
        self._stager.wait()
        checkpoint = self.feed.for_window(window)
        task = Task.open(checkpoint.manifest.policy, checkpoint.folder)
        self._load(checkpoint, task)
        assignment = Assignment(
            hotkey=self.subnet.hotkey.address,
            window=window,
            randomness=self.subnet.window_randomness(window),
            checkpoint=checkpoint.digest,
            noise=self.engine.noise,
            proof=task.policy.proof,
        )
        return Shift(checkpoint, task, assignment)

    def groups(self, shift: Shift) -> Generator[Group]:
        """Proved, unsigned groups, until the cap or the deadline."""
        constants, cancel, pace = shift.checkpoint.constants, Event(), self.pace
        pace.begin(self._stop_block(shift.assignment.window) + (self.safety_blocks > _SEAL_BLOCKS))
        proving: dict[int, Instalments] = {}

        def orders() -> Iterator[Order]:
            for number in takewhile(pace.admit, range(constants.group_cap)):
                order = assigned_order(shift.task, shift.assignment, number, constants.group_size)
                proving[number] = self._instalments(shift, order)
                yield replace(order, on_completion=proving[number].add)

        def finish(draft: Draft) -> Group:
            return self.finish(draft, proving.pop(draft.order.number), shift.task.policy)

        drafts = self.drafts(shift, orders(), cancel)
        try:
            with closing(run_pipeline(drafts, finish, pace.is_over, cancel)) as pipeline:
                for group in pipeline:
                    pace.finish(group.number)
                    yield group
        finally:
            self.provers.discard_waiting()
        pace.end()

    def drafts(self, shift: Shift, orders: Iterable[Order], cancel: Event) -> Iterator[Draft]:
        return generate_groups(self.engine, shift.task, orders, cancel)

    def finish(self, draft: Draft, proving: Instalments, policy: Policy) -> Group:
        """Grades the group while the workers prove it."""
        proving.send_rest(draft.completions)
        rewards, proofs = rewards_of(draft), proving.proofs()
        warn_of_breaches(draft.order.number, proofs, policy)
        return assemble(draft, rewards, proofs)

    def writer(self, shift: Shift) -> SubmissionWriter:
        store, hotkey = self.subnet.store, self.subnet.hotkey
        return SubmissionWriter(store, hotkey, shift.assignment, shift.checkpoint.signed_manifest)

    def seal(self, shift: Shift, writer: SubmissionWriter) -> None:
        window = shift.assignment.window
        deadline = window + self.subnet.constants.seal_offset
        try:
            seal = self.subnet.retry_until(writer.finish, deadline - 1)
            # Any sooner would replace the last window's seal before validators read it.
            self.subnet.chain.wait_for(window - 1)
            block = self.subnet.retry_until(partial(self.subnet.commit, seal), deadline - 1)
        except OutageError as error:
            log.error("window %d is not sealed, and earns nothing: %s", window, error)
            return
        self.events.emit(
            "sealed",
            window=window,
            block=block,
            rollouts=seal.groups * self.subnet.constants.group_size,
            spare_blocks=deadline - block,
            bytes=writer.size,
        )
        if seal.groups < writer.groups:
            log.warning("group %d is missing, so those after it are unpaid", seal.groups)
        if block > deadline:
            log.error("window %d was sealed too late: raise GRAIL_MINER_SAFETY_BLOCKS", window)

    def await_seal(self) -> None:
        sealing, self._sealing = self._sealing, None
        if sealing:
            sealing.result()

    def _instalments(self, shift: Shift, order: Order) -> Instalments:
        replay = replay_if_sampled(order, shift.task.policy, self.engine.noise)
        job = ProofJob.pack(
            shift.checkpoint.folder, shift.assignment, order.prompt.tokens, [], replay
        )
        return Instalments(self.provers, job, rank=order.number)

    def _load(self, checkpoint: Checkpoint, task: Task) -> None:
        """A new run is tried out first. If none has ever worked, the fault is the operator's."""
        loads = self.provers.load(checkpoint.folder)
        try:
            self.engine.load(checkpoint.folder, task.policy.context_length)
            if self._proven != task.policy.run_id:
                for load in loads:
                    load.result()
                if self.engine.needs_probe:
                    probe(self.engine, self.provers, task, checkpoint.folder)
        except (ConfigError, WorkerError) as error:
            if self._proven is None:
                raise SetUpError(f"the pipeline cannot start: {error}") from None
            if isinstance(error, EngineError):
                raise _NotLoadedError(str(error)) from None
            raise
        self._proven, self._lost = task.policy.run_id, 0

    def _stop_block(self, window: int) -> int:
        return window + self.subnet.constants.seal_offset - self.safety_blocks
