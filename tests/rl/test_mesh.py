"""Tensor, expert, context and pipeline parallelism on real gloo processes. This one is rank 0.

`python -m tools.mesh_check` tries more meshes and families.
"""

import pytest

from grail.rl.workers import open_workers
from tests.support.mesh import TOLERANCE, degrees, errors
from tests.support.models import CPU

pytestmark = pytest.mark.serial


@pytest.fixture(scope="class")
def pair():
    with open_workers(CPU, 2) as workers:
        yield workers


class TestTwoRanks:
    @pytest.mark.parametrize(
        ("model", "settings"),
        [
            ("dense", degrees(tp=2)),
            ("dense", degrees(cp=2) | {"trainer_objective": "gspo"}),
            ("tied", degrees(pp=2)),
        ],
        ids=["tp", "cp", "pp"],
    )
    def test_each_kind_has_the_gradient_of_one_process(self, pair, tmp_path, model, settings):
        assert max(errors(pair, model, tmp_path, settings)) < TOLERANCE
