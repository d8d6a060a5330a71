"""The figure and the tables of docs/trainer.md, from the records of `research.training`.

.venv/bin/python -m research.plots
"""

import json
from pathlib import Path
from statistics import fmean

from grail.ops.report import line_chart
from research.records import RESULTS

FIGURE = Path(__file__).parent.parent / "docs" / "images" / "objectives.svg"
LAST_ROUNDS = 2


def mean_curve(runs: list[dict]) -> list[tuple[float, float]]:
    rounds = zip(*(run["rewards"] for run in runs), strict=False)
    return [(fmean(s for s, _ in points), fmean(r for _, r in points)) for points in rounds]


if __name__ == "__main__":
    for comparison in ("objectives", "diloco"):
        records = json.loads((RESULTS / f"{comparison}.json").read_text())
        if comparison == "objectives":
            curves = {f"{name}: mean reward": mean_curve(runs) for name, runs in records.items()}
            FIGURE.write_text(line_chart(curves, "step") + "\n")
        for name, runs in records.items():
            ends = [fmean(reward for _, reward in run["rewards"][-LAST_ROUNDS:]) for run in runs]
            sent = fmean([size for run in runs for size in run["sync_bytes"]] or [0])
            print(f"| `{name}` | {', '.join(f'{end:.2f}' for end in ends)} | {sent / 1e6:.0f} |")
