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
from grail.protocol.revision.one import Revision1
from grail.reports import read_report
from grail.rl.state import newest_save
from grail.telemetry.events import Events
from grail.validator.history import History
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
    assert found == {miner.address: [[]] * 32, cheat.address: [["reward"]] * 32}

    report = read_report(local_store(run, validator.address), validator.address, 30)
    assert report.weights[miner.address] == pytest.approx(0.1)
    history = History(run / "validator" / "history.sqlite", LOCAL)
    assert history.mean_credits(30, Revision1(LOCAL)) == {miner.address: 32, cheat.address: 0}
    history.close()

    folder, progress = newest_save(run / "trainer" / "state")
    assert progress.steps == 2 and progress.buffer.entries
    resumed = learner(feed.for_window(30).folder)
    resumed.load(folder)
    resumed.save_weights(tmp_path / "weights")
    assert Weights.open(tmp_path / "weights").hash() == newest.manifest.weights_hash
    assert Events(run / "miner").read("sealed")[0]["rollouts"] == 32
