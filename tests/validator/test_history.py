import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from grail.protocol.constants import LOCAL, MAINNET
from grail.protocol.errors import ConfigError
from grail.protocol.policy import Market
from grail.protocol.revision import Tally, revision_for
from grail.protocol.revision.one import Revision1
from grail.protocol.verdict import Breach, Outcome, Verdict
from grail.reports import MinerAudit
from grail.validator.history import History
from tests.support.records import policy

REVISION = Revision1(MAINNET)
MINER = "5" * 48
FAILURE = Breach(check="draw", detail="", conclusive=True)
REJECTION = (Verdict(group=0, slot=0, outcome=Outcome.REJECTED, breaches=(FAILURE,)),)


@pytest.fixture
def history(tmp_path):
    return History(tmp_path / "history.sqlite", MAINNET)


def record(history, window, credit=100.0, **fields):
    history.record(window, [MinerAudit(hotkey=MINER, credit=credit, **fields)])


def test_absence_counts_as_zero_and_undecided_or_unjudged_windows_not_at_all(history):
    record(history, 30)
    history.record(60, [])
    record(history, 90, None)
    record(history, 150, 200.0)
    record(history, 150, 200.0)
    assert history.mean_credits(150, REVISION) == {MINER: 100}


def test_a_failure_gates_for_twelve_windows(history):
    record(history, 0, 0.0, failure=FAILURE)
    for window in range(30, 360, 30):
        record(history, window)
        assert history.mean_credits(window, REVISION) == {MINER: 0}
    record(history, 360)
    assert history.mean_credits(360, REVISION) == {MINER: 100}


def test_rejections_add_up_until_they_have_failed_the_miner(history):
    for window in (30, 60):
        record(history, window, verdicts=REJECTION)
    record(history, 90, verdicts=REJECTION, failure=FAILURE)
    assert history.earlier_tally(MINER, 90) == Tally(2, 2)
    assert history.earlier_tally(MINER, 120) == Tally()


@pytest.mark.parametrize(
    ("before", "mean"), [([100.0] * 12, 100), ([0.0] * 12, 100 / 12), ([], 100 / 6)]
)
def test_one_decided_window_and_eleven_undecided_earn_what_the_record_shows(history, before, mean):
    for number, credit in enumerate([*before, 100.0, *[None] * 11]):
        if credit == 0:
            history.record(30 * number, [])
        else:
            record(history, 30 * number, credit)
    assert history.mean_credits(30 * number, REVISION) == {MINER: pytest.approx(mean)}


@pytest.mark.parametrize("period", [2, 3, 4, 6, 12])
def test_being_undecided_at_will_pays_at_most_twice_the_decided_work(history, period):
    for number in range(24):
        record(history, 30 * number, None if number % period else 100.0)
    assert history.mean_credits(690, REVISION) == {MINER: pytest.approx(2 * 100 / period)}


def test_no_changed_byte_of_the_file_gives_other_results(tmp_path):
    path = tmp_path / "history.sqlite"
    record(History(path, MAINNET), 30, 100.5)
    whole, emptied = path.read_bytes(), 0
    for at in [at for at, byte in enumerate(whole) if byte and at != 63][::3]:  # 63: the format
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with closing(History(path, MAINNET)) as history:
            assert history.mean_credits(30, REVISION) in ({}, {MINER: 100.5})
            emptied += history.last_judged() is None
    assert emptied > 100


def test_format_1_becomes_format_2_with_all_that_it_held(tmp_path):
    def contents():
        with closing(sqlite3.connect(path)) as db:
            [(version,)] = db.execute("PRAGMA user_version")
            tables = {"judged": 1, "results": 6, "marks": 2}  # with their columns in format 1
            return version, {
                row[:width]
                for table, width in tables.items()
                for row in db.execute(f"SELECT * FROM {table}")
            }

    path = tmp_path / "history.sqlite"
    shutil.copy(Path(__file__).parents[1] / "samples/first/validator/history.sqlite", path)
    history, (version, rows) = History(path, LOCAL), contents()
    assert version == 1 and history.mark("done") == 30
    history.record(60, [])
    version, migrated = contents()
    assert version == 2 and rows < migrated
    assert sorted(History(path, LOCAL).mean_credits(60, Revision1(LOCAL)).values()) == [0, 16]

    with closing(sqlite3.connect(path)) as db, db:
        db.execute("DELETE FROM marks WHERE name = 'checksum'")
    assert History(path, LOCAL).last_judged() is None


def test_a_later_format_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "history.sqlite"
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(ConfigError, match="upgrade"):
        History(path, MAINNET)
    assert path.exists()


class TestShares:
    OTHER = "6" * 48
    MARKET = Market(
        burn=0.5, demand=100, group_size=4, cost_length=64, audit_tokens=1, outlier_rate=0.001
    )

    def judge(self, history, window, credit, **fields):
        audits = [
            MinerAudit(hotkey=MINER, credit=credit, **fields),
            MinerAudit(hotkey=self.OTHER, credit=100.0),
        ]
        rules = policy(revision=2, market=self.MARKET)
        audits = history.with_shares(window, audits, revision_for("mainnet", 2), rules)
        history.record(window, audits, 2)
        weights = history.weights(window, "owner", (MINER, self.OTHER))
        return [a.share for a in audits], [weights[h] for h in (MINER, self.OTHER, "owner")]

    def test_an_undecided_miner_changes_nobodys_weight(self, history):
        for number in range(30):
            _, weights = self.judge(history, 30 * number, None if 14 < number < 24 else 300.0)
            assert weights == pytest.approx([0.375, 0.125, 0.5])

    def test_a_failed_miner_has_no_share_and_dilutes_nobody(self, history):
        self.judge(history, 0, 0.0, failure=FAILURE)
        for window in range(30, 360, 30):
            assert self.judge(history, window, 300.0) == ([0, 0.5], [0, 0.5, 0.5])
        assert self.judge(history, 360, 300.0)[0] == [0.375, 0.125]

    def test_each_window_before_a_change_of_revision_is_paid_twelve_times(self, history):
        paid = 0
        for number in range(36):
            if 12 <= number < 24:
                history.record(30 * number, [MinerAudit(hotkey=MINER, credit=5.0, share=0.03)], 2)
            else:
                history.record(30 * number, [MinerAudit(hotkey=self.OTHER, credit=5000.0)], 1)
            weights = history.weights(30 * number, "owner", (MINER, self.OTHER))
            paid += weights.get(MINER, 0)
            if number == 14:
                assert weights[self.OTHER] == pytest.approx(0.1 * 9 / 12)
        assert paid == pytest.approx(12 * 0.03)
