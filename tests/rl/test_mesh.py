"""Tensor, expert, context and pipeline parallelism on real gloo processes. This one is rank 0.

`python -m tools.mesh_check` tries more meshes and families.
"""

import pytest
import torch
import torch.distributed as dist

from grail.checkpoint.weights import Weights
from grail.protocol.errors import ConfigError
from grail.rl.limits import Limits
from grail.rl.packing import deal
from grail.rl.workers import open_workers
from tests.support.mesh import (
    TERMS,
    TOLERANCE,
    batches,
    degrees,
    errors,
    saved,
    write_model,
)
from tests.support.models import CPU, reference_model
from tests.support.training import buffered, learner, offline

pytestmark = pytest.mark.serial


@pytest.fixture(scope="class")
def pair():
    with open_workers(CPU, 2) as workers:
        yield workers


@pytest.fixture(scope="class")
def four():
    with open_workers(CPU, 4) as workers:
        yield workers


class TestTwoRanks:
    @pytest.mark.parametrize(
        ("model", "settings"),
        [
            ("dense", degrees(tp=2)),
            ("qwen3_moe", degrees(ep=2)),
            ("dense", degrees(cp=2) | {"trainer_objective": "gspo"}),
            ("tied", degrees(pp=2)),
        ],
        ids=["tp", "ep", "cp", "pp"],
    )
    def test_each_kind_has_the_gradient_of_one_process(self, pair, tmp_path, model, settings):
        assert max(errors(pair, model, tmp_path, settings)) < TOLERANCE

    def test_a_run_moves_from_mesh_to_mesh_and_publishes_an_ordinary_model(self, pair, tmp_path):
        source = write_model(tmp_path / "source", "qwen3_moe")
        settings = {"trainer_save_steps": 99, "trainer_lr": 1e-4}
        offline(source, tmp_path / "alone", Limits(3), **settings)
        for steps, mesh in enumerate((degrees(tp=2), degrees(pp=2), degrees(ep=2)), start=1):
            events = offline(source, tmp_path / "moved", Limits(steps), pair, **settings, **mesh)
        assert [event["step"] for event in events.read("trained")] == [1, 2, 3]
        folders = source, tmp_path / "alone" / "model", tmp_path / "moved" / "model"
        assert Weights.open(folders[2]).headers == Weights.open(folders[1]).headers
        before, alone, moved = (
            torch.nn.utils.parameters_to_vector(reference_model(f).parameters()) for f in folders
        )
        assert (moved - alone).norm() < 0.05 * (alone - before).norm()

    def test_a_rank_is_sent_only_its_own_share(self, pair, tiny, monkeypatch):
        both, (groups, advantages), sent = learner(tiny, workers=pair), batches(tiny)[0], []

        def watch(name, place):
            send = getattr(dist, name)
            monkeypatch.setattr(
                dist, name, lambda *a, **k: sent.append(a[place][-1]) or send(*a, **k)
            )

        watch("broadcast_object_list", 0)
        watch("scatter_object_list", 1)
        both.step(groups, advantages, 0, 0)
        command, share = sent
        assert command == ("step", ((), (), 0, 0), {})
        assert 0 < sum(len(chunk.episodes) for chunk in share.chunks) < 5

    def test_a_refusal_leaves_the_ranks_in_step(self, pair, tiny):
        with pytest.raises(ConfigError, match="EP_DEGREE=2 cannot split"):
            learner(tiny, workers=pair, **degrees(ep=2))
        assert pair.free_memory()[1] == 1


class TestFourRanks:
    @pytest.mark.slow
    def test_tp_and_ep_compose_with_fsdp(self, four, tmp_path):
        assert max(errors(four, "qwen3_moe", tmp_path, degrees(tp=2, ep=2))) < TOLERANCE

    def test_diloco_steps_across_groups_and_resumes_on_others(self, four, tmp_path):
        source, settings = write_model(tmp_path / "source", "tied"), TERMS | degrees(pp=2)
        diloco = {"dist_strategy": "diloco", "dist_diloco_inner_steps": 1}
        split, batch = learner(source, workers=four, **settings | diloco), batches(source)[0]
        split.step(*batch, 0, 0)
        state, drifts = saved(split, tmp_path / "save"), []
        start = learner(source).model.masters
        for share in deal(*batch, split._config, split.mesh.shape):
            alone = learner(source, **TERMS)
            own = [buffered(chunk.episodes) for chunk in share.chunks]
            alone.step(own, [chunk.advantages for chunk in share.chunks], 0, 0)
            drifts.append({name: start[name] - m for name, m in alone.model.masters.items()})
        for name, before in start.items():
            expected = 0.7 * 1.9 * (drifts[0][name] + drifts[1][name]) / 2
            assert (before - state[f"agreed.{name}"] - expected).norm() < 0.02 * expected.norm()

        other = learner(source, workers=four, dist_diloco_groups=2, **diloco)
        other.load(tmp_path / "save")
        torch.testing.assert_close(saved(other, tmp_path / "again"), state, rtol=0, atol=0)
