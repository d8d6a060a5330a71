"""A model's tensors as its files have them, which may be under other names and in other shapes.

A mixture's experts are stored one by one and fused in memory. `transformers` has the rules, and
applies them only to a whole model. Here they serve one tensor at a time.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from grail.model.files import CONFIG_FILE, read_json, weight_files
from grail.protocol.errors import ConfigError

_TIED_TENSORS = ("lm_head.weight", "model.embed_tokens.weight")


class StoredWeights:
    """The weights in a folder, by the names that a module has for them. The files stay mapped."""

    def __init__(self, folder: Path, module: Any, held: Mapping[str, Tensor] | None = None) -> None:
        """`held` are tensors to use in place of the files', under the names that files have."""
        self._folder, self._module, self._held = folder, module, held
        self._files: dict[str, Any] = dict(held or stored_tensors(folder))
        self._shapes = {name: t.shape for name, t in module.state_dict().items()}
        rules = get_model_conversion_mapping(module)
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        self._converters = {pattern: c for c in converters for pattern in c.source_patterns}
        # By the name in memory: each stored name, with the pattern of its converter if it has one.
        self._sources: dict[str, list[tuple[str, str | None]]] = defaultdict(list)
        self._first: dict[str, str] = {}  # a converter's results are listed under its first
        self._unused: list[str] = []  # stored tensors that the module has no place for
        for stored in sorted(self._files, key=dot_natural_key):
            name, pattern = rename_source_key(
                stored, renamings, converters, module.base_model_prefix, self._shapes
            )
            if name not in self._shapes and stored in self._shapes:
                name, pattern = stored, None
            if name not in self._shapes:
                self._unused.append(stored)
                continue
            self._sources[name].append((stored, pattern))
            self._first[name] = name
            targets = self._converters[pattern].target_patterns if pattern else []
            self._first |= {name.replace(targets[0], other): name for other in targets[1:]}
        self._is_part = read_json(folder / CONFIG_FILE)["model_type"] != module.config.model_type
        self._rules = [rule for rule in rules if rule.was_used()]

    @property
    def names(self) -> set[str]:
        """The module's tensors that the folder has."""
        return set(self._first)

    def stored_name(self, name: str) -> str | None:
        """Return the name in the files of one of the module's tensors, unless it is converted."""
        stored, pattern = self._sources.get(name, [(None, None)])[0]
        return None if pattern else stored

    def read(self, name: str) -> Tensor:
        """Return one of the module's tensors. Unless it is converted, it is a view of its file."""
        if name not in self._first:
            raise does_not_fit(self._folder, name)
        sources = self._sources[first := self._first[name]]
        if (pattern := sources[0][1]) is None:
            tensor: Tensor = self._stored(sources[0][0])
        else:
            converter: Any = deepcopy(self._converters[pattern])
            for stored, own in sources:
                converter.add_tensor(first, stored, str(own), self._stored(stored))
            try:
                found = converter.convert(first, model=self._module, config=self._module.config)
            except (RuntimeError, ValueError) as error:  # such as an expert that lacks a part
                raise does_not_fit(self._folder, name) from error
            tensor = found[name][0] if isinstance(found[name], list) else found[name]
        if tensor.shape != self._shapes[name]:
            raise does_not_fit(self._folder, name)
        return tensor

    def layout(self) -> "Layout":
        """Return the way to write new parameters as this folder has them. It holds no file open."""
        buffers = self.names.intersection(name for name, _ in self._module.named_buffers())
        others = self._unused if self._is_part else ()
        self._module._weight_conversions = self._rules  # where transformers looks for them
        return Layout(
            self._module,
            {name: self.read(name).clone() for name in buffers},
            {name: self._stored(name).clone() for name in others},
        )

    def _stored(self, name: str) -> Tensor:
        tensor: Tensor = self._held[name] if self._held else self._files[name].get_tensor(name)
        return tensor


@dataclass(frozen=True, eq=False)
class Layout:
    """How a model's files hold its parameters, and what else they hold, which is not trained."""

    module: Any
    buffers: dict[str, Tensor]  # such as a router's bias, by their names in memory
    other_parts: dict[str, Tensor]  # of a model whose text part alone is loaded, as stored

    def stored(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the tensors of a file, given the parameters by their names in memory."""
        tensors = revert_weight_conversion(self.module, self.buffers | dict(parameters))
        return {name: tensor.contiguous() for name, tensor in (self.other_parts | tensors).items()}


def stored_tensors(folder: Path) -> Iterator[tuple[str, Any]]:
    """Yield the name of each tensor in a model's folder, with its open safetensors file."""
    for path in weight_files(folder):
        file = safe_open(path, framework="pt")
        yield from ((name, file) for name in file.keys())  # noqa: SIM118


def read_config(folder: Path) -> dict[str, Any]:
    """Read `config.json`, corrected to untied if the weights have a head of their own.

    `transformers` loads such a head whatever the config says, and inference servers do not.
    """
    config = read_json(folder / CONFIG_FILE)
    if config.get("tie_word_embeddings"):
        pair = [file.get_tensor(n) for n, file in stored_tensors(folder) if n in _TIED_TENSORS]
        if len(pair) == 2 and not pair[0].equal(pair[1]):
            config["tie_word_embeddings"] = False
    return config


def does_not_fit(folder: Path, name: str) -> ConfigError:
    """Return the error for a tensor that the config needs, and the folder lacks."""
    return ConfigError(
        f"the weights in {folder} do not fit its config: {name} is absent or misshapen"
    )
