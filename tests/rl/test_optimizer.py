import pytest
import torch

from grail.rl.distributed import World
from grail.rl.optimizer import OuterOptimizer, learning_rate
from tests.support.training import train_config


@pytest.mark.parametrize("is_dense", [False, True])
def test_pulse_conserves_its_residual_over_many_steps(monkeypatch, is_dense):
    if is_dense:
        monkeypatch.setattr("grail.rl.optimizer.DENSE_ABOVE_BYTES", 0)
    generator = torch.Generator().manual_seed(0)
    weights = torch.randn(5000, generator=generator)
    pulse = train_config(
        dist_strategy="diloco", dist_pulse_diloco=True, dist_diloco_outer_momentum=0
    )
    outer = OuterOptimizer({"w": weights}, pulse, World(), torch.device("cpu"))
    for _ in range(20):
        weights += 1e-4 * torch.randn(5000, generator=generator)
        owed = outer.residuals["w"] + (outer.global_parameters["w"] - weights)
        size = outer.step()
        sent, held = outer.shared_state()["momenta.w"], outer.residuals["w"]
        assert torch.equal(sent + held, owed) and not (sent * held).any()
        assert sent.any() and size == (4 * 5000 if is_dense else 12 * sent.count_nonzero())


def test_the_schedule():
    cosine = train_config(
        trainer_lr=1, trainer_warmup_steps=2, trainer_total_steps=6, trainer_schedule="cosine"
    )
    rates = [learning_rate(cosine, step) for step in (0, 1, 2, 4, 6, 99)]
    assert rates == pytest.approx([0.5, 1, 1, 0.55, 0.1, 0.1])
