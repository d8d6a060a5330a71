"""The scheduler, and the loop under it."""

import asyncio
import os
import signal
import sys
from contextlib import asynccontextmanager
from itertools import count
from threading import Event
from types import SimpleNamespace

import pytest

from grail.generate.rollouts import schedule
from grail.protocol.errors import OutageError
from grail.runtime.loop import in_thread, run


@asynccontextmanager
async def reserve():
    yield await asyncio.sleep(0.002)  # by then, the last group has been generated


ENGINE = SimpleNamespace(reserve=reserve)


def at_once(request):
    return [asyncio.sleep(0, request)]


def test_the_engine_runs_on_and_results_overtake_a_slow_one():
    later = Event()

    async def finish(request, episodes):
        return request if request == "b" or await in_thread(lambda: later.wait(60)) else None

    results = schedule(ENGINE, "ab", at_once, finish)
    assert next(results) == "b"
    later.set()
    assert list(results) == ["a"]


def test_at_the_deadline_it_keeps_what_is_proved_and_stops_a_backed_up_engine():
    started, cancelled, looks = [], [], count()

    async def finish(request, episodes):
        started.append(request)
        try:
            return await asyncio.sleep(60 if request else 0, "proof")
        except asyncio.CancelledError:
            cancelled.append(request)
            raise

    def is_over():
        return len(started) >= 65 and next(looks) == 3

    assert list(schedule(ENGINE, count(), at_once, finish, is_over)) == ["proof"]
    assert len(started) == 65 and sorted(cancelled) == started[1:]


def test_an_engines_error_comes_after_its_finished_groups():
    failed = asyncio.Event()

    async def episode(request):
        await asyncio.sleep(60 if request == "unfinished" else 0)
        if request == "failing":
            failed.set()
            raise OutageError("engine")
        return request

    async def finish(request, episodes):
        await failed.wait()
        await asyncio.sleep(0.01)
        return (await episodes[0]).upper()

    results = schedule(ENGINE, ["a", "unfinished", "failing"], lambda r: [episode(r)], finish)
    assert next(results) == "A"
    with pytest.raises(OutageError):
        next(results)


def test_an_error_in_finishing_waits_for_no_other_group():
    async def finish(request, episodes):
        return await asyncio.sleep(600) if request == "slow" else 1 / 0

    with pytest.raises(ZeroDivisionError):
        next(schedule(ENGINE, ["slow", "broken"], at_once, finish))


def test_an_interrupted_caller_waits_for_its_work_to_unwind():
    unwound = []

    async def work():
        try:
            await asyncio.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)
            await in_thread(Event().wait)
        finally:
            unwound.append(await asyncio.sleep(0.05, True))

    with pytest.raises(KeyboardInterrupt):
        run(work())
    assert unwound


def test_an_exit_reaches_the_caller_and_leaves_the_loop_running():
    with pytest.raises(SystemExit):
        run(in_thread(sys.exit))
    assert run(asyncio.sleep(0, "alive")) == "alive"
