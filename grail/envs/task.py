"""A policy's environments and tokenizer: from seeds to prompts, and from episodes to rewards."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from grail.envs.base import (
    Environment,
    Grade,
    Problem,
    RowEnvironment,
    Split,
    defines_play,
    grade_text,
)
from grail.envs.data.rows import Dataset
from grail.envs.faults import make_problem
from grail.envs.grading import grade_episode
from grail.envs.play import PlayedEpisode, Stage, opening_of
from grail.envs.registry import is_built_in, is_idle, open_env, started
from grail.envs.replay import replay_episode
from grail.envs.resting import RowDraw
from grail.envs.tags import format_of, marked, styled
from grail.model.chat import ChatTemplate
from grail.model.messages import has_images, in_openai_form, with_system
from grail.model.tokenizer import Tokenizer
from grail.protocol.episode import Episode, Group, Images, Tokens
from grail.protocol.errors import ConfigError, MalformedError
from grail.protocol.hashing import shuffled, tagged_int
from grail.protocol.policy import Policy, ThinkingMode
from grail.protocol.seeds import Assignment
from grail.runtime.loop import cancel, run
from grail.runtime.threads import in_parallel

_MAX_ATTEMPTS = 256
_COMPARED_ROWS = 64

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Prompt:
    """A problem, and its tokens under the model's chat template."""

    problem: Problem
    tokens: Tokens
    env: str  # the key of the environment that the mix chose
    messages: Sequence[Mapping[str, Any]] = ()  # the problem's, with the policy's system prompt
    row: int | None = None  # its number among the training rows, if it is one
    stage: Stage | None = None  # if the environment plays its own episodes
    images: Images = ()  # among its tokens


@dataclass(frozen=True)
class Task:
    """A policy with its tokenizer and its environments."""

    policy: Policy
    tokenizer: Tokenizer
    envs: Mapping[str, Environment]  # by key, as are the rest
    # Where `envs` has private columns: the same on the published rows, which make the prompts.
    shown: Mapping[str, Environment] = field(default_factory=dict)
    draws: Mapping[str, RowDraw] = field(default_factory=dict)  # where some rows rest
    _withheld: frozenset[str] = frozenset()  # those whose private columns we lack
    _idle: set[str] = field(default_factory=set)  # those that are not started yet

    @classmethod
    def open(
        cls, policy: Policy, model_folder: Path, datasets: Mapping[str, Dataset] | None = None
    ) -> "Task":
        """Open a policy's environments. Rows come from the folder, or by digest from `datasets`.

        Only data sets that were read from their source have held-out rows. Under revision 2 a
        grader starts when it is first used, which on miners and validators is never.
        """
        tokenizer = Tokenizer(model_folder, policy.chat_template)
        if tokenizer.digest != policy.tokenizer_digest:
            raise MalformedError(
                f"the tokenizer's digest is {tokenizer.digest[:16]}, "
                f"and the policy names {policy.tokenizer_digest[:16]}"
            )
        style = styled(policy.thinking_mode, policy.answer_format)
        held, grades = datasets or {}, policy.market is None
        envs = {spec.key: open_env(spec, style, model_folder, held, grades) for spec in policy.envs}
        private = [spec for spec in policy.envs if spec.private_digest]
        withheld = frozenset(spec.key for spec in private if spec.private_digest not in held)
        shown = {
            spec.key: type(envs[spec.key])(style, spec.variant, rows)
            for spec in private
            if spec.key not in withheld and (rows := held.get(str(spec.data_digest)))
        }
        idle = {key for key, env in envs.items() if is_idle(type(env), grades)}
        if policy.episode is None and any(defines_play(type(env)) for env in envs.values()):
            raise MalformedError("the policy has no bounds for an environment that defines play")
        return cls(policy, tokenizer, envs, shown, {}, withheld, idle)

    def with_resting(self, files: Mapping[str, bytes]) -> "Task":
        """Return this task under a checkpoint's files of resting rows, by key."""
        draws = {key: RowDraw.decode(data, self.rows(key)) for key, data in files.items()}
        return replace(self, draws={key: draw for key, draw in draws.items() if draw.rows})

    def rows(self, env: str) -> int:
        """Return how many training rows an environment has, if each is one problem, or else 0."""
        opened = self.envs[env]
        return len(opened.data.train) if type(opened).problem is RowEnvironment.problem else 0

    def can_grade(self, env: str) -> bool:
        """Return whether we have all of an environment's columns."""
        return env not in self._withheld

    def start_graders(self) -> None:
        """Start every grader now. Raises `SetUpError` if this machine cannot."""
        for env in self.envs:
            self._grader(env)

    def resampled(self, **changes: float) -> "Task":
        """Return this task under other sampling settings, for measurements."""
        sampling = self.policy.sampling.model_copy(update=changes)
        return replace(self, policy=self.policy.model_copy(update={"sampling": sampling}))

    def assigned_prompt(self, assignment: Assignment, group: int) -> Prompt:
        """Return the prompt of one of a miner's groups."""
        return self.prompt(partial(assignment.problem_seed, group), "train")

    def prompt(self, seed_of: Callable[[int], int], split: Split) -> Prompt:
        """Pick an environment and return its prompt, given each attempt's seed.

        Only the first seed picks, so that long prompts cost an environment none of its share.
        """
        return self.prompt_of(self.policy.env_for(seed_of(0)).key, seed_of, split)

    def prompt_of(self, env: str, seed_of: Callable[[int], int], split: Split) -> Prompt:
        """Return an environment's first prompt that leaves room for a whole completion."""
        for attempt in range(_MAX_ATTEMPTS):
            seed = seed_of(attempt)
            if split == "train" and env in self.draws:
                seed = self.draws[env].row(seed)
            if prompt := self._fitting(env, seed, split):
                return prompt
        raise ConfigError(
            f"no prompt of {env} fits the {self._room} tokens that max_tokens leaves of the "
            "context: lower max_tokens"
        )

    def held_out_prompts(
        self, count: int, too_long: Counter[str] | None = None
    ) -> Iterator[Prompt]:
        """Yield the same held-out prompts each time: up to `count`, since no row comes twice.

        `too_long` counts, by environment, the rows that were passed over since they do not fit.
        """
        rows = {
            env_id: shuffled(size, b"held-out")
            for env_id, env in self.envs.items()
            if (size := env.size("held_out")) is not None
        }
        for number in range(count):
            seed_of = partial(tagged_int, "eval-problem", number)
            env = self.policy.env_for(seed_of(0)).key
            if env not in rows:
                yield self.prompt_of(env, seed_of, "held_out")
                continue
            for row in rows[env]:  # which goes on where it stopped
                if prompt := self._fitting(env, row, "held_out"):
                    yield prompt
                    break
                if too_long is not None:
                    too_long[env] += 1

    def require_usable(self) -> None:
        """Raise `ConfigError` unless every environment has prompts that the model can read."""
        mode = self.policy.thinking_mode
        for env_id, env in self.envs.items():
            if env_id in self.shown:
                _require_same_prompts(env, self.shown[env_id])
            if env.shows_images:
                self.tokenizer.images()
            if defines_play(type(env)):
                self.tokenizer.require_embedded(
                    self.template.encode(opening_of(env, Problem((), ""), ""))
                )
                self.prompt_of(env_id, lambda attempt: attempt, "train")
                continue
            if callable(getattr(env, "step", None)):
                log.warning(
                    "%s runs as one turn, and its step is never called: define play", env.id
                )
            if format_of(env.thinking_mode) != "tags" and not is_built_in(env.id):
                _require_format(env, mode)
            blank = [{**m, "content": "?"} for m in make_problem(env, 0, "train").messages]
            tokens = self.tokenizer.encode_chat(with_system(blank, self.policy.system_prompt), mode)
            self.tokenizer.require_embedded(tokens)
            self.prompt_of(env_id, lambda attempt: attempt, "train")

    def grade(self, prompt: Prompt, episode: Episode) -> Grade:
        """Grade an episode. Raises `OutageError` if the grader itself fails."""
        grader = self._grader(prompt.env)
        return grade_episode(grader, prompt.env, prompt.problem, episode, self.tokenizer)

    def replayed(
        self, assignment: Assignment, groups: Sequence[tuple[Group, Sequence[int]]]
    ) -> list[Group]:
        """Replay these slots of each group, all at once, where the environment plays them itself.

        None is replayed twice.
        """
        due: dict[tuple[int, int], tuple[Stage, int, Episode]] = {}
        for group, slots in groups if self.policy.episode else ():
            stored = {slot: group.episodes[slot] for slot in slots}
            new = [
                s for s, e in stored.items() if not (isinstance(e, PlayedEpisode) and e.is_replay)
            ]
            if new and (stage := self.assigned_prompt(assignment, group.number).stage):
                for slot in new:
                    seed = assignment.episode_seed(group.number, slot)
                    due[group.number, slot] = stage, seed, stored[slot]
        done = dict(zip(due, run(_replay_all([*due.values()])) if due else (), strict=True))
        return [
            Group(g.number, tuple(done.get((g.number, s), e) for s, e in enumerate(g.episodes)))
            if done
            else g
            for g, _ in groups
        ]

    @cached_property
    def template(self) -> ChatTemplate:
        """The chat template, as agents use it."""
        return ChatTemplate(self.tokenizer, self.policy.thinking_mode)

    def is_corrected(self, env: str) -> bool:
        """Return whether we grade by a later version than the policy names."""
        return any(s.key == env and s.version != self.envs[env].version for s in self.policy.envs)

    def grade_all(self, prompt: Prompt, episodes: Sequence[Episode]) -> list[Grade]:
        """Grade a problem's episodes, at once if the grader has workers."""
        if len(episodes) < 2 or not self._grader(prompt.env).uses_workers:
            return [self.grade(prompt, episode) for episode in episodes]
        return in_parallel(partial(self.grade, prompt), episodes, len(episodes))

    @property
    def _room(self) -> int:
        return self.policy.context_length - self.policy.sampling.max_tokens

    def _grader(self, env: str) -> Environment:
        if not self.can_grade(env):
            raise ConfigError(f"the answers of {env} are private: only its trainer can grade it")
        if env in self._idle:
            started(self.envs[env])
            self._idle.discard(env)
        return self.envs[env]

    def _fitting(self, env: str, seed: int, split: Split) -> Prompt | None:
        problem = asked = make_problem(self.envs[env], seed, split)
        rows = self.rows(env) if split == "train" else 0
        if split == "train" and env in self.shown:
            asked = make_problem(self.shown[env], seed, split)
        messages: Sequence[Mapping[str, Any]]
        stage, images = self._stage(self.envs[env], asked), Images()
        if stage or has_images(asked.messages):
            system = self.policy.system_prompt
            chat = stage.opening if stage else opening_of(self.envs[env], asked, system)
            messages, tokens = [*map(in_openai_form, chat.messages)], self.template.encode(chat)
            images = self.template.images(chat.messages, tokens)
        else:
            messages = with_system(asked.messages, self.policy.system_prompt)
            tokens = self.tokenizer.encode_chat(messages, self.policy.thinking_mode)
        # A row can spell out an added token that the model has no embedding for.
        if 0 < len(tokens) <= self._room and max(tokens) < self.tokenizer.embeddings:
            row = seed % rows if rows else None
            return Prompt(problem, np.array(tokens, np.int32), env, messages, row, stage, images)
        return None

    def _stage(self, env: Environment, problem: Problem) -> Stage | None:
        policy = self.policy
        if not (policy.episode and defines_play(type(env))):
            return None
        opening = opening_of(env, problem, policy.system_prompt)
        return Stage(env, problem, policy, policy.episode, self.template, opening)


async def _replay_all(episodes: Sequence[tuple[Stage, int, Episode]]) -> list[Episode]:
    replays = [asyncio.create_task(replay_episode(*episode)) for episode in episodes]
    try:
        return list(await asyncio.gather(*replays))
    finally:
        cancel(replays)


def _require_same_prompts(whole: Environment, shown: Environment) -> None:
    """Refuse an environment whose prompts need what it does not publish."""
    rows = len(whole.data.train)
    for seed in range(0, rows, -(-rows // _COMPARED_ROWS)):
        expected, fault = whole.problem(seed, "train").messages, "gives another prompt"
        try:
            if shown.problem(seed, "train").messages == expected:
                continue
        except Exception as error:  # noqa: BLE001 (it is another package's)
            fault = f"raises {error!r:.100}"
        raise ConfigError(
            f"{whole.id} {fault} when its private columns are empty and it is not started, as on "
            "miners: take what problem_of needs out of private_columns"
        )


def _require_format(env: Environment, mode: ThinkingMode) -> None:
    """Refuse a plug-in that would ask for an answer in one format, and read it in another."""
    under_tags, style = type(env)(mode, env.variant, env.data), env.thinking_mode
    under_tags.start()
    problem, former = env.problem(0, "train"), under_tags.problem(0, "train")
    completions = [marked(each, problem.answer) for each in (mode, style)]
    before = [grade_text(under_tags, former, completion).success for completion in completions]
    after = [grade_text(env, problem, completion).success for completion in completions]
    if problem.messages == former.messages:
        if after == before:
            log.warning("%s writes its own prompts, so the answer format does not apply", env.id)
            return
    elif after[1] or not before[0]:
        return
    raise ConfigError(
        f"{env.id} does not follow the answer format {format_of(style)}: use tags, or have it "
        "pass self.thinking_mode to both chat and read_reply"
    )
