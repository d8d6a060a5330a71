"""A run as one page of HTML, with charts as SVG, which need no script."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from html import escape
from itertools import repeat
from typing import Any

import jinja2
from markupsafe import Markup

from grail.envs.play import PlayedEpisode
from grail.generate.transcript import Turn, turns_of
from grail.model.messages import image_urls, text_of
from grail.ops.export import SealedGroup
from grail.ops.market import WindowMarket, used_share
from grail.telemetry.logs import printable

Points = Sequence[tuple[float, float]]

# Okabe and Ito's, which stay apart for the colour-blind.
COLORS = ("#0072b2", "#009e73", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9")
_WIDTH, _HEIGHT = 520, 250
_LEFT, _RIGHT, _TOP, _BOTTOM = 46, 12, 12, 36
_LEGEND_LINE, _LETTER = 18, 6.6


@dataclass(frozen=True)
class ShownRollout:
    """An episode as the page shows it."""

    # Each call: its turn if it is an agent's, and each token's text and margin, over the limit.
    calls: list[tuple[Turn | None, list[tuple[str, float]]]]
    verdict: str
    reward: float | None


@dataclass(frozen=True)
class ShownGroup:
    """A miner's group as the page shows it."""

    miner: str
    window: int
    question: str
    rollouts: list[ShownRollout]
    images: Sequence[str] = ()  # of a one-turn prompt, as data URLs

    @classmethod
    def of(cls, miner: str, sealed: SealedGroup) -> "ShownGroup":
        """Spell out a group's verified episodes."""
        task, assignment = sealed.task, sealed.assignment
        limit, rollouts = task.policy.tolerances.margin_limit(task.policy.sampling), []
        for slot, result in enumerate(sealed.results):
            episode, breaches = result.episode, result.verdict.breaches
            grade = sealed.grades[slot] if sealed.grades else None
            calls: list[tuple[Turn | None, list[int]]]
            if isinstance(episode, PlayedEpisode):
                calls = [(t, t.completion_tokens) for t in turns_of(episode, grade, task.template)]
            else:
                calls = [(None, episode.completions.tolist())]
            margins = result.scores.margins if result.scores else None
            shares = repeat(0.0) if margins is None else iter((margins / limit).tolist())
            pieces = [(t, [(p, next(shares)) for p in task.tokenizer.pieces(c)]) for t, c in calls]
            verdict = str(breaches[0]) if breaches else "accepted"
            reward = grade.reward if grade else result.verdict.reward
            rollouts.append(ShownRollout(pieces, verdict, reward))
        prompt = task.assigned_prompt(assignment, sealed.group.number)
        question = text_of(prompt.messages[-1]["content"])
        images = [] if prompt.stage else image_urls(prompt.messages)
        return cls(miner, assignment.window, question, rollouts, images)


@dataclass(frozen=True)
class Page:
    """All that the page shows."""

    summary: Mapping[str, Any]  # of summary.json
    rewards: Mapping[str, Points]
    weights: Mapping[str, Points]
    verdicts: Mapping[str, Sequence[tuple[int, str, str]]]  # by miner: window, kind, words
    megabytes: Mapping[str, Points]
    seconds: Mapping[str, float]  # by stage, in a window
    groups: Sequence[ShownGroup]
    markets: Mapping[int, WindowMarket] = field(default_factory=dict)  # by window

    def html(self) -> str:
        """Render the page."""
        shown = _market_figures(self.markets) if self.markets else None
        return render("report.html", **vars(self), market=shown)


def _market_figures(markets: Mapping[int, WindowMarket]) -> dict[str, object]:
    def line(name: str, scale: int = 1) -> Points:
        values = ((number, getattr(market, name)) for number, market in markets.items())
        return [(number, scale * value) for number, value in values if value is not None]

    last = markets[max(markets)]
    outputs = [last.demand * quarters / 4 for quarters in range(17)]
    return {
        "work": {"supply": line("supply"), "demand": line("demand"), "trained on": line("trained")},
        "shares": {
            "of paid work trained on": line("used_share", 100),
            "of groups flat": line("flat_share", 100),
        },
        "used_share": used_share(markets.values()),
        "forecast": {"weight, in percent": [(w, 100 * last.weight_for(w)) for w in outputs]},
    }


def render(template: str, /, **values: object) -> str:
    """Fill one of this package's templates. Jinja escapes all of it but our own charts."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("grail", "ops"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
    )
    return environment.get_template(template).render(
        values, chart=lambda series, x_label="window": Markup(line_chart(series, x_label))
    )


def _as_text(value: object) -> object:
    """Replace control characters and right-to-left marks, which escaping leaves in."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(map(printable, value.split("\n")))
    return value


def line_chart(series: Mapping[str, Points], x_label: str) -> str:
    """Draw lines on a vertical axis that includes 0. Every second is dashed, so equal ones show."""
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
    """Return round numbers that span the range in at most about seven steps."""
    span = high - low or 1
    unit = 10 ** math.floor(math.log10(span / 6))
    step = max(whole, next(unit * n for n in (1, 2, 5, 10) if span / (unit * n) <= 6))
    first = math.floor(low / step + 1e-9)
    last = max(first + 1, math.ceil(high / step - 1e-9))
    return [round(n * step, 12) for n in range(first, last + 1)]
