"""Rewrites the tables of docs/settings.md from the settings' models.

.venv/bin/python -m tools.settings_doc
"""

from pathlib import Path

from pydantic.fields import FieldInfo

from grail.cli.settings import LocalnetSettings, Settings
from grail.config import variable_name
from grail.envs.config import AdapterConfig, GraderConfig
from grail.miner.config import MinerConfig
from grail.model.device import DeviceConfig
from grail.network.config import NetworkConfig
from grail.node.config import NodeConfig
from grail.rl.config import TrainConfig
from grail.telemetry.config import TelemetryConfig
from grail.trainer.config import PolicyConfig, RunConfig
from grail.validator.config import ValidatorConfig

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
MARK = "<!-- The rest is written by tools/settings_doc.py. -->"
# A setting is listed in the section of the narrowest config that has it.
SECTIONS = {
    "Every role": (NodeConfig, DeviceConfig),
    "Live network": (NetworkConfig,),
    "Miner": (MinerConfig,),
    "Validator": (ValidatorConfig,),
    "Policy (set on the trainer)": (PolicyConfig,),
    "Trainer": (RunConfig, TrainConfig),
    "Your own graders": (GraderConfig,),
    "Environments of other libraries": (AdapterConfig,),
    "Telemetry": (TelemetryConfig,),
}


def _shown(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    return "" if value in (None, (), "") else f"`{value}`"


def _range(field: FieldInfo) -> str:
    bounds = {
        name: getattr(rule, name)
        for rule in field.metadata
        for name in ("ge", "gt", "le", "lt")
        if hasattr(rule, name)
    }
    words = {"ge": "from", "gt": "above", "le": "to", "lt": "below"}
    return " ".join(f"{words[name]} {bounds[name]:,}" for name in words if name in bounds)


def _owner(name: str) -> type:
    having = (c for configs in SECTIONS.values() for c in configs if name in c.model_fields)
    return min(having, key=lambda config: len(config.model_fields))


def page() -> str:
    """Return the page, with its tables as the configs give them."""
    owners = {name: _owner(name) for name in Settings.model_fields}
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for title, configs in SECTIONS.items():
        lines += ["", f"## {title}", "", "| Variable | Default | Range | Meaning |"]
        lines.append("|---|---|---|---|")
        for name in (n for config in configs for n in config.model_fields if owners[n] is config):
            field = Settings.model_fields[name]
            default, local = field.default, LocalnetSettings.model_fields[name].default
            shown = _shown(default) + ("" if local == default else f" ({_shown(local)})")
            cells = (f"`{variable_name(name)}`", shown, _range(field), field.description)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
