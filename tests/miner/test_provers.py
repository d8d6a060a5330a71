import os
import signal
from concurrent.futures import wait
from contextlib import closing
from threading import Event
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch

from grail.miner.prover import ProofJob, prove, run_job
from grail.miner.prover_pool import ProverPool
from grail.proof.v6 import ProofV6
from grail.protocol.episode import Call
from grail.protocol.errors import ConfigError
from grail.protocol.seeds import Assignment
from tests.support.models import CPU, loaded, random_tokens
from tests.support.records import sampling

ASSIGNMENT = Assignment("hotkey", 30, b"r", "c", "sglang")


def job_of(folder, *lengths):
    rng = np.random.default_rng(0)
    prompt = random_tokens(rng, 5)
    calls = [Call(prompt, random_tokens(rng, length), n) for n, length in enumerate(lengths)]
    return ProofJob(folder, ProofV6(sampling()), calls, ASSIGNMENT)


def test_low_numbers_are_proved_first_and_cancelled_jobs_never():
    order, gate = [], Event()
    worker = Mock(run=lambda job: gate.wait(60) and order.append(job))
    with closing(ProverPool([CPU], lambda _: worker)) as provers:
        futures = provers.load("checkpoint") + [provers.submit(n, group=n) for n in (5, 1, 3)]
        provers.submit("withdrawn").cancel()
        gate.set()
        wait(futures)
    assert order == ["checkpoint", 1, 3, 5]


def test_a_group_that_runs_out_of_memory_is_proved_in_parts(tiny, monkeypatch):
    model, job = loaded(tiny), job_of(tiny, 9, 1, 20, 4, 11)
    whole, states, room = run_job(model, job), model.hidden_states, 25

    def cramped(tokens, *rest):
        if tokens.numel() > room:
            raise torch.OutOfMemoryError
        return states(tokens, *rest)

    monkeypatch.setattr(model, "hidden_states", cramped)
    for expected, proof in zip(whole, run_job(model, job), strict=True):
        assert proof.evidence.logprobs == pytest.approx(expected.evidence.logprobs, abs=1e-4)
        assert proof.margins == pytest.approx(expected.margins, abs=1e-4)
    room = 20
    with pytest.raises(ConfigError, match="no memory for one rollout of 25 tokens"):
        run_job(model, job)


@pytest.mark.slow
def test_a_worker_persists_survives_errors_and_is_replaced_when_killed(tiny, tmp_path):
    job = job_of(tiny, 9, 1)
    expected = [each.sketch for each in prove(loaded(tiny), job.proof, job.calls, ASSIGNMENT)]

    with closing(ProverPool([CPU])) as provers:
        [first] = provers.pids
        with pytest.raises(ConfigError, match=r"config\.json"):
            provers.submit(job_of(tmp_path, 9, 1)).result()
        assert [each.evidence.sketch for each in provers.submit(job).result()] == expected
        assert provers.pids == [first]
        os.kill(first, signal.SIGKILL)
        assert [each.evidence.sketch for each in provers.submit(job).result()] == expected
        [second] = provers.pids
    assert second != first and not psutil.pid_exists(second)
