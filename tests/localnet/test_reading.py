"""Reading and resuming a finished run: whole, long, changed or damaged."""

import shutil
from contextlib import closing, nullcontext, suppress
from itertools import product
from pathlib import Path

import pytest

from grail.cli.settings import LocalnetSettings
from grail.envs.mix import read_mix
from grail.localnet.observer import Observer
from grail.localnet.plan import WALLET, Plan, RunFolder
from grail.localnet.planning import plan_run
from grail.localnet.results import write_summary
from grail.network.local.store import FolderBucket
from grail.network.wallet import write_hotkey
from grail.protocol.errors import ConfigError, GrailError
from grail.protocol.hashing import tagged_hash
from grail.reports import publish_report
from grail.telemetry import events
from tests.support.commands import in_process
from tests.support.models import CPU
from tests.support.net import Net
from tests.support.training import write_custom_data


class LocalRun(Net):
    """One miner's first window, in the folders that `grail localnet` uses."""

    def __init__(self, folder, model, provers):
        super().__init__(folder, model, provers, env_id="open_ended", gen_max_tokens=4)
        self.run, cast = RunFolder(folder), {"miners": 1, "cheats": (), "seed": 0}
        models = {"model": str(model), "model_folder": str(model)}
        self.mix = read_mix("open_ended", None)
        task = {"env": "open_ended", "data_digests": tuple(self.mix.datasets)}
        self.plan = Plan(recipe={"gen_max_tokens": 4}, **task, **cast, **models)
        self.run.keep_plan(self.plan)
        self.auditor = self.validator()
        self.miner("miner-1").mine(30)
        self.first_report = self.report(self.auditor)
        self.ledger.advance(64)

    def hotkey(self, name):
        return write_hotkey(self.folder / "wallets", WALLET, name, tagged_hash("test-key", name))

    def state(self, name):
        (self.folder / "nodes" / name).mkdir(parents=True, exist_ok=True)
        return self.folder / "nodes" / name

    def summary(self):
        views = [Observer(self.run, self.plan).window(1)]
        return write_summary(self.run, self.plan, views, self.mix, CPU, self.settings)


@pytest.fixture(autouse=True)
def few_problems(monkeypatch):
    monkeypatch.setattr("grail.localnet.results._EVAL_PROBLEMS", 2)


@pytest.fixture
def local(tmp_path, tiny, provers):
    (tmp_path / "run").mkdir()
    return LocalRun(tmp_path / "run", tiny, provers)


def test_each_manifest_and_event_is_read_once(local, monkeypatch):
    windows, mined = 20, events.Events(local.state("miner-1"))
    observer, reads, parse, read = (
        Observer(local.run, local.plan),
        [],
        events._parse,
        FolderBucket.read,
    )
    monkeypatch.setattr(events, "_parse", lambda line: reads.append("event") or parse(line))
    monkeypatch.setattr(FolderBucket, "read", lambda *a: reads.append(Path(a[1]).name) or read(*a))
    manifests = 0
    for number in range(2, windows + 2):
        local.ledger.advance(30 * number)
        local.trainer.publisher.step = None  # so the same weights are published again
        local.trainer.publish()
        local.trainer.publisher.wait()
        newest = next(iter(local.feed(local.owner).own()))
        changes = {"window": 30 * number, "checkpoint": newest.link.digest}
        publish_report(local.auditor.subnet, local.first_report.model_copy(update=changes))
        mined.emit("mined", window=30 * number, tokens=number, seconds=2)
        before = reads.count("manifest.json")
        view = observer.window(number)  # as the driver does, while the run goes on
        manifests += reads.count("manifest.json") - before
        assert view.tokens_per_second == number / 2
        assert view.checkpoint_bytes == newest.manifest.download_size
    lines = len((mined.folder / events.EVENTS_FILE).read_text().splitlines())
    assert manifests == 2 * windows and reads.count("event") == lines

    reads.clear()
    assert all(map(Observer(local.run, local.plan).window, range(1, windows + 2)))
    assert (reads.count("manifest.json"), reads.count("event")) == (windows + 1, lines)


def test_before_and_after_compare_across_a_change_of_policy(local):
    unchanged = local.summary()["eval"]
    local.new_trainer(gen_max_tokens=12)
    changed = local.summary()["eval"]
    assert changed["before"] == changed["after"] != unchanged["after"]  # no step was taken


def test_a_resumed_run_keeps_what_is_not_set_and_changes_only_its_policy(local, tmp_path):
    def resume(seed=None, **given):
        plan, _ = plan_run(local.run, LocalnetSettings(**given), "", seed, None, None)
        changes = plan.changes_from(local.run.plan())
        local.run.keep_plan(plan)
        return changes

    data = write_custom_data(tmp_path)
    assert resume() == [] and resume(gen_max_tokens=16) == ["gen_max_tokens from 4 to 16"]
    assert resume(env_id="custom", env_data=str(data))[:2] == [
        "env_id from open_ended to custom/auto",
        f"env_data from none to custom={data}",
    ]
    assert resume(env_id="custom,sat") == ["env_id from custom/auto to custom/auto,sat"]
    data.write_text(data.read_text().replace("What", "Which"))
    with pytest.raises(ConfigError, match="has changed: restore it, or pass it as --data"):
        resume()
    assert resume(env_data=str(data))[0].startswith("data_digests from")
    for other in ({"seed": 1}, {"train_model_id": "another/model"}):
        with pytest.raises(ConfigError, match="holds a run with"):
            resume(**other)


def test_a_run_that_lost_its_chain_is_not_started_again(local):
    local.ledger.close()
    (local.folder / "chain.sqlite").unlink()
    with pytest.raises(ConfigError, match=r"has lost chain\.sqlite"):
        local.run.set_up(local.plan)
    assert list(local.folder.glob("store/*/checkpoints/*/model.safetensors"))


def rekeyed(data):
    """Still JSON, if it was, but with every other key changed."""
    parts = data.split(b'":')
    return b"".join(p + (b'x":' if n % 2 else b'":') for n, p in enumerate(parts[:-1])) + parts[-1]


DAMAGE = [None, lambda data: data[:9] + b"\xff\xfe\n[]\n" + data[15:], rekeyed]
# By file: the words with which `report` refuses it. It can do without the others.
FILES = {
    "localnet.json": r"localnet\.json",
    "summary.json": r"summary\.json",
    "chain.sqlite": "local (chain|network)",
    "wallets/*/hotkeys/trainer": "trainer is missing or damaged",
    "store/*/reports/*/*": "report of window",
    "store/*/checkpoints/*/manifest.json": "cannot be read",
    "store/*/checkpoints/*/model.safetensors": r"model\.safetensors",
    "store/*/submissions/*/*/part-0000.bin": None,
    "nodes/miner-1/events.jsonl": None,
}


def test_a_damaged_file_gives_a_result_or_a_named_error(local, tmp_path, monkeypatch):
    local.summary()
    local.ledger.query("PRAGMA wal_checkpoint(TRUNCATE)")
    run, skipped = tmp_path / "copy", shutil.ignore_patterns("chain.sqlite-*")
    monkeypatch.setenv("GRAIL_CACHE_DIR", str(run / "cache"))
    monkeypatch.chdir(tmp_path)

    def resume():
        folder = RunFolder(run)
        plan, _ = plan_run(folder, LocalnetSettings(), "", None, None, None)
        with closing(folder.set_up(plan)):
            Observer(folder, plan).window(1)

    for (pattern, words), damage in product(FILES.items(), DAMAGE):
        if "hotkeys" in pattern and damage is rekeyed:
            continue  # one field of that file gives the whole key
        shutil.rmtree(run, ignore_errors=True)
        [path] = shutil.copytree(local.folder, run, ignore=skipped).glob(pattern)
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
        with pytest.raises(GrailError, match=words) if words else nullcontext():
            in_process(monkeypatch, "report", run, "-o", "page.html")
        for command in (["status"], ["export", "--groups", 1, "-o", "rows"]):
            with suppress(GrailError):  # any other error would be a traceback
                in_process(monkeypatch, *command, "--local-dir", run)
        with suppress(GrailError):
            resume()
    assert "learns open_ended" in Path("page.html").read_text()
