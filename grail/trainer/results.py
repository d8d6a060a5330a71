"""What the trainer's own grading found in one window, and how far each part can be trusted."""

from collections.abc import Collection
from statistics import fmean
from typing import NamedTuple

from grail.envs.grading import GradeByRole
from grail.envs.task import Prompt
from grail.generate.graded import GradedGroup
from grail.protocol.policy import Policy
from grail.trainer.grades import Grades, GroupGrades
from grail.trainer.outliers import Trial
from grail.window import WindowContext


class Result(NamedTuple):
    """One group's problem and grades, without its tokens."""

    hotkey: str
    policy: Policy
    prompt: Prompt
    stored: GroupGrades

    @property
    def is_flat(self) -> bool:
        by_role = {pair for rewards in self.stored.role_rewards for pair in rewards.items()}
        return len(set(self.stored.rewards)) == 1 and len(by_role) == len(dict(by_role))


class Results:
    """The graded groups of a window, each of which had at least one slot verified."""

    def __init__(self, context: WindowContext) -> None:
        self.context = context
        self.doubted: set[str] = set()  # miners whose verdicts would cost them credit
        self._results: dict[tuple[str, int], Result] = {}

    def __len__(self) -> int:
        return len(self._results)

    def add(self, hotkey: str, graded: GradedGroup, trained: bool) -> None:
        """Record a group that has passed its checks."""
        context, group = self.context, graded.group
        by_role = tuple(
            dict(g.rewards) if isinstance(g, GradeByRole) else {} for g in graded.grades
        )
        stored = GroupGrades(
            number=group.number,
            env=graded.prompt.env,
            work=context.revision.group_work(group, context.policy),
            rewards=tuple(float(grade.reward) for grade in graded.grades),
            successes=tuple(bool(grade.success) for grade in graded.grades),
            role_rewards=by_role if any(by_role) else (),
            trained=trained,
        )
        self._results[hotkey, group.number] = Result(hotkey, context.policy, graded.prompt, stored)

    def drop(self, hotkey: str) -> None:
        """Forget a miner's groups."""
        self._results = {key: r for key, r in self._results.items() if r.hotkey != hotkey}

    def all(self) -> list[Result]:
        """Return the groups, in an order that no bucket's speed decides."""
        return [self._results[key] for key in sorted(self._results)]

    def trusted(self, left_out: Collection[str]) -> list[Result]:
        """Return those that may speak for their rows."""
        return [r for r in self.all() if r.hotkey not in left_out and r.hotkey not in self.doubted]

    def trials(self) -> list[Trial]:
        """Return each group's mean reward, for comparing the miners."""
        return [Trial(r.hotkey, r.stored.env, fmean(r.stored.rewards)) for r in self.all()]

    def document(self, trainer: str) -> Grades:
        """Return the grades as they are stored."""
        miners: dict[str, list[GroupGrades]] = {}
        for result in self.all():
            miners.setdefault(result.hotkey, []).append(result.stored)
        own = {hotkey: tuple(groups) for hotkey, groups in miners.items()}
        return Grades(hotkey=trainer, window=self.context.window, miners=own)
