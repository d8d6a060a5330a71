"""The base of all JSON records, and the one place where foreign JSON is parsed."""

from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from grail.protocol.errors import MalformedError

Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Address = Annotated[str, Field(pattern=r"^[1-9A-HJ-NP-Za-km-z]{46,48}$")]
Count = Annotated[int, Field(ge=0, lt=2**53)]


class Record(BaseModel):
    """An immutable record that refuses unknown fields, wrong types and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", strict=True, allow_inf_nan=False)


_BYTES_PER_VALUE = 32
_Model = TypeVar("_Model", bound=BaseModel)


def parse_json(model: type[_Model], data: bytes, what: str, limit: int = 1 << 20) -> _Model:
    """Parse another party's JSON, or raise a `MalformedError` that names it as `what`.

    `limit` is in bytes. It also bounds the values, since parsing costs by the value.
    """
    if len(data) > limit:
        raise MalformedError(f"{what} is over its limit of {limit:,} bytes")
    if sum(map(data.count, (b",", b"[", b"{"))) > limit // _BYTES_PER_VALUE:
        raise MalformedError(f"{what} has over {limit // _BYTES_PER_VALUE:,} values")
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        raise MalformedError(f"{what} is malformed: {describe(error)}") from None


def describe(error: ValidationError) -> str:
    """State the first problem on one short line, without the value: it may be huge or secret."""
    first = error.errors()[0]
    where = ".".join(str(part)[:40] for part in first["loc"])
    message = first["msg"].removeprefix("Value error, ")[:200]
    return f"{where}: {message}" if where else message
