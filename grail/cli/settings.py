"""Every setting, read once: from flags, then the environment, then `.env`, then TOML.

`threads` in TOML is `GRAIL_THREADS` in the environment or `.env`.
"""

import codecs
import difflib
import io
import logging
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from dotenv.parser import parse_stream
from pydantic import Field, SecretStr, ValidationError

from grail.config import Config, DeviceName, variable_name
from grail.envs.config import AdapterConfig
from grail.miner.config import MinerConfig
from grail.node.config import NodeConfig, Role
from grail.protocol.errors import ConfigError
from grail.protocol.policy import MAX_TOKENS
from grail.rl.config import TrainConfig
from grail.trainer.config import RunConfig
from grail.validator.config import ValidatorConfig

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Settings(NodeConfig, MinerConfig, ValidatorConfig, RunConfig, TrainConfig, AdapterConfig):
    """All components' configs in one, which can be passed wherever one of them is wanted."""

    # A node only warns, so that a leftover variable does not keep it from restarting.
    REFUSES_UNKNOWN_VARIABLES: ClassVar[bool] = False


class LocalnetSettings(Settings):
    """Defaults under which a small model learns within minutes on a CPU."""

    REFUSES_UNKNOWN_VARIABLES = True

    device: DeviceName = "cpu"
    gen_max_tokens: int = Field(16, ge=1, le=MAX_TOKENS)
    gen_temperature: float = Field(1, ge=0.01, le=2)
    trainer_lr: float = Field(4e-5, gt=0, le=1)
    trainer_warmup_steps: int = Field(0, ge=0)
    trainer_micro_batch_tokens: int = Field(300, ge=1, le=2**20)
    trainer_save_steps: int = Field(0, ge=0)
    trainer_eval_windows: int = Field(0, ge=0)
    trainer_keep_checkpoints: int = Field(4, ge=4)


class VerifySettings(Settings):
    """Defaults of the tools that load a model to inspect something, and need no GPU."""

    device: DeviceName = "cpu"


class CalibrateSettings(Settings):
    """Defaults of `grail calibrate`."""

    env_id: str = "open_ended"
    gen_max_tokens: int = Field(256, ge=1, le=MAX_TOKENS)


class BenchSettings(Settings):
    """Defaults of `grail bench`."""

    device: DeviceName = "cpu"
    train_model_id: str | None = DEFAULT_MODEL
    env_id: str = "open_ended"
    gen_max_tokens: int = Field(16, ge=1, le=MAX_TOKENS)
    gen_temperature: float = Field(1, ge=0.01, le=2)
    trainer_lr: float = Field(1e-5, gt=0, le=1)
    trainer_warmup_steps: int = Field(0, ge=0)


_MAX_FILE_BYTES = 1 << 20
_DOTENV = Path(".env")
_FIELDS = {variable_name(field): field for field in Settings.model_fields}
FORMER_NAMES = {
    "GRAIL_PIPELINE_VLLM_GPU": "GRAIL_PIPELINE_ENGINE_GPU",
    "GRAIL_PIPELINE_VLLM_TP": "GRAIL_PIPELINE_ENGINE_TP",
}
_FIELDS |= {former: _FIELDS[name] for former, name in FORMER_NAMES.items()}
_FIELDS |= {
    "BT_NETUID": "netuid",
    "GRAIL_GRPO_VARIANT": "trainer_objective",
    "GRAIL_TRAINER_TOTAL_WINDOWS": "trainer_total_steps",
}
_ROLE_CONFIGS: dict[type[Config], Role] = {
    MinerConfig: "miner",
    ValidatorConfig: "validator",
    RunConfig: "trainer",
    TrainConfig: "trainer",
}
# btcli's and the SDK's own variables, which an operator's shell may well hold.
_OF_BITTENSOR = re.compile(
    r"BT_(WALLET(_HOTKEY|_PASSWORD|_PASSWORD_FILE)?|PW_.*|FALLBACK_ENDPOINTS|RETRY_FOREVER"
    r"|SIGNER_ADDRESS|EVM_ENDPOINT|EXTENSION_(BRIDGE|BROWSER))"
)
_MASK = "********"

_Settings = TypeVar("_Settings", bound=Settings)

log = logging.getLogger(__name__)


def load_settings(kind: type[_Settings], config: Path | None, **flags: object) -> _Settings:
    """Read the settings. `flags` are by field name, and None where the flag was not given."""
    settings = _load(kind, config, flags)[0]
    settings.share()
    return settings


def describe_settings(
    role: Role, config: Path | None, **flags: object
) -> dict[str, dict[str, str]]:
    """Return the value and the source of a role's settings, by variable, with secrets masked."""
    settings, origins = _load(Settings, config, flags)
    others = {
        f for kind, owner in _ROLE_CONFIGS.items() if owner != role for f in kind.model_fields
    }
    return {
        variable_name(field): {
            "value": _shown(getattr(settings, field)),
            "source": origins.get(field, "by default"),
        }
        for field in sorted(Settings.model_fields.keys() - others, key=variable_name)
    }


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_shown, value))
    if isinstance(value, SecretStr):
        return _MASK
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _load(
    kind: type[_Settings], config: Path | None, flags: Mapping[str, object]
) -> tuple[_Settings, dict[str, str]]:
    """Return the settings, and the source of each field that was given a value."""
    sources = [
        (f"in {config}", _toml(config) if config else {}),
        (
            "in .env",
            _variables(kind, _dotenv(_DOTENV) if _DOTENV.is_file() else {}, is_dotenv=True),
        ),
        ("in the environment", _variables(kind, os.environ)),
        ("on the command line", {field: v for field, v in flags.items() if v is not None}),
    ]
    values = {field: value for _, source in sources for field, value in source.items()}
    origins = {field: where for where, source in sources for field in source}
    try:
        return kind(**values), origins
    except ValidationError as error:
        problem = error.errors()[0]
        field = str(problem["loc"][0])
        why = problem["msg"].removeprefix("Value error, ")
        raise ConfigError(
            f"bad value for {field} ({variable_name(field)}) {origins[field]}: {why}"
        ) from None


def _variables(
    kind: type[Settings], variables: Mapping[str, str], is_dotenv: bool = False
) -> dict[str, Any]:
    values: dict[str, str] = {}
    for name, value in variables.items():
        if field := _FIELDS.get(name.upper()):
            if not (value := value.strip()):
                if field == "network":
                    log.warning("ignoring the empty %s: the default is mainnet", name)
                continue
            if values.setdefault(field, value) != value:
                raise ConfigError(f"{variable_name(field)} has two values, one as {name}: keep one")
        elif _OF_BITTENSOR.fullmatch(name.upper()):
            continue
        elif name.upper().startswith(("BT_", "R2_")) or (is_dotenv and _is_near_miss(name)):
            log.warning("ignoring the unknown setting %s%s", name, _hint(name.upper(), _FIELDS))
        elif name.upper().startswith("GRAIL_") and not name.startswith("GRAIL_TEST_"):
            unknown = f"unknown setting {name}{_hint(name.upper(), _FIELDS)}"
            if kind.REFUSES_UNKNOWN_VARIABLES:
                raise ConfigError(unknown)
            log.warning("ignoring the %s", unknown)
    return values


def _is_near_miss(name: str) -> bool:
    """Return whether a name is one of ours, with its prefix missing or mistyped."""
    if name.upper().startswith(("GRAIL_", "WANDB_")):
        return False
    is_close = difflib.get_close_matches(name.upper(), _FIELDS, n=1, cutoff=0.8)
    return bool(is_close) or name.lower() in Settings.model_fields


def _dotenv(path: Path) -> dict[str, str]:
    values: dict[str, str] = {}
    lines: dict[str, int] = {}  # by field
    for binding in parse_stream(io.StringIO(_read_text(path), newline=None)):
        text = binding.original.string
        line = binding.original.line + text[: len(text) - len(text.lstrip())].count("\n")
        if binding.error or (binding.key and binding.value is None):
            raise ConfigError(f"line {line} of {path} is not NAME=value: correct it")
        if binding.key and binding.value is not None:
            values[binding.key] = binding.value
            if field := _FIELDS.get(binding.key.upper()):
                if field in lines:
                    where = f"on lines {lines[field]} and {line} of {path}"
                    log.warning("%s is given twice, %s: keep one", variable_name(field), where)
                lines[field] = line
    return values


def _toml(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(_read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}") from None
    values: dict[str, Any] = {}
    keys: dict[str, str] = {}  # by field
    for key, value in table.items():
        field = _FIELDS.get(key.upper(), key.lower().replace("-", "_"))
        if (name := variable_name(field)) in FORMER_NAMES:
            field = _FIELDS[name]
        if field not in Settings.model_fields:
            raise ConfigError(f"unknown setting {key!r} in {path}{_hint(field, _FIELDS.values())}")
        if field in keys:
            log.warning(
                "%s is given twice in %s, as %s and %s: keep one", field, path, keys[field], key
            )
        values[field], keys[field] = value, key
    return values


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over {_MAX_FILE_BYTES:,} bytes: it holds no settings")
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def _hint(name: str, known: Collection[str]) -> str:
    bare = name.removeprefix("GRAIL_").removeprefix("BT_").lower()
    if bare in Settings.model_fields and variable_name(bare) in known:
        return f": did you mean {variable_name(bare)}?"
    nearest = difflib.get_close_matches(name, known, n=1)
    return f": did you mean {nearest[0]}?" if nearest else ": `grail config ROLE` lists them all"
