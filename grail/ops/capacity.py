"""Whether a machine keeps up: a validator with its audit, and provers with their engine."""

import math
import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grail.generate.launch import EnginePlan
from grail.generate.layout import Footprint, Layout, is_divisible
from grail.model.device import DeviceConfig
from grail.model.language_model import (
    LanguageModel,
    empty_module,
    fill_buffers,
    replace_values,
    stored_state,
)
from grail.model.upcasting import can_upcast, upcast
from grail.proof import proof_for
from grail.protocol.constants import Constants
from grail.protocol.episode import Call
from grail.protocol.errors import ConfigError
from grail.protocol.policy import Policy
from grail.validator.batcher import batch_tokens

_PROMPT_TOKENS = 128
_ENOUGH_SECONDS = 1  # after a pass of this long, no larger one is tried
# The GPU time of proving a rollout over that of generating it, as estimated for Qwen2.5-7B.
_PROVING_SHARE = 0.26


@dataclass(frozen=True)
class Advice:
    """What a check found, and whether the operator should act on it."""

    text: str
    is_warning: bool = False


class _FewLayerModel(LanguageModel):
    """Does a model's work without its download or its memory. Layers of one kind share weights."""

    def __init__(self, device: DeviceConfig, config: Mapping[str, Any]) -> None:
        super().__init__(device)
        try:
            upcasts = self._may_upcast and can_upcast(empty_module(config))
            self.module = empty_module(config, torch.bfloat16 if upcasts else self.dtype)
            fill_buffers(self.module, self.device)
            self._fill()
        except (ConfigError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # a bad config raises anything at all
            raise ConfigError(
                f"cannot build the checkpoint's model: {error!r:.300}. Tell the trainer"
            ) from error
        if upcasts:
            upcast(self.module, self.dtype)

    def _fill(self) -> None:
        made: dict[object, Tensor] = {}
        for name, tensor in stored_state(self.module).items():
            if (kind := (re.sub(r"\d+", "", name), tensor.shape)) not in made:
                made[kind] = torch.empty_like(tensor, device=self.device)
                if made[kind].zero_().is_floating_point():
                    made[kind].normal_(std=0.02)
            replace_values(tensor, made[kind])


def scoring_rate(device: DeviceConfig, config: Mapping[str, Any], policy: Policy) -> float:
    """Measure the sampled tokens a second that an audit scores, in a model of this shape.

    Batches grow to the validator's own, and rollouts to the policy's limit, while that is quick.
    """
    model, proof = _FewLayerModel(device.activate(), config), proof_for(policy, None)
    longest, rng = policy.sampling.max_tokens, np.random.default_rng(0)
    prompt = min(_PROMPT_TOKENS, policy.context_length - longest)
    for shrink in (64, 8, 1):
        size = batch_tokens(model.device) // shrink
        length = prompt + min(longest, size)
        rows = rng.integers(len(model.head), size=(max(1, size // length), length), dtype=np.int32)
        calls, times = [Call(row[:prompt], row[prompt:], seed=1) for row in rows], []
        for _ in range(2):  # the first may compile kernels
            started = time.perf_counter()
            proof.score(model, calls, "sglang")
            times.append(time.perf_counter() - started)
        if min(times) > _ENOUGH_SECONDS:
            break
    return len(rows) * (length - prompt) / min(times)


def audit_rate(devices: Sequence[DeviceConfig], config: Mapping[str, Any], policy: Policy) -> float:
    """Measure one device of each kind, and add up all of them. CPU workers share their cores."""
    kinds = {
        each: torch.cuda.get_device_name(each.torch_device) if each.device != "cpu" else "cpu"
        for each in devices
    }
    counts, timed = Counter(kinds.values()), {kind: each for each, kind in kinds.items()}
    return sum(counts[kind] * scoring_rate(each, config, policy) for kind, each in timed.items())


def audit_advice(rate: float, policy: Policy, constants: Constants, miners: int) -> Advice:
    """Say whether this many tokens a second finish the policy's audit of this many miners."""
    seconds = (constants.unreadable_offset - constants.audit_offset) * constants.block_seconds
    if market := policy.market:
        budget, rollouts = market.audit_tokens, 2 * constants.audit_min * miners
    else:
        budget, rollouts = 0, max(constants.audit_budget, constants.audit_min * miners)
    longest, room = policy.sampling.max_tokens, rate * seconds
    most = max(budget, rollouts * longest)
    found = f"measured {rate:,.0f} tokens a second, so"
    if most <= room:
        return Advice(
            f"{found} an audit of {most:,} tokens takes {most / rate:,.0f} of its {seconds} s"
        )
    if budget > room:
        cause = f"the policy's {budget:,} tokens take {budget / rate:,.0f} s, of {seconds}"
    else:
        cause = (
            f"{rollouts:,} rollouts fit the audit's {seconds} s only if they average at most "
            f"{int(room / rollouts):,} tokens, and the policy allows {longest:,}"
        )
    remedy = (
        "Miners who are not reached stay undecided: for every audit to finish, give "
        f"GRAIL_VALIDATOR_DEVICES {most / room:,.1f} times this speed"
    )
    return Advice(f"{found} {cause}. {remedy}", True)


def split_advice(plan: EnginePlan, model: Footprint) -> Advice:
    """Say how busy a miner's provers will be, and propose a split in which more GPUs generate."""
    now = plan.layout
    if plan.name == "torch" or not (now and now.servers) or now.shared:
        return Advice("there are no launched servers and separate provers to balance")
    gpus = sorted({*now.generating, *now.provers})
    fewest = math.ceil(len(gpus) * _PROVING_SHARE / (1 + _PROVING_SHARE))
    ours = {"pipeline_engine_gpu": tuple(now.generating), "pipeline_proof_gpu": now.provers}
    pinned = replace(plan, config=plan.config.model_copy(update=ours))
    servers = pinned.without_proofs(model, tuple(gpus[-fewest:])).servers
    used = {gpu for server in servers for gpu in server}
    best = Layout(servers, tuple(gpu for gpu in gpus if gpu not in used))

    found, size = f"with {_describe(now)}", len(now.servers[0])
    if not (is_possible := is_divisible(model.config, size)):
        found = f"the model's attention heads cannot be split over servers of {size} GPUs"
    if not (servers and best.provers and is_divisible(model.config, len(servers[0]))):
        remedy = "" if is_possible else ": change GRAIL_PIPELINE_ENGINE_TP"
        return Advice(found + remedy, not is_possible)
    if is_possible and _busy(now) <= 1 and len(best.generating) <= len(now.generating):
        return Advice(found)
    settings = {"PROOF_GPU": best.provers, "ENGINE_TP": (len(servers[0]),)}
    if plan.config.pipeline_engine_gpu:
        settings["ENGINE_GPU"] = tuple(best.generating)
    named = " ".join(f"GRAIL_PIPELINE_{k}={','.join(map(str, v))}" for k, v in settings.items())
    return Advice(f"{found}. Set {named} for {_describe(best)}", True)


def _busy(layout: Layout) -> float:
    return _PROVING_SHARE * len(layout.generating) / len(layout.provers)


def _describe(layout: Layout) -> str:
    counts = f"{len(layout.generating)} GPUs that generate and {len(layout.provers)} that prove"
    return f"{counts}, an estimated {_busy(layout):.0%} busy"
