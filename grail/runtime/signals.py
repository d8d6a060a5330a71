"""The one place that sets signal handlers."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from signal import Signals
from typing import NoReturn

STOP_SIGNALS = (Signals.SIGTERM, Signals.SIGINT)


def exit_for(number: Signals) -> NoReturn:
    """Unwind the main thread with a shell's status for the signal. No error handler catches it."""
    raise SystemExit(128 + number)


def exit_on_sigterm() -> None:
    """Make SIGTERM unwind the main thread, as Ctrl-C does, for the rest of the process's life."""
    signal.signal(Signals.SIGTERM, lambda number, frame: exit_for(Signals(number)))


@contextmanager
def handling(handler: Callable[[Signals], None], *numbers: Signals) -> Iterator[None]:
    """Call `handler` in the main thread on these signals, until the block ends."""
    previous = {n: signal.signal(n, lambda n, frame: handler(Signals(n))) for n in numbers}
    try:
        yield
    finally:
        for number, former in previous.items():
            signal.signal(number, former)


def ignore(*numbers: Signals) -> None:
    """Ignore these signals, in a child whose parent decides when it stops."""
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)


def interrupt_main_thread() -> None:
    """Send SIGTERM to the main thread, from any thread, which wakes it wherever it waits."""
    signal.pthread_kill(threading.main_thread().ident or 0, Signals.SIGTERM)
