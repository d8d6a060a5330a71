import pytest
import torch
from transformers import AutoModel

from grail.model.attention import ATTENTION, tree_attention
from grail.model.batch import Segment
from grail.model.varlen import VarlenAttention
from grail.protocol.errors import ConfigError
from tests.support.models import write_tiny_model

FULL = {"layer_types": ["full_attention"] * 2}


def forward(folder, training=False, **inputs):
    """A pass of the real model under our attention, past the checks of `LanguageModel.load`."""
    module = AutoModel.from_pretrained(folder, attn_implementation=ATTENTION).train(training)
    attend = tree_attention(VarlenAttention(torch.device("cpu")), [Segment(0, 6)])
    return module(torch.arange(10, 16)[None], use_cache=False, attend=attend, **inputs)


@pytest.mark.parametrize(
    ("config", "argument"),
    [
        (
            {
                "family": "qwen2",
                "use_sliding_window": True,
                "sliding_window": 4,
                "max_window_layers": 1,
            },
            "sliding_window",
        ),
        ({"family": "gemma2", "attn_logit_softcapping": 50.0, **FULL}, "softcap"),
    ],
)
def test_an_argument_that_it_does_not_know_is_refused(tmp_path, config, argument):
    with pytest.raises(ConfigError, match=f"its attention uses {argument}[.]"):
        forward(write_tiny_model(tmp_path, **config))


def test_a_mask_is_refused(tiny):
    with pytest.raises(ConfigError, match="uses attention_mask"):
        forward(tiny, attention_mask=torch.ones(1, 1, 6, 6, dtype=torch.bool))


def test_dropout_is_refused_only_where_it_would_apply(tmp_path):
    folder = write_tiny_model(tmp_path, attention_dropout=0.1)
    forward(folder)
    with pytest.raises(ConfigError, match="uses dropout"):
        forward(folder, training=True)


def test_an_argument_that_is_switched_off_is_accepted(tmp_path):
    forward(write_tiny_model(tmp_path, "gemma2", attn_logit_softcapping=None, **FULL))
