"""Every setting. `threads` in TOML is `GRAIL_THREADS` in the environment or `.env`."""

from typing import ClassVar

from pydantic import Field

from grail.cli.settings.miner import MinerSettings
from grail.cli.settings.node import NodeSettings, ValidatorSettings
from grail.cli.settings.policy import PolicySettings
from grail.cli.settings.telemetry import TelemetrySettings
from grail.cli.settings.trainer import TrainerSettings
from grail.config import DeviceName
from grail.protocol.constants import MAINNET

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Settings(
    NodeSettings,
    MinerSettings,
    ValidatorSettings,
    PolicySettings,
    TrainerSettings,
    TelemetrySettings,
):
    # A node only warns, so that a leftover variable does not keep it from restarting.
    REFUSES_UNKNOWN_VARIABLES: ClassVar[bool] = False


class LocalnetSettings(Settings):
    """Defaults under which a small model learns within minutes on a CPU."""

    REFUSES_UNKNOWN_VARIABLES = True

    device: DeviceName = "cpu"
    gen_max_tokens: int = Field(16, ge=1, le=MAINNET.token_cap)
    gen_temperature: float = Field(1, ge=0.01, le=2)
    trainer_lr: float = Field(4e-5, gt=0, le=1)
    trainer_warmup_steps: int = Field(0, ge=0)
    trainer_micro_batch_tokens: int = Field(300, ge=1, le=2**20)
    trainer_save_steps: int = Field(0, ge=0)
    trainer_eval_windows: int = Field(0, ge=0)
    trainer_keep_checkpoints: int = Field(4, ge=4)


class VerifySettings(Settings):
    device: DeviceName = "cpu"


class CalibrateSettings(Settings):
    env_id: str = "open_ended"
    gen_max_tokens: int = Field(256, ge=1, le=MAINNET.token_cap)


class BenchSettings(Settings):
    device: DeviceName = "cpu"
    train_model_id: str | None = DEFAULT_MODEL
    env_id: str = "open_ended"
    gen_max_tokens: int = Field(16, ge=1, le=MAINNET.token_cap)
    gen_temperature: float = Field(1, ge=0.01, le=2)
    trainer_lr: float = Field(1e-5, gt=0, le=1)
    trainer_warmup_steps: int = Field(0, ge=0)
