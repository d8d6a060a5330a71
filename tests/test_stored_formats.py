"""What earlier releases stored still opens, whole."""

import shutil
from pathlib import Path

import pytest

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.checkpoint.weights import Weights
from grail.localnet.plan import RunFolder
from grail.model.language_model import LanguageModel
from grail.network.local.network import connect_local, local_store
from grail.network.wallet import Hotkey
from grail.ops.export import sealed_groups
from grail.protocol.constants import LOCAL
from grail.protocol.hashing import tagged_hash
from grail.protocol.revision import revision_for
from grail.reports import read_report
from grail.rl.state import newest_save
from grail.submissions.copy import open_copy
from grail.submissions.delivery import Delivery
from grail.telemetry.events import Events
from grail.trainer.grades import read_grades
from grail.validator.history import History
from grail.window import WindowContext, open_task, resting_files
from tests.support.models import CPU
from tests.support.training import learner

SAMPLES = sorted((Path(__file__).parent / "samples").iterdir())


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.name)
def test_a_stored_run_opens(sample, tmp_path):
    run = shutil.copytree(sample, tmp_path / "run")
    names = ("trainer", "validator", "miner", "cheat")
    trainer, validator, miner, cheat = (Hotkey.from_seed(tagged_hash("test-key", n)) for n in names)
    subnet = connect_local(run, trainer)
    feed = CheckpointFeed(subnet, CheckpointCache(tmp_path))
    assert RunFolder(run).saved_plan().env == "open_ended"

    newest = feed.fetch(feed.own())
    assert (newest.manifest.step, newest.manifest.is_anchor) == (2, False)

    found = {miner.address: [], cheat.address: []}
    for sealed in sealed_groups(subnet, feed, LanguageModel(CPU), 30):
        found[sealed.assignment.hotkey] += [
            [b.check for b in r.verdict.breaches] for r in sealed.results
        ]
    report = read_report(local_store(run, validator.address), validator.address, 30)
    if report.market:
        [audit] = (each for each in report.miners if each.hotkey == miner.address)
        assert found[miner.address] == [[]] * 32 and ["draw"] in found[cheat.address]
        copy = Delivery(
            open_copy(subnet.store, miner.address, WindowContext.open(subnet, feed, 30))
        )
        copy.read()
        grades = read_grades(subnet.store, trainer.address, 30).miners[miner.address]
        assert copy.work == audit.work == sum(group.work for group in grades)
        assert resting_files(newest.manifest, newest.folder).keys() == {"quiz"}
        open_task(newest)
        pay = weight = 0.1 * audit.work / max(report.market.demand, audit.work)
    else:
        assert found == {miner.address: [[]] * 32, cheat.address: [["reward"]] * 32}
        pay, weight = 32, 0.1
    assert report.weights[miner.address] == pytest.approx(weight)
    history = History(run / "validator" / "history.sqlite", LOCAL)
    means = history.mean_credits(30, revision_for("local", report.revision))
    assert means == pytest.approx({miner.address: pay, cheat.address: 0})
    history.close()

    folder, progress = newest_save(run / "trainer" / "state")
    assert progress.steps == 2 and progress.buffer.entries
    resumed = learner(feed.for_window(30).folder)
    resumed.load(folder)
    resumed.save_weights(tmp_path / "weights")
    assert Weights.open(tmp_path / "weights").hash() == newest.manifest.weights_hash
    assert Events(run / "miner").read("sealed")[0]["rollouts"] == 32
