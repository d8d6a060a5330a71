"""The process's one event loop, and the ways into it and out of it.

It has a daemon thread, since the main thread blocks on the chain and takes the signals. Nothing
may block the loop itself: forward passes, graders and chain calls go to threads.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar
from weakref import WeakSet

from grail.runtime.threads import in_background

# A signal does not always interrupt a wait for a lock, so a blocking caller wakes this often.
WAKE_SECONDS = 0.05
_UNWIND_SECONDS = 30  # for cancelled work, which must not keep the process from ending

_Result = TypeVar("_Result")
_starting = threading.Lock()
_cancelled: WeakSet[asyncio.Task[Any]] = WeakSet()


@cache
def _start_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()

    def serve() -> None:
        while True:
            # These two pass through the loop as well as to whoever awaits their task.
            with suppress(SystemExit, KeyboardInterrupt):
                loop.run_forever()

    in_background(serve)
    return loop


def call_soon(callback: Callable[[], object]) -> None:
    """Have the loop call a function, from any thread. Calls keep their order."""
    with _starting:
        loop = _start_loop()
    loop.call_soon_threadsafe(callback)


@contextmanager
def running(work: Coroutine[Any, Any, _Result]) -> Iterator[Future[_Result]]:
    """Run a coroutine on the loop. When the block ends, cancel it and wait for it to unwind."""
    ended: Future[_Result] = Future()
    tasks: list[asyncio.Task[_Result]] = []

    def start() -> None:
        tasks.append(asyncio.create_task(work))
        tasks[0].add_done_callback(lambda task: settle(task.result, ended))

    try:
        call_soon(start)
        yield ended
    finally:
        if not (ended.done() or sys.is_finalizing()):
            call_soon(lambda: cancel(tasks))
            wait([ended], _UNWIND_SECONDS)


def run(work: Coroutine[Any, Any, _Result]) -> _Result:
    """Run a coroutine on the loop and wait for its result. An interruption cancels it."""
    with running(work) as ended:
        while not ended.done():
            wait([ended], WAKE_SECONDS)
        return ended.result()


async def in_thread(work: Callable[[], _Result]) -> _Result:
    """Await a blocking call on a daemon thread, which runs on if the caller is cancelled."""
    return await asyncio.shield(asyncio.wrap_future(in_background(work)))


async def in_compute_thread(work: Callable[[], _Result]) -> _Result:
    """Await a call on one lasting thread, since torch starts its workers anew for each thread."""
    future: Future[_Result] = Future()
    _start_compute_thread().put((work, future))
    return await asyncio.wrap_future(future)


@cache
def _start_compute_thread() -> SimpleQueue[tuple[Callable[[], Any], Future[Any]]]:
    queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()

    def serve() -> None:
        while True:
            settle(*queue.get())

    in_background(serve)
    return queue


def settle(work: Callable[[], _Result], future: Future[_Result]) -> None:
    """Give a future the result or the error of `work`, unless it was cancelled in time."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 (whoever asks for the result gets it)
            future.set_exception(error)


def cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    """Cancel each task once, since a second time would cut its clean-up short."""
    for task in tasks:
        # `cancelling()` also counts a timeout inside the task, which the task outlives.
        if task not in _cancelled:
            _cancelled.add(task)
            task.cancel()


class Notifier:
    """Lets tasks wait for a condition. On one loop that needs no lock, nor a turn to notify."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        """Have every waiting task test its condition again."""
        self._event.set()
        self._event.clear()

    async def wait_for(self, condition: Callable[[], object]) -> None:
        """Return as soon as the condition holds, which it still does for the caller's next line."""
        while not condition():
            await self._event.wait()
