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

from grail.model.batch import PackedBatch
from grail.model.device import DeviceConfig
from grail.model.experts import ExpertLoad, idle_parameters
from grail.model.language_model import LanguageModel, decoder_layers, empty_module, fill_buffers
from grail.model.scoring import batch_hidden_states, score_batch
from grail.model.stored import StoredWeights, read_config
from grail.model.tower import unused_tower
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
        self.layout = StoredWeights(folder, self.module).layout() if learns else None
        self.expert_load = ExpertLoad(self.module, model.device)
        self.idle_parameters = idle_parameters(self.module)
        self.lora = LoRA(self.module, config, folder) if learns and config.lora_rank else None
        self.frozen_tower = frozenset[str]()
        if not model.images:  # weight decay would shrink it
            self.frozen_tower = unused_tower(self.module)
        elif learns and config.trainer_freeze_vision:
            self.frozen_tower = model.images.freeze()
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
        model = LanguageModel(device.unspread, may_upcast=False)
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
        model, module = SplitModel(device, mesh), empty_module(read_config(folder))
        model.module, stored = module.requires_grad_(learns), StoredWeights(folder, module)
        fill_buffers(module, model.device)
        model.open_images(folder)
        buffers = {
            name: stored.read(name).to(model.device, buffer.dtype, copy=True)
            if buffer.is_meta
            else buffer
            for name, buffer in module.named_buffers(remove_duplicate=False)
        }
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
        for name, _ in list(module.named_buffers(remove_duplicate=False)):  # emptied as well
            owner, _, own = name.rpartition(".")
            setattr(module.get_submodule(owner), own, buffers[name])

        self.masters, self.copies = self.trained_parameters(), copies_in(model)
        _read_shards(stored, self.lora.base_parameters() if self.lora else self.masters)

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


def _read_shards(stored: StoredWeights, masters: dict[str, Tensor]) -> None:
    for name, master in masters.items():
        whole = stored.read(name)
        if (own := local(master)).numel():
            own.copy_(whole[local_slices(master)])


def _layers(model: LanguageModel) -> list[Any]:
    """Return the layers that this rank holds. An identity stands for those of other stages."""
    layers = decoder_layers(model.module)
    return [layer for layer in layers if not isinstance(layer, torch.nn.Identity)]


def _tune_layers(model: LanguageModel, config: TrainConfig) -> None:
    """Apply the opt-in ways to spend less time or memory. One that cannot be had is an error."""
    if config.trainer_liger:
        _use_liger(model)
    if config.trainer_flash_attention_4:
        model.attention = _FlashAttention4(model.device, model.dtype)
    for layer in _layers(model):
        if config.trainer_compile:  # attention stays out, since its segments differ with each batch
            for name, part in layer.named_children():
                if name in ("mlp", "feed_forward") or name.endswith("norm"):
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
    is_silu = getattr(model.module.config, "hidden_act", None) == "silu"
    if not (is_silu and all(map(_is_like_llama, _layers(model)))):
        raise ConfigError(
            "GRAIL_TRAINER_LIGER needs a model with Llama's SwiGLU and norms: unset it"
        )

    def norm(part: Any, inputs: Tensor) -> Any:
        return liger.liger_rms_norm(inputs, part.weight, part.variance_epsilon)

    def mlp(part: Any, inputs: Tensor) -> Any:
        return part.down_proj(liger.liger_swiglu(part.gate_proj(inputs), part.up_proj(inputs)))

    for layer in _layers(model):
        layer.mlp.forward = partial(mlp, layer.mlp)
        for part in (layer.input_layernorm, layer.post_attention_layernorm):
            part.forward = partial(norm, part)


def _is_like_llama(layer: Any) -> bool:
    """Return whether a layer's MLP and norms have the very code that Liger's kernels replace."""
    from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

    def code(kind: Any) -> object:
        own = getattr(getattr(kind, "forward", None), "__code__", None)
        return own and (own.co_code, own.co_names)

    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), LlamaRMSNorm)
    parts = {"mlp": LlamaMLP, **norms}.items()
    return all(code(type(getattr(layer, name, None))) == code(kind) for name, kind in parts)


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
