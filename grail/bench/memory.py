"""Each role's planned memory, beside the peak that its real work reaches."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch

from grail.generate.engine import SamplingParams
from grail.generate.rollouts import generate_tokens
from grail.generate.torch_engine import TorchEngine
from grail.memory.passes import learning
from grail.memory.plan import Plan
from grail.memory.roles import Training, engine_need, scorer_need
from grail.memory.sizes import Shape, Work
from grail.miner.prover import prove
from grail.model.device import DeviceConfig, FreeMemory
from grail.model.language_model import LanguageModel
from grail.proof.draw import DrawProof
from grail.proof.v6 import ProofV6
from grail.protocol.episode import Call, Episode, Group
from grail.protocol.policy import Sampling
from grail.protocol.seeds import Assignment
from grail.rl.buffer import BufferedGroup
from grail.rl.config import TrainConfig
from grail.rl.distributed import WorkerGroup
from grail.rl.learner import Learner
from grail.rl.pipeline import RUN_PER_STAGE
from grail.runtime.loop import in_compute_thread, run

LEARNERS: dict[str, dict[str, object]] = {
    "learner": {},
    "learner_with_reference": {"trainer_kl_coef": 0.1},
    "learner_without_checkpointing": {"trainer_activation_checkpointing": False},
    "learner_offloaded": {"trainer_cpu_offload": True},
    "learner_with_lora": {"lora_rank": 8},
    "diloco": {"dist_strategy": "diloco"},
    "pulse_diloco": {"dist_strategy": "pulse_diloco"},
}
ROLES = ("validator", "prover", "engine", *LEARNERS, "offline")
_GROUP = Work(16, 256, 1024)
_SHORT_GROUP = Work(16, 1024, 96)  # a step of the engine takes as long for many rows as for few

_Result = TypeVar("_Result")


def measure_memory(
    folder: Path, device: DeviceConfig, roles: tuple[str, ...] = ROLES, **sizes: Any
) -> dict[str, dict[str, int | None]]:
    """Return each role's `planned_bytes` and `peak_bytes`, on one device.

    A role that the plan does not fit is not run, and has no peak. `sizes` are `Rehearsal`'s.
    """
    rehearsal = Rehearsal(folder, WorkerGroup(device), **sizes)
    return {role: rehearsal.measure(role) for role in roles}


@dataclass(frozen=True)
class Rehearsal:
    """Roles at work on made-up groups. With several ranks, the figures are those of rank 0."""

    folder: Path
    workers: WorkerGroup
    work: Work = _GROUP  # to score and to learn from
    generated: Work = _SHORT_GROUP
    engine_groups: int = 16
    config: TrainConfig = field(
        default_factory=lambda: TrainConfig(trainer_activation_checkpointing=True)
    )

    def measure(self, role: str) -> dict[str, int | None]:
        """Plan a role, and then load its models and do its work."""
        device, peak = self.workers.device, None
        plan, act = self._role(role)
        if plan.fits(FreeMemory.of(device)):
            with _watching(device.torch_device) as peaks:
                act()
            [peak] = peaks
        return {"planned_bytes": plan.peak(device.device), "peak_bytes": peak}

    def _role(self, role: str) -> tuple[Plan, Callable[[], object]]:
        shape, device, work = self._shape, self.workers.device, self.work
        if role in ("validator", "prover"):
            return scorer_need(role, shape, device, work).plan, partial(self._score, role, work)
        if role == "engine":
            need = engine_need(shape, device, self.generated, self.engine_groups)
            return need.plan, lambda: self._generate(self._loaded())
        ranks, changes = self.workers.world.size, {} if role == "offline" else LEARNERS[role]
        config = self.config.model_copy(update={"dist_diloco_inner_steps": 1} | changes)
        if role == "offline":
            config = config.model_copy(update={"trainer_groups_per_step": self.engine_groups})
            training = Training(shape, device, config, self.generated, ranks)
            return training.offline(self.engine_groups).plan(), partial(self._offline, config)
        plan = learning(
            shape, device, work, config, ranks, shape if config.trainer_kl_coef else None, stage=0
        )
        return plan, partial(self._learn, config, work)

    @cached_property
    def _shape(self) -> Shape:
        return Shape.of_folder(self.folder)

    def _loaded(self) -> LanguageModel:
        model = LanguageModel(self.workers.device)
        _compute(partial(model.load, self.folder))
        return model

    def _calls(self, work: Work, seed: int = 0) -> list[Call]:
        rng, ids = np.random.default_rng(seed), self._shape.vocabulary
        length = work.completion_tokens
        prompt = rng.integers(ids, size=work.prompt_tokens, dtype=np.int32)
        rows = rng.integers(ids, size=(work.episodes, length), dtype=np.int32)
        logprobs = np.full(length, -10, np.float32)
        return [Call(prompt, row, n, logprobs=logprobs) for n, row in enumerate(rows)]

    def _score(self, role: str, work: Work, model: LanguageModel | None = None) -> None:
        model, calls, sampling = model or self._loaded(), self._calls(work), _sampling(work)
        if role == "prover":
            assignment = Assignment("bench", 0, b"bench", "", "sglang")
            _compute(lambda: len(prove(model, ProofV6(sampling), calls, assignment)))
        else:
            _compute(lambda: len(DrawProof(sampling).score(model, calls, "sglang")))

    def _generate(self, model: LanguageModel) -> None:
        work, groups = self.generated, self.engine_groups
        requests = [(self._calls(work, n)[0].prompt, range(work.episodes)) for n in range(groups)]
        params = SamplingParams(_sampling(work), frozenset())
        generate_tokens(TorchEngine(model, groups), requests, params)

    def _learn(self, config: TrainConfig, work: Work) -> Learner:
        """Take a step of two micro-batches a rank, since the second finds the first's gradient.

        A pipeline gets as many as it holds at once.
        """
        reference = self.folder if config.trainer_kl_coef else None
        learner = _compute(partial(Learner, self.workers, config, self.folder, reference))
        budget = config.trainer_micro_batch_tokens
        chunk = work.cut_to(budget)
        buffered = partial(BufferedGroup, window=0, hotkey="", step=0, env="", temperature=1)
        groups = []
        stages = config.dist_pp_degree
        passes = RUN_PER_STAGE * stages if stages > 1 else 2
        for number in range(
            passes * self.workers.world.size // stages * max(1, budget // chunk.fed_tokens)
        ):
            episodes = tuple(Episode((call,), 0) for call in self._calls(chunk, number))
            groups.append(buffered(Group(number, episodes), max_tokens=work.completion_tokens))
        advantages = [range(1, 1 + chunk.episodes)] * len(groups)
        _compute(partial(learner.step, groups, advantages, 0, config.trainer_kl_coef))
        return learner

    def _offline(self, config: TrainConfig) -> Learner:
        engine = self._loaded()
        learner = self._learn(config, self.generated)
        self._score("validator", self.generated, engine)
        self._generate(engine)
        return learner


def _sampling(work: Work) -> Sampling:
    tokens = work.completion_tokens
    return Sampling(max_tokens=tokens, temperature=0.7, top_p=1, top_k=0, repetition_penalty=1)


def _compute(work: Callable[[], _Result]) -> _Result:
    """Compute on the engine's thread, since a CPU's profiler sees the memory of one thread."""
    return run(in_compute_thread(work))


@contextmanager
def _watching(device: torch.device) -> Iterator[list[int]]:
    """Yield a list that gets the most bytes that the block added to torch's allocator."""
    peaks: list[int] = []
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield peaks
        peaks.append(torch.cuda.max_memory_allocated(device) - before)
        return
    profiler: Any = torch.autograd.profiler.profile(profile_memory=True)
    _compute(profiler.__enter__)
    try:
        with patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"):  # or other threads would load
            yield peaks
    finally:
        _compute(partial(profiler.__exit__, None, None, None))
    events = (event for event in profiler.kineto_results.events() if event.name() == "[memory]")
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    peaks.append(max(accumulate(changes)))
