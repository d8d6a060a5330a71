import os
import signal
from concurrent.futures import wait
from contextlib import closing
from itertools import count, takewhile
from threading import Event
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

from grail.miner.pace import ChainClock, Pace
from grail.miner.pipeline import run_pipeline
from grail.miner.proof import ProofJob, prove
from grail.miner.provers import Provers
from grail.model.scoring import Replay
from grail.protocol.errors import ConfigError, OutageError
from grail.protocol.seeds import Assignment
from tests.support.models import CPU, loaded, random_tokens


def test_the_engine_runs_on_and_results_overtake_a_slow_one():
    later = Event()

    def finish(draft):
        return draft if draft == "b" or later.wait(60) else None

    pipeline = run_pipeline("ab", finish, lambda: False, Event())
    assert next(pipeline) == "b"
    later.set()
    assert list(pipeline) == ["a"]


def test_at_the_deadline_it_keeps_what_is_proved_and_stops_a_backed_up_engine():
    started, cancel = [], Event()

    def finish(draft):
        started.append(draft)
        return "proof" if draft == 0 else cancel.wait(60)

    drafts = takewhile(lambda _: not cancel.is_set(), count())
    assert list(run_pipeline(drafts, finish, lambda: len(started) >= 65, cancel)) == ["proof"]
    assert len(started) == 65 and cancel.is_set()


def test_an_engines_error_comes_after_its_finished_groups():
    def drafts():
        yield "a"
        raise OutageError("engine")

    pipeline = run_pipeline(drafts(), str.upper, lambda: False, Event())
    assert next(pipeline) == "A"
    with pytest.raises(OutageError):
        next(pipeline)


def test_no_group_starts_that_the_measured_drain_would_make_late():
    clock = SimpleNamespace(tick=lambda: None, now=lambda: clock.block, block=30)
    pace = Pace(clock)

    def admits(block, group):
        clock.block = block
        return pace.admit(group)

    pace.begin(57)
    assert admits(30, 0)
    clock.block = 42
    pace.finish(0)
    assert admits(49, 1) and not admits(50.5, 2)  # half of the latency, until a drain is known
    clock.block = 53
    pace.finish(1)
    pace.end()

    pace.begin(87)
    assert admits(81, 1) and not admits(82.5, 2)  # the 4 blocks that were measured
    clock.block = 86.9
    assert not pace.is_over()
    clock.block = 87
    assert pace.is_over()
    pace.end()  # with group 1 cut short

    pace.begin(117)
    assert admits(110.5, 1) and not admits(110.7, 2) and admits(116, 0)  # between 4 and 7.8


def test_the_clock_waits_for_a_late_block_and_runs_on_through_an_outage():
    chain = SimpleNamespace(head=lambda: 7)
    clock = ChainClock(chain, block_seconds=1e-9)
    clock.tick()
    assert 7.9 < clock.now() < 8
    chain.head = Mock(side_effect=OutageError("down"))
    clock.tick()
    assert clock.now() > 9


def test_low_numbers_are_proved_first():
    order, gate = [], Event()
    worker = Mock(run=lambda job: gate.wait(60) and order.append(job))
    with closing(Provers([CPU], lambda _: worker)) as provers:
        futures = provers.load("checkpoint") + [provers.submit(n, rank=n) for n in (5, 1, 3)]
        gate.set()
        wait(futures)
    assert order == ["checkpoint", 1, 3, 5]


def test_a_group_that_runs_out_of_memory_is_proved_in_parts(tiny, monkeypatch):
    rng, model = np.random.default_rng(0), loaded(tiny)
    completions = [random_tokens(rng, length) for length in (9, 1, 20, 4, 11)]
    assignment = Assignment("hotkey", 30, b"r", "c", "sglang", "v6")
    replay = Replay(range(5), 0.7, "sglang")
    job = ProofJob.pack(tiny, assignment, random_tokens(rng, 5), completions, replay)
    whole, states, room = prove(model, job), model.states, 25

    def cramped(tokens, *rest):
        if tokens.numel() > room:
            raise torch.OutOfMemoryError
        return states(tokens, *rest)

    monkeypatch.setattr(model, "states", cramped)
    for expected, proof in zip(whole, prove(model, job), strict=True):
        assert proof.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert proof.margins == pytest.approx(expected.margins, abs=1e-4)
    room = 20
    with pytest.raises(ConfigError, match="no memory for one rollout of 25 tokens"):
        prove(model, job)


def test_a_worker_persists_survives_errors_and_is_replaced_when_killed(tiny, tmp_path):
    rng = np.random.default_rng(0)
    assignment = Assignment("hotkey", 30, b"r", "c", "sglang", "v6")
    group = (
        assignment,
        random_tokens(rng, 5),
        [random_tokens(rng, 9), random_tokens(rng, 1)],
        None,
    )
    job = ProofJob.pack(tiny, *group)
    expected = [proof.sketch for proof in prove(loaded(tiny), job)]
    assert job.tokens.dtype == job.lengths.dtype == np.int32

    with closing(Provers([CPU])) as provers:
        [first] = provers.pids
        with pytest.raises(ConfigError, match=r"config\.json"):
            provers.submit(ProofJob.pack(tmp_path, *group)).result()
        assert [proof.sketch for proof in provers.submit(job).result()] == expected
        assert provers.pids == [first]
        os.kill(first, signal.SIGKILL)
        assert [proof.sketch for proof in provers.submit(job).result()] == expected
        [second] = provers.pids
    assert second != first and not psutil.pid_exists(second)
