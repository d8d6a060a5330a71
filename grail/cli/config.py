"""`grail config`: the settings in force, and where each came from."""

import json
from collections.abc import Mapping

from pydantic import SecretStr

from grail.cli.options import Role
from grail.cli.settings import Settings
from grail.cli.settings.miner import MinerSettings
from grail.cli.settings.node import ValidatorSettings
from grail.cli.settings.policy import PolicySettings
from grail.cli.settings.trainer import TrainerSettings
from grail.config import Config, variable_name
from grail.telemetry.logs import printable

_MASK = "********"
_OWNERS: dict[type[Config], Role] = {
    MinerSettings: "miner",
    ValidatorSettings: "validator",
    PolicySettings: "trainer",
    TrainerSettings: "trainer",
}


def print_config(settings: Settings, origins: Mapping[str, str], role: Role, as_json: bool) -> None:
    others = {f for group, owner in _OWNERS.items() if owner != role for f in group.model_fields}
    rows = {
        variable_name(field): {
            "value": _shown(getattr(settings, field)),
            "source": origins.get(field, "by default"),
        }
        for field in sorted(Settings.model_fields.keys() - others, key=variable_name)
    }
    if as_json:
        print(json.dumps(rows))
        return
    for name, row in rows.items():
        print(printable(f"{name + '=' + row['value']:<60}  # {row['source']}"))


def _shown(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(_shown, value))
    if isinstance(value, SecretStr):
        return _MASK
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
