"""Two real gloo processes. This one is rank 0."""

import json
import math
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from grail.checkpoint.weights import Weights
from grail.model.language_model import LanguageModel
from grail.model.scoring import score_calls
from grail.protocol.errors import ConfigError
from grail.protocol.verdict import Outcome
from grail.rl.limits import Limits
from grail.rl.losses import LOSSES
from grail.rl.scorer import Scorer
from grail.rl.state import newest_save
from grail.rl.workers import open_workers
from grail.telemetry.events import Events
from grail.trainer.ranks import load_verifier
from grail.verifier import Verifier
from tests.support.models import CPU, write_tiny_model
from tests.support.net import Net
from tests.support.training import (
    STATEFUL,
    STRATEGIES,
    learner,
    offline,
    scored_group,
    with_own_head,
)

pytestmark = pytest.mark.serial


@pytest.fixture(scope="module")
def pair():
    with open_workers(CPU, 2) as workers:
        yield workers


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """With a number of rows that two ranks cannot share evenly."""
    return write_tiny_model(
        tmp_path_factory.mktemp("tied"), "qwen2", tie_word_embeddings=True, vocab_size=151
    )


def tensors_in(folder):
    dcp_to_torch_save(folder, folder.parent / "whole.pt")
    return torch.load(folder.parent / "whole.pt")


def final_state(folder):
    save, progress = newest_save(folder / "state")
    tensors = tensors_in(save)
    del tensors["rng"]  # nothing in these runs draws from it, and the suite does
    return (
        progress.model_dump(),
        Weights.open(folder / "model").hash(),
        {n: t.numpy().tobytes() for n, t in tensors.items()},
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
@pytest.mark.parametrize("objective", LOSSES)
@pytest.mark.slow
def test_two_ranks_have_the_gradient_of_one(pair, tied, tmp_path, strategy, objective):
    settings = {
        "trainer_objective": objective,
        "trainer_max_grad_norm": 1e9,
        "trainer_entropy_coef": 0.01,
    }
    pair_of_lengths = ([scored_group(tied, (1, 3), 0, 0.3)], [[1, -1]])
    uneven = ([scored_group(tied, (90, 2, 3, 5, 4), 1, 0.3)], [[1, -1, 2, 0.5, -3]])
    one_rank_idle = ([scored_group(tied, (4,), 2, 0.0)], [[1]])
    for n, (batch, advantages) in enumerate((pair_of_lengths, uneven, one_rank_idle)):
        alone = learner(tied, reference=tied, **settings)
        expected = alone.step(batch, advantages, 0, 0.1).metrics
        extras = {"trainer_activation_checkpointing": n == 1, "trainer_cpu_offload": n == 2}
        both = learner(
            tied,
            reference=tied,
            workers=pair,
            dist_strategy=strategy,
            trainer_micro_batch_tokens=12,
            **settings,
            **extras,
        )
        found = both.step(batch, advantages, 0, 0.1).metrics
        for name in ("loss", "gradient_norm", "tokens", "entropy", "clipped_share"):
            assert found[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-6)
        both.save(tmp_path / str(n))
        for name, tensor in tensors_in(tmp_path / str(n)).items():
            if name.startswith("means."):  # a tenth of the gradient
                torch.testing.assert_close(tensor, alone.state()[name], atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_non_finite_gradient_on_one_rank_is_discarded_by_both(pair, tiny, tmp_path, strategy):
    both = learner(tiny, workers=pair, dist_strategy=strategy, dist_diloco_inner_steps=1)
    assert not both.step([scored_group(tiny, (9, 3))], [[1, math.nan]], 0, 0).applied
    both.save_weights(tmp_path / "model.safetensors")
    assert Weights.open(tmp_path).hash() == Weights.open(tiny).hash()


class Interrupting(Events):
    def __init__(self, folder, interrupt):
        super().__init__(folder)
        self.interrupt = interrupt

    def emit(self, event, **fields):
        super().emit(event, **fields)
        if event == "trained" and fields["step"] == 5:  # mid-window, and between outer steps
            self.interrupt()


@pytest.mark.parametrize(
    ("strategy", "ending"),
    [
        *zip(STRATEGIES, ("--max-steps", "SIGTERM", "--must-save-by", "SIGTERM"), strict=True),
        ("fsdp2", "SIGKILL"),
        ("pulse_diloco", "SIGKILL"),
    ],
)
@pytest.mark.slow
def test_a_resumed_run_ends_bit_identical(pair, tiny, tmp_path, strategy, ending):
    def run(name, limits, events=None):
        return offline(
            tiny, tmp_path / name, limits, pair, events=events, dist_strategy=strategy, **STATEFUL
        )

    run("whole", Limits(7))
    progress, *_ = expected = final_state(tmp_path / "whole")
    assert progress["baselines"] and progress["buffer"]["entries"] and progress["kl_coef"] != 0.02

    folder = tmp_path / "ended"
    if ending == "SIGKILL":
        script = [sys.executable, "-m", "tests.support.training", tiny, folder, strategy]
        assert subprocess.run(script, cwd=Path(__file__).parents[2], timeout=300).returncode == -9
        assert newest_save(folder / "state")[1].steps == 2
    else:
        timed = Limits(seconds=3600)
        limits, interrupt = {
            "--max-steps": (Limits(5), lambda: None),
            "SIGTERM": (Limits(), lambda: os.kill(os.getpid(), signal.SIGTERM)),
            "--must-save-by": (timed, lambda: setattr(timed, "_began", timed._began - 3599.9)),
        }[ending]
        [stop] = run("ended", limits, Interrupting(folder, interrupt)).read("stopped")
        assert stop["step"] == 5 and ending in stop["why"] and Path(stop["saved"]).is_dir()
    run("ended", Limits(7))
    assert final_state(folder) == expected
    assert not list((folder / "state").glob(".draft*"))


def test_fsdp2_resumes_on_another_number_of_ranks_and_diloco_does_not(pair, tied, tmp_path):
    alone, settings = None, {"trainer_save_steps": 99, "trainer_lr": 1e-4}
    offline(tied, tmp_path / "whole", Limits(3), pair, **settings)
    for steps, workers in enumerate((pair, alone, pair), start=1):
        offline(tied, tmp_path / "moved", Limits(steps), workers, **settings)
    whole, moved = (
        tensors_in(newest_save(tmp_path / name / "state")[0]) for name in ("whole", "moved")
    )
    del whole["rng"], moved["rng"]
    torch.testing.assert_close(moved, whole, atol=2e-5, rtol=1e-2)
    with pytest.raises(ConfigError, match="DiLoCo resumes only as it ran"):
        offline(tied, tmp_path / "moved", Limits(4), pair, dist_strategy="diloco", **settings)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_head_of_its_own_is_trained_though_the_config_says_tied(pair, tied, tmp_path, strategy):
    source = with_own_head(tied, tmp_path / "source")
    settings = {"dist_strategy": strategy, "dist_diloco_inner_steps": 1}
    events = offline(source, tmp_path / "run", Limits(1), pair, **settings)
    assert events.read("trained")[0]["mismatch"] < 1e-4
    model = tmp_path / "run" / "model"
    before, after = (load_file(f / "model.safetensors")["lm_head.weight"] for f in (source, model))
    assert 0 < (after - before).abs().max() < 0.01
    assert json.loads((model / "config.json").read_text())["tie_word_embeddings"] is False


@pytest.mark.slow
def test_each_strategy_learns_and_pulse_ends_where_diloco_does(pair, tiny, tmp_path):
    ends, sent = {}, {}
    for strategy in STRATEGIES:
        settings = {"dist_strategy": strategy, "dist_diloco_inner_steps": 2, "trainer_lr": 5e-4}
        events = offline(tiny, tmp_path / strategy, Limits(30), pair, **settings)
        rewards = [event["reward"] for event in events.read("sampled")]
        ends[strategy] = fmean(rewards[-6:])
        sent[strategy] = sum(event.get("sync_bytes", 0) for event in events.read("trained"))
        assert ends[strategy] > fmean(rewards[:4]) + 0.08
    assert ends["pulse_diloco"] == pytest.approx(ends["diloco"], abs=0.03)
    assert sent["ddp"] == 0 < sent["pulse_diloco"]


@pytest.mark.parametrize("strategy", ["diloco", "pulse_diloco"])
def test_the_outer_step_by_hand_and_only_global_parameters_are_saved(
    pair, tiny, tmp_path, strategy
):
    """A twin that never syncs shows each rank's weights just before the outer step."""
    batch = ([scored_group(tiny, (9, 3, 5, 7))], [[1, -1, 2, -2]])
    states = []
    for inner in (9, 2):
        both = learner(
            tiny,
            workers=pair,
            dist_strategy=strategy,
            dist_diloco_inner_steps=inner,
            trainer_lr=1e-4,
        )
        for step in range(2):
            both.step(*batch, step, 0)
        both.save_weights(tmp_path / "model.safetensors")
        assert (Weights.open(tmp_path).hash() == Weights.open(tiny).hash()) == (inner == 9)
        both.save(tmp_path / str(inner))
        states.append(tensors_in(tmp_path / str(inner)))

    (before, after), name = states, "model.layers.0.mlp.up_proj.weight"
    start, sent = before[f"agreed.{name}"], []
    for rank in range(2):
        pseudo_gradient = start - before[f"rank{rank}.weights.{name}"]
        held = after.get(f"rank{rank}.residuals.{name}", torch.zeros_like(pseudo_gradient))
        if strategy == "pulse_diloco":
            shows = (start - pseudo_gradient).bfloat16() != start.bfloat16()
            assert 0.05 < shows.float().mean() < 0.95
            assert torch.equal(held, pseudo_gradient * ~shows)
        sent.append(pseudo_gradient - held)
        assert torch.equal(after[f"rank{rank}.weights.{name}"], after[f"agreed.{name}"])
    assert torch.equal(after[f"momenta.{name}"], (sent[0] + sent[1]) / 2)  # so nothing was lost
    torch.testing.assert_close(
        after[f"agreed.{name}"], start - 0.7 * 1.9 * (sent[0] + sent[1]) / 2, atol=1e-7, rtol=0
    )


def test_two_ranks_verify_a_group_as_one_does(pair, tiny, tmp_path, provers, monkeypatch, caplog):
    net = Net(tmp_path, tiny, provers, revision=2, group_size=4)
    miner = net.miner("miner")
    context = miner.prepare(30)
    group, assignment = next(iter(miner.groups(context))), miner.writer(context).assignment
    shared = load_verifier(Scorer(pair, LanguageModel(CPU)), context)
    expected = Verifier.load(LanguageModel(CPU), context).verify(assignment, group, range(4), b"")
    here = []
    monkeypatch.setattr(
        "grail.rl.scorer.score_calls", lambda *a: here.append(len(a[1])) or score_calls(*a)
    )

    def require_the_same(verifier):
        found = verifier.verify(assignment, group, range(4), b"")
        for own, alone in zip(found, expected, strict=True):
            assert own.verdict.outcome == Outcome.ACCEPTED
            torch.testing.assert_close(own.scores.logprobs, alone.scores.logprobs)

    require_the_same(shared)
    assert len(here) == 1 and 0 < here[0] < 4 and "alone" not in caplog.text
    # Ranks that cannot read the weights, or that hold others, cost a miner nothing.
    other = write_tiny_model(tmp_path / "other", seed=1)
    for folder in (tmp_path / "absent", other):
        require_the_same(replace(shared, scorer=Scorer(pair, LanguageModel(CPU)), folder=folder))
    assert "rank 0 verifies this group alone" in caplog.text
    require_the_same(shared)
