import json
import re
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from grail.cli.inspect import app
from grail.localnet.cheats.tokens import BestOfN
from grail.ops.status import REMEDIES
from grail.proof import PROOFS
from grail.protocol.errors import ConfigError
from grail.protocol.verdict import Breach
from grail.reports import publish_report
from tests.support.net import with_episode


def run(net, *arguments):
    arguments = [*map(str, arguments), "--local-dir", str(net.folder)]
    variables = {"GRAIL_CACHE_DIR": str(net.folder / "cache")}
    return CliRunner().invoke(app, arguments, env=variables, catch_exceptions=False).stdout


def status(net):
    net.ledger.advance(net.ledger.head() + 1)
    found = json.loads(run(net, "status", "--json"))
    names = {net.address(name): name for name in net.uids}
    return found, {names[miner["hotkey"]]: miner for miner in found["miners"]}


def test_it_explains_the_cap_a_shortfall_a_missed_window_and_a_failure(net):
    validators = [net.validator("big", stake=3), net.validator("small")]
    for window in (30, 60):
        net.ledger.advance(window)
        net.miner("honest").mine(window)
        miner, context, (first, second) = net.honest_work("careless", window)
        net.submit(miner, context, [with_episode(first, 3, reward=9), second])
        if window == 30:
            net.miner("cheat", BestOfN).mine(window)
            net.miner("absent").mine(window)
        for validator in validators:
            net.report(validator, window)
    found, miners = status(net)

    assert found["validators_agree"] is True and list(miners) == [
        "honest",
        "careless",
        "absent",
        "cheat",
    ]
    honest, careless, absent, cheat = miners.values()
    assert (honest["windows_sealed"], honest["accepted"], honest["to_cap"]) == (2, 64, 0)
    assert honest["expected_weight"] == pytest.approx(0.1 / (1 + (31 / 32) ** 4 + 1 / 16))
    assert honest["chain_weight"] == pytest.approx(honest["expected_weight"], abs=1e-4)
    [rejection] = careless["rejections"]
    assert (rejection["check"], rejection["count"], rejection["value"]) == ("reward", 2, 9)
    assert "environment" in rejection["remedy"] and careless["to_cap"] == 1
    assert "6.25% of what the cap would. It did not seal 1 of 2" in absent["explanation"]
    assert (cheat["gated_until"], cheat["expected_weight"]) == (390, 0)

    text = run(net, "status", "--hotkey", net.address("cheat"))
    assert re.search(r"No weight until window 390, in \d+ min.*draw.*limit", text)
    assert "remedy" in text and net.address("honest") not in text
    with pytest.raises(ConfigError, match="not registered"):
        run(net, "status", "--hotkey", "miner-1")


def test_a_lying_validator_shows_as_disagreement_and_its_text_stays_text(net):
    net.miner("miner").mine(30)
    assert "No validator has published" in status(net)[1]["miner"]["explanation"]
    honest, liar = net.validator("honest"), net.validator("liar", stake=9)
    net.report(honest)
    report, hostile = net.report(liar), "<script>\x1b[2J[bold red]x[/]"
    audit = report.miners[0].model_copy(
        update={"credit": 0.0, "void": Breach(check="new", detail=hostile)}
    )
    publish_report(liar.subnet, report.model_copy(update={"miners": (audit,)}))
    assert status(net)[0]["validators_agree"] is False
    text = run(net, "status")
    assert "DISAGREE" in text and "<script>\\x1b[2J[bold red]x[/]" in text and "\x1b" not in text


def test_a_report_of_a_later_revision_is_not_explained_by_this_ones_rules(net):
    net.miner("miner").mine(30)
    validator = net.validator()
    publish_report(validator.subnet, net.report(validator).model_copy(update={"revision": 99}))
    [listed] = status(net)[0]["validators"]
    assert listed["last_report"] is None and "upgrade grail" in listed["problem"]


def test_every_check_has_a_remedy():
    source = "".join(p.read_text() for p in (Path(__file__).parents[2] / "grail").rglob("*.py"))
    named = {*re.findall(r'check="(\w+)"', source), "timed_reward"}
    named |= {check for proof in PROOFS.values() for check in proof.checks}
    assert named - {"advantage"} == set(REMEDIES)  # which only a parquet file can fail


def test_export_writes_only_groups_that_verify(net, tmp_path):
    net.miner("cheat", BestOfN).mine(30)
    miner, context, (first, second) = net.honest_work("miner")
    net.submit(miner, context, [first, with_episode(second, 3, reward=9)])
    net.ledger.advance(63)
    assert "1 groups of 1 windows. 3 groups did not" in run(net, "export", "-o", tmp_path / "out")
    rows = pq.read_table(tmp_path / "out").to_pylist()
    assert [row["completion_tokens"] for row in rows] == [
        c.completion.tolist() for c in first.calls
    ]
    assert {(row["hotkey"], row["group"], row["env"]) for row in rows} == {
        (net.address("miner"), 0, "last_word")
    }
    assert all(row["reference"] in row["messages"][-1]["content"] for row in rows)
    assert [row["success"] for row in rows] == [row["reward"] == 1 for row in rows]
    assert rows[0]["logprobs"] == pytest.approx(first.episodes[0].evidence.logprobs, abs=0.1)

    net.ledger.advance(999)
    with pytest.raises(ConfigError, match="no group"):
        run(net, "export", "-o", tmp_path / "out")
    assert len(pq.read_table(tmp_path / "out")) == 16


@pytest.mark.parametrize(
    ("damage", "why"),
    [(lambda path: path.write_text("{"), "can be read"), (Path.unlink, "has published")],
)
def test_weights_on_chain_are_shown_without_any_report(net, damage, why):
    net.miner("miner").mine(30)
    net.report(net.validator())
    [report] = net.folder.glob("store/*/reports/*/*")
    damage(report)
    miner = status(net)[1]["miner"]
    assert miner["chain_weight"] == pytest.approx(0.1, abs=1e-4) and why in miner["explanation"]
    text = run(net, "status")
    assert "weight   0.1 on chain" in text and "expected" not in text and "accepted" not in text


def test_an_undecided_windows_place_goes_to_an_earlier_one(net):
    net.miner("miner").mine(30)
    validator = net.validator()
    report = net.report(validator)
    for number, credit in enumerate([8.0, *[None] * 11, 32.0], start=1):
        audit = report.miners[0].model_copy(update={"credit": credit})
        changes = {"window": 30 * number, "miners": (audit,)}
        publish_report(validator.subnet, report.model_copy(update=changes))
    net.ledger.advance(14 * 30)
    miner = status(net)[1]["miner"]
    assert (miner["windows_judged"], miner["mean_credit"]) == (12, pytest.approx((32 + 8) / 7))


@pytest.mark.parametrize(
    ("check", "stored", "value", "limit", "text"),
    [
        ("reward", "not the grader's, claimed", 0.539, 0.964,
         "claimed 0.539, but the grader gives 0.964"),
        ("rejections", "rejections and strained stops in 48 recently audited groups:", 5, 3,
         "5 in 48 recently audited groups, strained stops included (limit 3)"),
        ("termination", "cut short, length", 1500, 2048, "cut short, length 1500 (minimum 2048)"),
        ("draw", "not the seeded draw, margin", 0.6901, 0.69,
         "not the seeded draw, margin 0.6901 (limit 0.69)"),
    ],
)  # fmt: skip
def test_a_breach_as_the_first_release_stored_it_reads_rightly(check, stored, value, limit, text):
    assert str(Breach(check=check, detail=stored, value=value, limit=limit)) == f"{check}: {text}"
