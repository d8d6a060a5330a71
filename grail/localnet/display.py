"""The run on screen: a live table on a terminal, plain lines anywhere else."""

from collections import Counter
from typing import Any, Self

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from grail.localnet.observer import WindowView
from grail.localnet.plan import Node
from grail.protocol.verdict import Outcome
from grail.telemetry.logs import printable

_FRAME_LINES = 6  # the table's heading and the status line


class Display:
    """Shows a run's progress. As a context manager, it owns the terminal's live table."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._windows: list[WindowView] = []
        self._status = ""
        self._live = Live(console=console, transient=True, refresh_per_second=4)

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live.is_started:
            self._live.stop()
            if self._windows:
                self._console.print(_window_table(self._windows))

    def say(self, text: str) -> None:
        """Print a line."""
        self._console.print(Text(printable(text)), soft_wrap=True)

    def status(self, text: str) -> None:
        """Say what is going on, on a terminal only."""
        if text != self._status:
            self._status = text
            self._redraw()

    def window(self, view: WindowView) -> None:
        """Show a window that has been audited."""
        self._windows.append(view)
        if self._live.is_started:
            self._redraw()
            return
        reward, size, rate = _figures(view)
        self.say(f"window {view.number}: reward {reward}, checkpoint {size}, {rate} tokens/s")
        if market := view.market:
            used = (
                "" if market.used_share is None else f", {market.used_share:.0%} of it trained on"
            )
            self.say(
                f"  market: supply {market.supply:,.0f} for a demand of {market.demand:,}{used}"
            )
        for node, weight in view.weights.items():
            self.say(f"  {node.label}: {verdict_words(view, node)}, weight {weight:.3g}")

    def summary(self, summary: dict[str, Any]) -> None:
        """Print the miners' results, and what was learned."""
        counts = ["accepted", "rejected"]
        counts += ["work"] if any(miner["work"] for miner in summary["miners"]) else []
        table = _table("miner", "cheat", *counts, "weight", "why")
        for miner in summary["miners"]:
            why = miner["last_failure"] or ", ".join(miner["reasons"])
            cells = (miner[key] for key in ("name", "cheat", *counts))
            _add_row(table, *cells, f"{miner['weight']:.3g}", why)
        self._console.print(table)
        if summary["used_share"] is not None:
            self.say(f"The trainer learned from {summary['used_share']:.0%} of the paid work.")
        before, after = summary["eval"]["before"], summary["eval"]["after"]
        steps = summary["checkpoints"][-1]["step"]
        self.say(f"Held-out reward: {before:.2f} before, {after:.2f} after {steps} steps.")

    def _redraw(self) -> None:
        newest = self._windows[-max(1, self._console.height - _FRAME_LINES) :]
        spinner = Spinner("dots", Text(self._status))
        self._live.update(Group(_window_table(newest), spinner) if newest else spinner)


def _window_table(windows: list[WindowView]) -> Table:
    table = _table("window", "accepted", "rejected", "weights %", "reward", "checkpoint", "tok/s")
    for view in windows:
        rejected = []
        for node, audit in view.audits.items():
            if checks := Counter(breach.check for breach in audit.breaches()):
                count = audit.count(Outcome.REJECTED) or "all"
                rejected.append(f"{node.name}: {count} {'+'.join(checks)}")
        _add_row(
            table,
            view.number,
            sum(audit.count(Outcome.ACCEPTED) for audit in view.audits.values()),
            "\n".join(rejected) or 0,
            " ".join(f"{100 * weight:.2g}" for weight in view.weights.values()),
            *_figures(view),
        )
    return table


def _table(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def _add_row(table: Table, *cells: object) -> None:
    """Add cells as `Text`, so that nothing in a cell is read as markup."""
    lines = (str("-" if cell in (None, "") else cell).split("\n") for cell in cells)
    table.add_row(*(Text("\n".join(map(printable, cell))) for cell in lines))


def _figures(view: WindowView) -> tuple[str, str, str]:
    return (
        "-" if view.reward is None else f"{view.reward:.2f}",
        f"{view.checkpoint_bytes / 1e6:.1f} MB",
        "-" if view.tokens_per_second is None else f"{view.tokens_per_second:.0f}",
    )


def verdict_words(view: WindowView, node: Node) -> str:
    """Describe a miner's audit in a few words."""
    audit = view.audits.get(node)
    if audit is None:
        return "nothing sealed"
    if audit.credit is None:
        return "undecided"
    counts = f"{audit.count(Outcome.ACCEPTED)} accepted, {audit.count(Outcome.REJECTED)} rejected"
    if audit.work is not None:
        counts = f"work {audit.work:,}, {counts}"
    if audit.failure:
        return f"{counts}, FAILED [{audit.failure}]"
    first = next(iter(audit.breaches()), None)
    return f"{counts} [{first}]" if first else counts
