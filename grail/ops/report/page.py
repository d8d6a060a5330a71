"""What the page shows, and its rendering. Jinja escapes all of it but our own charts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from grail.ops.report.chart import Points, line_chart
from grail.ops.sealed import Sealed
from grail.protocol.judging import margin_limit
from grail.telemetry.logs import printable


@dataclass(frozen=True)
class ShownRollout:
    tokens: list[tuple[str, float]]  # each one's text, and its margin as a share of the limit
    verdict: str
    reward: float | None


@dataclass(frozen=True)
class ShownGroup:
    miner: str
    window: int
    question: str
    rollouts: list[ShownRollout]

    @classmethod
    def of(cls, miner: str, sealed: Sealed) -> "ShownGroup":
        task, assignment = sealed.verifier.task, sealed.submission.assignment
        limit, rollouts = margin_limit(task.policy.tolerances, task.policy.sampling), []
        for rollout, result in zip(sealed.group.rollouts, sealed.results, strict=False):
            ids = rollout.tokens.tolist()
            margins = result.scores.margins if result.scores else None
            shares = [0.0] * len(ids) if margins is None else (margins / limit).tolist()
            tokens = list(zip(task.tokenizer.pieces(ids), shares, strict=True))
            verdict = str(result.breaches[0]) if result.breaches else "accepted"
            rollouts.append(ShownRollout(tokens, verdict, result.reward))
        messages = task.assigned_prompt(assignment, sealed.group.number).problem.messages
        return cls(miner, assignment.window, messages[-1]["content"], rollouts)


@dataclass(frozen=True)
class Page:
    summary: Mapping[str, Any]  # of summary.json
    rewards: Mapping[str, Points]
    weights: Mapping[str, Points]
    verdicts: Mapping[str, Sequence[tuple[int, str, str]]]  # by miner: window, kind, words
    megabytes: Mapping[str, Points]
    seconds: Mapping[str, float]  # by stage, in a window
    groups: Sequence[ShownGroup]

    def html(self) -> str:
        environment = jinja2.Environment(
            autoescape=True, undefined=jinja2.StrictUndefined, finalize=_as_text
        )
        template = environment.from_string(
            files(__package__).joinpath("page.html").read_text("utf-8")
        )
        return template.render(
            vars(self), chart=lambda series: Markup(line_chart(series, "window"))
        )


def _as_text(value: object) -> object:
    """Escaping leaves control characters, which a terminal or a right-to-left mark would obey."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return "\n".join(map(printable, value.split("\n")))
    return value
