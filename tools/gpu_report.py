"""Benchmark a GPU on random weights of Qwen2.5-7B's shape, and write one JSON file.

Usage: python -m tools.gpu_report FILE
"""

import gc
import json
import sys
import tempfile
import time
import traceback
from functools import partial
from pathlib import Path

import torch
import transformers

from grail.bench.memory import ROLES, measure_memory
from grail.bench.passes import Workload, measure_generate, measure_prove, measure_verify
from grail.bench.random_model import QWEN_7B, write_random_model
from grail.bench.train import measure_train
from grail.generate.engine import SamplingParams
from grail.generate.rollouts import generate_tokens
from grail.generate.torch_engine import TorchEngine
from grail.model.device import DeviceConfig
from grail.model.language_model import LanguageModel
from grail.model.scoring import score_calls
from grail.protocol.episode import Call
from grail.rl.config import TrainConfig

# With all 28 layers, the optimizer's state needs several GPUs.
TRAINED_LAYERS = 7
PLANNED_LAYERS = 2
WHOLE_ROLES = ("validator", "prover", "engine")


def measure_drift(work, groups):
    """Replay the embedded engine's draws, as validators in bf16 and in fp32 do."""
    requests = [work.request(number) for number in range(groups)]
    params = SamplingParams(work.sampling, frozenset())
    generated = generate_tokens(TorchEngine(work.model(), groups), requests, params)
    calls = [
        Call(prompt, completion, seed)
        for (prompt, seeds), completions in zip(requests, generated, strict=True)
        for seed, completion in zip(seeds, completions, strict=True)
    ]
    figures = {"tokens": len(calls) * work.completion_tokens}
    for dtype in ("bfloat16", "float32"):
        model = LanguageModel(work.device.model_copy(update={"dtype": dtype}))
        model.load(work.folder)
        scores = score_calls(model, calls, work.sampling, "sglang")
        # In logits, as the tolerances are.
        margins = torch.cat([each.margins for each in scores]) * work.sampling.temperature
        figures[dtype] = {
            "same_draw": margins.eq(0).float().mean().item(),
            "mean_margin": margins.mean().item(),
            "largest_margin": margins.max().item(),
        }
    return figures


def benchmarks(scratch, device, shape, tokens, **sizes):
    """Yield each benchmark's name, and the function that runs it."""
    whole = write_random_model(scratch / "whole", shape, device.torch_device)
    work = partial(Workload, whole, device, 128)
    yield "drift", partial(measure_drift, work(tokens // 4, 1, False), groups=4)
    yield "prove", partial(measure_prove, work(tokens, 3, True))
    yield "verify", partial(measure_verify, work(tokens, 3, True))
    engine = TorchEngine(LanguageModel(device), 32)
    yield "generate", partial(measure_generate, work(tokens // 16, 3, True), engine, groups=32)
    del engine
    yield "memory", partial(measure_memory, whole, device, WHOLE_ROLES, **sizes)

    def cut_to(layers):
        fewer = {"num_hidden_layers": min(layers, shape["num_hidden_layers"])}
        return write_random_model(scratch / str(layers), shape | fewer, device.torch_device)

    work = Workload(cut_to(TRAINED_LAYERS), device, 128, tokens, 3, has_baseline=False)
    yield "train", partial(measure_train, work, TrainConfig())
    learners = tuple(role for role in ROLES if role not in WHOLE_ROLES)
    small = cut_to(PLANNED_LAYERS)
    yield "training_memory", partial(measure_memory, small, device, learners, **sizes)


def report(path, device, shape=QWEN_7B, tokens=1000, **sizes):
    """Run every benchmark, and return whether none failed. `sizes` are `measure_memory`'s.

    A rented GPU's minutes are few, so a failure stops no other, and the file is always up to date.
    """
    figures = {
        "device": "cpu" if device.device == "cpu" else torch.cuda.get_device_name(device.device),
        "torch": torch.__version__,
        "transformers": transformers.__version__,
    }
    started, is_sound = time.monotonic(), True
    with tempfile.TemporaryDirectory() as scratch:
        for name, benchmark in benchmarks(Path(scratch), device.activate(), shape, tokens, **sizes):
            try:
                figures[name] = benchmark()
            except Exception:  # noqa: BLE001
                figures[name], is_sound = {"error": traceback.format_exc()}, False
            path.write_text(json.dumps(figures, indent=2) + "\n")
            print(f"{time.monotonic() - started:.0f} s, {name}: {figures[name]}", flush=True)
            del benchmark
            gc.collect()
    return is_sound


if __name__ == "__main__":
    [name] = sys.argv[1:]
    sys.exit(not report(Path(name), DeviceConfig(dtype="bfloat16")))
