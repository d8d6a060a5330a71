"""The settings of the operator's own graders. No policy, and no `model_dump`, holds them."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, SecretStr

from grail.config import Config, setting


def _api_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("must look like http://127.0.0.1:8000/v1")
    if parts.username is not None or parts.query or not url.isascii() or not url.isprintable():
        raise ValueError("must be a plain URL: a key goes in GRAIL_JUDGE_KEY")
    return url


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
