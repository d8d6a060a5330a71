"""The miner's loop: each window, generate, prove what the policy asks, upload and seal."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Generator, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from threading import Event
from typing import NoReturn

from grail.checkpoint.feed import Checkpoint, CheckpointFeed
from grail.envs.task import Task
from grail.generate.engine import Engine, EngineError
from grail.generate.rollouts import GroupRequest, claim_rewards, play, schedule
from grail.memory.sizes import Work
from grail.miner.feedback import Feedback, Sealed
from grail.miner.pace import ChainClock, Pace
from grail.miner.probe import probe, require_trainers_draws
from grail.miner.prover import ProofJob, ProofResult, run_job, with_evidence
from grail.miner.prover_pool import ProofBatcher, ProverPool
from grail.miner.rig import Rig
from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.network.subnet import Subnet
from grail.proof import proof_for
from grail.proof.worker import WorkerError
from grail.protocol.commitment import SealKind
from grail.protocol.episode import Episode, Group
from grail.protocol.errors import ConfigError, GrailError, OutageError, SetUpError
from grail.protocol.seeds import Assignment
from grail.runtime.loop import in_thread
from grail.runtime.threads import in_background
from grail.submissions.writer import SubmissionWriter
from grail.telemetry.events import Events
from grail.telemetry.logs import now_working_on
from grail.window import WindowContext, open_task

_LOST_WINDOWS = 3
_LAST_SEAL_SECONDS = 60
_SEAL_BLOCKS = 2  # of the safety blocks, which no straggler may use
_SELF_CHECKED = 16  # one group in this many, so that a bad set-up shows in our own log
_PREFETCH_POLL_SECONDS = 0.5

log = logging.getLogger(__name__)


class _NotLoadedError(OutageError):
    """An engine that has worked before is worth another try."""


@dataclass
class Miner:
    """Mines window after window. `play` and `finish` run on the event loop, and the rest blocks."""

    subnet: Subnet
    feed: CheckpointFeed
    engine: Engine
    provers: ProverPool
    events: Events
    safety_blocks: int  # kept free before the deadline, for the last upload and the seal
    max_groups: int | None = None  # in a window
    rig: Rig | None = None  # that of `engine` and `provers`, if they are to follow the policy
    feedback: Feedback | None = None

    def __post_init__(self) -> None:
        self.pace = Pace(ChainClock(self.subnet.chain, self.subnet.chain.block_seconds))
        self._lost = 0  # windows in a row, for want of an engine
        self._prefetch: Future[None] | None = None
        self._sealing: Future[None] | None = None
        self._proven: str | None = None  # the last run that the pipeline was seen to work on
        self._compared: Path | None = None  # the last checkpoint whose canary a server drew

    def run(self) -> NoReturn:
        """Mine every window from now on, but for one that is already sealed."""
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
        """Mine and seal one window. With `overlap`, the seal may still be under way afterwards."""
        now_working_on(window)
        self._poll_reports()
        try:
            context = self.subnet.retry_until(
                partial(self.prepare, window), self._stop_block(window)
            )
        except SetUpError:
            raise
        except GrailError as error:
            log.warning("skipping window %d: %s", window, error)
            self._lost += isinstance(error, _NotLoadedError)
            if self._lost == _LOST_WINDOWS:
                raise SetUpError(f"the engine has lost {self._lost} windows: {error}") from None
            return

        writer, following = self.writer(context), window + self.subnet.constants.window_blocks
        started, groups, tokens = time.monotonic(), 0, 0
        fatal: BaseException | None = None
        try:
            with self._prefetching(following), closing(self.groups(context)) as proved:
                for group in proved:
                    writer.add(group)
                    groups += 1
                    tokens += sum(episode.sampled_tokens for episode in group.episodes)
        except GrailError as error:
            log.error("window %d ends early: %s", window, error)
            is_passing = isinstance(error, OutageError) or not self.feed.prove(context.checkpoint)
            fatal = None if is_passing else error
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
            self._sealing = in_background(partial(self.seal, context, writer))
        elif groups:
            self.seal(context, writer)
        else:
            self.feed.prove(context.checkpoint)  # if that is why, the next window fetches it again
        if fatal:
            raise fatal

    def prepare(self, window: int) -> WindowContext:
        """Load the window's checkpoint everywhere, and then wait for its randomness."""
        if self._prefetch:  # the feed serves one thread at a time
            self._prefetch.result()
        checkpoint = self.feed.for_window(window)
        try:
            task = open_task(checkpoint)
            self._load(checkpoint, task)
        except (GrailError, OSError):
            if self.feed.prove(checkpoint):
                raise
            raise OutageError("the cached checkpoint was damaged") from None
        return WindowContext(window, self.subnet.window_randomness(window), checkpoint, task)

    def assignment(self, context: WindowContext) -> Assignment:
        """Return our part in a window."""
        return context.assignment(self.subnet.hotkey.address, self.engine.noise)

    def groups(self, context: WindowContext) -> Generator[Group]:
        """Yield finished and unsigned groups, until the limit or the deadline."""
        cut_block = self._stop_block(context.window) + (self.safety_blocks > _SEAL_BLOCKS)
        self.pace.begin(cut_block, self.engine.replicas, context.policy.sampling.max_tokens)
        groups = schedule(
            self.engine,
            self.requests(context),
            lambda request: [self.play(context, request, seed) for seed in request.seeds],
            partial(self.finish, context),
            self.pace.is_over,
            self.pace.has_room,
        )
        with closing(groups):
            for group in groups:
                self.pace.finish(group.number)
                yield group
        self.pace.end()

    def group_limit(self, context: WindowContext) -> int:
        """Return the most groups that we make in a window."""
        cap = context.constants.group_cap
        return min(self.max_groups or cap, cap)

    def requests(self, context: WindowContext) -> Iterator[GroupRequest]:
        """Yield our groups in order, for as long as they can finish in time."""
        assignment, constants = self.assignment(context), context.constants
        for number in takewhile(self.pace.admit, range(self.group_limit(context))):
            yield GroupRequest.assigned(context.task, assignment, number, constants.group_size)

    async def play(self, context: WindowContext, request: GroupRequest, seed: int) -> Episode:
        """Play one slot's episode."""
        return await play(self.engine, context.task, request.prompt, seed, self.pace.is_late)

    async def finish(
        self, context: WindowContext, request: GroupRequest, playing: Sequence[Awaitable[Episode]]
    ) -> Group:
        """Gather a group. If it has claims, prove its episodes as they end, and grade it."""
        number, proof = request.number, context.proof
        if not proof.has_claims:
            return Group(number, tuple(await asyncio.gather(*playing)))
        if number % _SELF_CHECKED:
            proof = replace(proof, sampling=None)
        job = ProofJob(context.checkpoint.folder, proof, (), self.assignment(context))
        with closing(ProofBatcher(self.provers, job, number)) as batcher:

            async def batched(slot: int) -> Episode:
                episode = await playing[slot]
                batcher.add(slot, episode.call)
                return episode

            group = Group(number, tuple(await asyncio.gather(*map(batched, range(len(playing))))))
            batcher.flush()
            graded = await in_thread(partial(claim_rewards, context.task, request.prompt, group))
            results = await batcher.results()
        # Only a warning: dropping the group would forfeit the credit of all that follow it.
        if breaches := [result.breach for result in results if result.breach]:
            log.warning(
                "validators would reject %d rollouts of group %d (%s): check the engine's model, "
                "precision and seeding",
                len(breaches),
                number,
                breaches[0],
            )
        return with_evidence(graded, [result.evidence for result in results])

    def writer(self, context: WindowContext) -> SubmissionWriter:
        """Return the writer of a window's submission."""
        return SubmissionWriter(self.subnet.store, self.subnet.hotkey, context, self.engine.noise)

    def seal(self, context: WindowContext, writer: SubmissionWriter) -> None:
        """Finish the upload, and commit its seal to the chain, unless our weights were damaged."""
        window = context.window
        deadline = window + self.subnet.constants.seal_offset
        is_whole = in_background(partial(self.feed.prove, context.checkpoint))
        try:
            seal = self.subnet.retry_until(writer.finish, deadline - 1)
            if not is_whole.result():  # validators would fail us for 12 windows
                raise OutageError("the cached checkpoint was damaged while it was mined on")
            # Any sooner would replace the last window's seal before validators read it.
            self.subnet.chain.wait_for(window - 1)
            block = self.subnet.retry_until(partial(self.subnet.commit, seal), deadline - 1)
        except OutageError as error:
            log.error("window %d is not sealed, and earns nothing: %s", window, error)
            return
        if self.feedback:
            self.feedback.expect(Sealed(window, context.revision, context.policy))
        self.events.emit(
            "sealed",
            window=window,
            block=block,
            rollouts=seal.groups * context.constants.group_size,
            spare_blocks=deadline - block,
            bytes=writer.size,
        )
        if seal.groups < writer.groups:
            log.warning("group %d is missing, so those after it are unpaid", seal.groups)
        if block > deadline:
            log.error("window %d was sealed too late: raise GRAIL_MINER_SAFETY_BLOCKS", window)

    def await_seal(self) -> None:
        """Wait for the last window's seal, if it is still under way."""
        sealing, self._sealing = self._sealing, None
        if sealing:
            sealing.result()

    @contextmanager
    def _prefetching(self, window: int) -> Iterator[None]:
        """During the block, fetch a window's checkpoint as soon as the chain has fixed it."""
        stop, chain = Event(), self.subnet.chain

        def fetch() -> None:
            while not stop.wait(_PREFETCH_POLL_SECONDS):
                try:
                    if chain.finalized() >= window + self.subnet.constants.checkpoint_offset:
                        self.feed.for_window(window)
                        self._poll_reports()  # the last window's audit is usually done by now
                        return
                except GrailError as error:
                    log.info("the checkpoint of window %d is not staged yet: %s", window, error)
                    stop.wait(chain.block_seconds)

        self._prefetch = in_background(fetch)
        try:
            yield
        finally:
            stop.set()

    def _load(self, checkpoint: Checkpoint, task: Task) -> None:
        """A new run is tried out first. If none has ever worked, the fault is the operator's."""
        folder, policy = checkpoint.folder, task.policy
        proves = proof_for(policy, None).has_claims
        try:
            if self.rig:
                group_size = checkpoint.revision.constants_for(policy).group_size
                self.rig.require_memory(folder, Work.of(policy), proves)
                self.rig.arrange(folder, policy.context_length, group_size, proves)
            loads = self.provers.load(folder) if proves else []
            self.engine.load(folder, policy.context_length)
            if self._proven != task.policy.run_id:
                for load in loads:
                    load.result()
                if self.engine.needs_probe:
                    probe(self.engine, self._prove if proves else _replay_on_cpu, task, folder)
            # The embedded engine has compared its own logprobs.
            if self.engine.needs_probe and folder != self._compared:
                require_trainers_draws(self.engine, folder)
                self._compared = folder
        except (ConfigError, WorkerError) as error:
            if self._proven is None:
                raise SetUpError(f"the pipeline cannot start: {error}") from None
            if isinstance(error, EngineError):
                raise _NotLoadedError(str(error)) from None
            raise
        self._proven, self._lost = task.policy.run_id, 0

    def _prove(self, job: ProofJob) -> list[ProofResult]:
        return self.provers.submit(job).result()

    def _poll_reports(self) -> None:
        if self.feedback:
            self.feedback.poll()

    def _stop_block(self, window: int) -> int:
        return window + self.subnet.constants.seal_offset - self.safety_blocks


def _replay_on_cpu(job: ProofJob) -> list[ProofResult]:
    """Score the probe where servers fill every GPU. The weights are only mapped, and let go."""
    return run_job(LanguageModel(DeviceConfig(device="cpu")), job)
