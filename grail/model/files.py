"""A model as a Hugging Face folder: which files count, where to get one, and what we can score."""

import json
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from grail.model.hub import open_repository, unknown_repository
from grail.protocol.errors import ConfigError
from grail.runtime.files import expand_home

CONFIG_FILE = "config.json"
ADAPTER_CONFIG_FILE = "adapter_config.json"
CANARY_FILE = "logprobs.json"
WEIGHTS_FILE = "model.safetensors"
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
)
IMAGE_PROCESSOR_FILE = "preprocessor_config.json"
PROCESSOR_FILE = "processor_config.json"
PROCESSOR_TEMPLATE_FILE = "chat_template.json"
IMAGE_FAMILIES = ("idefics3", "llava", "smolvlm")  # whose images we score
LONGEST_CONTEXT = 2**20  # of a model that states none

_USUAL_NAMES = (
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "max_position_embeddings",
)
_INDEX_FILE = "model.safetensors.index.json"
_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_DATA = re.compile(r"data-([0-9a-f]{64}\.jsonl|[a-z][a-z0-9_]{0,63}\.resting)")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)

log = logging.getLogger(__name__)


def is_model_file(name: str) -> bool:
    """Return whether a checkpoint may hold a file of this name: never code or a pickle."""
    is_named = name in (CONFIG_FILE, CANARY_FILE, _INDEX_FILE, *TOKENIZER_FILES)
    is_named |= name in (IMAGE_PROCESSOR_FILE, PROCESSOR_FILE, PROCESSOR_TEMPLATE_FILE)
    return is_named or bool(_SHARD.fullmatch(name) or _DATA.fullmatch(name))


def is_data_file(name: str) -> bool:
    """Return whether a checkpoint's file is no part of the model: training rows, or the canary."""
    return name.startswith("data-") or name == CANARY_FILE


def data_file(digest: str) -> str:
    """Return the name of an environment's training rows in a checkpoint."""
    return f"data-{digest}.jsonl"


def resting_file(key: str) -> str:
    """Return the name of the file that says which rows of a mix's entry rest."""
    return f"data-{key}.resting"


def weight_files(folder: Path) -> list[Path]:
    """Return a model's safetensors files, in order."""
    return sorted(path for path in folder.iterdir() if _SHARD.fullmatch(path.name))


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that must hold a JSON object."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return content


def resolve_model(name: str, needs_tokenizer: bool = True) -> Path:
    """Return the folder of a model that the operator named, downloading it if it is on the hub."""
    folder = expand_home(name)
    needed = [CONFIG_FILE, WEIGHTS_FILE, *(["tokenizer.json"] if needs_tokenizer else [])]
    if not folder.is_dir():
        if not _HUB_NAME.fullmatch(name):
            raise unknown_repository("model", name)
        folder = _download(name, needed)
    if (folder / ADAPTER_CONFIG_FILE).exists() and not (folder / CONFIG_FILE).exists():
        raise ConfigError(
            f"{name!r} is an adapter, which only train and sft take: name a merged model"
        )
    _require_files(name, needed, (path.name for path in folder.iterdir()))
    require_scorable(read_json(folder / CONFIG_FILE))
    return folder


def named_config(name: str) -> dict[str, Any]:
    """Return the `config.json` of a model that the operator named, without fetching its weights."""
    if expand_home(name).is_dir() or not _HUB_NAME.fullmatch(name):
        return read_json(resolve_model(name) / CONFIG_FILE)
    from huggingface_hub import constants, try_to_load_from_cache

    model, _, pinned = name.partition("@")
    if isinstance(held := try_to_load_from_cache(model, CONFIG_FILE, revision=pinned or None), str):
        return read_json(Path(held))
    if constants.HF_HUB_OFFLINE:
        raise _not_cached(name)
    with open_repository("model", model, pinned or None, shown_as=name) as repository:
        _require_files(name, [CONFIG_FILE], repository.sizes)
        return read_json(repository.fetch(CONFIG_FILE, pinned or None))


def require_scorable(config: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if a config alone rules a model out. Admission decides on the others."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    family, text = config.get("model_type"), config.get("text_config") or config
    is_known = family in (*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *IMAGE_FAMILIES)
    if not is_known and "vision_config" in config:
        problem = (
            f"its architecture, {family!r:.60}, is a vision model whose tiles, positions or "
            f"attention we do not implement. Use one of {', '.join(IMAGE_FAMILIES)}"
        )
    elif not is_known:
        problem = (
            f"its architecture, {family!r:.60}, is no causal language model of the installed "
            "transformers, and a model's own code is never run. Use another, or upgrade"
        )
    elif rope_type := _batch_dependent_rope(text):
        problem = f"its {rope_type} RoPE makes a token's score depend on the batch. Use another"
    elif config.get("quantization_config"):
        problem = "it is quantised. Use a copy in bf16"
    else:
        return
    raise ConfigError(f"grail cannot score this model: {problem}")


def _batch_dependent_rope(config: Any) -> str | None:
    """Look through a config's RoPE, which may be given for each kind of layer."""
    if not isinstance(config, Mapping):
        return None
    if (kind := config.get("rope_type", config.get("type"))) in ("dynamic", "longrope"):
        return str(kind)
    return next(filter(None, map(_batch_dependent_rope, config.values())), None)


def parse_config(config: Mapping[str, Any]) -> Any:
    """Return the `transformers` config that a `config.json` holds."""
    from transformers import AutoConfig, PreTrainedConfig

    return AutoConfig.for_model(**PreTrainedConfig._decode_special_floats(dict(config)))


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the part of a `config.json` that describes the language model, by the usual names."""
    if "model_type" not in config or all(name in config for name in _USUAL_NAMES):
        return config
    try:
        text = parse_config(config).get_text_config()
        aliases = {name: getattr(text, name, None) for name in (*text.attribute_map, "layer_types")}
    except Exception as error:  # a bad config raises anything at all
        raise ConfigError(f"cannot read the model's config: {error!r:.300}") from error
    # A model without attention counts as having one head.
    defaults = {"num_attention_heads": 1, "max_position_embeddings": LONGEST_CONTEXT}
    return defaults | {k: v for k, v in (text.to_dict() | aliases).items() if v is not None}


def _require_files(name: str, needed: list[str], files: Iterable[str]) -> None:
    present = {WEIGHTS_FILE if _SHARD.fullmatch(file) else file for file in files}
    if missing := [f for f in needed if f not in present]:
        raise ConfigError(
            f"model {name!r} has no {' or '.join(missing)}: "
            "use a Hugging Face model that is saved in safetensors"
        )


def _not_cached(name: str) -> ConfigError:
    return ConfigError(f"model {name!r} is not in the hub's cache: unset HF_HUB_OFFLINE")


def _download(name: str, needed: list[str]) -> Path:
    from huggingface_hub import constants, try_to_load_from_cache

    model, _, pinned = name.partition("@")
    revision = pinned or None
    if constants.HF_HUB_OFFLINE:
        if isinstance(cached := try_to_load_from_cache(model, CONFIG_FILE, revision=revision), str):
            return Path(cached).parent
        raise _not_cached(name)

    with open_repository("model", model, revision, shown_as=name) as repository:
        files = [
            file for file in repository.sizes if is_model_file(file) and not is_data_file(file)
        ]
        _require_files(name, needed, files)
        # By the revision's name, so that the cache knows that name when offline.
        config = repository.fetch(CONFIG_FILE, revision)
        require_scorable(read_json(config))  # before gigabytes of weights
        for file in files:
            repository.fetch(file, config.parent.name)  # the commit that the config came from
    log.info("model %s is at revision %s", model, config.parent.name)
    return config.parent
