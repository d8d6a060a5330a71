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


@pytest.mark.parametrize("strategy", ["diloco", "pulse_diloco"])
def test_an_outer_step_on_copies_of_pieces_equals_one_in_place(monkeypatch, strategy):
    def run():
        generator = torch.Generator().manual_seed(0)
        weights = torch.randn(50, 64, generator=generator)
        config = train_config(dist_strategy=strategy)
        outer = OuterOptimizer({"w": weights}, config, World(), torch.device("cpu"))
        for _ in range(3):
            weights += 1e-3 * torch.randn(50, 64, generator=generator)
            sent = outer.step()
        return outer.shared_state() | outer.own_state() | {"weights": weights, "sent": sent}

    whole, to = run(), torch.Tensor.to
    monkeypatch.setattr("grail.rl.optimizer.PIECE", 512)
    monkeypatch.setattr(torch.Tensor, "to", lambda *a, **_: to(*a, copy=True))  # as to a GPU
    torch.testing.assert_close(run(), whole, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["diloco", "pulse_diloco"])
def test_the_outer_state_of_a_gpu_is_on_the_host_and_steps_as_a_cpu_s(strategy):
    states = []
    for device in map(torch.device, ("cpu", "cuda")):
        weights = torch.linspace(-1, 1, 5000).to(device)
        outer = OuterOptimizer(
            {"w": weights}, train_config(dist_strategy=strategy), World(), device
        )
        weights += 1e-3
        outer.step()
        states.append(outer.shared_state() | outer.own_state() | {"weights": weights.cpu()})
    torch.testing.assert_close(*states)


def test_the_schedule():
    cosine = train_config(
        trainer_lr=1, trainer_warmup_steps=2, trainer_total_steps=6, trainer_schedule="cosine"
    )
    rates = [learning_rate(cosine, step) for step in (0, 1, 2, 4, 6, 99)]
    assert rates == pytest.approx([0.5, 1, 1, 0.55, 0.1, 0.1])
