"""The validator's memory, in SQLite, keyed by hotkey so that a UID passes nothing on.

Format 2 adds to format 1 each window's revision, each result's share, a checksum among the marks
and twice as many windows. A file of format 1 is read unchecked, and becomes format 2 at the first
change.
"""

import logging
import math
import os
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from grail.protocol.constants import Constants
from grail.protocol.errors import ConfigError, MalformedError
from grail.protocol.hashing import tagged_int
from grail.protocol.policy import Policy
from grail.protocol.revision import Revision, Tally, revision_for
from grail.reports import MinerAudit, Report
from grail.window import WindowContext

DONE = "done"  # the mark of the last window that we are done with

_CHECKSUM = "checksum"  # a mark that only the file has. SQLite does not notice a changed value
_FORMAT = 2
_TABLES = {"judged": (1,), "results": (None,), "marks": ()}  # with what a row of format 1 lacks
_SCHEMA = f"""
CREATE TABLE judged (window INTEGER PRIMARY KEY, revision INTEGER);
CREATE TABLE results (
    window INTEGER, hotkey TEXT, credit REAL, failed INTEGER, trials INTEGER, rejections INTEGER,
    share REAL, PRIMARY KEY (hotkey, window));
CREATE TABLE marks (name TEXT PRIMARY KEY, window INTEGER);
PRAGMA user_version = {_FORMAT};
"""
_KEPT = "WHERE window > ? AND window <= ? AND revision = ?"

log = logging.getLogger(__name__)


class History:
    """Each miner's recent results. A query covers `history_windows` windows, up to a given one.

    The database is in memory, and each change replaces the file whole. So a full disk, or whatever
    happens to the file meanwhile, costs a running validator nothing. `:memory:` names no file.
    """

    def __init__(self, path: Path, constants: Constants) -> None:
        """Read the file. A damaged one is moved aside, which leaves the history empty."""
        self._path = None if str(path) == ":memory:" else path
        self._constants, self._span = constants, constants.history_blocks
        self.kept_blocks = 2 * self._span  # older windows stand in for undecided ones
        self._saved: bytes | None = None
        self._db = sqlite3.connect(":memory:")
        self._db.executescript(_SCHEMA)
        if self._path and path.exists():
            try:
                self._load(path)
            except (sqlite3.Error, UnicodeError, MalformedError) as error:
                _set_aside(path, error)

    def close(self) -> None:
        """Close the database."""
        self._db.close()

    def mark(self, name: str) -> int | None:
        """Return the number that was last stored under a name."""
        row = self._db.execute("SELECT window FROM marks WHERE name = ?", (name,)).fetchone()
        return int(row[0]) if row else None

    def set_mark(self, name: str, number: int) -> None:
        """Store a number under a name, so that it outlasts a restart."""
        with self._changing():
            self._set_mark(name, number)

    def last_judged(self) -> int | None:
        """Return the newest window that has results."""
        [(window,)] = self._db.execute("SELECT max(window) FROM judged")
        return None if window is None else int(window)

    def revision_of(self, window: int) -> int:
        """Return the revision of a judged window."""
        [(number,)] = self._db.execute("SELECT revision FROM judged WHERE window = ?", (window,))
        return int(number)

    def judge(self, context: WindowContext, audits: Sequence[MinerAudit]) -> list[MinerAudit]:
        """Fail the miners whom these audits and their records convict, and record the window."""
        window, judged = context.window, []
        for audit in audits:
            earlier = self.earlier_tally(audit.hotkey, window)
            if failure := context.find_failure(audit.verdicts, earlier):
                audit = audit.model_copy(update={"failure": failure, "credit": 0.0})
            judged.append(audit)
        if context.policy.market:
            judged = self.with_shares(window, judged, context.revision, context.policy)
        self.record(window, judged, context.policy.revision)
        return judged

    def with_shares(
        self, window: int, audits: Sequence[MinerAudit], revision: Revision, policy: Policy
    ) -> list[MinerAudit]:
        """Add each miner's share of a window's emission.

        A failed miner's work is not used, so it has no share and dilutes nobody's. An undecided
        miner's usual credit stays in the supply, or the others would gain by our outage.
        """
        failed = {h for h, end in self.gated(window - 1).items() if end > window}
        supply: dict[str, float | None] = {}
        for audit in audits:
            if audit.hotkey in failed:
                supply[audit.hotkey] = 0.0
            elif audit.credit is None:
                supply[audit.hotkey] = self._usual_credit(audit.hotkey, window, policy.revision)
            else:
                supply[audit.hotkey] = audit.credit
        shares = revision.window_pay(supply, policy)
        return [
            audit
            if audit.credit is None
            else audit.model_copy(update={"share": shares[audit.hotkey]})
            for audit in audits
        ]

    def record(self, window: int, audits: Sequence[MinerAudit], revision: int = 1) -> None:
        """Store a window's results. Doing so again replaces them, so a restart may redo one."""
        with self._changing():
            self._record(window, audits, revision)

    def restore(self, reports: Sequence[Report]) -> None:
        """Store the results in our own reports, oldest first, and be done with their windows."""
        with self._changing():
            for report in reports:
                self._record(report.window, report.miners, report.revision)
                # A failure outlives the loss of the report that found it.
                self._db.executemany(
                    "INSERT OR IGNORE INTO results VALUES (?, ?, 0, 1, 0, 0, NULL)",
                    [(end - self._span, hotkey) for hotkey, end in report.gated.items()],
                )
                self._set_mark(DONE, max(report.window, self.mark(DONE) or 0))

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

    def credits(self, window: int) -> dict[str, float | None]:
        """Return the credit in one window of each miner that sealed it."""
        rows = self._db.execute("SELECT hotkey, credit FROM results WHERE window = ?", (window,))
        return dict(rows)

    def weights(self, window: int, owner: str | None, paid: Container[str]) -> dict[str, float]:
        """Return the weights of the `paid` hotkeys and the owner, as of a judged window.

        Each revision counts by its share of the judged windows, so a change loses no window's pay.
        """
        rows = self._db.execute(
            "SELECT revision FROM judged WHERE window > ? AND window <= ? ORDER BY window",
            (window - self._span, window),
        )
        counts = Counter(number for (number,) in rows)
        weights: defaultdict[str, float] = defaultdict(float)
        for number, count in counts.items():
            revision = revision_for(self._constants.preset, number)
            means = {h: c for h, c in self.mean_credits(window, revision).items() if h in paid}
            for hotkey, weight in revision.weights(means, owner).items():
                weights[hotkey] += weight * (count / counts.total())
        return dict(weights)

    def mean_credits(self, window: int, revision: Revision) -> dict[str, float]:
        """Return each miner's mean pay over a revision's judged windows. A failed miner's is 0.

        A window's pay is its share where the revision gives shares, and otherwise its credit.
        """
        start = window - self._span
        kept = (window - self.kept_blocks, window, revision.constants.revision)
        rows = self._db.execute(f"SELECT window FROM judged {_KEPT} ORDER BY window DESC", kept)
        judged = [each for (each,) in rows]
        earlier = [each for each in judged if each <= start]
        credits: defaultdict[str, dict[int, float | None]] = defaultdict(dict)
        for hotkey, each, credit in self._db.execute(
            "SELECT hotkey, window, coalesce(share, credit) FROM results JOIN judged "
            f"USING (window) {_KEPT} ORDER BY hotkey",
            kept,
        ):
            credits[hotkey][each] = credit
        gated, means = self.gated(window), {}
        for hotkey, own in credits.items():
            if recent := [credit for each, credit in own.items() if each > start]:
                before = [own.get(each, 0.0) for each in earlier]
                mean = revision.mean_credit(recent, len(judged) - len(earlier), before)
                means[hotkey] = 0.0 if hotkey in gated else mean
        return means

    def _usual_credit(self, hotkey: str, window: int, revision: int) -> float:
        """Return a miner's mean credit in its last decided windows, with 0 for no seal."""
        rows = self._db.execute(
            "SELECT credit FROM judged LEFT JOIN (SELECT * FROM results WHERE hotkey = ?) "
            f"USING (window) {_KEPT} AND (hotkey IS NULL OR credit IS NOT NULL) "
            "ORDER BY window DESC LIMIT ?",
            (
                hotkey,
                window - self.kept_blocks,
                window - 1,
                revision,
                self._constants.history_windows,
            ),
        ).fetchall()
        return math.fsum(credit or 0 for (credit,) in rows) / max(1, len(rows))

    def _set_mark(self, name: str, number: int) -> None:
        self._db.execute("INSERT OR REPLACE INTO marks VALUES (?, ?)", (name, number))

    def _record(self, window: int, audits: Sequence[MinerAudit], revision: int) -> None:
        for table in ("judged", "results"):
            self._db.execute(
                f"DELETE FROM {table} WHERE window = ? OR window <= ?",
                (window, window - self.kept_blocks),
            )
        self._db.execute("INSERT INTO judged VALUES (?, ?)", (window, revision))
        for audit in audits:
            counts, failed = Tally.of(audit.verdicts), audit.failure is not None
            row = (
                audit.hotkey,
                audit.credit,
                failed,
                counts.trials,
                counts.rejections,
                audit.share,
            )
            self._db.execute("INSERT INTO results VALUES (?, ?, ?, ?, ?, ?, ?)", (window, *row))

    def _checksum(self) -> int:
        """Hash every row but the checksum's own, which is deleted."""
        self._db.execute("DELETE FROM marks WHERE name = ?", (_CHECKSUM,))
        rows = (sorted(map(repr, self._db.execute(f"SELECT * FROM {t}"))) for t in _TABLES)
        return tagged_int("history", *map("".join, rows))

    def _load(self, path: Path) -> None:
        with closing(sqlite3.connect(path)) as file, self._db:
            if file.execute("PRAGMA integrity_check(1)").fetchone() != ("ok",):
                raise MalformedError("it fails SQLite's integrity check")
            [(version,)] = file.execute("PRAGMA user_version")
            if version > _FORMAT:
                raise ConfigError(
                    f"{path} has format {version}, which is unknown: upgrade grail, or move it "
                    "away to have it rebuilt from our reports"
                )
            for table, added in _TABLES.items():
                for stored in file.execute(f"SELECT * FROM {table}"):
                    row = stored + added if version == 1 else stored
                    self._db.execute(
                        f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row
                    )
            stated = self._db.execute("SELECT window FROM marks WHERE name = ?", (_CHECKSUM,))
            if stated.fetchone() != (None if version == 1 else (self._checksum(),)):
                raise MalformedError("its rows do not have their checksum")

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._db:
            yield
            if self._path:
                self._set_mark(_CHECKSUM, self._checksum())
        if self._path:
            try:
                self._save(self._path)
            except OSError as error:
                log.error("cannot save %s, so it is kept in memory: %s", self._path, error.strerror)

    def _save(self, path: Path) -> None:
        if self._saved and not (path.is_file() and path.read_bytes() == self._saved):
            log.warning("%s was damaged or deleted: writing it again from memory", path)
        data, draft = self._db.serialize(), path.with_suffix(".new")
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        self._saved = data


def _set_aside(path: Path, why: Exception) -> None:
    """Keep a damaged file in place of the last one that was."""
    aside = path.with_suffix(".damaged")
    log.error("%s is damaged, and becomes %s: %.200s", path, aside.name, why)
    with suppress(OSError):  # the next save replaces it
        path.replace(aside)
        path.with_name(f"{path.name}-journal").unlink()
