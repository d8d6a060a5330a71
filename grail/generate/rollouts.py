"""From problems to groups of episodes, on any engine.

Miner, evaluation, offline training and calibration all go through `schedule`, which alone knows
of groups, back-pressure and deadlines.
"""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from grail.envs.play import play_episode
from grail.envs.task import Prompt, Task
from grail.generate.engine import Affinity, Engine, SamplingParams
from grail.protocol.episode import Call, Episode, Group, Images, Tokens
from grail.protocol.errors import OutageError
from grail.protocol.seeds import Assignment
from grail.runtime.loop import WAKE_SECONDS, Notifier, call_soon, cancel, in_thread, running
from grail.runtime.threads import release_cpu_workers

_BACKLOG = 64  # groups that are generated and not yet taken, beyond which the engine pauses
_MAX_PLAYS = 4096  # episodes at once, of environments that play them on a thread each
_FIRST_CALL_SECONDS = 0.2  # for which a group's first calls may keep the next group waiting

# While the scheduler starts a group: a future for each `play` that has yet to make its first call.
_first_calls: ContextVar[list[asyncio.Future[None]]] = ContextVar("first_calls")

_Request = TypeVar("_Request")
_Episode = TypeVar("_Episode")
_Result = TypeVar("_Result")

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class GroupRequest:
    """A group to generate: its problem, and a seed for each slot."""

    number: int
    prompt: Prompt
    seeds: Sequence[int]

    @classmethod
    def assigned(
        cls, task: Task, assignment: Assignment, number: int, group_size: int
    ) -> "GroupRequest":
        """Return the request that an assignment fixes for this group number."""
        seeds = [assignment.episode_seed(number, slot) for slot in range(group_size)]
        return cls(number, task.assigned_prompt(assignment, number), seeds)


async def play(
    engine: Engine,
    task: Task,
    prompt: Prompt,
    seed: int,
    is_late: Callable[[], bool] = lambda: False,
) -> Episode:
    """Play one episode, which for a one-turn task is one call, with the slot's own seed."""
    params = SamplingParams(task.policy.sampling, task.tokenizer.stop_ids, prompt, prompt.images)
    if prompt.stage is None:
        completion = await engine.generate(prompt.tokens, seed, params)
        return Episode((Call(prompt.tokens, completion, seed, images=prompt.images),))
    first_call = asyncio.get_running_loop().create_future()
    _first_calls.get([]).append(first_call)

    async def sample(call: Call) -> Tokens:
        first_call.cancel()
        return await engine.generate(
            call.prompt, call.seed or 0, replace(params, images=call.images)
        )

    return await play_episode(prompt.stage, seed, sample, is_late)


def generate_groups(
    engine: Engine,
    task: Task,
    requests: Iterable[GroupRequest],
    is_over: Callable[[], bool] = lambda: False,
) -> Generator[tuple[GroupRequest, Group]]:
    """Yield each request with its ungraded group, as they finish, and until time `is_over`."""

    def start(request: GroupRequest) -> list[Coroutine[Any, Any, Episode]]:
        return [play(engine, task, request.prompt, seed) for seed in request.seeds]

    async def finish(
        request: GroupRequest, episodes: Sequence[Awaitable[Episode]]
    ) -> tuple[GroupRequest, Group]:
        return request, Group(request.number, tuple(await asyncio.gather(*episodes)))

    return schedule(engine, requests, start, finish, is_over)


def generate_tokens(
    engine: Engine,
    requests: Iterable[tuple[Tokens, Sequence[int]]],
    params: SamplingParams,
    images: Sequence[Images] = (),
) -> list[list[Tokens]]:
    """Return a completion for each seed of each (prompt, seeds), in order. This needs no task.

    `images` has each request's, if they are not those of `params`.
    """

    def start(request: tuple[int, tuple[Tokens, Sequence[int]]]) -> list[Coroutine[Any, Any, Any]]:
        number, (prompt, seeds) = request
        shown = images[number] if images else params.images
        together = replace(params, affinity=Affinity(), images=shown)
        return [engine.generate(prompt, seed, together) for seed in seeds]

    async def finish(request: Any, calls: Sequence[Awaitable[Tokens]]) -> tuple[int, list[Tokens]]:
        return request[0], await asyncio.gather(*calls)

    return [tokens for _, tokens in sorted(schedule(engine, enumerate(requests), start, finish))]


def grade_group(task: Task, prompt: Prompt, group: Group) -> Group:
    """Return the group with its rewards. Raises `OutageError` if the grader itself fails."""
    pairs = zip(group.episodes, task.grade_all(prompt, group.episodes), strict=True)
    return replace(group, episodes=tuple(replace(e, reward=grade.reward) for e, grade in pairs))


def claim_rewards(task: Task, prompt: Prompt, group: Group) -> Group:
    """Grade a group as a miner does: if the grader fails it claims 0, since a gap costs more."""
    try:
        return grade_group(task, prompt, group)
    except OutageError as error:
        log.error("group %d claims no reward: %s", group.number, error)
        return replace(group, episodes=tuple(replace(e, reward=0.0) for e in group.episodes))


def schedule(
    engine: Engine,
    requests: Iterable[_Request],
    start: Callable[[_Request], Iterable[Coroutine[Any, Any, _Episode]]],
    finish: Callable[[_Request, Sequence[Awaitable[_Episode]]], Coroutine[Any, Any, _Result]],
    is_over: Callable[[], bool] = lambda: False,
    has_room: Callable[[int], bool] = lambda _: True,
) -> Generator[_Result]:
    """Keep the engine full of groups, and yield their results as they finish.

    `requests` is read on another thread, and only as the engine has room. `start` gives a group's
    episodes, and `finish` is handed them while they still run. If an episode fails, its error is
    raised after the groups that were already generated. Once `is_over`, which is asked on the
    caller's thread, or once this iterator is closed, all that is unfinished is cancelled.
    `has_room` is asked on the loop, with the episodes under way, and may hold the next group back.
    """
    scheduler = _Scheduler(engine, requests, start, finish, has_room)
    release_cpu_workers()  # the embedded engine computes on a thread of its own
    with running(scheduler.run()) as ended:
        ended.add_done_callback(lambda _: scheduler.finished.put(None))
        for group in _until(is_over, scheduler.finished):
            if group is None:
                ended.result()
                return
            call_soon(partial(scheduler.add_backlog, -1))
            yield group.result()


def _until(is_over: Callable[[], bool], queue: SimpleQueue[_Result]) -> Iterator[_Result]:
    """Yield what arrives until time is over, and then what had arrived by then."""
    while not is_over():
        with suppress(Empty):
            yield queue.get(timeout=WAKE_SECONDS)
    yield from [queue.get() for _ in range(queue.qsize())]


class _Scheduler(Generic[_Request, _Episode, _Result]):
    """The side of `schedule` that runs on the loop."""

    def __init__(
        self,
        engine: Engine,
        requests: Iterable[_Request],
        start: Callable[[_Request], Iterable[Coroutine[Any, Any, _Episode]]],
        finish: Callable[[_Request, Sequence[Awaitable[_Episode]]], Coroutine[Any, Any, _Result]],
        has_room: Callable[[int], bool],
    ) -> None:
        self.finished: SimpleQueue[asyncio.Task[_Result] | None] = SimpleQueue()  # None ends it
        self._engine, self._requests = engine, iter(requests)
        self._start, self._finish, self._has_room = start, finish, has_room
        self._generating: set[asyncio.Task[Any]] = set()
        self._finishing: set[asyncio.Task[_Result]] = set()
        self._error: BaseException | None = None
        self._backlog, self._changed = 0, Notifier()
        self._most_episodes = math.inf

    async def run(self) -> None:
        """Run every group to its end, and then raise the first error of generating."""
        try:
            await asyncio.wait([self._generate(self._admit())])
            await self._changed.wait_for(lambda: not self._finishing)
        finally:
            if unfinished := self._generating | self._finishing:
                cancel(unfinished)
                await asyncio.wait(unfinished)
        if self._error:
            raise self._error

    def add_backlog(self, groups: int) -> None:
        """Count groups that have been generated, or uncount those that the caller has taken."""
        self._backlog += groups
        self._changed.notify()

    async def _admit(self) -> None:
        while True:
            await self._changed.wait_for(self._may_admit)
            # Other waits are inside the reservation, so they change no embedded engine's batches.
            async with self._engine.reserve():
                await self._changed.wait_for(lambda: self._backlog < _BACKLOG)
                request = await in_thread(lambda: next(self._requests, None))
                if request is None:
                    return
                _first_calls.set(first_calls := list[asyncio.Future[None]]())
                episodes = [self._generate(episode) for episode in self._start(request)]
                generated = asyncio.gather(*episodes, return_exceptions=True)
                generated.add_done_callback(lambda _: self.add_backlog(1))
                group = asyncio.create_task(self._finish(request, episodes))
                self._finishing.add(group)
                group.add_done_callback(partial(self._on_finished, episodes))
                await asyncio.sleep(0)  # each episode makes its first call
                if first_calls:  # or else the engine would seem to have room for ever
                    self._most_episodes = _MAX_PLAYS
                    await asyncio.wait(first_calls, timeout=_FIRST_CALL_SECONDS)

    def _may_admit(self) -> bool:
        episodes = len(self._generating) - 1  # the other is the task that admits
        return not episodes or (episodes < self._most_episodes and self._has_room(episodes))

    def _generate(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._generating.add(task)
        task.add_done_callback(self._on_generated)
        return task

    def _on_generated(self, task: asyncio.Task[Any]) -> None:
        self._generating.remove(task)
        self._changed.notify()
        if not task.cancelled() and (error := task.exception()) and not self._error:
            self._error = error
            cancel(self._generating)

    def _on_finished(
        self, episodes: list[asyncio.Task[_Episode]], group: asyncio.Task[_Result]
    ) -> None:
        self._finishing.remove(group)
        self._changed.notify()
        if group.cancelled():
            return
        failed = (e for e in episodes if e.done() and (e.cancelled() or e.exception()))
        if not (group.exception() and any(failed)):  # an episode's error waits for `run`
            self.finished.put(group)
