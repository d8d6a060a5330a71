"""Proving, verifying and generating, each beside the usual way to do it with `transformers`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from grail.bench.timing import Figures, measure
from grail.generate.engine import Engine, SamplingParams
from grail.generate.rollouts import generate_tokens
from grail.generate.torch_engine import TorchEngine
from grail.miner.prover import prove
from grail.model.device import DeviceConfig, gemm_rate
from grail.model.files import CONFIG_FILE, read_json
from grail.model.language_model import LanguageModel, empty_module
from grail.network.wallet import Hotkey
from grail.proof.v6 import ProofV6
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Call, Episode, Group, Tokens
from grail.protocol.errors import ConfigError
from grail.protocol.policy import Sampling
from grail.protocol.seeds import Assignment
from grail.submissions.writer import sign_group
from grail.verifier import Verifier

_TEMPERATURE = 0.7
_HOTKEY = Hotkey.from_seed(bytes(32))
_ASSIGNMENT = Assignment(_HOTKEY.address, 0, b"bench", "", "sglang")


@dataclass(frozen=True)
class Workload:
    """A model and a group's shape. All completions are as long, so no baseline pays for padding."""

    folder: Path
    device: DeviceConfig
    prompt_tokens: int
    completion_tokens: int
    repeats: int
    has_baseline: bool
    group_size: int = MAINNET.group_size

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            max_tokens=self.completion_tokens,
            temperature=_TEMPERATURE,
            top_p=1,
            top_k=0,
            repetition_penalty=1,
        )

    @cached_property
    def _vocabulary(self) -> int:
        return int(read_json(self.folder / CONFIG_FILE)["vocab_size"])

    def model(self) -> LanguageModel:
        """Load the model as our nodes do."""
        model = LanguageModel(self.device)
        model.load(self.folder)
        if self.prompt_tokens + self.completion_tokens > model.context_length:
            raise ConfigError(
                f"the model has {model.context_length} positions: ask for fewer tokens"
            )
        return model

    def stock_model(self) -> Any:
        """Load the model as plain `transformers` does, for the baseline."""
        model: Any = AutoModelForCausalLM.from_pretrained(
            self.folder,
            dtype=self.device.torch_dtype,
            attn_implementation=None,  # the default, and not a kernel that the config names
            experts_implementation=None,
            trust_remote_code=False,
        )
        return model.to(self.device.torch_device)

    def request(self, number: int) -> tuple[Tokens, list[int]]:
        """Return a group's seeds and random prompt. After a text, completions would begin alike."""
        rng = np.random.default_rng(number)
        prompt = rng.integers(self._vocabulary, size=self.prompt_tokens, dtype=np.int32)
        return prompt, [_ASSIGNMENT.episode_seed(number, slot) for slot in range(self.group_size)]

    def made_up_calls(self) -> list[Call]:
        """Return a group's calls, with random completions."""
        (prompt, _), shape = self.request(0), (self.group_size, self.completion_tokens)
        rows = np.random.default_rng(0).integers(self._vocabulary, size=shape, dtype=np.int32)
        return [Call(prompt, completion) for completion in rows]

    @property
    def turns(self) -> int:
        """How often each side runs. A GPU's first turn compiles kernels, and is not timed."""
        return self.repeats + (self.device.device != "cpu")

    def flops(self) -> int:
        """Count a group's forward products with weights, given that its prompt is fed once."""
        model = empty_module(read_json(self.folder / CONFIG_FILE))
        layers = sum(w.numel() for w in model.base_model.layers.parameters() if w.dim() > 1)
        sampled = self.group_size * self.completion_tokens
        fed = self.prompt_tokens + sampled - self.group_size
        return int(2 * (layers * fed + model.get_output_embeddings().weight.numel() * sampled))

    def compare(
        self,
        ours: Callable[[], object],
        baseline: Callable[[Any], object],
        groups: int = 1,
        passes: int = 1,
    ) -> Figures:
        """Time `ours` and `baseline`, which is given the stock model, on this many groups.

        Each group needs the products of `passes` forward passes.
        """
        if (device := self.device.torch_device).type == "cuda":
            torch.cuda.set_device(device.index or 0)  # the one that `measure` waits for
        stock, rates = self.stock_model() if self.has_baseline else None, []
        actions = [lambda: rates.append(gemm_rate(self.device)), ours]
        actions += [lambda: baseline(stock)] if stock else []
        measure(actions, self.turns - self.repeats)
        _, own, *other = measure(actions, self.repeats)
        rollouts = groups * self.group_size
        tokens, window = (
            rollouts * self.completion_tokens,
            MAINNET.window_blocks * MAINNET.block_seconds,
        )
        return {
            "ratio": other[0].seconds / own.seconds if other else None,
            "dtype": str(self.device.torch_dtype).removeprefix("torch."),
            "tokens_per_second": tokens / own.seconds,
            "baseline_tokens_per_second": tokens / other[0].seconds if other else None,
            "spread": own.spread,
            "baseline_spread": other[0].spread if other else None,
            "gemm_tflops": median(rates) / 1e12,
            "gemm_share": groups * passes * self.flops() / own.seconds / median(rates),
            "rollouts_per_window": round(rollouts * window / own.seconds),
            "extra_memory_bytes": own.memory,
            "baseline_extra_memory_bytes": other[0].memory if other else None,
        }


def padded_logprobs(stock: Any, calls: Sequence[Call]) -> torch.Tensor:
    """Score calls of one shape as the baseline does: a row each, and logits at every position."""
    rows = np.stack([np.concatenate((call.prompt, call.completion)) for call in calls])
    start = len(calls[0].prompt)
    tokens = torch.from_numpy(rows).to(stock.device, torch.int64)
    logits: torch.Tensor = stock(tokens, use_cache=False).logits[:, start - 1 : -1]
    return logits.float().log_softmax(dim=2).gather(2, tokens[:, start:, None])


@torch.inference_mode()
def measure_prove(work: Workload) -> Figures:
    """Time the miner's proof pass on a group."""
    model, calls = work.model(), work.made_up_calls()
    return work.compare(
        lambda: prove(model, ProofV6(), calls, _ASSIGNMENT),
        lambda stock: padded_logprobs(stock, calls),
    )


@torch.inference_mode()
def measure_verify(work: Workload) -> Figures:
    """Time all checks but the environment's, on an honest group."""
    model, (prompt, seeds) = work.model(), work.request(0)
    params, proof = SamplingParams(work.sampling, frozenset()), ProofV6(work.sampling, frozenset())
    [completions] = generate_tokens(TorchEngine(model, 1), [(prompt, seeds)], params)
    calls = [Call(prompt, completion) for completion in completions]
    proved = zip(calls, prove(model, ProofV6(), calls, _ASSIGNMENT), strict=True)
    episodes = tuple(Episode((call,), 0, evidence) for call, evidence in proved)
    group, accepted = sign_group(_HOTKEY, proof, _ASSIGNMENT, Group(0, episodes)), []

    def verify() -> None:
        results = Verifier(model, proof).verify(_ASSIGNMENT, group, range(len(calls)), b"bench")
        accepted.append(sum("draw" in r.findings and not r.verdict.breaches for r in results))

    figures = work.compare(verify, lambda stock: padded_logprobs(stock, calls))
    return figures | {"accepted": min(accepted)}


@torch.inference_mode()
def measure_generate(work: Workload, engine: Engine, groups: int) -> Figures:
    """Time an engine on this many groups at once."""
    engine.load(work.folder, work.prompt_tokens + work.completion_tokens)
    # New prompts in each turn, or a server's prefix cache would hold them.
    turns = [[work.request(turn * groups + n) for n in range(groups)] for turn in range(work.turns)]
    prompts = np.repeat([prompt for prompt, _ in turns[0]], work.group_size, axis=0)

    def baseline(stock: Any) -> None:
        tokens = torch.from_numpy(prompts).to(stock.device, torch.int64)
        stock.generation_config.eos_token_id = None
        stock.generate(
            tokens,
            attention_mask=torch.ones_like(tokens),
            do_sample=True,
            temperature=_TEMPERATURE,
            top_k=0,
            top_p=1.0,
            repetition_penalty=1.0,
            max_new_tokens=work.completion_tokens,
        )

    params = SamplingParams(work.sampling, frozenset())
    return work.compare(lambda: generate_tokens(engine, turns.pop(), params), baseline, groups)
