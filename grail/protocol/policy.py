"""The policy: everything besides the weights that decides what a valid rollout is."""

from bisect import bisect_right
from itertools import accumulate
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from pydantic_core import to_json

from grail.protocol.constants import MAINNET
from grail.protocol.episode import ProofVersion
from grail.protocol.errors import ProtocolViolationError
from grail.protocol.hashing import tagged_int
from grail.protocol.schema import Count, Digest, Record

ThinkingMode = Literal["instructed", "native"]
AnswerFormat = Literal["tags", "boxed", "answer_tag", "plain"]

# Margins are clipped at their limit before they are pooled, and this many come free.
_FREE_OUTLIERS = 4
# How many times its limit a mean margin must be, to be proof of fabrication.
FABRICATED_MEAN_MARGIN = 10
MAX_TOKENS = 2**17  # of a completion under revision 2


def read_proof(name: object) -> ProofVersion:
    """Return the proof version that a name stands for."""
    if name == "v6":
        return "v6"
    if name in ("v4", "v5"):
        return "v5"
    raise ValueError(
        f"proof version {name!r:.20} is refused: only v4 (read as v5), v5 and v6 are known"
    )


ProofName = Annotated[ProofVersion, BeforeValidator(read_proof)]


class Sampling(Record):
    """The sampling parameters of every call."""

    max_tokens: int = Field(ge=1, le=MAX_TOKENS)
    temperature: float = Field(ge=0.01, le=2)
    top_p: float = Field(gt=0, le=1)
    top_k: int = Field(ge=0, le=1000)
    repetition_penalty: float = Field(ge=1, le=2)

    @property
    def is_plain(self) -> bool:
        """Whether tokens come from the tempered distribution itself."""
        return self.top_p == 1 and self.top_k == 0 and self.repetition_penalty == 1


TOLERANCE_BOUNDS = {"margin": (0.1, 4), "mean_margin": (0.001, 0.05), "sketch_error": (0.02, 0.25)}


def _bounded(name: str) -> object:
    low, high = TOLERANCE_BOUNDS[name]
    return Field(ge=low, le=high)


Margin = Annotated[float, _bounded("margin")]
MeanMargin = Annotated[float, _bounded("mean_margin")]
SketchError = Annotated[float, _bounded("sketch_error")]


class Tolerances(Record):
    """Room for honest numerical drift, within bounds that no owner can leave.

    Margins are stated at temperature 1. Drift is in the logits, so the limit that applies is
    the stated one divided by the policy's temperature.
    """

    margin: Margin
    mean_margin: MeanMargin
    sketch_error: SketchError

    def margin_limit(self, sampling: Sampling) -> float:
        """Return the limit on one token's margin."""
        return self.margin / sampling.temperature

    def mean_margin_limit(self, sampling: Sampling, tokens: int, widen: float = 1) -> float:
        """Return the limit on the mean clipped margin of `tokens` draws. Few get more room."""
        steady = widen * self.mean_margin / sampling.temperature
        return steady + _FREE_OUTLIERS * self.margin_limit(sampling) / tokens


# What `grail calibrate` proposes for SmolLM2-135M-Instruct on a CPU.
DEFAULT_TOLERANCES = Tolerances(margin=0.69, mean_margin=0.003, sketch_error=0.099)
DEFAULT_OUTLIER_RATE = 1e-3
OUTLIER_RATE_BOUNDS = (1e-6, 0.02)


Burn = Annotated[float, Field(ge=0, le=0.99)]
Demand = Annotated[int, Field(ge=1, le=2**48)]
GroupSize = Annotated[int, Field(ge=2, le=128)]
CostLength = Annotated[int, Field(ge=64, le=2**20)]
AuditTokens = Annotated[int, Field(ge=1, le=2**28)]
OutlierRate = Annotated[float, Field(ge=OUTLIER_RATE_BOUNDS[0], le=OUTLIER_RATE_BOUNDS[1])]


class Market(Record):
    """What the owner chooses under revision 2, within bounds that no owner can leave."""

    burn: Burn  # the share of the emission that miners never get
    demand: Demand  # the work a window, up to which its price is fixed
    group_size: GroupSize
    cost_length: CostLength  # the position at which a token is twice the work of the first
    audit_tokens: AuditTokens  # a validator's budget for one window
    outlier_rate: OutlierRate  # the share of honest tokens that may be over `margin`
    fixed_demand: bool = False  # else the trainer moves it. No other node acts on this


MaxCalls = Annotated[int, Field(ge=1, le=1024)]
TokenCount = Annotated[int, Field(ge=1, le=2**20)]
ToolSeconds = Annotated[float, Field(ge=0.1, le=3600)]


class EpisodeLimits(Record):
    """The bounds of an episode that an environment plays itself."""

    max_calls: MaxCalls
    max_tokens: TokenCount  # sampled, in all of its calls
    max_observation: TokenCount  # of one message that follows a reply
    tool_seconds: ToolSeconds  # in all, while no call is under way


MAX_ENVS = 16
MAX_WEIGHT = 1000
MAX_PROMPT_CHARS = 20_000  # of a system prompt, and of a chat template

_Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,63}$")]


class _Extended(Record):
    """A record that has gained fields since format 1, whose readers refuse them.

    Those fields are written only where they depart from their defaults.
    """

    FIRST_FIELDS: ClassVar[set[str]]

    @property
    def is_extended(self) -> bool:
        """Whether format 1 cannot express it."""
        return any(map(self._departs, type(self).model_fields.keys() - self.FIRST_FIELDS))

    def _departs(self, name: str) -> bool:
        default = type(self).model_fields[name].get_default(call_default_factory=True)
        return bool(getattr(self, name) != default)

    @model_serializer(mode="wrap")
    def _without_unused(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = serialize(self).items()
        return {name: v for name, v in fields if name in self.FIRST_FIELDS or self._departs(name)}


class EnvSpec(_Extended):
    """One environment of the mix, and its share of the problems."""

    FIRST_FIELDS: ClassVar[set[str]] = {
        *("id", "version", "variant", "weight"),
        *("data_digest", "data_source"),
    }

    id: _Name
    version: Count
    variant: _Name | None = None
    weight: int = Field(1, ge=1, le=MAX_WEIGHT)
    data_digest: Digest | None = None  # of the training rows, which the checkpoint holds
    data_source: Annotated[str, Field(max_length=400)] | None = None  # a record, never fetched
    label: _Name | None = None  # tells apart the entries of one environment
    data_bytes: Annotated[int, Field(ge=1, le=8 << 30)] | None = None  # if published apart
    private_digest: Digest | None = None  # of the whole rows, if columns of them are withheld

    @property
    def key(self) -> str:
        """What the entry goes by in its mix."""
        return self.label or self.id

    @property
    def whole_digest(self) -> str | None:
        """The digest of its training rows as a grader needs them."""
        return self.private_digest or self.data_digest

    @property
    def name(self) -> str:
        return f"{self.id}/{self.variant}" if self.variant else self.id


class Policy(_Extended):
    """The task, sampling and tolerances that the trainer signs into each checkpoint."""

    FIRST_FIELDS: ClassVar[set[str]] = {
        *("run_id", "revision", "proof", "envs", "sampling", "context_length"),
        *("thinking_mode", "tolerances", "tokenizer_digest"),
    }

    run_id: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    revision: Count
    proof: ProofName
    envs: tuple[EnvSpec, ...] = Field(min_length=1, max_length=MAX_ENVS)
    sampling: Sampling
    context_length: int = Field(ge=2, le=2**20)
    thinking_mode: ThinkingMode
    tolerances: Tolerances
    tokenizer_digest: Digest
    answer_format: AnswerFormat = "tags"
    system_prompt: str = Field("", max_length=MAX_PROMPT_CHARS)
    chat_template: str = Field("", max_length=MAX_PROMPT_CHARS)  # in place of the tokenizer's
    market: Market | None = None
    episode: EpisodeLimits | None = None  # if an environment defines `play`

    @property
    def format(self) -> Literal[1, 2]:
        """The oldest format of a checkpoint's manifest that can hold this policy."""
        return 2 if any(record.is_extended for record in (self, *self.envs)) else 1

    def require_market(self) -> Market:
        """Return the market, which every policy of revision 2 has."""
        if self.market is None:
            raise ProtocolViolationError(f"a policy of revision {self.revision} has no market")
        return self.market

    @property
    def episode_size(self) -> tuple[int, int]:
        """The most calls, and the most sampled tokens, that a submission may hold in a slot."""
        if self.episode is None:
            return 1, self.context_length
        return self.episode.max_calls, max(self.episode.max_tokens, self.context_length)

    def env_for(self, seed: int) -> EnvSpec:
        """Pick a problem's environment. Each gets its weight's share of the seeds."""
        ends = list(accumulate(spec.weight for spec in self.envs))
        return self.envs[bisect_right(ends, tagged_int("mix", seed) % ends[-1])]

    def identity(self) -> str:
        """Return the policy as JSON that stays the same in later releases, for use in an id.

        A field that a later release adds counts only where it departs from its default.
        """
        envs = [
            spec.model_dump(include=spec.FIRST_FIELDS) | spec.model_dump(exclude_defaults=True)
            for spec in self.envs
        ]
        return to_json(self.model_dump(exclude_defaults=True) | {"envs": envs}).decode()

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if len({spec.key for spec in self.envs}) < len(self.envs):
            raise ValueError("a mix may name each environment or label once")
        if (self.market is None) != (self.revision < 2):
            raise ValueError("a policy has a market from revision 2 on, and none before")
        if not self.market and any(spec.private_digest for spec in self.envs):
            raise ValueError("under revision 1 every node grades, so no column is private")
        if self.market and (self.proof != "v6" or not self.sampling.is_plain):
            raise ValueError(
                "proof v5, top-k, top-p and repetition penalties belong to revision 1: "
                "unset them, or choose that revision"
            )
        if not self.market and self.sampling.max_tokens > MAINNET.token_cap:
            raise ValueError(
                f"max_tokens is at most {MAINNET.token_cap} under revision 1: "
                "lower it, or choose revision 2"
            )
        if self.proof == "v6" and not self.sampling.is_plain:
            raise ValueError(
                "proof v6 has no top-k, top-p or repetition penalty, which only v5 allows: "
                "choose that proof, or use top_k 0, top_p 1 and repetition_penalty 1"
            )
        if self.episode and not self.market:
            raise ValueError("under revision 1 an episode is one call")
        if self.episode and self.episode.max_tokens < self.sampling.max_tokens:
            raise ValueError(
                f"an episode's {self.episode.max_tokens} tokens leave no room for one call of "
                f"max_tokens {self.sampling.max_tokens}: raise GRAIL_EPISODE_MAX_TOKENS"
            )
        if self.sampling.max_tokens >= self.context_length:
            raise ValueError(
                f"max_tokens {self.sampling.max_tokens} leaves no room for a prompt in a "
                f"context of {self.context_length}: lower it"
            )
        return self
