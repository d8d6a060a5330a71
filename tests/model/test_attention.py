import pytest
import torch
from transformers import AutoModel

from grail.model.attention import ATTENTION, tree_attention
from grail.model.batch import Segment
from grail.model.varlen import VarlenAttention
from grail.protocol.errors import ConfigError
from tests.support.models import write_tiny_model


def forward(folder, training=False, **inputs):
    """A pass of the real model under our attention, past the checks of `LanguageModel.load`."""
    module = AutoModel.from_pretrained(folder, attn_implementation=ATTENTION).train(training)
    attend = tree_attention(VarlenAttention(torch.device("cpu")), [Segment(0, 6)])
    return module(torch.arange(10, 16)[None], use_cache=False, attend=attend, **inputs)


def test_an_argument_that_it_does_not_know_is_refused(tiny):
    with pytest.raises(ConfigError, match=r"its attention uses position_bias[.]"):
        forward(tiny, position_bias=torch.ones(6, 6))


def test_a_mask_is_refused(tiny):
    with pytest.raises(ConfigError, match="uses attention_mask"):
        forward(tiny, attention_mask=torch.ones(1, 1, 6, 6, dtype=torch.bool))


def test_dropout_is_refused_only_where_it_would_apply(tmp_path):
    folder = write_tiny_model(tmp_path, attention_dropout=0.1)
    forward(folder)
    with pytest.raises(ConfigError, match="uses dropout"):
        forward(folder, training=True)


def test_an_argument_that_is_switched_off_is_accepted(tiny):
    assert torch.equal(
        forward(tiny, position_bias=None, output_router_logits=False)[0], forward(tiny)[0]
    )
