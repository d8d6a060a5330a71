import pytest

from grail.protocol.constants import MAINNET
from grail.protocol.errors import ConfigError
from grail.protocol.revision import Tally
from grail.protocol.verdict import Breach, Outcome, Verdict
from grail.reports import MinerAudit
from grail.validator.history import History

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
    assert history.mean_credits(150) == {MINER: 100}


def test_a_failure_gates_for_twelve_windows(history):
    record(history, 0, 0.0, failure=FAILURE)
    for window in range(30, 360, 30):
        record(history, window)
        assert history.mean_credits(window) == {MINER: 0}
    record(history, 360)
    assert history.mean_credits(360) == {MINER: 100}


def test_rejections_add_up_until_they_have_failed_the_miner(history):
    for window in (30, 60):
        record(history, window, verdicts=REJECTION)
    record(history, 90, verdicts=REJECTION, failure=FAILURE)
    assert history.earlier_tally(MINER, 90) == Tally(2, 2)
    assert history.earlier_tally(MINER, 120) == Tally()


def test_a_damaged_file_is_named_and_left_alone(tmp_path):
    (tmp_path / "history").write_text("not a database, " * 20)
    with pytest.raises(ConfigError, match="Move it away"):
        History(tmp_path / "history", MAINNET)
    assert (tmp_path / "history").read_text().startswith("not a database")
