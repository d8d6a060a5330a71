"""Another party's coroutine on a thread and a loop of its own, where it may block or hang."""

import asyncio
import ctypes
import resource
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cache
from typing import Any

_UNWIND_SECONDS = 5  # after it is cancelled, before it is interrupted


class Isolated:
    """Starts a coroutine at once. `ended` gets its result, or whatever it raises."""

    def __init__(self, work: Callable[[], Awaitable[Any]]) -> None:
        allow_many_files()  # a loop holds three
        self.ended: Future[Any] = Future()
        self._task: asyncio.Task[Any] | None = None
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, args=(work,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Cancel it, and soon interrupt it if it computes on. Call this on a running loop.

        A thread that is blocked in a system call ends only once that returns.
        """
        self._is_stopped = True
        if self.ended.done():
            return
        if self._task:
            with suppress(RuntimeError):  # its loop has just closed
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
        asyncio.get_running_loop().call_later(_UNWIND_SECONDS, self._interrupt)

    def _run(self, work: Callable[[], Awaitable[Any]]) -> None:
        async def main() -> None:
            self._task = asyncio.current_task()
            try:
                self.ended.set_result(None if self._is_stopped else await work())
            except BaseException as error:  # noqa: BLE001 (whoever asks for the result gets it)
                self.ended.set_exception(error)

        try:
            asyncio.run(main())
        except BaseException as error:  # noqa: BLE001 (no loop could be made, or we interrupted it)
            if not self.ended.done():
                self.ended.set_exception(error)

    def _interrupt(self) -> None:
        if self._thread.is_alive() and not self.ended.done():
            thread = ctypes.c_ulong(self._thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(SystemExit))


@cache
def allow_many_files() -> None:
    """Raise the limit on open files as far as it goes."""
    with suppress(ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
