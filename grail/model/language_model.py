"""A loaded model, which takes new weights without being rebuilt."""

import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils import logging as transformers_logging

from grail.model.attention import ATTENTION, Attend
from grail.model.device import DeviceConfig
from grail.model.files import CONFIG_FILE, read_json, require_scorable, weight_files
from grail.model.head import LogitTransform, logprobs_and_entropy
from grail.model.upcasting import needs_upcasting, upcast
from grail.model.varlen import attention_for
from grail.protocol.errors import ConfigError

_TIED_TENSORS = ("lm_head.weight", "model.embed_tokens.weight")
# While it builds a model, transformers changes torch's default dtype and turns off the tying of
# weights, for the whole process. Two builds at once would restore each other's changes for good.
BUILDING = threading.Lock()


class LanguageModel:
    """A causal language model on one device. It is empty until the first `load`.

    Without `may_upcast`, its weights are ordinary ones in the config's precision, fit to train.
    """

    def __init__(self, config: DeviceConfig, may_upcast: bool = True) -> None:
        self.device_config = config
        self.device, self.dtype = config.torch_device, config.torch_dtype
        self._may_upcast = may_upcast and needs_upcasting(torch.bfloat16, self.dtype, self.device)
        self.attention = attention_for(self.device, self.dtype)
        self.module: Any = None
        self._folder: Path | None = None
        self._config: dict[str, Any] | None = None

    def load(self, folder: Path) -> None:
        """Make this the model in `folder`, whose content must never change."""
        if folder == self._folder:
            return
        config = read_json(folder / CONFIG_FILE)
        require_scorable(config)
        held = self._config
        self._folder = self._config = None  # if this load fails, the next one starts afresh
        try:
            dtypes = {
                name: file.get_slice(name).get_dtype() for name, file in stored_tensors(folder)
            }
            upcasts = self._may_upcast and set(dtypes.values()) == {"BF16"}
            dtype = torch.bfloat16 if upcasts else self.dtype
            # An equal config is not enough: a head in the file unties a tied model.
            if (
                config == held
                and dtype == self.head.dtype
                and dtypes.keys() == dict(self.module.named_parameters()).keys()
            ):
                self._swap_weights(folder)
            else:
                self._build(folder, dtype)
        except ConfigError:
            raise
        except Exception as error:  # a bad config or a full device raises anything at all
            raise ConfigError(f"cannot load the model in {folder}: {error!r:.300}") from error
        self._folder, self._config = folder, config

    def unload(self) -> None:
        """Forget the model, so that the next `load` reads all of it again."""
        self.module = self._folder = self._config = None

    def holds(self, folder: Path) -> bool:
        """Return whether the config and the weights in memory are, bit for bit, the folder's."""
        if self._config != read_json(folder / CONFIG_FILE):
            return False
        held: dict[str, Tensor] = self.module.state_dict()
        return all(
            torch.equal(_bits(held[name]), _bits(file.get_tensor(name).to(held[name])))
            for name, file in stored_tensors(folder)
            if name in held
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
        return int(self.module.config.max_position_embeddings)

    def hidden_states(self, input_ids: Tensor, position_ids: Tensor, attend: Attend) -> Tensor:
        """Compute the head's inputs: [tokens] twice -> [tokens, hidden]."""
        output = self.module.base_model(
            input_ids=input_ids[None],
            position_ids=position_ids[None],
            use_cache=False,
            attend=attend,
        )
        hidden_states: Tensor = output.last_hidden_state.squeeze(0)
        return hidden_states

    def logprobs_and_entropy(
        self, hidden_states: Tensor, targets: Tensor, temperatures: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Apply the head, with gradients: [tokens, hidden], [tokens] twice -> [tokens] twice."""
        head, transform = self.head, self.logit_transform
        return logprobs_and_entropy(hidden_states, head, targets, temperatures, transform)

    def _build(self, folder: Path, dtype: torch.dtype) -> None:
        self.module = None  # a device may not have room for two
        transformers_logging.disable_progress_bar()
        with BUILDING:
            loaded: Any = AutoModelForCausalLM.from_pretrained(
                folder,
                dtype=dtype,
                attn_implementation=ATTENTION,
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
        self.module = module.to(self.device).eval().requires_grad_(False)
        if self._may_upcast and dtype == torch.bfloat16:
            upcast(self.module, self.dtype)

    def _swap_weights(self, folder: Path) -> None:
        parameters: dict[str, torch.nn.Parameter] = dict(self.module.named_parameters())
        for name, file in stored_tensors(folder):
            parameter, tensor = parameters[name], file.get_tensor(name)
            if tensor.shape != parameter.shape:
                raise does_not_fit(folder, name)
            # On a CPU this maps the file, so all processes share one copy in memory.
            parameter.data = tensor.to(parameter.device, parameter.dtype)


def _bits(tensor: Tensor) -> Tensor:
    """View a tensor as integers, since a NaN does not equal itself."""
    return tensor.flatten().view(torch.int16 if tensor.element_size() > 1 else torch.int8)


def stored_tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    """Yield the name of each tensor in a model's folder, with its open safetensors file."""
    for path in weight_files(folder):
        with safe_open(path, framework="pt") as file:
            yield from ((name, file) for name in file.keys())  # noqa: SIM118


def read_config(folder: Path) -> dict[str, Any]:
    """Read `config.json`, corrected to untied if the weights have a head of their own.

    `transformers` loads such a head whatever the config says, and inference servers do not.
    """
    config = read_json(folder / CONFIG_FILE)
    if config.get("tie_word_embeddings"):
        pair = [file.get_tensor(n) for n, file in stored_tensors(folder) if n in _TIED_TENSORS]
        if len(pair) == 2 and not torch.equal(*pair):
            config["tie_word_embeddings"] = False
    return config


def does_not_fit(folder: Path, name: str) -> ConfigError:
    """Return the error for a tensor that the config needs, and the folder lacks."""
    return ConfigError(
        f"the weights in {folder} do not fit its config: {name} is absent or misshapen"
    )
