"""The model in training: whole on each rank, or sharded over them.

Both compute in the device's precision, as samplers do. Both keep fp32 master weights, since a
step is smaller than bf16 can show.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from grail.model.attention import ATTENTION
from grail.model.batch import PackedBatch
from grail.model.device import DeviceConfig
from grail.model.language_model import (
    BUILDING,
    LanguageModel,
    does_not_fit,
    read_config,
    stored_tensors,
)
from grail.model.scoring import batch_hidden_states, score_batch
from grail.model.varlen import FlashAttention, Spans
from grail.protocol.errors import ConfigError
from grail.rl.config import TrainConfig
from grail.rl.distributed import local
from grail.rl.lora import LoRA
from grail.rl.mesh import Mesh
from grail.rl.packing import MicroBatch
from grail.rl.pipeline import run_pipeline
from grail.rl.shards import copies_in, finish_gradients, local_slices
from grail.rl.split_model import SplitModel

# (a micro-batch's number, its logprobs, its entropy) -> its loss
Consumer = Callable[[int, Tensor, Tensor], Tensor]


class ParallelModel(torch.nn.Module):
    """A language model with its master weights, on which a backward pass leaves the gradient."""

    masters: dict[str, Tensor]  # tied weights are listed once
    copies: frozenset[str] = frozenset()  # those that another rank of the replica counts

    def __init__(
        self, model: LanguageModel, config: TrainConfig, folder: Path, learns: bool
    ) -> None:
        super().__init__()
        self.language_model, self.module = model, model.module
        self.lora = LoRA(self.module, config, folder) if learns and config.lora_rank else None
        _tune_layers(model, config)

    def forward(
        self, batch: PackedBatch, temperatures: list[float]
    ) -> tuple[Tensor, Tensor | None]:
        """Return each sampled token's logprob and entropy.

        FSDP gathers the head only inside this call, and hooks the backward pass onto the tensors
        that it finds in the result. So those are returned bare.
        """
        scores = score_batch(self.language_model, batch, temperatures)
        return scores.logprobs, scores.entropy

    def trained_parameters(self) -> dict[str, Tensor]:
        """Return the parameters that get masters, if the model learns."""
        named = self.module.named_parameters()
        return {name: weight for name, weight in named if weight.requires_grad or not self.lora}

    def passes(self, run: Sequence[MicroBatch], then: Consumer) -> None:
        """Pass each micro-batch forward, and unless gradients are off, its loss backward.

        In a pipeline, `then` is called only on the last stage.
        """
        for number, each in enumerate(run):
            loss = then(number, *self(each.batch, each.temperatures))
            if torch.is_grad_enabled():
                loss.backward()

    def frozen(self, run: Sequence[MicroBatch]) -> list[Tensor]:
        """Return logprobs without a gradient, and with any adapter off. Earlier stages get none."""
        found = []

        def keep(_: int, logprobs: Tensor, __: Tensor) -> Tensor:
            found.append(logprobs)
            return logprobs.new_zeros(())

        with torch.no_grad(), self.lora.disabled() if self.lora else nullcontext():
            self.passes(run, keep)
        return found

    def finish_gradients(self) -> None:
        """After a step's last pass, leave the replica's gradient on each of its ranks' masters."""

    def refresh(self) -> None:
        """Take up changed masters. FSDP needs nothing, since it casts them anew for each pass."""


class DDPModel(ParallelModel):
    """A whole model on each rank, which adds up its gradients in fp32."""

    def __init__(
        self, folder: Path, device: DeviceConfig, config: TrainConfig, learns: bool
    ) -> None:
        model = LanguageModel(device, may_upcast=False)
        model.load(folder)
        super().__init__(model, config, folder, learns)
        home = torch.device("cpu") if config.trainer_cpu_offload else model.device
        self.masters = {}
        for name, weight in self.trained_parameters().items() if learns else ():
            master = self.masters[name] = weight.detach().to(home, torch.float32, copy=True)
            master.grad = torch.zeros_like(master)
            is_alike = (weight.dtype, weight.device) == (master.dtype, master.device)
            weight.data = master if is_alike else weight.data.clone()  # not a view of its file
            weight.requires_grad_(True)
            weight.register_post_accumulate_grad_hook(partial(_move_gradient, master.grad))

    def refresh(self) -> None:
        for name, master in self.masters.items():
            self.module.get_parameter(name).data.copy_(master)


class FSDPModel(ParallelModel):
    """A rank's part of a model, under FSDP2. It is built without memory, and reads only that."""

    language_model: SplitModel

    def __init__(
        self, folder: Path, device: DeviceConfig, config: TrainConfig, learns: bool, mesh: Mesh
    ) -> None:
        model, shape = SplitModel(device, mesh), AutoConfig.from_pretrained(folder)
        if read_config(folder).get("tie_word_embeddings") is False:
            shape.tie_word_embeddings = False
        with BUILDING, torch.device("meta"):
            module: Any = AutoModelForCausalLM.from_config(
                shape, dtype=torch.float32, attn_implementation=ATTENTION
            )
        model.module = module.eval().requires_grad_(learns)
        super().__init__(model, config, folder, learns)
        for weight in self.lora.base_parameters().values() if self.lora else ():
            weight.data = weight.data.to(model.dtype)  # it needs no master
        model.split()

        # Inputs have the right precision, and casting would walk through the whole batch.
        options: dict[str, Any] = {
            "mp_policy": MixedPrecisionPolicy(model.dtype, torch.float32, cast_forward_inputs=False)
        }
        if config.trainer_cpu_offload:
            options["offload_policy"] = CPUOffloadPolicy(pin_memory=model.device.type == "cuda")
        for experts in model.experts:
            fully_shard(experts, mesh=mesh.expert_fsdp.mesh, **options)
        for layer in _layers(model):
            fully_shard(layer, mesh=mesh.fsdp.mesh, **options)
        fully_shard(self, mesh=mesh.fsdp.mesh, reshard_after_forward=not learns, **options)
        self.to_empty(device="cpu" if config.trainer_cpu_offload else model.device)
        # Its frequencies are computed, and not in any file.
        module.base_model.rotary_emb = type(module.base_model.rotary_emb)(shape).to(model.device)

        self.masters, self.copies = self.trained_parameters(), copies_in(model)
        _read_shards(folder, self.lora.base_parameters() if self.lora else self.masters)

    def forward(
        self, batch: PackedBatch, temperatures: list[float], received: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """A pipeline's stage takes the one before's hidden states. All but the last give theirs."""
        model = self.language_model
        model.received = received
        if model.mesh.is_last_stage:
            return super().forward(batch, temperatures)
        return batch_hidden_states(model, batch).clone(), None  # FSDP warns of views

    def passes(self, run: Sequence[MicroBatch], then: Consumer) -> None:
        model = self.language_model
        if model.mesh.pp.size == 1:
            super().passes(run, then)
            return

        def one_pass(number: int, received: Tensor | None) -> Tensor:
            results = self(run[number].batch, run[number].temperatures, received)
            output: Tensor = then(number, *results) if model.mesh.is_last_stage else results[0]
            return output

        rows = [-(-len(each.batch) // model.mesh.cp.size) for each in run]
        row = torch.empty(self.module.config.hidden_size, dtype=model.dtype, device=model.device)
        run_pipeline(model.mesh.pp, one_pass, rows, row)

    def finish_gradients(self) -> None:
        finish_gradients(self.language_model, self.masters)


def _move_gradient(total: Tensor, weight: Tensor) -> None:
    if weight.grad is not None:
        total.add_(weight.grad.to(total.device))
        weight.grad = None


def _read_shards(folder: Path, masters: dict[str, Tensor]) -> None:
    waiting = dict(masters)
    for name, file in stored_tensors(folder):
        if (master := waiting.pop(name, None)) is not None:
            stored = file.get_slice(name)
            if list(master.shape) != stored.get_shape():
                raise does_not_fit(folder, name)
            if (own := local(master)).numel():
                own.copy_(stored[local_slices(master)])
    if waiting:
        raise does_not_fit(folder, min(waiting))


def _layers(model: LanguageModel) -> list[Any]:
    """Return the layers that this rank holds. An identity stands for those of other stages."""
    layers = model.module.base_model.layers
    return [layer for layer in layers if not isinstance(layer, torch.nn.Identity)]


def _tune_layers(model: LanguageModel, config: TrainConfig) -> None:
    """Apply the opt-in ways to spend less time or memory. One that cannot be had is an error."""
    if config.trainer_liger:
        _use_liger(model)
    if config.trainer_flash_attention_4:
        model.attention = _FlashAttention4(model.device, model.dtype)
    for layer in _layers(model):
        if config.trainer_compile:  # attention stays out, since its segments differ with each batch
            for part in (layer.mlp, layer.input_layernorm, layer.post_attention_layernorm):
                part.compile(dynamic=False)
        if config.recomputes(model.device.type):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _use_liger(model: LanguageModel) -> None:
    """Give this model's norms and MLPs Liger's kernels.

    Liger's own patching changes the family's classes, and so every later model of the process.
    """
    liger = _gpu_package(
        "liger_kernel.transformers.functional", "GRAIL_TRAINER_LIGER", model.device
    )
    if model.module.config.hidden_act != "silu":
        raise ConfigError("GRAIL_TRAINER_LIGER needs a model with SwiGLU: unset it")

    def norm(part: Any, inputs: Tensor) -> Any:
        return liger.liger_rms_norm(inputs, part.weight, part.variance_epsilon)

    def mlp(part: Any, inputs: Tensor) -> Any:
        return part.down_proj(liger.liger_swiglu(part.gate_proj(inputs), part.up_proj(inputs)))

    for layer in _layers(model):
        layer.mlp.forward = partial(mlp, layer.mlp)
        for part in (layer.input_layernorm, layer.post_attention_layernorm):
            part.forward = partial(norm, part)


class _FlashAttention4(FlashAttention):
    """The causal kernel of `flash-attn-4`."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self._cute = _gpu_package("flash_attn.cute", "GRAIL_TRAINER_FLASH_ATTENTION_4", device, 9)

    def causal(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, scale: float
    ) -> Tensor:
        names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
        offsets = dict(zip(names, spans.offsets, strict=True))
        result = self._cute.flash_attn_varlen_func(
            query, key, value, **offsets, softmax_scale=scale, causal=True
        )
        output: Tensor = result[0] if isinstance(result, tuple) else result
        return output


def _gpu_package(name: str, setting: str, device: torch.device, capability: int = 8) -> Any:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (capability, 0):
        raise ConfigError(f"{setting} needs a GPU of compute capability {capability}.0: unset it")
    try:
        return import_module(name)
    except ImportError as error:
        raise ConfigError(f"{setting} needs {name} ({error}): install it, or unset that") from None
