"""What the subnet's owner chooses for a run: its policy, origin and upkeep."""

from typing import Annotated, Literal

from grail.config import AnyCase, Config, setting
from grail.protocol.constants import MAINNET
from grail.protocol.policy import (
    DEFAULT_TOLERANCES,
    Margin,
    MeanMargin,
    ProofName,
    SketchError,
    ThinkingMode,
)


class PolicyConfig(Config):
    """What the trainer's policy carries to every other node."""

    env_id: str = setting(
        "last_word", "An [environment](environments.md), or a mix such as `gsm8k=3,mbpp`"
    )
    env_data: str | None = setting(
        None, "Its [data](environments.md#data): a file, or `NAME[@REVISION]` on the hub"
    )
    thinking_mode: Annotated[ThinkingMode, AnyCase] = setting(
        "instructed", "`native` turns on the chat template's own [thinking](environments.md#tags)"
    )
    proof: Annotated[ProofName, AnyCase] = setting(
        "v6", "Or `v5`. Read [what it misses](security.md#what-v5-does-not-catch) first"
    )
    tolerance_margin: Margin = setting(
        DEFAULT_TOLERANCES.margin, "A token's [margin](security.md#honest-drift)"
    )
    tolerance_mean_margin: MeanMargin = setting(
        DEFAULT_TOLERANCES.mean_margin, "An audit's mean margin"
    )
    tolerance_sketch_error: SketchError = setting(
        DEFAULT_TOLERANCES.sketch_error, "A rollout's sketch error"
    )
    gen_max_tokens: int = setting(2048, "The longest completion", ge=1, le=MAINNET.token_cap)
    gen_temperature: float = setting(0.7, "The sampling temperature", ge=0.01, le=2)
    gen_top_p: float = setting(1, "Must be 1 under proof v6", gt=0, le=1)
    gen_top_k: int = setting(0, "Must be 0 under proof v6", ge=0, le=1000)
    gen_repetition_penalty: float = setting(1, "Must be 1 under proof v6", ge=1, le=2)
    trainer_max_length: int = setting(
        12288, "The context length, or the model's if that is shorter", ge=2, le=2**20
    )


class RunConfig(PolicyConfig):
    """A run's policy, the model that it starts from, its evaluations and its checkpoints."""

    train_model_id: str | None = setting(
        None, "A hub `NAME[@REVISION]`, or a folder. Another model starts a new run"
    )
    train_model_mode: Annotated[Literal["latest", "hf", "window"] | None, AnyCase] = setting(
        None, "`hf` or `window` picks between these two. `latest` goes on with the announced run"
    )
    train_checkpoint_window: int | None = setting(
        None, "Start a new run from a published window, instead of the model", ge=0
    )
    trainer_eval_windows: int = setting(20, "Windows between evaluations. 0 is never", ge=0)
    trainer_eval_problems: int = setting(64, "Held-out problems in one", ge=1, le=100_000)
    trainer_eval_samples: int = setting(4, "Samples of each", ge=1, le=256)
    trainer_keep_checkpoints: int = setting(
        16, "The newest checkpoints that stay [fetchable](checkpoints.md#retention)", ge=4
    )
    trainer_keep_manifests: int = setting(
        1000, "The newest checkpoints that stay [listed](checkpoints.md#retention)", ge=1
    )
