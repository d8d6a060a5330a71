"""A rank's part of a language model, under tensor, expert, context and pipeline parallelism.

Weights are split by the plans that `transformers` has for each family.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.nn.functional import pad
from transformers.distributed.configuration_utils import DistributedConfig
from transformers.distributed.expert_parallel import apply_expert_parallelism
from transformers.distributed.pipeline_parallel import apply_pipeline_parallelism
from transformers.distributed.tensor_parallel import apply_tensor_parallelism

from grail.model.attention import Attend, Route
from grail.model.device import DeviceConfig
from grail.model.head import logprobs_and_entropy
from grail.model.language_model import LanguageModel
from grail.model.recurrence import Mixer
from grail.model.varlen import AttentionParams
from grail.rl.distributed import World
from grail.rl.mesh import Mesh

# This style reduces a gradient after every backward pass, and so earlier micro-batches' again.
_PARTIAL_STYLE = "replicated_with_grad_allreduce"


class SplitModel(LanguageModel):
    """Takes and gives whole rows, as a whole model does, and computes only this rank's part."""

    def __init__(self, device: DeviceConfig, mesh: Mesh) -> None:
        super().__init__(device)
        self.mesh = mesh
        self.experts: list[torch.nn.Module] = []  # those that are split over `mesh.ep`
        self.partial: set[str] = set()  # whole on each tp rank, which sees only its own heads
        self.tied: str | None = None  # the embedding, if it is the head too
        self.received: Tensor | None = None  # the input of a later stage's next pass

    def split(self) -> None:
        """Reduce `module`, which has no memory yet, to this rank's stage and tensors."""
        module, mesh, shape = self.module, self.mesh, self.mesh.shape
        if is_tied := self.head is module.get_input_embeddings().weight:
            self.tied = next(name for name, each in module.named_parameters() if each is self.head)
            # transformers splits an embedding and a head one by one, and ties them afterwards.
            module.get_output_embeddings().weight = torch.nn.Parameter(
                self.head, self.head.requires_grad
            )
        if shape.pp > 1:
            apply_pipeline_parallelism(module, _mesh(mesh.pp))
        if shape.tp > 1 or shape.ep > 1:
            sizes = DistributedConfig(tp_size=shape.tp, ep_size=shape.ep, fsdp_size=shape.fsdp)
            tp_plan, ep_plan = (self._held(p) for p in module._resolve_parallel_plans(sizes)[:2])
            self.partial = {name for name, style in tp_plan.items() if style == _PARTIAL_STYLE}
            plan = {name: style for name, style in tp_plan.items() if name not in self.partial}
            apply_tensor_parallelism(module, _mesh(mesh.tp), dict(self._adapted(plan)))
            if ep_plan:
                apply_expert_parallelism(module, _mesh(mesh.ep), _mesh(mesh.tp), ep_plan)
            dispatched = (name for name, style in ep_plan.items() if style == "ep_dispatch_experts")
            self.experts = [module.get_submodule(name) for name in dispatched]
            for experts in self.experts:  # FSDP loses its hook if a view is added to in place
                experts.register_forward_hook(lambda _, __, output: output.clone())
        if is_tied and mesh.is_last_stage:
            module.get_output_embeddings().weight = module.get_input_embeddings().weight
        if not mesh.is_first_stage:
            module.base_model.register_forward_pre_hook(self._skip_embedding, with_kwargs=True)
            module.base_model.layers[0].forward = self._take_received

    def hidden_states(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attend: Attend,
        features: Tensor | None = None,
    ) -> Tensor:
        """Under context parallelism only the last stage returns all rows, and others their own."""
        cp, tokens = self.mesh.cp, len(input_ids)
        if cp.size == 1:
            return super().hidden_states(input_ids, position_ids, attend, features)
        own = (_padded(row, cp.size).chunk(cp.size)[cp.rank] for row in (input_ids, position_ids))
        route: Attend = partial(_attend_by_heads, cp, tokens, attend)
        if isinstance(attend, Route):
            route = Route(route, partial(_recur_on_all, cp, tokens, attend))
        hidden = super().hidden_states(next(own), next(own), route, features)
        return _whole_row(cp, hidden)[:tokens] if self.mesh.is_last_stage else hidden

    def logprobs_and_entropy(
        self, hidden_states: Tensor, targets: Tensor, temperatures: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A rank has the logits of its own tokens under cp, and of its own ids under tp."""
        cp, count = self.mesh.cp, len(targets)
        if cp.size == 1:
            return self._by_vocabulary(hidden_states, targets, temperatures)
        rows = torch.arange(count + -count % cp.size, device=self.device)
        own = rows.clamp_(max=count - 1).chunk(cp.size)[cp.rank]  # the last fills up
        results = self._by_vocabulary(hidden_states[own], targets[own], temperatures[own])
        # Every rank then has the whole loss, since an objective may need an episode at once.
        logprobs, entropy = _gathered(cp, torch.stack(results, dim=1)).full_tensor()[:count].T
        return logprobs.clone(), entropy.clone()  # FSDP warns of views

    def _by_vocabulary(
        self, hidden_states: Tensor, targets: Tensor, temperatures: Tensor
    ) -> tuple[Tensor, Tensor]:
        if not isinstance(head := self.head, DTensor):
            return super().logprobs_and_entropy(hidden_states, targets, temperatures)
        tp = self.mesh.tp
        shared = DTensor.from_local(hidden_states, _mesh(tp), [Replicate()])
        return logprobs_and_entropy(
            shared.to_local(grad_placements=[Partial()]),
            head.to_local(),
            targets - tp.rank * -(-len(head) // tp.size),
            temperatures,
            self.logit_transform,
            partial(_merge_distributions, tp),
        )

    def _held(self, plan: dict[str, str]) -> dict[str, str]:
        """Leave out the rules for other stages' modules, in whose place an identity stands."""
        absent = {n for n, m in self.module.named_modules() if isinstance(m, torch.nn.Identity)}
        return {name: style for name, style in plan.items() if name not in absent}

    def _adapted(self, plan: dict[str, str]) -> Iterator[tuple[str, str]]:
        """Hand a LoRA layer's rule on to its base, and to the factor on the side that is split."""
        modules = dict(self.module.named_modules())
        for name, style in plan.items():
            if not (hasattr(modules.get(name), "base_layer") and "wise" in style):
                yield name, style
                continue
            [adapter] = modules[name].active_adapters
            for part in ("base_layer", f"lora_{'B' if 'colwise' in style else 'A'}.{adapter}"):
                for parameter, _ in modules[f"{name}.{part}"].named_parameters():
                    yield f"{name}.{part}.{parameter}", style
                yield f"{name}.{part}", style

    def _skip_embedding(self, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {"input_ids": None, "inputs_embeds": self.received}

    def _take_received(self, *_: Any, **__: Any) -> Tensor | None:
        """Stand in for the first layer, since some families scale what they take for embeddings."""
        received, self.received = self.received, None
        return received


def _merge_distributions(tp: World, own: Tensor) -> Tensor:
    """Turn [logprobs, log normalizers, entropy] within this rank's ids into those within all."""
    logprobs, log_normalizers, entropy = torch.stack(tp.all_gather(own), dim=1)
    log_shares = log_normalizers.log_softmax(dim=0)
    return torch.stack(
        (
            (logprobs + log_shares).amax(dim=0),  # only the rank that has the target is above -inf
            log_normalizers.logsumexp(dim=0),
            (log_shares.exp() * (entropy - log_shares)).sum(dim=0),
        )
    )


def _attend_by_heads(
    cp: World,
    tokens: int,
    attend: Attend,
    layer: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    params: AttentionParams,
) -> Tensor:
    """Trade all heads of some tokens for some of all, and back (Ulysses, arXiv:2309.14509)."""
    copies = cp.size // math.gcd(key.shape[1], cp.size)
    key, value = (each.repeat_interleave(copies, dim=1) for each in (key, value))
    query, key, value = (
        cp.all_to_all(each.unflatten(1, (cp.size, -1)).transpose(0, 1)).flatten(0, 1)[:tokens]
        for each in (query, key, value)
    )
    if params.sinks is not None:
        params = replace(params, sinks=params.sinks.chunk(cp.size)[cp.rank])
    output = _padded(attend(layer, query, key, value, params), cp.size)
    return cp.all_to_all(output.unflatten(0, (cp.size, -1))).transpose(0, 1).flatten(1, 2)


def _recur_on_all(
    cp: World, tokens: int, route: Route, layer: int, mixer: Mixer, inputs: Tensor
) -> Tensor:
    """Run a recurrent layer over the whole row on every rank, since a state cannot be split."""
    outputs = route.recur(layer, mixer, _whole_row(cp, inputs[0])[None, :tokens])
    return _padded(outputs[0], cp.size).chunk(cp.size)[cp.rank][None]


def _whole_row(cp: World, own: Tensor) -> Tensor:
    """Each rank goes on to other results with it, so its gradients add up."""
    return _gathered(cp, own).full_tensor(grad_placements=[Partial()])


def _padded(rows: Tensor, multiple: int) -> Tensor:
    return pad(rows, (0, 0) * (rows.ndim - 1) + (0, -len(rows) % multiple))


def _gathered(world: World, rows: Tensor) -> DTensor:
    return DTensor.from_local(rows, _mesh(world), [Shard(0)])


def _mesh(world: World) -> Any:
    return world.mesh
