"""What the subnet's owner chooses for a run: its policy, origin and upkeep."""

from typing import Annotated, Literal

from pydantic import AfterValidator

from grail.config import AnyCase, Config, setting
from grail.envs.config import GraderConfig
from grail.protocol.constants import MAINNET
from grail.protocol.policy import (
    DEFAULT_OUTLIER_RATE,
    DEFAULT_TOLERANCES,
    MAX_PROMPT_CHARS,
    MAX_TOKENS,
    AnswerFormat,
    AuditTokens,
    Burn,
    CostLength,
    EpisodeLimits,
    GroupSize,
    Margin,
    MaxCalls,
    MeanMargin,
    OutlierRate,
    ProofName,
    SketchError,
    ThinkingMode,
    TokenCount,
    ToolSeconds,
)
from grail.runtime.files import expand_home

_NAMED_TEMPLATES = {
    "chatml": (
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    "base": (
        "{{ bos_token or '' }}{% for m in messages %}{{ m.role | capitalize + ': ' + m.content }}"
        "{{ eos_token if m.role == 'assistant' }}{{ '\\n\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    ),
}


def _template_text(given: str) -> str:
    """Return the Jinja of a chat template that was given by name, by its file or as itself."""
    text = _NAMED_TEMPLATES.get(given.lower(), given)
    if text and not _is_jinja(text):
        try:
            with expand_home(given).open(encoding="utf-8-sig") as file:
                text = file.read(MAX_PROMPT_CHARS + 2).removesuffix("\n")
        except OSError as error:
            raise ValueError(
                f"must be base, chatml, Jinja text or a file of it ({error.strerror})"
            ) from None
        if not _is_jinja(text):
            raise ValueError("that file holds no Jinja template")
        if text != text.rstrip():  # settings are stripped, and this space is part of the prompt
            text += "{##}"
    if len(text) > MAX_PROMPT_CHARS:
        raise ValueError(f"is over {MAX_PROMPT_CHARS:,} characters")
    return text.lstrip()


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


class PolicyConfig(Config):
    """What the trainer's policy carries to every other node."""

    env_id: str = setting(
        "last_word", "An [environment](environments.md), or a mix such as `gsm8k=3,mbpp`"
    )
    env_data: str | None = setting(
        None, "Its [data](data.md#sources): files, a folder, or `NAME[@REVISION]` on the hub"
    )
    env_columns: str = setting(
        "", "Its [columns](data.md#other-column-names), as in `prompt=q,answer=meta.gold`"
    )
    thinking_mode: Annotated[ThinkingMode, AnyCase] = setting(
        "instructed", "`native` turns on the chat template's own [thinking](answers.md#thinking)"
    )
    answer_format: Annotated[AnswerFormat, AnyCase] = setting(
        "tags", "Or `boxed`, `answer_tag` or `plain`: how [answers](answers.md#formats) are marked"
    )
    system_prompt: str = setting(
        "",
        "Text that starts every [system message](answers.md#system-prompt)",
        max_length=MAX_PROMPT_CHARS,
    )
    chat_template: Annotated[str, AfterValidator(_template_text)] = setting(
        "", "For a [base model](answers.md#base-models): `base`, `chatml`, a Jinja file or its text"
    )
    revision: int = setting(
        1,
        "2 for a new subnet. [What needs 2](network.md#choosing-the-revision) selects it",
        ge=1,
        le=2,
    )
    burn: Burn = setting(MAINNET.burn, "The share of the emission that miners never get")
    demand: int = setting(
        0,
        "The work a window that has a fixed price. 0 is what the trainer consumes",
        ge=0,
        le=2**48,
    )
    group_size: GroupSize = setting(MAINNET.group_size, "The episodes of one problem")
    cost_length: CostLength | None = setting(
        None, "The position at which a token is twice the work. By default, from the model's shape"
    )
    audit_tokens: AuditTokens = setting(2_000_000, "A validator's budget for one window")
    tolerance_outlier_rate: OutlierRate = setting(
        DEFAULT_OUTLIER_RATE, "The share of honest tokens that may be over the margin"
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
    gen_max_tokens: int = setting(2048, "The longest completion", ge=1, le=MAX_TOKENS)
    gen_temperature: float = setting(0.7, "The sampling temperature", ge=0.01, le=2)
    gen_top_p: float = setting(1, "Must be 1 under proof v6", gt=0, le=1)
    gen_top_k: int = setting(0, "Must be 0 under proof v6", ge=0, le=1000)
    gen_repetition_penalty: float = setting(1, "Must be 1 under proof v6", ge=1, le=2)
    episode_max_calls: MaxCalls = setting(16, "The calls of an [agent's](agents.md#bounds) episode")
    episode_max_tokens: TokenCount | None = setting(
        None, "Its sampled tokens. By default, the context length"
    )
    episode_max_observation: TokenCount = setting(
        4096, "The tokens of one tool result, or of another message that follows a reply"
    )
    episode_tool_seconds: ToolSeconds = setting(120, "Its time while no call is under way")
    trainer_max_length: int = setting(
        12288,
        "The context length, or the model's if that is shorter. Unset, it grows with completions",
        ge=2,
        le=2**20,
    )

    def episode_limits(self, context_length: int) -> EpisodeLimits:
        """Return the bounds of an agent's episode."""
        return EpisodeLimits(
            max_calls=self.episode_max_calls,
            max_tokens=self.episode_max_tokens or context_length,
            max_observation=self.episode_max_observation,
            tool_seconds=self.episode_tool_seconds,
        )

    @property
    def style(self) -> ThinkingMode:
        """The thinking mode and the answer format, as an environment takes them."""
        from grail.envs.tags import styled

        return styled(self.thinking_mode, self.answer_format)


class RunConfig(PolicyConfig, GraderConfig):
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
    trainer_score_rounds: bool = setting(
        False, "Offline, score on-policy groups too, for `mismatch` and an export's `logprobs`"
    )
    trainer_overlap: bool = setting(
        False, "Offline, draw the next round [while the learner steps](trainer.md#overlap)"
    )
    trainer_weight_sync: Annotated[Literal["file", "collective"], AnyCase] = setting(
        "file", "Offline, or `collective`: weights go to servers [with no file](trainer.md#overlap)"
    )
    trainer_keep_checkpoints: int = setting(
        16, "The newest checkpoints that stay [fetchable](checkpoints.md#retention)", ge=4
    )
    trainer_keep_copies: int = setting(
        240, "Windows for which its [copy](trainer.md#the-copy) of miners' work stays", ge=3
    )
    trainer_keep_manifests: int = setting(
        1000, "The newest checkpoints that stay [listed](checkpoints.md#retention)", ge=1
    )

    @property
    def evaluated_samples(self) -> int:
        """The samples of a held-out problem, or 0 if there is no evaluation."""
        return self.trainer_eval_samples if self.trainer_eval_windows else 0
