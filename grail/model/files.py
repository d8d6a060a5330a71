"""A model as a Hugging Face folder: which files count, where to get one, and what we can score."""

import json
import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from grail.protocol.errors import ConfigError
from grail.runtime.files import expand_home

CONFIG_FILE = "config.json"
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
# Families whose logits are a plain linear head over full causal attention.
FAMILIES = ("llama", "qwen2", "qwen3")

_INDEX_FILE = "model.safetensors.index.json"
_SHARD = re.compile(r"model(-\d+-of-\d+)?\.safetensors")
_DATA = re.compile(r"data-[0-9a-f]{64}\.jsonl")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@\w[\w./-]*)?", re.ASCII)
_HUB_TIMEOUT_SECONDS = 30

log = logging.getLogger(__name__)


def is_model_file(name: str) -> bool:
    """Weights in safetensors and data files. Never code or a pickle."""
    is_named = name in (CONFIG_FILE, _INDEX_FILE, *TOKENIZER_FILES)
    return is_named or bool(_SHARD.fullmatch(name) or _DATA.fullmatch(name))


def data_file(digest: str) -> str:
    """The name of an environment's training rows in a checkpoint."""
    return f"data-{digest}.jsonl"


def weight_files(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if _SHARD.fullmatch(path.name))


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} does not hold a JSON object")
    return content


def resolve_model(name: str, needs_tokenizer: bool = True) -> Path:
    """The folder of a model that the operator named, downloaded if it is on the hub."""
    folder = expand_home(name)
    needed = [CONFIG_FILE, WEIGHTS_FILE, *(["tokenizer.json"] if needs_tokenizer else [])]
    if not folder.is_dir():
        if not _HUB_NAME.fullmatch(name):
            raise _unknown(name)
        folder = _download(name, needed)
    _require_files(name, needed, (path.name for path in folder.iterdir()))
    require_scorable(read_json(folder / CONFIG_FILE))
    return folder


def require_scorable(config: dict[str, Any]) -> None:
    family = config.get("model_type")
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    rope_type = rope.get("rope_type", rope.get("type")) if isinstance(rope, dict) else None
    if family not in FAMILIES:
        problem = f"its architecture is {family!r}"
    elif config.get("use_sliding_window") or "sliding_attention" in str(config.get("layer_types")):
        problem = "it uses sliding-window attention"
    elif rope_type in ("dynamic", "longrope"):
        problem = f"its {rope_type} RoPE makes a token's score depend on the batch"
    elif config.get("quantization_config"):
        problem = "it is quantised"
    else:
        return
    raise ConfigError(
        f"grail cannot score this model: {problem}. "
        f"Use an unquantised, full-attention model of type {', '.join(FAMILIES)}"
    )


def _require_files(name: str, needed: list[str], files: Iterable[str]) -> None:
    present = {WEIGHTS_FILE if _SHARD.fullmatch(file) else file for file in files}
    if missing := [f for f in needed if f not in present]:
        raise ConfigError(
            f"model {name!r} has no {' or '.join(missing)}: "
            "use a Hugging Face model that is saved in safetensors"
        )


def _unknown(name: str, why: str = "") -> ConfigError:
    return ConfigError(
        f"unknown model {name!r}: it is not a folder, nor a model that the Hugging Face hub "
        f"offers{why}. Check the name; a gated model needs HF_TOKEN"
    )


def _download(name: str, needed: list[str]) -> Path:
    import httpx2
    from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache

    repository, _, pinned = name.partition("@")
    if constants.HF_HUB_OFFLINE:
        if isinstance(
            cached := try_to_load_from_cache(repository, CONFIG_FILE, revision=pinned or None), str
        ):
            return Path(cached).parent
        raise ConfigError(f"model {name!r} is not in the hub's cache: unset HF_HUB_OFFLINE")

    def fetch(file: str, revision: str | None) -> Path:
        return Path(hf_hub_download(repository, file, revision=revision))

    try:
        # snapshot_download would do, but it asks the hub without a deadline.
        info = HfApi().model_info(repository, revision=pinned or None, timeout=_HUB_TIMEOUT_SECONDS)
        files = [s.rfilename for s in info.siblings or () if is_model_file(s.rfilename)]
        _require_files(name, needed, files)
        config = fetch(CONFIG_FILE, pinned or None)
        require_scorable(read_json(config))  # before gigabytes of weights
        for file in files:
            fetch(file, config.parent.name)  # the commit that the config came from
    except errors.HFValidationError:
        raise _unknown(name) from None
    except errors.HfHubHTTPError as error:
        raise _unknown(name, f" (HTTP {error.response.status_code})") from None
    except (OSError, httpx2.HTTPError) as error:
        raise ConfigError(
            f"cannot download model {name!r} ({type(error).__name__}): check the connection "
            "and the disk, or name a folder that holds the model"
        ) from None
    log.info("model %s is at revision %s", repository, config.parent.name)
    return config.parent
