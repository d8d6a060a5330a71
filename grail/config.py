"""The base of every component's config, whose fields are the flat names of its settings."""

import re
from pathlib import Path
from typing import Annotated, Any, Self, cast, get_args

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from grail.runtime.files import expand_home


def setting(default: object, meaning: str, **limits: Any) -> Any:
    """Declare a setting. `meaning` is its row in the manual."""
    return Field(default, description=meaning, **limits)


def variable_name(field: str) -> str:
    """Return a setting's variable. Those of chain, wallet and bucket have their usual names."""
    if field == "netuid" or field.startswith(("r2_", "wandb_")):
        return field.upper()
    of_bittensor = field.startswith(("wallet_", "network", "chain_endpoint", "archive_endpoints"))
    return ("BT_" if of_bittensor else "GRAIL_") + field.upper()


def _lower(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:(0|[1-9][0-9]?))?", name):
        raise ValueError("must be cpu, cuda or cuda:N")
    return name


def _listed(value: object) -> object:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int) else value


AnyCase = BeforeValidator(_lower)
Listed = BeforeValidator(_listed)
Folder = Annotated[Path, AfterValidator(lambda path: expand_home(path).absolute())]
DeviceName = Annotated[str, AfterValidator(_device), AnyCase]


class Config(BaseSettings):
    """One component's settings. The command's `Settings` inherits from all of them."""

    model_config = SettingsConfigDict(
        frozen=True, allow_inf_nan=False, str_strip_whitespace=True, hide_input_in_errors=True
    )

    @classmethod
    def of(cls, settings: "Config") -> Self:
        """Copy this config's own fields out of a wider one, leaving its secrets behind.

        The copy still knows which of them were set.
        """
        values = {name: getattr(settings, name) for name in cls.model_fields}
        return cast(Self, cls.model_construct(settings.model_fields_set & values.keys(), **values))

    @field_validator("*", mode="before")
    @classmethod
    def _booleans_are_no_numbers(cls, value: object, info: ValidationInfo) -> object:
        kind = cls.model_fields[str(info.field_name)].annotation
        items = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(item, bool) for item in items) and bool not in (kind, *get_args(kind)):
            raise ValueError("cannot be true or false")
        return value

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # `load_settings` merges the sources, so that an error can say where its value came from.
        return (init_settings,)
