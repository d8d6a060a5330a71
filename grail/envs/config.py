"""The settings of the operator's own graders and adapters.

No policy holds them, and no `model_dump` holds a grader's.
"""

import os
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, SecretStr

from grail.config import Config, setting, variable_name


def _api_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must look like http://127.0.0.1:8000/v1")
    if parts.username is not None or parts.query or not url.isascii() or not url.isprintable():
        raise ValueError("must be a plain URL: a key goes in GRAIL_JUDGE_KEY")
    return url


def _server_url(url: str) -> str:
    try:
        return _api_url(url)
    except ValueError:
        raise ValueError("must look like http://127.0.0.1:8000") from None


def _header_value(key: SecretStr) -> SecretStr:
    if not (key.get_secret_value().isascii() and key.get_secret_value().isprintable()):
        raise ValueError("must be printable ASCII")
    return key


class GraderConfig(Config):
    """What the environments `function` and `judge` grade with."""

    grader: str | None = setting(
        None, "The [function](answers.md#a-function) of `function`, as `FILE[:NAME]`", exclude=True
    )
    grader_seconds: float = setting(
        120, "The deadline of one call to that function, or to the judge", gt=0, le=3600
    )
    judge_url: Annotated[str, AfterValidator(_api_url)] | None = setting(
        None, "The [judge's](answers.md#a-judge) OpenAI-compatible API", exclude=True
    )
    judge_model: str | None = setting(None, "The model to ask for there", exclude=True)
    judge_key: Annotated[SecretStr, AfterValidator(_header_value)] | None = setting(
        None, "That API's key", exclude=True
    )
    judge_rubric: str = setting(
        "", "What makes a reply good. By default, that it is correct", exclude=True
    )
    judge_requests: int = setting(8, "Requests to the judge at once", ge=1, le=1024)


class AdapterConfig(Config):
    """What the environments `openenv` and `verifiers` run.

    A policy opens environments, here and in child processes, so these reach them as variables.
    """

    openenv_url: Annotated[str, AfterValidator(_server_url)] | None = setting(
        None, "This node's own [OpenEnv server](agents.md#other-libraries)"
    )
    verifiers_taskset: str | None = setting(
        None, "The trainer's installed [task set](agents.md#other-libraries)"
    )
    verifiers_config: str = setting("", "That task set's options, as a JSON object")

    def share(self) -> None:
        """Put those that are set into this process's variables."""
        for field in AdapterConfig.model_fields:
            if value := getattr(self, field):
                os.environ[variable_name(field)] = value

    @classmethod
    def shared(cls) -> Self:
        """Return what `share` has left."""
        values = {field: os.environ.get(variable_name(field)) for field in cls.model_fields}
        return cls.model_validate({field: value for field, value in values.items() if value})
