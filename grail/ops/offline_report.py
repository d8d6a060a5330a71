"""An offline run as one page of HTML, from its events and its last round."""

from collections.abc import Iterable, Mapping
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from grail.ops.report import Points, render
from grail.protocol.errors import ConfigError
from grail.runtime.files import staged
from grail.telemetry.events import EventReader
from grail.trainer.rounds import Rounds

_SHOWN_GROUPS = 8
_SHOWN_SLOTS = 4


def write_offline_report(folder: Path, target: Path) -> None:
    """Write the page of an offline run, which may still be under way."""
    reader = EventReader(folder)
    events = reader.new()

    def series(event: str, field: str, by: str = "step") -> Points:
        return _points((e for e in events if e["event"] == event), by, field)

    sampled, held_out = series("sampled", "reward", "window"), series("evaluated", "mean_reward")
    if not sampled and not held_out:
        raise ConfigError(f"{reader.path} records no round yet: let the run finish one")
    rounds = Rounds(folder)
    last = next(rounds.read(rounds.numbers()[::-1]), None)
    groups = groupby(last.rollouts if last else (), key=lambda rollout: rollout.group)
    entropy = series("trained", "entropy")
    page = render(
        "offline_report.html",
        name=folder.name,
        rounds=sampled[-1][0] if sampled else 0,
        steps=entropy[-1][0] if entropy else 0,
        stopped=next((e.get("why") for e in reversed(events) if e["event"] == "stopped"), None),
        held_out=held_out,
        evaluations={"mean reward": held_out, "pass@1": series("evaluated", "pass@1")},
        rewards={"mean reward of all rollouts": sampled},
        entropy={"entropy": entropy},
        gradients={"before clipping": series("trained", "gradient_norm")},
        last=last,
        groups=[list(islice(group, _SHOWN_SLOTS)) for _, group in islice(groups, _SHOWN_GROUPS)],
    )
    with staged(target) as draft:
        draft.write_text(page, encoding="utf-8")


def _points(events: Iterable[Mapping[str, Any]], x_field: str, y_field: str) -> Points:
    """Return a field's values, less those that a restart from an earlier save has undone."""
    points: list[tuple[float, float]] = []
    for event in events:
        x, y = event.get(x_field), event.get(y_field)
        if isinstance(x, int) and isinstance(y, int | float) and abs(y) < float("inf"):
            while points and points[-1][0] >= x:
                points.pop()
            points.append((x, y))
    return points
