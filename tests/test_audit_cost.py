"""What an audit asks of a GPU at Qwen2.5-7B's shape, counted on torch's `meta` device."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig, AutoModelForCausalLM

from grail.bench.random_model import QWEN_7B
from grail.model.attention import ATTENTION
from grail.model.language_model import BUILDING, LanguageModel
from grail.model.scoring import score_calls
from grail.proof.base import Claim
from grail.proof.draw import DrawProof
from grail.proof.v6 import ProofV6, make_sketch
from grail.protocol.episode import Call, Episode, Evidence
from grail.protocol.seeds import Assignment
from grail.verifier import Verifier
from tests.support.models import CPU_BF16
from tests.support.records import sampling

kernels = pytest.importorskip("grail.model.head_kernel", reason="needs the triton extra")

SAMPLING = sampling(max_tokens=1000, temperature=0.7)
GATHERS = ("embedding", "index")  # they read no more than they write


class Counter(TorchDispatchMode):
    """Counts operators that do work on the device, the bytes that they move, and waits for it.

    An operator whose shape or value the host needs raises on `meta`, so none goes unseen.
    """

    def __init__(self):
        super().__init__()
        self.names, self.bytes, self.syncs = [], 0, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.overloadpacket.__name__
        inputs = [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        target = kwargs.get("device", args[1] if name == "to" and len(args) > 1 else None)
        if name in ("to", "_to_copy") and isinstance(target, torch.device):
            if target.type == "cpu" and args[0].is_meta:
                self.syncs += 1
                return torch.zeros(args[0].shape, dtype=args[0].dtype)
            self.syncs += args[0].device != target and not kwargs.get("non_blocking")
        result = function(*args, **kwargs)
        outputs = [x for x in tree_leaves(result) if torch.is_tensor(x) and x.is_meta]
        if outputs and not function.is_view and "empty" not in name and name != "_unsafe_view":
            self.syncs += name == "index" and any(x.is_cpu for x in inputs)
            self.add(name, *(outputs if name in GATHERS else inputs), *outputs)
        return result

    def add(self, name, *tensors):
        self.names.append(name)
        self.bytes += sum(x.nbytes for x in tensors if torch.is_tensor(x))

    def __getitem__(self, grid):
        return lambda *args, **options: self.add("head", *args)


@pytest.fixture(scope="module")
def model():
    model = LanguageModel(CPU_BF16.model_copy(update={"device": "meta"}))
    with BUILDING, model.device:
        model.module = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**QWEN_7B), dtype=torch.bfloat16, attn_implementation=ATTENTION
        ).requires_grad_(False)
    return model


@pytest.fixture
def counted(monkeypatch):
    def count(work):
        with Counter() as counter:
            monkeypatch.setattr(kernels, "score_kernel", counter)
            work()
        return counter

    # In inference mode, composite operators would reach the counter whole.
    monkeypatch.setattr("grail.proof.draw.score_calls", score_calls.__wrapped__)
    return count


def calls():
    rng = np.random.default_rng(0)
    rows = rng.integers(QWEN_7B["vocab_size"], size=(8, 1128), dtype=np.int32)
    return [Call(row[:128], row[128:], seed) for seed, row in enumerate(rows)]


@pytest.mark.parametrize(("proof", "syncs"), [(ProofV6, 2), (DrawProof, 1)])
def test_eight_miners_rollouts_take_one_pass_of_few_kernels(model, counted, proof, syncs):
    evidence = Evidence(np.zeros(1000, np.float32), make_sketch(torch.ones(1000, 3584)))
    claims = [
        Claim(Episode((c,), 0, evidence), (c,), Assignment(str(n), 0, b"", "", "sglang"), b"", b"")
        for n, c in enumerate(calls())
    ]
    counter = counted(lambda: Verifier(model, proof(SAMPLING, frozenset())).check(claims))
    print(f"{len(counter.names)} kernels, {counter.syncs} syncs, {counter.bytes / 1e9:.1f} GB")
    assert counter.names.count("_varlen_attn") == 28 and counter.names.count("head") == 8
    assert len(counter.names) <= 1300
    assert counter.syncs == syncs


def test_the_draw_adds_next_to_no_traffic(model, counted):
    without, drawn = (
        counted(lambda noise=noise: score_calls.__wrapped__(model, calls(), SAMPLING, noise))
        for noise in (None, "sglang")
    )
    print(f"the draw adds {drawn.bytes - without.bytes} bytes to {without.bytes}")
    assert without.bytes < drawn.bytes < 1.001 * without.bytes
