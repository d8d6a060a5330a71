"""Grading an episode, with a reward for each role that the model has played."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from grail.envs.base import Environment, Grade, Problem
from grail.envs.faults import describe_fault, warn_of_fault
from grail.envs.play import PlayedEpisode
from grail.protocol.episode import Episode
from grail.protocol.errors import GrailError, OutageError

if TYPE_CHECKING:  # it imports transformers
    from grail.model.tokenizer import Tokenizer


@dataclass(frozen=True)
class GradeByRole(Grade):
    """An episode's grade is its first role's. The mean of a zero-sum game would say nothing."""

    rewards: Mapping[str, float] = field(default_factory=dict)


def reward_of(grade: Grade, role: str) -> float:
    """Return the reward of one role in a graded episode."""
    return grade.rewards.get(role, grade.reward) if isinstance(grade, GradeByRole) else grade.reward


def grade_episode(
    env: Environment, key: str, problem: Problem, episode: Episode, tokenizer: "Tokenizer"
) -> Grade:
    """Grade an episode's outcome, or its one reply. Raises `OutageError` if the grader fails."""
    if not isinstance(episode, PlayedEpisode):
        text = tokenizer.decode(episode.call.completion.tolist())
        episode = PlayedEpisode(episode.calls, outcome=text)
    return grade_outcome(env, key, problem, episode)


def grade_outcome(env: Environment, key: str, problem: Problem, episode: PlayedEpisode) -> Grade:
    """Grade what `play` has returned, as `grade_episode` does."""
    if episode.had_outage:
        raise OutageError(f"{key} cannot play: {episode.error}")
    try:
        given = env.grade(problem, episode.outcome)
    except GrailError:
        raise
    except Exception as error:  # it may be another package's
        if episode.ending == "returned" or episode.outcome is not None:
            raise OutageError(f"the grader of {key} failed: {describe_fault(error)}") from error
        warn_of_fault(f"an unfinished episode gets 0, since {key} cannot grade None", error)
        return Grade(0.0, success=False)

    played = {call.role for call in episode.calls}
    roles = [role for role in env.roles if role in played]
    grades = [given.get(role) if isinstance(given, Mapping) else given for role in roles]
    checked = [_checked(grade, key, role) for grade, role in zip(grades, roles, strict=True)]
    first = checked[0]
    if len(roles) == 1:
        return first
    rewards = {role: grade.reward for role, grade in zip(roles, checked, strict=True)}
    return GradeByRole(first.reward, first.success, first.parts, first.clock_share, rewards)


def _checked(grade: Grade | None, key: str, role: str) -> Grade:
    if grade is None or not hasattr(grade, "reward"):
        raise OutageError(f"the grader of {key} gave {grade!r:.60} for {role}, and no Grade")
    if not math.isfinite(grade.reward):
        raise OutageError(f"the grader of {key} gave the reward {grade.reward}")
    return grade
