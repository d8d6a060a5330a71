"""Each attention against the formula in float64, and whole models with Qwen2.5's large scores."""

import numpy as np
import pytest
import torch

from grail.generate.engine import SamplingParams
from grail.generate.rollouts import generate_tokens
from grail.generate.torch_engine import TorchEngine
from grail.model import varlen
from grail.model.scoring import score_calls
from grail.model.varlen import AttentionParams, FlashAttention, Spans, attention_for
from grail.ops.scenarios import Numerics
from grail.protocol.episode import Call
from grail.protocol.policy import DEFAULT_TOLERANCES
from tests.support.models import CPU, CPU_BF16, DEVICES, loaded, random_tokens, write_loud_model
from tests.support.records import sampling

KINDS = [
    *("cpu float32", "cpu bfloat16", "cpu offsets"),
    *(pytest.param(kind, marks=pytest.mark.gpu) for kind in ("cuda float32", "cuda bfloat16")),
]


def formula(query, key, value, shapes, scale, is_causal, window=None, softcap=None, sinks=None):
    """Returns outputs and logsumexps. `shapes` has each sequence's queries, start and keys."""
    key, value = (
        x.double().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value)
    )
    outputs, totals = [], []
    for own, (rows, start, keys) in zip(query.split([s[0] for s in shapes]), shapes, strict=True):
        scores = scale * torch.einsum("qhd,khd->hqk", own.double(), key[start : start + keys])
        scores = softcap * (scores / softcap).tanh() if softcap else scores
        if window:
            scores = scores + torch.full_like(scores, -torch.inf).tril(keys - rows - window)
        if is_causal:
            scores = scores + torch.full_like(scores, -torch.inf).triu(keys - rows + 1)
        sunk = [] if sinks is None else [sinks.double()[:, None, None].expand(-1, rows, 1)]
        weights = torch.cat([scores, *sunk], 2).softmax(2)[:, :, :keys]
        outputs.append(torch.einsum("hqk,khd->qhd", weights, value[start : start + keys]))
        totals.append(scores.logsumexp(2).T)
    return torch.cat(outputs), torch.cat(totals)


def by_offsets(query, key, value, by_query, by_key, max_q, max_k, scale, **options):
    """Reads `varlen_attn`'s arguments as its kernel does, for a machine that cannot run that."""
    assert by_query.dtype == by_key.dtype == torch.int32
    assert query.shape[2] <= 256 and query.shape[2] % 8 == 0
    shapes = torch.stack((by_query.diff(), by_key[:-1], by_key.diff()), 1).tolist()
    assert all(rows <= max_q and (keys <= max_k or not rows) for rows, _, keys in shapes)
    window = options.get("window_size", (-1, 0))[0] + 1
    output, totals = formula(query, key, value, shapes, scale, "window_size" in options, window)
    return (output.float(), totals.T.float()) if "return_aux" in options else output.float()


@pytest.fixture(params=KINDS)
def set_up(request, monkeypatch):
    device, dtype = request.param.split()
    if dtype == "offsets":
        monkeypatch.setattr(varlen, "varlen_attn", by_offsets)
        monkeypatch.setattr(varlen, "_causal_kernel", varlen._causal_kernel.__wrapped__)
        return FlashAttention(torch.device(device)), torch.float32
    monkeypatch.setattr(varlen, "emulates_bfloat16", lambda device: False)
    return attention_for(torch.device(device), getattr(torch, dtype)), getattr(torch, dtype)


def inputs(shapes, heads, device, dtype, width=64):
    torch.manual_seed(0)
    queries, starts, keys = np.array(shapes).T
    sizes = [(queries.sum(), heads), *[(starts[-1] + keys[-1], 2)] * 2]
    tensors = [torch.randn(*size, width).to(device, dtype).requires_grad_() for size in sizes]
    return tensors, Spans(queries, starts, keys, device)


def assert_near(ours, expected, dtype):
    for found, right in zip(ours, expected, strict=True):
        limit = 1e-5 if dtype == torch.float32 else 0.01
        assert found.shape == right.shape
        assert (found.double() - right.double()).norm() <= limit * max(1, right.norm())


@pytest.mark.parametrize(
    "lengths",
    [[(1, 1)], [(1, 9), (1, 4)], [(40, 40), (7, 47), (1, 300), (200, 330)], [(700, 720), (9, 9)]],
)
def test_causal_attention_and_its_gradients(set_up, lengths):
    (attention, dtype), starts = set_up, np.cumsum([0] + [keys for _, keys in lengths])
    shapes = [(rows, start, keys) for (rows, keys), start in zip(lengths, starts, strict=False)]
    tensors, spans = inputs(shapes, 6, attention.device, dtype)
    weights = torch.randn_like(tensors[0])
    ours, expected = (
        [output, *torch.autograd.grad((output * weights).sum(), tensors)]
        for output in (
            attention.causal(*tensors, spans, 0.2),
            formula(*tensors, shapes, 0.2, True)[0],
        )
    )
    assert_near(ours, expected, dtype)


@pytest.mark.parametrize("asked", ["window", "softcap", "sinks", "window softcap sinks"])
def test_windows_caps_and_sinks_and_their_gradients(set_up, asked):
    (attention, dtype), shapes = set_up, [(1, 0, 9), (300, 9, 330), (7, 339, 47)]
    tensors, spans = inputs(shapes, 6, attention.device, dtype)
    sinks, weights = torch.randn(6).to(tensors[0]).requires_grad_(), torch.randn_like(tensors[0])
    given = {n: {"window": 20, "softcap": 2, "sinks": sinks}[n] for n in asked.split()}
    leaves, params = tensors + [sinks] * ("sinks" in given), AttentionParams(0.2, **given)
    ours, expected = (
        [output, *torch.autograd.grad((output * weights).sum(), leaves)]
        for output in (
            attention.attend(*tensors, spans, params),
            formula(*tensors, shapes, 0.2, True, **given)[0],
        )
    )
    assert_near(ours, expected, dtype)
    with torch.no_grad():
        assert_near([attention.attend(*tensors, spans, params)], expected[:1], dtype)


@pytest.mark.parametrize("width", [100, 264])
@torch.no_grad()
def test_heads_that_the_kernel_refuses(set_up, width):
    attention, shapes, params = set_up[0], [(9, 0, 9), (3, 9, 7)], AttentionParams(0.2)
    tensors, spans = inputs(shapes, 2, attention.device, attention.dtype, width)
    ours = attention.attend(*tensors, spans, params), *attention.unmasked(*tensors, spans, params)
    expected = formula(*tensors, shapes, 0.2, True)[0], *formula(*tensors, shapes, 0.2, False)
    assert_near(ours, expected, attention.dtype)


@pytest.mark.parametrize("seed", range(5))
@torch.no_grad()
def test_unmasked_attention_skips_the_gaps(set_up, seed):
    attention, rng, shapes, end = set_up[0], np.random.default_rng(seed), [], 0
    for rows, keys in rng.integers(1, [2 + 3 * seed, 200], (4, 2)).tolist():
        room = keys + int(rng.integers(3))
        shapes += [(rows, end + room * n, keys) for n in range(8) if rng.random() < 0.7]
        end += 8 * room
    tensors, spans = inputs(shapes, 2, attention.device, attention.dtype)
    assert len(spans.runs) < len(shapes)
    expected = formula(*tensors, shapes, 0.2, False)
    assert_near(
        attention.unmasked(*tensors, spans, AttentionParams(0.2)), expected, attention.dtype
    )


@pytest.mark.parametrize("device", DEVICES)
def test_a_bf16_miner_passes_on_qwens_scores_and_one_that_rounds_them_fails(tmp_path, device):
    folder, settings = write_loud_model(tmp_path), sampling(max_tokens=100, temperature=1)
    prompts = [random_tokens(np.random.default_rng(n), n) for n in (5, 40)]

    def mean_margins(miner):
        asked, params = [(p, range(6)) for p in prompts], SamplingParams(settings, frozenset())
        groups = zip(prompts, generate_tokens(TorchEngine(miner, 2), asked, params), strict=True)
        calls = [Call(p, tokens, n) for p, group in groups for n, tokens in enumerate(group)]
        for validator in (CPU, CPU_BF16.on(device)):
            scores = score_calls(loaded(folder, validator), calls, settings, "sglang")
            yield torch.cat([each.margins for each in scores]).mean()

    limit = DEFAULT_TOLERANCES.mean_margin
    assert max(mean_margins(loaded(folder, CPU_BF16.on(device)))) < limit / 3
    assert min(mean_margins(Numerics(eager=True).load(folder, CPU.on(device)))) > 10 * limit
