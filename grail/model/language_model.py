"""A loaded model, which takes new weights without being rebuilt."""

import os
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.utils import logging as transformers_logging

from grail.model.attention import ATTENTION, Attend, route_recurrent_layers
from grail.model.canary import Canary
from grail.model.device import DeviceConfig
from grail.model.files import (
    CONFIG_FILE,
    LONGEST_CONTEXT,
    parse_config,
    read_json,
    require_scorable,
)
from grail.model.head import LogitTransform, logprobs_and_entropy
from grail.model.spread import spread
from grail.model.stored import StoredWeights, does_not_fit, read_config, stored_tensors
from grail.model.tower import ImageEncoder, embedded
from grail.model.upcasting import can_upcast, needs_upcasting, upcast
from grail.model.varlen import attention_for
from grail.model.vision import Vision, no_images, takes_images
from grail.protocol.episode import Picture
from grail.protocol.errors import ConfigError, OutageError

os.environ["USE_HUB_KERNELS"] = "NO"  # or transformers would download code, and run it
# While it builds a model, transformers changes torch's default dtype and turns off the tying of
# weights, for the whole process. Two builds at once would restore each other's changes for good.
BUILDING = threading.Lock()


class LanguageModel:
    """A causal language model on one device or several. It is empty until the first `load`.

    Without `may_upcast`, its weights are ordinary ones in the config's precision, fit to train.
    """

    def __init__(self, config: DeviceConfig, may_upcast: bool = True) -> None:
        self.device_config = config
        self.device, self.dtype = config.torch_device, config.torch_dtype
        self._may_upcast = may_upcast and needs_upcasting(torch.bfloat16, self.dtype, self.device)
        self.attention = attention_for(self.device, self.dtype)
        self.module: Any = None
        self.images: ImageEncoder | None = None  # if it takes any
        self._folder: Path | None = None
        self._config: dict[str, Any] | None = None

    def load(self, folder: Path) -> None:
        """Make this the model in `folder`, whose content must never change.

        Raises `OutageError` if the folder has a trainer's logprobs, and ours are others.
        """
        if folder == self._folder:
            return
        config = read_json(folder / CONFIG_FILE)
        require_scorable(config)
        held = self._config
        self._folder = self._config = None  # if this load fails, the next one starts afresh
        try:
            dtypes = {file.get_slice(name).get_dtype() for name, file in stored_tensors(folder)}
            upcasts = self._may_upcast and dtypes == {"BF16"}
            upcasts = upcasts and can_upcast(
                self.module if config == held else empty_module(config)
            )
            dtype = torch.bfloat16 if upcasts else self.dtype
            if not (config == held and dtype == self.head.dtype and self._swap_weights(folder)):
                self._build(folder, dtype, upcasts)
            self.open_images(folder)
            if canary := Canary.read(folder):
                canary.require(self)
        except (ConfigError, OutageError):
            raise
        except Exception as error:  # a bad config or a full device raises anything at all
            raise ConfigError(f"cannot load the model in {folder}: {error!r:.300}") from error
        self._folder, self._config = folder, config

    def load_tensors(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        """Make this the model in `folder`, but with these tensors in place of its files'."""
        if self._config != read_json(folder / CONFIG_FILE):
            self.load(folder)
        self._folder = None
        if not self._swap_weights(folder, tensors):
            raise ConfigError(f"the weights that were handed over do not fit the model in {folder}")
        self.open_images(folder)

    def unload(self) -> None:
        """Forget the model, so that the next `load` reads all of it again."""
        self.module = self.images = self._folder = self._config = None

    def holds(self, folder: Path) -> bool:
        """Return whether the config and the weights in memory are, bit for bit, the folder's."""
        if self._config != read_json(folder / CONFIG_FILE):
            return False
        held: dict[str, Tensor] = self.module.state_dict()
        stored = StoredWeights(folder, self.module)
        return all(
            torch.equal(_bits(held[name]), _bits(stored.read(name).to(held[name])))
            for name in stored.names
        )

    @property
    def head(self) -> Tensor:
        """[vocabulary, hidden]. The vocabulary may be padded beyond the tokenizer's."""
        weight: Tensor = self.module.get_output_embeddings().weight
        return weight

    @property
    def logit_transform(self) -> LogitTransform:
        """The scale and the cap that turn the head's products into logits."""
        return LogitTransform.of(self.module.config.get_text_config())

    @property
    def context_length(self) -> int:
        config = self.module.config.get_text_config()
        return int(getattr(config, "max_position_embeddings", None) or LONGEST_CONTEXT)

    def open_images(self, folder: Path) -> None:
        """Take images as the folder's processor says. Features of earlier weights are forgotten."""
        vision = Vision.read(folder)
        self.images = ImageEncoder(self.module, vision) if vision else None

    def image_features(self, pictures: Sequence[Picture]) -> Tensor | None:
        """Encode a batch's pictures, for `hidden_states`."""
        if pictures and not self.images:
            raise no_images()
        return self.images.features(pictures) if self.images else None

    def hidden_states(
        self,
        input_ids: Tensor,
        position_ids: Tensor,
        attend: Attend,
        features: Tensor | None = None,
    ) -> Tensor:
        """Compute the head's inputs: [tokens] twice -> [tokens, hidden].

        The id -1 - n stands for the nth of the images' `features`.
        """
        inputs = {"input_ids": input_ids[None]}
        if features is not None:
            inputs = {"inputs_embeds": embedded(self.module, input_ids, features)[None]}
        output = self.module.base_model(
            **inputs,
            position_ids=position_ids[None],
            use_cache=False,
            attend=attend,
        )
        hidden_states: Tensor = output.last_hidden_state.squeeze(0)
        return hidden_states.to(self.dtype)  # Mamba-2 leaves it to its head to round them

    def logprobs_and_entropy(
        self, hidden_states: Tensor, targets: Tensor, temperatures: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Apply the head, with gradients: [tokens, hidden], [tokens] twice -> [tokens] twice."""
        head, transform = self.head, self.logit_transform
        return logprobs_and_entropy(hidden_states, head, targets, temperatures, transform)

    def _build(self, folder: Path, dtype: torch.dtype, upcasts: bool) -> None:
        self.module = self.images = None  # a device may not have room for two
        kind, attention = _kind_of(read_json(folder / CONFIG_FILE), ATTENTION)
        transformers_logging.disable_progress_bar()
        with BUILDING:
            loaded: Any = kind.from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation=attention,
                experts_implementation=None,  # not one that the config names
                use_kernels=False,
                use_safetensors=True,
                local_files_only=True,
                trust_remote_code=False,
                ignore_mismatched_sizes=True,  # to name them below
                output_loading_info=True,
            )
        module, report = loaded
        # transformers fills such tensors with random numbers, different on every node.
        if bad := [*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])]:
            raise does_not_fit(folder, min(bad))
        spread(module, decoder_layers(module), [*map(torch.device, self.device_config.spread)])
        self.module = module.eval().requires_grad_(False)
        route_recurrent_layers(self.module)
        if upcasts:
            upcast(self.module, self.dtype)

    def _swap_weights(self, folder: Path, tensors: Mapping[str, Tensor] | None = None) -> bool:
        """Take a folder's weights in place of ours. Returns False if it has other tensors."""
        stored, held = StoredWeights(folder, self.module, tensors), stored_state(self.module)
        if stored.names != held.keys():  # such as a head, which unties a tied model
            return False
        for name, tensor in held.items():
            # On a CPU this maps the file, so all processes share one copy in memory.
            tensor.data = stored.read(name).to(tensor.device, tensor.dtype)
        return True


class StreamedModel(LanguageModel):
    """A model that computes in fp32 on the CPU, and reads each layer for each pass.

    It needs the memory of one layer and the embeddings, however large the model is.
    """

    def __init__(self) -> None:
        super().__init__(DeviceConfig(device="cpu", dtype="float32"))

    def load(self, folder: Path, changes: Mapping[str, Any] | None = None, **options: Any) -> None:
        """Open a folder, with `changes` to its config. `options` go to `empty_module`."""
        self.module = empty_module(read_config(folder) | dict(changes or {}), **options)
        fill_buffers(self.module, self.device)
        self.open_images(folder)
        stored, outside = StoredWeights(folder, self.module), stored_state(self.module)

        def read(tensors: Mapping[str, Tensor], *_: Any) -> None:
            for name, tensor in tensors.items():
                replace_values(tensor, stored.read(name).to(tensor.dtype))

        def forget(tensors: Mapping[str, Tensor], *_: Any) -> None:
            for tensor in tensors.values():  # a fused tensor is split by the shapes of its parts
                tensor.data = tensor.new_empty(()).expand(tensor.shape)

        for layer in decoder_layers(self.module):
            ids = {id(tensor) for tensor in layer.state_dict(keep_vars=True).values()}
            own = {name: outside.pop(name) for name, t in list(outside.items()) if id(t) in ids}
            layer.register_forward_pre_hook(partial(read, own))
            layer.register_forward_hook(partial(forget, own))
        read(outside)


def empty_module(
    config: Mapping[str, Any],
    dtype: torch.dtype = torch.float32,
    attention: str = ATTENTION,
    experts: str | None = None,
) -> Any:
    """Build the model that a `config.json` describes on the meta device, which takes no memory."""
    require_scorable(config)
    kind, attentions = _kind_of(config, attention)
    with BUILDING, torch.device("meta"):
        module: Any = kind.from_config(
            parse_config(config),
            dtype=dtype,
            attn_implementation=attentions,
            experts_implementation=experts,
            trust_remote_code=False,
        )
    if attention == ATTENTION:
        route_recurrent_layers(module)
    return module.eval().requires_grad_(False)


def fill_buffers(module: Any, device: torch.device) -> None:
    """Compute an empty module's buffers that are in no file, such as RoPE's frequencies."""
    stored = module.state_dict()
    for name, buffer in list(module.named_buffers()):
        if name not in stored:
            replace_values(buffer, torch.empty_like(buffer, device=device))
    module.initialize_weights()


def decoder_layers(module: Any) -> list[Any]:
    """Return the layers of a model's text part, in order."""
    count = module.config.get_text_config().num_hidden_layers
    lists = (p for p in module.get_decoder().modules() if isinstance(p, torch.nn.ModuleList))
    return list(next((part for part in lists if len(part) == count), ()))


def stored_state(module: Any) -> dict[str, Tensor]:
    """Return the parameters and buffers that a model's files hold. Tied ones are listed once."""
    names = module.state_dict().keys()
    return {n: t for n, t in (*module.named_parameters(), *module.named_buffers()) if n in names}


def replace_values(tensor: Tensor, values: Tensor) -> None:
    """Give a tensor new values, even if it is on the meta device. Its holders keep it."""
    if not tensor.is_meta:
        tensor.data = values
    elif isinstance(tensor, torch.nn.Parameter):
        torch.utils.swap_tensors(tensor, torch.nn.Parameter(values, requires_grad=False))
    else:
        torch.utils.swap_tensors(tensor, values.detach())


def _kind_of(config: Mapping[str, Any], attention: str) -> tuple[Any, str | dict[str, str]]:
    """Return the class that builds a model, and its attention. A vision tower keeps its own."""
    if takes_images(config):
        # Without "", the outer model would keep what its config names, such as a hub's kernel.
        parts = {"": "eager", "text_config": attention, "vision_config": "sdpa"}
        return AutoModelForImageTextToText, parts
    return AutoModelForCausalLM, attention


def _bits(tensor: Tensor) -> Tensor:
    """View a tensor as integers, since a NaN does not equal itself."""
    return tensor.flatten().view(torch.int16 if tensor.element_size() > 1 else torch.int8)
