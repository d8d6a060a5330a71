"""The engine generates the next groups while the last ones are graded, proved and uploaded."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from functools import partial
from threading import Event, Semaphore
from typing import Any, TypeVar

from grail.runtime.threads import in_background

_POLL_SECONDS = 0.05
_BACKLOG = 64  # groups that are generated and not yet taken, beyond which the engine pauses

_Draft = TypeVar("_Draft")
_Result = TypeVar("_Result")


def run_pipeline(
    drafts: Iterable[_Draft],
    finish: Callable[[_Draft], _Result],
    is_over: Callable[[], bool],
    cancel: Event,
) -> Generator[_Result]:
    """Yield results as they are finished, until there are no more or time is over.

    `drafts` is read on another thread, and must end soon after `cancel` is set. If it fails,
    its error is raised after the drafts that it had given.
    """
    finishing: list[Future[_Result]] = []
    room = Semaphore(_BACKLOG)

    def feed() -> None:
        for draft in drafts:
            room.acquire()
            if cancel.is_set():
                room.release()  # and read on, so that the engine itself winds up
            else:
                finishing.append(in_background(partial(finish, draft)))

    with ThreadPoolExecutor(1, thread_name_prefix="engine") as thread:
        feeder = thread.submit(feed)
        try:
            while True:
                fed, over = feeder.done(), is_over()
                done = [future for future in finishing if future.done()]
                for future in sorted(done, key=lambda future: future.exception() is not None):
                    finishing.remove(future)
                    room.release()
                    yield future.result()
                if over:
                    return
                if fed and not finishing:
                    feeder.result()
                    return
                awaited: list[Future[Any]] = [*finishing] if fed else [*finishing, feeder]
                wait(awaited, _POLL_SECONDS, FIRST_COMPLETED)
        finally:
            cancel.set()
            room.release()
