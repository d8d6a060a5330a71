import re

import pytest

from grail.protocol.errors import ConfigError
from grail.rl.mesh_shape import MeshShape
from grail.rl.packing import deal
from grail.rl.trainer import rank_count
from tests.support.families import write_family, write_with_vision
from tests.support.mesh import degrees
from tests.support.models import CPU
from tests.support.training import group, train_config

DILOCO = {"dist_strategy": "diloco"}


@pytest.mark.parametrize(
    ("ranks", "settings", "shape"),
    [
        (8, {}, MeshShape(dp=8)),
        (8, DILOCO, MeshShape(replicas=8)),
        (32, degrees(tp=2, cp=2, pp=2), MeshShape(pp=2, dp=4, cp=2, tp=2)),
        (16, degrees(tp=2, ep=8), MeshShape(dp=8, tp=2, ep=8)),
        (16, degrees(tp=2, ep=8) | DILOCO, MeshShape(replicas=2, dp=4, tp=2, ep=8)),
        (16, degrees(tp=2) | DILOCO | {"dist_diloco_groups": 2}, MeshShape(2, dp=4, tp=2)),
        (8, degrees(pp=2) | {"dist_strategy": "ddp"}, MeshShape(replicas=4, pp=2)),
    ],
)
def test_the_ranks_that_are_left_go_to_the_strategy(ranks, settings, shape):
    assert MeshShape.of(train_config(**settings), ranks) == shape


@pytest.mark.parametrize(
    ("ranks", "settings", "message"),
    [
        (6, degrees(tp=2, pp=2), "PP_DEGREE=2 and GRAIL_DIST_TP_DEGREE=2.* of 4, and there are 6"),
        (4, degrees(ep=8), "EP_DEGREE=8, the ranks must be a multiple of 8, and there are 4"),
        (8, degrees(tp=4, ep=2), "EP_DEGREE=2 must be 1 or a multiple of GRAIL_DIST_TP_DEGREE=4"),
        (8, DILOCO | {"dist_diloco_groups": 3}, "DILOCO_GROUPS=3.* of 3, and there are 8"),
        (8, {"dist_diloco_groups": 2}, "needs GRAIL_DIST_STRATEGY=diloco"),
    ],
)
def test_settings_that_clash_are_refused_by_their_values(ranks, settings, message):
    with pytest.raises(ConfigError, match=message):
        config = train_config(**settings)
        config.check()
        MeshShape.of(config, ranks)


@pytest.mark.parametrize(
    ("family", "shape", "message"),
    [
        ("llama", MeshShape(tp=4), "TP_DEGREE=4 does not divide the model's 2 key and value heads"),
        ("llama", MeshShape(tp=2, cp=4), "=4 times GRAIL_DIST_TP_DEGREE=2 does not divide the"),
        ("llama", MeshShape(pp=3), "PP_DEGREE=3 needs a layer for each stage, and the model has 2"),
        ("llama", MeshShape(dp=2, ep=2), "EP_DEGREE=2 cannot split a model of type 'llama'"),
        ("gpt2", MeshShape(tp=2), "TP_DEGREE=2 cannot split a model of type 'gpt2'"),
        ("qwen3_moe", MeshShape(dp=8, ep=8), "EP_DEGREE=8 does not divide the model's 12 experts"),
    ],
)
def test_a_model_that_cannot_be_split_so_is_refused_by_its_config(tmp_path, family, shape, message):
    (write_family(tmp_path, family) / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match=re.escape(message)):
        shape.require_fit(tmp_path)


def test_a_vision_tower_has_no_stage(tmp_path):
    with pytest.raises(ConfigError, match="'gemma3', since it is more than an embedding"):
        MeshShape(pp=2).require_fit(write_with_vision(tmp_path, "gemma3"))
    MeshShape(tp=2, cp=2).require_fit(tmp_path)


def test_a_cpu_starts_the_ranks_that_one_model_needs():
    assert rank_count(train_config(**degrees(tp=2, pp=3)), CPU) == 6
    assert rank_count(train_config(**degrees(tp=2), dist_nproc=8), CPU) == 8


def test_ranks_that_split_a_pass_have_one_share():
    shape = MeshShape(replicas=2, pp=2, dp=2, tp=2)
    assert [shape.share_of(rank) for rank in range(16)] == [0, 0, 1, 1] * 2 + [2, 2, 3, 3] * 2


@pytest.mark.parametrize(("strategy", "total"), [("ddp", 1), ("diloco", 2)])
def test_each_episode_is_in_one_share_and_a_diloco_replica_takes_a_whole_step(strategy, total):
    groups, config = [group((0, 1, 2)) for _ in range(5)], train_config(dist_strategy=strategy)
    shares = deal(groups, [[0] * 3] * 5, config, MeshShape(replicas=2, dp=2))
    dealt = [id(e) for share in shares for chunk in share.chunks for e in chunk.episodes]
    assert sorted(dealt) == sorted(id(e) for entry in groups for e in entry.group.episodes)
    assert len(shares) == 4 and all(share.chunks for share in shares)
    assert sum(weight for share in shares for weight in share.weights) == pytest.approx(total)
