"""The benchmarks run and measure the right things. Their speeds are not judged here."""

import json

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from typer.testing import CliRunner

from grail.bench.passes import Workload, padded_logprobs
from grail.bench.simulated_engine import MAX_TOKENS, Batcher, length_of
from grail.cli.bench import app
from grail.model.batch import PackedBatch
from grail.model.language_model import LanguageModel
from grail.model.scoring import score_batch, score_calls
from grail.protocol.episode import Call
from grail.protocol.hashing import tagged_int
from tests.support.models import CPU


def bench(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", ["prove", "verify", "generate", "train"])
def test_each_pass_is_measured_beside_its_baseline(name, tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAIL_CACHE_DIR", str(tmp_path))
    figures = bench(name, "--model", tiny, "--completion-tokens", 8, "--repeats", 1)
    ours, baseline = figures["tokens_per_second"], figures["baseline_tokens_per_second"]
    assert figures["ratio"] == pytest.approx(ours / baseline)
    assert figures["rollouts_per_window"] == pytest.approx(360 * ours / 8, abs=1)
    assert figures["spread"] == figures["baseline_spread"] == 0  # of one turn
    assert name != "verify" or figures["accepted"] == 16


@pytest.mark.parametrize("size", [1, 16])
def test_the_counted_products_are_those_that_a_pass_makes(tiny, size):
    work = Workload(tiny, CPU, 9, 2, 1, False, size)
    calls = [Call(c.prompt, c.completion * 0 + n) for n, c in enumerate(work.made_up_calls())]
    model = LanguageModel(CPU, may_upcast=False)
    model.load(tiny)
    with FlopCounterMode(display=False) as counter:
        score_batch(model, PackedBatch.pack(calls), [1] * size)
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == work.flops()


@torch.no_grad()
def test_the_baseline_computes_what_we_do(tiny):
    work = Workload(tiny, CPU, 9, 5, 1, True)
    calls = work.made_up_calls()
    expected = padded_logprobs(work.stock_model(), calls)[..., 0]
    for scores, row in zip(score_calls(work.model(), calls), expected, strict=True):
        assert scores.logprobs.numpy() == pytest.approx(row.numpy(), abs=1e-4)


def test_the_simulated_engine_has_its_stated_rate_and_a_long_tail():
    batcher, seeds = Batcher(12.44), [tagged_int("test", n) for n in range(60_000)]
    for seed in seeds:
        batcher.add(seed)
    batcher.advance(400)
    assert len(batcher.advance(4400)) / 4000 == pytest.approx(12.44, rel=0.01)
    assert 0.01 < sum(length_of(seed) == MAX_TOKENS for seed in seeds) / len(seeds) < 0.02


def test_the_miner_is_measured_under_both_revisions(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("GRAIL_CACHE_DIR", str(tmp_path))
    figures = bench("mine", "--model", tiny, "--groups", 1, "--completion-tokens", 4)
    ours, baseline = figures["tokens_per_second"], figures["baseline_tokens_per_second"]
    assert ours > 0 and figures["ratio"] == pytest.approx(ours / baseline)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("revision", "servers"), [(1, 1), (2, 8)])
@pytest.mark.slow
def test_the_pipeline_seals_simulated_windows(revision, servers):
    figures = bench("pipeline", "--rate", 2, "--speed", 100, "--windows", 1, "--revision", revision)
    assert figures["servers"] == servers
    assert figures["rollouts_per_window"] == int(figures["credited"])
    assert figures["baseline_rollouts_per_window"] > 300


@pytest.mark.parametrize(("flags", "speed"), [((), 10), (("--revision", 2), 3)])
def test_the_pipelines_speed_follows_the_revision(monkeypatch, flags, speed):
    monkeypatch.setattr("grail.bench.pipeline.measure_pipeline", lambda *a: {"speed": a[4]})
    assert bench("pipeline", *flags) == {"speed": speed}


def test_a_delta_of_real_steps(tiny):
    figures = bench("delta", "--model", tiny, "--warmup", 0, "--repeats", 1)
    assert figures["ratio"] == pytest.approx(figures["model_bytes"] / figures["delta_bytes"])
    assert 0 < figures["changed_share"] < 0.5 and figures["bytes_per_changed"] > 0


def test_the_validator_accepts_all_of_the_scale_benchmark():
    figures = bench("scale", "--miners", 2, "--tokens", 40)
    assert (figures["claimed_rollouts"], figures["audited"], figures["accepted"]) == (
        2 * 5008,
        128,
        128,
    )
