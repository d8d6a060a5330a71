"""Proving, verifying and generating, each beside the usual way to do it with `transformers`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from threading import Event
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from grail.bench.timing import Figures, measure
from grail.generate.engine import Engine, Request
from grail.generate.torch_engine import TorchEngine
from grail.miner.proof import ProofJob, prove
from grail.model.device import Placement
from grail.model.files import CONFIG_FILE, read_json
from grail.model.language_model import LanguageModel
from grail.network.wallet import Hotkey
from grail.protocol.constants import MAINNET
from grail.protocol.episode import Group, Rollout, Tokens
from grail.protocol.errors import ConfigError
from grail.protocol.policy import Sampling
from grail.protocol.seeds import Assignment, rollout_seed
from grail.submissions.writer import sign_group
from grail.verify.examine import Rules
from grail.verify.verifier import examine_group

_SLOTS = range(MAINNET.group_size)
_TEMPERATURE = 0.7
_HOTKEY = Hotkey.from_seed(bytes(32))
_ASSIGNMENT = Assignment(_HOTKEY.address, 0, b"bench", "", "sglang", "v6")


@dataclass(frozen=True)
class Workload:
    """Every completion has the same length, so the baseline pays for no padding."""

    folder: Path
    placement: Placement
    prompt_tokens: int
    completion_tokens: int
    repeats: int
    has_baseline: bool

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
        model = LanguageModel(self.placement)
        model.load(self.folder)
        if self.prompt_tokens + self.completion_tokens > model.context_length:
            raise ConfigError(
                f"the model has {model.context_length} positions: ask for fewer tokens"
            )
        return model

    def stock_model(self) -> Any:
        model: Any = AutoModelForCausalLM.from_pretrained(self.folder, dtype=self.placement.dtype)
        return model.to(self.placement.device)

    def request(self, number: int) -> Request:
        """Its prompt is noise. After a text, completions would share their beginnings."""
        rng = np.random.default_rng(number)
        prompt = rng.integers(self._vocabulary, size=self.prompt_tokens, dtype=np.int32)
        return Request(number, prompt, [rollout_seed(_ASSIGNMENT, number, s) for s in _SLOTS])

    def made_up_completions(self, model: LanguageModel) -> list[Tokens]:
        shape = (len(_SLOTS), self.completion_tokens)
        return list(np.random.default_rng(0).integers(len(model.head), size=shape, dtype=np.int32))

    def compare(
        self, ours: Callable[[], object], baseline: Callable[[Any], object], groups: int = 1
    ) -> Figures:
        stock = self.stock_model() if self.has_baseline else None
        own, *other = measure([ours, lambda: baseline(stock)] if stock else [ours], self.repeats)
        rollouts = groups * len(_SLOTS)
        tokens, window = (
            rollouts * self.completion_tokens,
            MAINNET.window_blocks * MAINNET.block_seconds,
        )
        return {
            "ratio": other[0].seconds / own.seconds if other else None,
            "dtype": str(self.placement.dtype).removeprefix("torch."),
            "tokens_per_second": tokens / own.seconds,
            "baseline_tokens_per_second": tokens / other[0].seconds if other else None,
            "rollouts_per_window": round(rollouts * window / own.seconds),
            "extra_memory_bytes": own.memory,
            "baseline_extra_memory_bytes": other[0].memory if other else None,
        }


def padded_logprobs(stock: Any, prompt: Tokens, completions: list[Tokens]) -> torch.Tensor:
    """The baseline: one row per rollout, and logits at every position."""
    rows = np.stack([np.concatenate((prompt, completion)) for completion in completions])
    tokens = torch.from_numpy(rows).to(stock.device, torch.int64)
    logits: torch.Tensor = stock(tokens, use_cache=False).logits[:, len(prompt) - 1 : -1]
    return logits.float().log_softmax(dim=2).gather(2, tokens[:, len(prompt) :, None])


@torch.inference_mode()
def measure_prove(work: Workload) -> Figures:
    model, prompt = work.model(), work.request(0).prompt
    completions = work.made_up_completions(model)
    job = ProofJob.pack(work.folder, _ASSIGNMENT, prompt, completions)
    return work.compare(
        lambda: prove(model, job), lambda stock: padded_logprobs(stock, prompt, completions)
    )


@torch.inference_mode()
def measure_verify(work: Workload) -> Figures:
    """All checks but the environment's, on honest rollouts."""
    model, request = work.model(), work.request(0)
    [(_, completions)] = TorchEngine(model, 1).generate(
        [request], work.sampling, frozenset(), Event()
    )
    proofs = prove(model, ProofJob.pack(work.folder, _ASSIGNMENT, request.prompt, completions))
    rollouts = (
        Rollout(c, p.logprobs, p.sketch, 0) for c, p in zip(completions, proofs, strict=True)
    )
    group = sign_group(_HOTKEY, _ASSIGNMENT, Group(0, request.prompt, tuple(rollouts)))
    rules, accepted = Rules("v6", sampling=work.sampling, stop_ids=frozenset()), []

    def verify() -> None:
        results = examine_group(model, rules, _ASSIGNMENT, group, _SLOTS, b"bench")
        accepted.append(sum("draw" in r.findings and not r.breaches for r in results))

    figures = work.compare(
        verify, lambda stock: padded_logprobs(stock, request.prompt, completions)
    )
    return figures | {"accepted": min(accepted)}


@torch.inference_mode()
def measure_generate(work: Workload, engine: Engine, groups: int) -> Figures:
    engine.load(work.folder, work.prompt_tokens + work.completion_tokens)
    # New prompts in each turn, or a server's prefix cache would hold them.
    turns = [
        [work.request(turn * groups + n) for n in range(groups)] for turn in range(work.repeats)
    ]
    prompts = np.repeat([request.prompt for request in turns[0]], len(_SLOTS), axis=0)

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

    return work.compare(
        lambda: list(engine.generate(turns.pop(), work.sampling, frozenset(), Event())),
        baseline,
        groups,
    )
