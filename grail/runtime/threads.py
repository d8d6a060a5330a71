"""Work on daemon threads, so that a call that hangs never keeps the process from ending."""

import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_OMP_PAUSE_SOFT = 1


def in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """Start `work` on a thread of its own."""
    future: Future[_Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 (whoever asks for the result gets it)
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def in_parallel(
    work: Callable[[_Item], _Result], items: Iterable[_Item], width: int
) -> list[_Result]:
    """Map `work` over the items on up to `width` threads, and return the results in order.

    A failure starts nothing more, and is raised once the rest have ended.
    """
    futures: list[Future[_Result]] = []
    running: set[Future[_Result]] = set()
    for item in items:
        if len(running) == width:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            if any(future.exception() for future in done):
                break
        futures.append(in_background(partial(work, item)))
        running.add(futures[-1])
    wait(running)
    return [future.result() for future in futures]


@contextmanager
def every(seconds: float, chore: Callable[[], object]) -> Iterator[Future[None]]:
    """Repeat `chore` in the background until the block ends. The first call is after `seconds`.

    The future is done once no call is under way any more. An error ends the repeats, and is
    printed as any thread's is.
    """
    stop, ended = threading.Event(), Future[None]()

    def repeat() -> None:
        try:
            while not stop.wait(seconds):
                chore()
        finally:
            ended.set_result(None)

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield ended
    finally:
        stop.set()


def release_cpu_workers() -> None:
    """End the OpenMP workers of this thread, before another computes. torch restarts them on use.

    With more workers than cores, even idle ones, OpenMP sleeps between operations in place of
    spinning, and a forward pass on a CPU takes 40% longer.
    """
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)
