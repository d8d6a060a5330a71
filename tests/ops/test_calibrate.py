import json

import numpy as np
import pytest
import torch

from grail.generate.config import EngineConfig
from grail.generate.engine import SamplingParams
from grail.generate.rollouts import generate_tokens
from grail.generate.torch_engine import TorchEngine
from grail.model.quantization import rounded_to_fp8
from grail.model.scoring import score_calls
from grail.ops import calibration
from grail.ops.scenarios import Numerics
from grail.protocol.episode import Call
from grail.protocol.policy import Tolerances
from grail.trainer.config import RunConfig
from tests.support.commands import grail
from tests.support.models import (
    CPU,
    DEVICES,
    loaded,
    random_tokens,
    reference_model,
    write_loud_model,
)
from tests.support.records import sampling


def test_the_eager_variant_is_transformers_eager_attention(tiny):
    tokens = random_tokens(np.random.default_rng(0), 60)
    with torch.no_grad():
        eager = (
            reference_model(tiny, torch.bfloat16)
            .model(torch.from_numpy(tokens)[None])
            .last_hidden_state[0]
        )
    models = (numerics.load(tiny, CPU) for numerics in (Numerics(eager=True), Numerics()))
    scores = (score_calls(model, [Call(tokens, tokens[:1])])[0] for model in models)
    gaps = [(each.sequence_states - eager).abs().mean() for each in scores]
    assert gaps[0] < gaps[1] / 10


@pytest.mark.parametrize("device", DEVICES)
def test_the_eager_variant_rounds_its_scores_when_it_generates_too(tmp_path, device):
    folder, prompt = write_loud_model(tmp_path), random_tokens(np.random.default_rng(0), 1)
    asked, seeds = SamplingParams(sampling(max_tokens=48), frozenset()), list(range(8))
    exact, missed = loaded(folder), []
    for numerics in (Numerics(eager=True), Numerics()):
        engine = TorchEngine(numerics.load(folder, CPU.on(device)), 1)
        [completions] = generate_tokens(engine, [(prompt, seeds)], asked)
        calls = [Call(prompt, *drawn) for drawn in zip(completions, seeds, strict=True)]
        scores = score_calls(exact, calls, asked.sampling, engine.noise)
        missed.append(float(torch.cat([each.margins for each in scores]).mean()))
    assert missed[0] > 5 * missed[1]


@pytest.mark.parametrize("device", DEVICES)
def test_it_separates_drift_from_cheats_and_proposes_valid_tolerances(tiny, tmp_path, device):
    flags = ["--device", device, "--rollouts", 384, "--max-tokens", 64, "--json"]
    report = json.loads(grail("calibrate", "--model", tiny, *flags, cwd=tmp_path).stdout)
    honest = [row for row in report["set_ups"] if row["honest"]]
    cheats = {row["set_up"]: row for row in report["set_ups"] if not row["honest"]}
    proposed = Tolerances(**report["tolerances"])
    assert sum(row["rollouts"] for row in honest) == 384
    assert all(row["failed_audits"] == 0 and row["margin"] < proposed.margin for row in honest)
    for name in ("int4", "another seed", "0.7 of the temperature"):
        assert cheats[name]["mean_margin"] > proposed.mean_margin
        assert cheats[name]["failed_audits"] > 0


@pytest.mark.gpu
@pytest.mark.slow
def test_a_real_models_drift_on_a_gpu_is_within_the_defaults(smol, tmp_path):
    flags = ["--device", "cuda", "--no-cheats", "--json"]
    result = grail("calibrate", "--model", smol, *flags, cwd=tmp_path, timeout=900)
    rows = json.loads(result.stdout)["set_ups"]
    assert sum(row["failed_audits"] for row in rows) == 0
    assert sum(row["rejected"] for row in rows) <= 0.002 * sum(row["rollouts"] for row in rows)


def test_revision_2_needs_no_proof_pass_and_reports_the_credit_lost(tiny, tmp_path, monkeypatch):
    monkeypatch.delattr(calibration, "prove")
    config = RunConfig(train_model_id=str(tiny), env_id="open_ended", gen_max_tokens=80, revision=2)
    engine = EngineConfig(pipeline_backend="torch")
    found = calibration.calibrate(config, engine, CPU, tmp_path, 96, 0, True, long_rollouts=6)
    honest = [(row.rollouts, row.longest) for row in found.results if row.honest]
    assert honest == [(18, 80), (16, 16)] * 3
    lost = {row.set_up: row.credit_lost for row in found.results}
    assert found.credit_lost == 0
    assert lost["another seed"] == 1
    assert "fp8" in lost
    assert found.tolerances.keys() == {"margin", "mean_margin", "outlier_rate"}
    tokens = sum(row.tokens for row in found.results if row.honest)
    assert 12 / tokens <= found.tolerances["outlier_rate"] <= 0.02


def test_an_agents_environment_is_calibrated_on_its_first_turn(tiny, tmp_path):
    config = RunConfig(train_model_id=str(tiny), env_id="boxes", gen_max_tokens=8, group_size=2)
    found = calibration.calibrate(
        config, EngineConfig(pipeline_backend="torch"), CPU, tmp_path, 2, 0, False
    )
    assert found.results and found.credit_lost == 0


def test_fp8_keeps_three_bits_of_each_weight_whatever_its_rows_scale():
    row = torch.tensor([448, 100, 17.5, -1.1, 0])
    scales = torch.tensor([[1], [2.0**-20]])
    assert torch.equal(
        rounded_to_fp8(row * scales), torch.tensor([448, 96, 18, -1.125, 0]) * scales
    )
