import json

from grail.bench.random_model import QWEN_7B
from tests.support.models import CPU_BF16
from tools.gpu_report import report

SMALL = {"vocab_size": 300, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def test_the_report_can_be_rehearsed_on_a_cpu():
    figures = json.loads(json.dumps(report(CPU_BF16, QWEN_7B | SMALL | HEADS, tokens=32)))
    assert figures["drift"]["tokens"] == 4 * 16 * 8
    assert figures["drift"]["float32"]["same_draw"] > 0.95
    assert figures["verify"]["accepted"] == 16
    for name in ("prove", "verify", "generate", "train"):
        assert figures[name]["tokens_per_second"] > 0 and figures[name]["gemm_share"] > 0
