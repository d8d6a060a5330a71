import queue
import subprocess
import sys
import threading
import time

import pytest

from grail.runtime.threads import every, in_background, in_parallel


def test_a_background_error_goes_to_whoever_asks():
    assert in_background(lambda: 7).result(30) == 7
    with pytest.raises(ZeroDivisionError):
        in_background(lambda: 1 / 0).result(30)


def test_parallel_work_overlaps_and_keeps_its_order():
    together = threading.Barrier(3, timeout=30)
    assert in_parallel(lambda n: (together.wait(), n)[1], range(9), 3) == list(range(9))


def test_a_parallel_failure_starts_nothing_more():
    started = []
    with pytest.raises(ZeroDivisionError):
        in_parallel(lambda n: (started.append(n), 1 / (n - 2)), range(9), 1)
    assert started == [0, 1, 2]


def test_a_chore_repeats_until_the_block_ends():
    calls = threading.Semaphore(0)
    with every(0.001, calls.release) as ended:
        assert all(calls.acquire(timeout=30) for _ in range(3))
        assert not ended.done()
    ended.result(30)
    while calls.acquire(blocking=False):
        pass
    time.sleep(0.02)
    assert not calls.acquire(blocking=False)


def test_the_first_call_is_after_an_interval_which_the_end_does_not_wait_out():
    calls = []
    with every(3600, lambda: calls.append(1)) as ended:
        pass
    ended.result(30)
    assert not calls


def test_the_future_is_done_only_once_the_last_call_has_ended():
    began, may_end = threading.Event(), threading.Event()
    with every(0.001, lambda: (began.set(), may_end.wait(30))) as ended:
        assert began.wait(30)
    assert not ended.done()
    may_end.set()
    ended.result(30)


def test_an_error_ends_the_repeats_and_is_not_swallowed(monkeypatch):
    errors = queue.SimpleQueue()
    monkeypatch.setattr(threading, "excepthook", errors.put)
    with every(0.001, lambda: 1 / 0) as ended:
        ended.result(30)
    assert errors.get(timeout=30).exc_type is ZeroDivisionError


RELEASES_WORKERS = """
import psutil, time, torch
from grail.runtime.threads import release_cpu_workers
torch.set_num_threads(2)
threads, values = psutil.Process().num_threads, torch.ones(10**6)
busy, deadline = threads(), time.monotonic() + 30
release_cpu_workers()
while threads() >= busy:
    assert time.monotonic() < deadline
assert values.sum() == 10**6 and threads() == busy and torch.get_num_threads() == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' OpenMP only rests its workers")
def test_released_cpu_workers_end_and_come_back_on_use():
    subprocess.run([sys.executable, "-c", RELEASES_WORKERS], check=True, timeout=120)
