import json

import pytest

from grail.bench.memory import ROLES
from grail.bench.random_model import QWEN_7B
from grail.memory.sizes import Work
from grail.rl.config import TrainConfig
from tests.support.models import CPU_BF16
from tools.gpu_report import report

SMALL = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.mark.slow
def test_the_report_can_be_rehearsed_on_a_cpu(tmp_path):
    sizes = {"work": Work(4, 8, 8), "generated": Work(4, 8, 2), "engine_groups": 1}
    sizes["config"] = TrainConfig(trainer_micro_batch_tokens=40)
    assert report(tmp_path / "report.json", CPU_BF16, QWEN_7B | SMALL | HEADS, 32, **sizes)
    figures = json.loads((tmp_path / "report.json").read_text())
    memory = figures["memory"] | figures["training_memory"]
    assert tuple(memory) == ROLES and all(role["peak_bytes"] for role in memory.values())
    assert figures["drift"]["tokens"] == 4 * 16 * 8
    assert figures["drift"]["float32"]["same_draw"] > 0.95
    assert figures["verify"]["accepted"] == 16
    for name in ("prove", "verify", "generate", "train"):
        assert figures[name]["tokens_per_second"] > 0 and figures[name]["gemm_share"] > 0
