"""Choosing revision 2 for a local network, and reading one that has crossed over to it."""

import json
import shutil
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from grail.cli.settings import LocalnetSettings
from grail.localnet import driver
from grail.localnet.observer import Observer
from grail.localnet.plan import RunFolder
from grail.localnet.planning import plan_run
from grail.localnet.results import write_summary
from grail.protocol.errors import ConfigError
from grail.trainer.grades import grades_key, read_grades
from tests.localnet.test_reading import LocalRun
from tests.ops.test_status import run
from tests.support.commands import in_process
from tests.support.models import CPU
from tests.support.training import write_custom_data

WINDOW = 90  # the first of revision 2


@pytest.fixture(scope="module")
def crossed(tmp_path_factory, tiny, provers):
    """Window 1 is of revision 1 and window 3 of revision 2, in which 3 of 4 groups are surplus."""
    local = LocalRun(tmp_path_factory.mktemp("run"), tiny, provers)
    market = {"revision": 2, "group_size": 4, "demand": 1000, "burn": 0.5}
    local.trainer = local.new_trainer(trainer_groups_per_step=1, gen_max_tokens=12, **market)
    local.ledger.advance(WINDOW)
    local.miner("miner-1").mine(WINDOW)
    local.train(WINDOW)
    local.last_report = local.report(local.auditor, WINDOW)
    local.ledger.advance(WINDOW + 34)
    grades = read_grades(local.owner.store, local.address("trainer"), WINDOW)
    [local.graded] = grades.miners.values()
    return local


def test_status_shows_the_market_and_prices_an_output(crossed):
    found = json.loads(run(crossed, "status", "--json"))
    works, [miner] = [group.work for group in crossed.graded], found["miners"]
    [trained] = [group.work for group in crossed.graded if group.trained]
    flat = [len(set(group.rewards)) == 1 for group in crossed.graded]
    assert found["market"] == {
        "window": WINDOW,
        "burn": 0.5,
        "demand": 1000,
        "supply": sum(works),
        "price": 0.0005,
        "trained": trained,
        "used_share": trained / sum(works),
        "flat_share": sum(flat) / 4,
    }
    assert miner["mean_credit"] == sum(works) and "another revision" in miner["explanation"]
    assert miner["forecasts"][0] == {
        "work": sum(works),
        "weight": pytest.approx(crossed.audit_of(crossed.last_report, "miner-1").share),
    }
    # Over demand it takes the whole pool, which a newcomer has to share with it.
    asked = json.loads(run(crossed, "status", "--json", "--work", 4000))
    assert asked["miners"][0]["forecasts"] == [{"work": 4000, "weight": 0.5}]
    assert asked["forecasts"][0]["weight"] == pytest.approx(0.5 * 4000 / (4000 + sum(works)))
    text = run(crossed, "status")
    assert "of the demand of 1,000" in text and "forecast" in text and "to cap" not in text


def test_the_summary_and_the_page_cover_both_revisions(crossed, tmp_path, monkeypatch):
    monkeypatch.setattr("grail.localnet.results._EVAL_PROBLEMS", 2)
    views = [Observer(crossed.run, crossed.plan).window(number) for number in (1, 3)]
    summary = write_summary(crossed.run, crossed.plan, views, crossed.mix, CPU, crossed.settings)
    work, rewards = sum(g.work for g in crossed.graded), crossed.graded[0].rewards
    assert summary["miners"][0]["work"] == work and views[0].market is None
    assert summary["used_share"] == sum(g.work for g in crossed.graded if g.trained) / work
    assert all(view.reward is not None for view in views)
    in_process(monkeypatch, "report", crossed.folder, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("<svg") == 6 and f"accepted, reward {rewards[3]:.2f}" in page


def test_export_reads_the_copy_even_once_its_checkpoint_is_pruned(crossed, tmp_path, monkeypatch):
    crossed.ledger.query("PRAGMA wal_checkpoint(TRUNCATE)")
    ignored = shutil.ignore_patterns("chain.sqlite-*", "cache", "outgoing")
    folder = shutil.copytree(crossed.folder, tmp_path / "run", ignore=ignored)
    shutil.rmtree(next(folder.glob(f"store/*/submissions/*/{WINDOW:010}")))

    def export(name, windows):
        monkeypatch.setenv("GRAIL_CACHE_DIR", str(tmp_path / f"cache-{name}"))
        in_process(monkeypatch, "export", folder, "--windows", windows, "-o", tmp_path / name)
        return pq.read_table(tmp_path / name).to_pylist()

    rows = export("both", 3)
    copied = [row for row in rows if row["window"] == WINDOW]
    assert [row["reward"] for row in copied] == [r for g in crossed.graded for r in g.rewards]
    assert len(rows) == 32 + 16 and all(row["logprobs"] for row in rows)

    fetch = type(crossed.feed(crossed.owner)).fetch

    def pruned(feed, lineage, newest=None):
        if lineage.newest.digest == copied[0]["checkpoint"]:
            lineage.bucket.read("checkpoints/pruned", 1)
        return fetch(feed, lineage, newest)

    monkeypatch.setattr("grail.checkpoint.feed.CheckpointFeed.fetch", pruned)
    assert export("old", 1) == [row | {"logprobs": None} for row in copied]

    next(folder.glob(f"store/*/{grades_key(WINDOW)}")).write_text("{")
    with pytest.raises(ConfigError, match="has not graded it"):
        export("none", 1)
    assert "the trainer has stored no grades" in run(SimpleNamespace(folder=folder), "status")


def planned(folder, tiny, cheats=None, **given):
    return plan_run(RunFolder(folder), LocalnetSettings(**given), str(tiny), None, None, cheats)[0]


def test_whatever_needs_revision_two_selects_it(tmp_path, tiny):
    first = planned(tmp_path, tiny)
    assert first.revision == 1 and not {"revision", "tolerance_outlier_rate"} & first.recipe.keys()
    for given in ({"revision": 2}, {"burn": 0.5}, {"cheats": ["flood"]}):
        plan = planned(tmp_path, tiny, **given)
        assert (plan.revision, plan.recipe["audit_tokens"]) == (2, 32)
        assert plan.applied_to(LocalnetSettings()).trainer_groups_per_step == 4
    assert [node.max_groups for node in plan.miner_nodes] == [2, 4, 2]
    assert planned(tmp_path, tiny, audit_tokens=2_000_000, revision=2).recipe["audit_tokens"] > 32


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"cheats": ["flood"], "revision": 1}, "flood applies only under revision 2"),
        ({"cheats": ["fake-reward"], "revision": 2}, "fake-reward applies only under revision 1"),
        ({"cheats": ["flood", "zero-sketch"]}, "zero-sketch applies only under revision 1"),
        ({"burn": 0.5, "revision": 1}, "GRAIL_BURN=0.5 needs protocol revision 2"),
    ],
)
def test_what_does_not_suit_the_revision_is_refused(tmp_path, tiny, given, words):
    with pytest.raises(ConfigError, match=words):
        planned(tmp_path, tiny, **given)


def test_a_resumed_run_crosses_over_and_back_and_clears_its_prompt(tmp_path, tiny):
    folder = RunFolder(tmp_path)
    ledger = folder.set_up(planned(tmp_path, tiny, proof="v5", gen_top_k=50, system_prompt="Hi"))
    ledger.advance(30)
    ledger.close()

    def resume(**given):
        folder.keep_plan(planned(tmp_path, tiny, **given))
        return folder.plan()

    assert driver._cleared(resume()) == []
    assert driver._cleared(resume(system_prompt="")) == ["--system-prompt="]
    plan = resume(burn=0.5)
    assert (plan.format, plan.revision, plan.recipe["proof"]) == (2, 2, "v6") and resume() == plan
    assert resume(revision=1).revision == 1 and "burn" not in resume().recipe


def test_only_the_trainer_gets_the_grader(tmp_path, tiny, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def grade(completion): return len(completion)")
    task = {"env_id": "function", "env_data": str(write_custom_data(tmp_path))}
    with pytest.raises(ConfigError, match="needs your grader"):
        planned(tmp_path / "run", tiny, **task)
    given = {**task, "grader": "mine.py:grade", "judge_key": "secret"}
    plan = planned(tmp_path / "run", tiny, **given)
    settings = plan.applied_to(LocalnetSettings(**given))
    shared, own = driver._node_variables(settings, 3), driver._grader_variables(settings)
    assert plan.revision == 2 and not any(s in f"{shared}{plan}" for s in ("mine.py", "secret"))
    assert (own["GRAIL_GRADER"], own["GRAIL_JUDGE_KEY"]) == (f"{tmp_path}/mine.py:grade", "secret")
