"""Rewrites the tables of docs/settings.md from the settings' models.

.venv/bin/python -m tools.settings_doc
"""

from pathlib import Path

from pydantic.fields import FieldInfo

from grail.cli.settings import LocalnetSettings, Settings
from grail.config import variable_name

PAGE = Path(__file__).parent.parent / "docs" / "settings.md"
MARK = "<!-- The rest is written by tools/settings_doc.py. -->"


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


def page() -> str:
    lines = [PAGE.read_text().partition(MARK)[0] + MARK]
    for group in Settings.__bases__:
        lines += ["", f"## {group.__doc__}", "", "| Variable | Default | Range | Meaning |"]
        lines.append("|---|---|---|---|")
        for name, field in group.model_fields.items():
            default, local = field.default, LocalnetSettings.model_fields[name].default
            shown = _shown(default) + ("" if local == default else f" ({_shown(local)})")
            cells = (f"`{variable_name(name)}`", shown, _range(field), field.description)
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
