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
    require_taker((env.id for env in takers), config)
    for env in takers:
        env.equip(config)


def require_taker(env_ids: Iterable[str], config: GraderConfig) -> None:
    """Refuse a grader that none of these environments would use."""
    if config.grader and "function" not in env_ids:
        raise ConfigError("--grader is for --env function: add that, or leave out the grader")
