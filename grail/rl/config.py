"""How a model learns. None of it is in the policy, so no other node needs to know."""

from typing import Annotated, Literal

from grail.config import AnyCase, Config, Listed, setting
from grail.protocol.errors import ConfigError

Objective = Literal["cispo", "grpo", "dapo", "dr_grpo", "bnpo", "gspo", "distill"]
Estimator = Literal["grpo", "dr_grpo", "dapo", "rae"]
Strategy = Literal["fsdp2", "ddp", "diloco", "pulse_diloco"]
Schedule = Literal["constant", "cosine"]

_STALE_CHECKPOINTS = 4  # a window's groups are one or two old when they arrive


class TrainConfig(Config):
    """The objective, optimizer, batches and parallelism of training."""

    trainer_objective: Annotated[Objective, AnyCase] = setting(
        "cispo", "Or `grpo`, `dapo`, `dr_grpo`, `bnpo`, `gspo`, `distill`"
    )
    adv_estimator: Annotated[Estimator, AnyCase] = setting("grpo", "Or `dr_grpo`, `dapo`, `rae`")
    trainer_kl_coef: float = setting(0, "The weight of the KL to the reference model", ge=0, le=10)
    trainer_kl_target: float | None = setting(None, "Adapt that weight to hold this KL", gt=0)
    ref_model_id: str | None = setting(None, "The reference model. By default, the run's origin")
    teacher_model_id: str | None = setting(
        None, "A [teacher](fine-tuning.md#teachers), for `distill` or beside any other objective"
    )
    teacher_coef: float = setting(1, "The weight of the KL to the teacher", gt=0, le=100)
    lora_rank: int = setting(
        0, "Train [adapters](fine-tuning.md#lora) of this rank. 0 trains all weights", ge=0, le=1024
    )
    lora_alpha: float = setting(32, "An adapter is scaled by this over its rank", gt=0, le=65536)
    lora_targets: Annotated[tuple[str, ...], Listed] = setting(
        (), "The linear layers to adapt, as in `q_proj,v_proj`. By default, all but the head"
    )
    trainer_freeze_vision: bool = setting(
        False, "Leave a [vision tower](images.md#training) as it is. Its projection still learns"
    )
    trainer_entropy_coef: float = setting(0, "The weight of the entropy bonus", ge=0, le=1)
    trainer_lr: float = setting(1e-6, "AdamW's learning rate", gt=0, le=1)
    trainer_warmup_steps: int = setting(5, "Steps over which it rises", ge=0)
    trainer_schedule: Annotated[Schedule, AnyCase] = setting("constant", "Or `cosine`, to a tenth")
    trainer_total_steps: int = setting(100, "The step at which `cosine` ends", ge=1)
    trainer_max_grad_norm: float = setting(0.5, "Gradients are clipped to this norm", gt=0)
    trainer_groups_per_step: int = setting(
        8,
        "The most groups in a step. Unset under revision 2, [as time allows](trainer.md#the-batch)",
        ge=1,
        le=4096,
    )
    trainer_steps_per_window: int = setting(1, "The most steps that a window gives", ge=1, le=256)
    trainer_max_staleness: int | None = setting(
        None, "In steps. By default, four times those between two checkpoints", ge=0
    )
    trainer_max_uses: int = setting(1, "Steps that may use one group", ge=1, le=64)
    trainer_micro_batch_tokens: int = setting(8192, "Tokens in one pass", ge=1, le=2**20)
    trainer_activation_checkpointing: bool | None = setting(
        None, "Compute each layer again in the backward pass. By default, on GPUs"
    )
    trainer_cpu_offload: bool = setting(False, "Keep master weights and optimizer on the CPU")
    trainer_compile: bool = setting(False, "`torch.compile` the MLPs and norms, on padded rows")
    trainer_liger: bool = setting(False, "Liger's kernels. Needs `liger-kernel`")
    trainer_flash_attention_4: bool = setting(False, "Needs `flash-attn-4`, and Hopper or newer")
    dist_nproc: int = setting(
        1,
        "Ranks on this host, a GPU each. Unset, [all that are visible](trainer.md#strategies)",
        ge=1,
        le=64,
    )
    dist_strategy: Annotated[Strategy, AnyCase] = setting(
        "fsdp2", "Or `ddp`, `diloco`, `pulse_diloco`"
    )
    dist_tp_degree: int = setting(
        1, "Ranks that [split](trainer.md#the-mesh) each layer, and the vocabulary", ge=1, le=256
    )
    dist_ep_degree: int = setting(1, "Ranks that split a layer's experts", ge=1, le=1024)
    dist_cp_degree: int = setting(1, "Ranks that split a micro-batch's tokens", ge=1, le=256)
    dist_pp_degree: int = setting(1, "Stages of a pipeline, which split the layers", ge=1, le=256)
    dist_diloco_groups: int | None = setting(
        None, "DiLoCo's replicas, each under FSDP. By default, all that the ranks allow", ge=1
    )
    dist_pulse_diloco: bool = setting(False, "Makes `diloco` mean `pulse_diloco`")
    dist_diloco_inner_steps: int = setting(10, "Steps between outer steps", ge=1)
    dist_diloco_outer_lr: float = setting(0.7, "The outer step's learning rate", gt=0, le=2)
    dist_diloco_outer_momentum: float = setting(0.9, "And its Nesterov momentum", ge=0, lt=1)
    trainer_save_steps: int = setting(10, "Steps between saves of its state. 0 is never", ge=0)

    @property
    def strategy(self) -> Strategy:
        return "pulse_diloco" if self.dist_pulse_diloco else self.dist_strategy

    @property
    def is_diloco(self) -> bool:
        return self.strategy in ("diloco", "pulse_diloco")

    @property
    def sync_interval(self) -> int:
        """The steps from one time that all ranks have the same weights to the next."""
        return self.dist_diloco_inner_steps if self.is_diloco else 1

    @property
    def groups_per_window(self) -> int:
        return self.trainer_groups_per_step * self.trainer_steps_per_window

    @property
    def needed_estimator(self) -> Estimator | None:
        """The estimator that a group must be useful to. A teacher has use for any group."""
        return None if self.teacher_model_id else self.adv_estimator

    @property
    def max_staleness(self) -> int:
        if self.trainer_max_staleness is not None:
            return self.trainer_max_staleness
        return _STALE_CHECKPOINTS * max(self.sync_interval, self.trainer_steps_per_window)

    def recomputes(self, device: str) -> bool:
        """Return whether each layer is computed again in the backward pass."""
        chosen = self.trainer_activation_checkpointing
        return device != "cpu" if chosen is None else chosen

    def check(self) -> None:
        """Raise `ConfigError` if these settings contradict each other."""
        if self.dist_pulse_diloco and "diloco" not in self.dist_strategy:
            raise ConfigError(
                "GRAIL_DIST_PULSE_DILOCO needs GRAIL_DIST_STRATEGY=diloco: set that too"
            )
        if self.dist_diloco_groups and not self.is_diloco:
            raise ConfigError(
                "GRAIL_DIST_DILOCO_GROUPS needs GRAIL_DIST_STRATEGY=diloco: set that too"
            )
        if self.trainer_kl_target and not self.trainer_kl_coef:
            raise ConfigError(
                "GRAIL_TRAINER_KL_TARGET adapts GRAIL_TRAINER_KL_COEF: set that above 0"
            )
        if self.trainer_objective == "distill" and not self.teacher_model_id:
            raise ConfigError("the objective distill needs a teacher: set GRAIL_TEACHER_MODEL_ID")
        if self.max_staleness < self.sync_interval - 1:
            raise ConfigError(
                f"groups are up to {self.sync_interval - 1} steps stale before an outer step: "
                "raise GRAIL_TRAINER_MAX_STALENESS to that"
            )
