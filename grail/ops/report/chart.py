"""Line charts as SVG, which need no script."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from grail.telemetry.logs import printable

Points = Sequence[tuple[float, float]]

# Okabe and Ito's, which stay apart for the colour-blind.
COLORS = ("#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9")
_WIDTH, _HEIGHT = 520, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 12, 12, 36
_LEGEND_LINE, _LETTER = 18, 6.6


def line_chart(series: Mapping[str, Points], x_label: str) -> str:
    """The vertical axis includes 0. Later lines are dashed, so that equal ones both show."""
    xs, ys = ([p[axis] for points in series.values() for p in points] or [0] for axis in (0, 1))
    x_ticks, y_ticks = _ticks(min(xs), max(xs), whole=True), _ticks(min(0, *ys), max(ys))
    low, high = min(xs), max(max(xs), min(xs) + 1)

    def across(x: float) -> float:
        return round(_LEFT + (x - low) / (high - low) * (_WIDTH - _LEFT - _RIGHT), 1)

    def down(y: float) -> float:
        share = (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0])
        return round(_TOP + share * (_HEIGHT - _TOP - _BOTTOM), 1)

    parts = [_text(_WIDTH / 2, _HEIGHT - 4, x_label, "middle")]
    parts += [
        _text(across(x), _HEIGHT - 20, f"{x:g}", "middle") for x in x_ticks if low <= x <= high
    ]
    for y in y_ticks:
        parts.append(f'<path d="M{_LEFT} {down(y)}H{_WIDTH - _RIGHT}" stroke="#e3e6ea"/>')
        parts.append(_text(_LEFT - 7, down(y) + 4, f"{y:g}", "end"))
    bottom: float = _HEIGHT
    for n, (x, bottom) in enumerate(_legend_places(list(series))):
        name, points = list(series.items())[n]
        pen = f'fill="none" stroke="{COLORS[n % len(COLORS)]}" stroke-width="2.2"'
        pen += ' stroke-dasharray="7 5"' if n % 2 else ""
        path = " ".join(f"{across(x)},{down(y)}" for x, y in (*points, *points[-1:]))
        parts.append(
            f'<polyline points="{path}" stroke-linecap="round" stroke-linejoin="round" {pen}/>'
        )
        parts.append(
            f'<path d="M{x} {bottom - 4}h19" {pen}/>' + _text(x + 24, bottom, name, "start")
        )
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {bottom + 8}" role="img" '
        'font-family="sans-serif" font-size="12" fill="#4a5160">'
        f'<rect width="100%" height="100%" fill="#fff"/>{"".join(parts)}</svg>'
    )


def _text(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(printable(text))}</text>'


def _legend_places(names: Sequence[str]) -> Iterator[tuple[float, float]]:
    x, y = float(_LEFT), _HEIGHT + _LEGEND_LINE
    for name in names:
        width = round(40 + _LETTER * len(name))
        if x > _LEFT and x + width > _WIDTH:
            x, y = _LEFT, y + _LEGEND_LINE
        yield x, y
        x += width


def _ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """Round numbers that span the range in at most about seven steps."""
    span = high - low or 1
    unit = 10 ** math.floor(math.log10(span / 6))
    step = max(whole, next(unit * n for n in (1, 2, 5, 10) if span / (unit * n) <= 6))
    first = math.floor(low / step + 1e-9)
    last = max(first + 1, math.ceil(high / step - 1e-9))
    return [round(n * step, 12) for n in range(first, last + 1)]
