"""The validator's memory, in SQLite, keyed by hotkey so that a UID passes nothing on."""

import sqlite3
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from grail.protocol.constants import Constants
from grail.protocol.errors import ConfigError
from grail.protocol.revision import Tally, revision_for
from grail.protocol.verdict import Breach, Verdict
from grail.reports import MinerAudit

_FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE judged (window INTEGER PRIMARY KEY);
CREATE TABLE results (
    window INTEGER, hotkey TEXT, credit REAL, failed INTEGER, trials INTEGER, rejections INTEGER,
    PRIMARY KEY (hotkey, window));
CREATE TABLE marks (name TEXT PRIMARY KEY, window INTEGER);
PRAGMA user_version = {_FORMAT};
COMMIT;
"""


class History:
    """Each miner's recent results. A query covers `history_windows` windows, up to a given one."""

    def __init__(self, path: Path, constants: Constants) -> None:
        self._span = constants.history_blocks
        self._revision = revision_for(constants.preset, constants.revision)
        try:
            self._db = sqlite3.connect(path)
            [(version,)] = self._db.execute("PRAGMA user_version")
            if version == 0:
                self._db.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            raise ConfigError(f"cannot open {path}: {error}. Move it away to start anew") from None
        if version not in (0, _FORMAT):
            raise ConfigError(f"{path} has format {version}, which is unknown: upgrade grail")

    def close(self) -> None:
        """Close the file."""
        self._db.close()

    def mark(self, name: str) -> int | None:
        """Return the window that was last stored under a name."""
        row = self._db.execute("SELECT window FROM marks WHERE name = ?", (name,)).fetchone()
        return int(row[0]) if row else None

    def set_mark(self, name: str, window: int) -> None:
        """Store a window under a name, so that it outlasts a restart."""
        with self._db:
            self._db.execute("INSERT OR REPLACE INTO marks VALUES (?, ?)", (name, window))

    def judge(
        self,
        window: int,
        audits: Sequence[MinerAudit],
        find_failure: Callable[[Sequence[Verdict], Tally], Breach | None],
    ) -> list[MinerAudit]:
        """Fail the miners whom these audits and their records convict, and record the window."""
        judged = []
        for audit in audits:
            earlier = self.earlier_tally(audit.hotkey, window)
            if failure := find_failure(audit.verdicts, earlier):
                audit = audit.model_copy(update={"failure": failure, "credit": 0.0})
            judged.append(audit)
        self.record(window, judged)
        return judged

    def record(self, window: int, audits: Sequence[MinerAudit]) -> None:
        """Store a window's results. Doing so again replaces them, so a restart may redo one."""
        with self._db:
            for table in ("judged", "results"):
                self._db.execute(
                    f"DELETE FROM {table} WHERE window = ? OR window <= ?",
                    (window, window - self._span),
                )
            self._db.execute("INSERT INTO judged VALUES (?)", (window,))
            for audit in audits:
                counts = Tally.of(audit.verdicts)
                failed = audit.failure is not None
                self._db.execute(
                    "INSERT INTO results VALUES (?, ?, ?, ?, ?, ?)",
                    (window, audit.hotkey, audit.credit, failed, counts.trials, counts.rejections),
                )

    def earlier_tally(self, hotkey: str, window: int) -> Tally:
        """Count a miner's trials since its last failure, so that no rejection fails it twice."""
        rows = self._db.execute(
            "SELECT failed, trials, rejections FROM results "
            "WHERE hotkey = ? AND window > ? AND window < ? ORDER BY window",
            (hotkey, window - self._span, window),
        )
        total = Tally()
        for failed, trials, rejections in rows:
            total = Tally() if failed else total + Tally(trials, rejections)
        return total

    def gated(self, window: int) -> dict[str, int]:
        """Return the failed miners, and the first window that can pay each again."""
        rows = self._db.execute(
            "SELECT hotkey, max(window) FROM results "
            "WHERE failed AND window > ? AND window <= ? GROUP BY hotkey",
            (window - self._span, window),
        )
        return {hotkey: failed_at + self._span for hotkey, failed_at in rows}

    def mean_credits(self, window: int) -> dict[str, float]:
        """Return each miner's mean credit over the judged windows. A failed miner's is 0."""
        span = (window - self._span, window)
        [(judged,)] = self._db.execute(
            "SELECT count(*) FROM judged WHERE window > ? AND window <= ?", span
        )
        rows = self._db.execute(
            "SELECT hotkey, credit FROM results WHERE window > ? AND window <= ? ORDER BY hotkey",
            span,
        )
        credits = defaultdict(list)
        for hotkey, credit in rows:
            credits[hotkey].append(credit)
        gated = self.gated(window)
        return {
            hotkey: 0.0 if hotkey in gated else self._revision.mean_credit(own, judged)
            for hotkey, own in credits.items()
        }
