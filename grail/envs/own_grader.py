"""Environments whose grader is the operator's own, and never leaves the operator's machine.

The policy names only the environment and its rows, which is enough to make the prompts.
"""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from grail.envs.base import Environment, Fields, Row
from grail.envs.config import GraderConfig
from grail.envs.custom import Custom, details_of
from grail.envs.data.layouts import read_question
from grail.protocol.errors import ConfigError


class OwnGrader(Custom):
    """The operator's prompts in any of `custom`'s layouts, in which answers are optional."""

    former_versions = ()
    variants = ()
    trainer_only = True

    @abstractmethod
    def equip(self, config: GraderConfig) -> None:
        """Prepare the grader. Only a node that grades calls this."""

    @classmethod
    def read_row(cls, fields: Fields, variant: str | None) -> Row:
        question = read_question(fields, needs_answer=False)
        details = details_of(question) | {"answers": question.answers}
        return Row(prompt=question.text, answer=next(iter(question.answers), ""), details=details)

    def _variant(self, details: Mapping[str, Sequence[str]]) -> str:
        return "auto"


def equip(envs: Iterable[Environment], config: GraderConfig) -> None:
    """Give the operator's graders to those of these environments that take one."""
    takers = [env for env in envs if isinstance(env, OwnGrader)]
    if config.grader and all(env.id != "function" for env in takers):
        raise ConfigError("--grader is for --env function: add that, or leave out the grader")
    for env in takers:
        env.equip(config)
