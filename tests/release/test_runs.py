"""A release makes a local network's run and an offline run. Today's code reads and resumes them."""

import html
import json
import re
import shutil
from collections import Counter
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from grail.protocol.errors import ConfigError
from tests.support.commands import in_process
from tests.support.release import (
    TODAY,
    assert_kept,
    differences,
    documents,
    key_paths,
    named,
    read_json,
    read_lines,
    reports,
    witnessed,
)

pytestmark = [pytest.mark.serial, pytest.mark.slow]

WINDOWS, MORE_WINDOWS = 3, 5
STEPS, MORE_STEPS = 3, 6
# Two steps a round, so that the run stops in the middle of one, and owes a step from its buffer.
OFFLINE = {"GRAIL_TRAINER_GROUPS_PER_STEP": "2", "GRAIL_TRAINER_STEPS_PER_WINDOW": "2"}
PASS = ["--prompt-tokens", 8, "--completion-tokens", 4, "--repeats", 1]
# Their values depend on the machine or the moment, so only their keys are compared.
MEASURING = {
    "doctor": ["doctor", "validator", "--offline"],
    "eval": ["eval", "--problems", 2],
    "calibrate": ["calibrate", "--rollouts", 1],
    "bench delta": ["bench", "delta", "--warmup", 0, "--repeats", 1],
    "bench prove": ["bench", "prove", *PASS],
    "bench verify": ["bench", "verify", *PASS],
    "bench generate": ["bench", "generate", "--groups", 1, *PASS],
    "bench train": ["bench", "train", *PASS],
    "bench grade": ["bench", "grade", "--env", "sat", "--answers", 2],
    "bench scale": ["bench", "scale", "--miners", 1, "--tokens", 8],
    "bench pipeline": ["bench", "pipeline", "--rate", 1, "--speed", 100, "--windows", 1],
}
TIMINGS = {"time", "seconds", "tokens_per_second", "mfu", "saved"}


def offline(folder, steps):
    return ["train", "--offline", "--dir", folder, "--seed", 3, "--max-steps", steps]


@pytest.fixture(scope="module")
def run(released, quiz, tmp_path_factory):
    """The release's local network, with an honest miner and a cheat. No test changes it."""
    folder = tmp_path_factory.mktemp("released-network")
    flags = ["--windows", WINDOWS, "--miners", 1, "--cheat", "best-of-n"]
    released.grail("localnet", "--dir", "run", *flags, cwd=folder, settings=quiz)
    return folder / "run"


@pytest.fixture(scope="module")
def resumed(run, quiz, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resumed-network")
    shutil.copytree(run, folder / "run")
    # The folder has to supply the model, the data, the policy and the miners.
    settings = {k: v for k, v in quiz.items() if k.startswith("GRAIL_TRAINER_")}
    TODAY.grail(
        "localnet", "--dir", "run", "--windows", MORE_WINDOWS, cwd=folder, settings=settings
    )
    return folder / "run"


@pytest.fixture(scope="module")
def outputs(released, run, quiz, tmp_path_factory):
    """The same commands on the release's run: by the release, and by today's code."""
    local, last = ["--local-dir", run], 30 * WINDOWS
    honest, cheat = (
        next(run.glob(f"store/*/submissions/{miner['hotkey']}/{last:010}"))
        for miner in read_json(run / "summary.json")["miners"]
    )
    commands = {
        "status": ["status", *local, "--json"],
        "checkpoint list": ["checkpoint", "list", *local, "--json"],
        "checkpoint export": ["checkpoint", "export", *local, "--window", last, "-o", "model"],
        "checkpoint hash": ["checkpoint", "hash", "model"],
        "verify honest": ["verify", honest, "--model", "model", "--json"],
        "verify cheat": ["verify", cheat, "--model", "model", "--json"],
        "export": ["export", *local, "-o", "rollouts.parquet"],
        "report": ["report", run, "-o", "report.html"],
    }
    jobs = {name: {"arguments": arguments} for name, arguments in commands.items()}
    jobs["export"]["settings"] = {"GRAIL_DTYPE": quiz["GRAIL_DTYPE"]}
    wallet = {"BT_WALLET_PATH": str(run / "wallets"), "BT_WALLET_COLD": "localnet"}
    node = quiz | wallet | {"BT_WALLET_HOT": "validator", "GRAIL_LOCAL_DIR": str(run)}
    for name, arguments in MEASURING.items():
        settings = {"doctor": node, "eval": quiz, "calibrate": quiz}.get(name)
        model = {"GRAIL_TRAIN_MODEL_ID": quiz["GRAIL_TRAIN_MODEL_ID"]}
        jobs[name] = {"arguments": [*arguments, "--json"], "settings": settings or model}
    # The second run is the first again, which the release then resumes itself.
    trainings = {
        f"{name} {steps}": {"arguments": offline(name, steps), "settings": quiz | OFFLINE}
        for name, steps in [("offline", STEPS), ("further", STEPS), ("further", MORE_STEPS)]
    }

    found = []
    for tree, own in ((released, jobs | trainings), (TODAY, jobs)):
        folder = tmp_path_factory.mktemp("outputs")
        cache = {"GRAIL_CACHE_DIR": str(folder / "cache")}
        results = tree.program("commands", own, cwd=folder, settings=cache)
        found.append(SimpleNamespace(folder=folder, results=results))
    return found


def printed(output, name, statuses=(0,)):
    result = output.results[name]
    assert result["status"] in statuses and result["stdout"], f"{name}: {result['error']}"
    return result["stdout"]


def save_of(folder, scratch):
    """A trainer's progress and tensors."""
    save = max(folder.glob("state/save-*"))
    dcp_to_torch_save(save, scratch / "save.pt")
    return read_json(save / "progress.json"), torch.load(scratch / "save.pt")


def added_events(before, after, node):
    old, new = (read_lines(run / "nodes" / node / "events.jsonl") for run in (before, after))
    assert new[: len(old)] == old
    return new[len(old) :]


def test_each_network_ran_its_own_source_down_to_the_proof_workers(released, run, resumed):
    for tree, folder in ((released, run), (TODAY, resumed)):
        roles = witnessed(folder.parent)
        assert roles["localnet"] == [(tree.source, {tree.source})]
        assert roles["mine"] == [(tree.source, {tree.source})] * 2
        assert [source for source, _ in roles["train"] + roles["validate"]] == [tree.source] * 2


def test_the_released_run_holds_all_that_a_resume_could_lose(run, tmp_path):
    honest, cheat = read_json(run / "summary.json")["miners"]
    assert honest["weight"] > 0 and cheat["failed_windows"] == WINDOWS
    progress, tensors = save_of(run / "nodes" / "trainer", tmp_path)
    assert progress["steps"] == tensors["steps"] == WINDOWS and progress["buffer"]["entries"]
    assert list(run.glob("store/*/checkpoints/*/data-*.jsonl"))
    assert list(run.glob("store/*/checkpoints/*/delta.bin"))


@pytest.mark.parametrize(
    ("name", "status"),
    [("status", 0), ("checkpoint list", 0), ("verify honest", 0), ("verify cheat", 1)],
)
def test_it_prints_the_same_json(outputs, name, status):
    released, today = (json.loads(printed(output, name, [status])) for output in outputs)
    assert released and not differences(released, today)


def test_it_exports_the_same_checkpoint(outputs, run):
    names = ("checkpoint export", "checkpoint hash")
    [weights_hash] = {printed(output, name).strip() for output in outputs for name in names}
    hashes = [c["weights_hash"] for c in read_json(run / "summary.json")["checkpoints"]]
    assert hashes.index(weights_hash) > 0  # so it was built from deltas
    released, today = (output.folder / "model" for output in outputs)
    rows = set(released.glob("data-*"))  # which are no part of a model
    assert rows and not list(today.glob("data-*"))
    for file in set(released.iterdir()) - rows:
        assert (today / file.name).read_bytes() == file.read_bytes(), file.name


def test_it_exports_the_same_rollouts(outputs):
    assert all(printed(output, "export") for output in outputs)
    released, today = (pq.read_table(output.folder / "rollouts.parquet") for output in outputs)
    assert set(released.schema) <= set(today.schema)
    assert not differences(released.schema.metadata, today.schema.metadata)
    assert released.num_rows == 2 * 32 and not differences(released.to_pylist(), today.to_pylist())


def test_its_offline_run_has_a_report_and_says_why_it_has_no_export(outputs, tmp_path, monkeypatch):
    folder, page = outputs[0].folder / "offline", tmp_path / "page.html"
    in_process(monkeypatch, "report", folder, "-o", page)
    assert f"{STEPS} steps" in page.read_text() and "kept no rollouts" in page.read_text()
    with pytest.raises(ConfigError, match="no rollouts to export"):
        in_process(monkeypatch, "export", folder, "-o", tmp_path / "rows.jsonl")


def test_its_report_says_all_that_the_releases_does(outputs):
    def words(output):
        assert output.results["report"]["status"] == 0, output.results["report"]["error"]
        page = (output.folder / "report.html").read_text()
        return Counter(html.unescape(re.sub(r"(?s)<style.*?</style>|<.*?>", " ", page)).split())

    released, today = map(words, outputs)
    assert "(best-of-n)" in released and not released - today


@pytest.mark.parametrize("name", MEASURING)
def test_a_measurement_keeps_its_json_keys(outputs, name):
    statuses = (0, 1) if name == "doctor" else (0,)  # a machine may lack the sandbox
    released, today = (key_paths(json.loads(printed(out, name, statuses))) for out in outputs)
    assert_kept(released, today)


def test_the_resumed_network_goes_on_with_the_same_run(run, resumed):
    before, after = (read_json(folder / "summary.json") for folder in (run, resumed))
    assert_kept(key_paths(before), key_paths(after))
    assert after["windows"] == MORE_WINDOWS
    assert not differences(before["checkpoints"], after["checkpoints"][: WINDOWS + 1])
    # The release's last step is published again, under the corrected grader.
    steps = sorted([*range(MORE_WINDOWS + 1), WINDOWS])
    assert [c["step"] for c in after["checkpoints"]] == steps
    honest, cheat = after["miners"]
    assert [honest["hotkey"], cheat["hotkey"]] == [miner["hotkey"] for miner in before["miners"]]
    assert (honest["accepted"], honest["rejected"]) == (32 * MORE_WINDOWS, 0)
    assert honest["weight"] > 0 and cheat["weight"] == 0
    manifests = documents(resumed, "checkpoints/*/manifest.json")
    first, *later = sorted((m["policy"] for m in manifests), key=lambda p: p["envs"][0]["version"])
    corrected = first | {"envs": [first["envs"][0] | {"version": 2}]}
    assert later == [first] * WINDOWS + [corrected] * (MORE_WINDOWS - WINDOWS + 1)


def test_the_resumed_trainer_has_the_saved_optimizer_and_buffer(run, resumed, tmp_path):
    before, _ = save_of(run / "nodes" / "trainer", tmp_path)
    after, tensors = save_of(resumed / "nodes" / "trainer", tmp_path)
    assert after["run_id"] == before["run_id"]
    assert after["steps"] == tensors["steps"] == MORE_WINDOWS  # a fresh optimizer counts from 0
    events = added_events(run, resumed, "trainer")
    collected, trained = named(events, "collected")[0], named(events, "trained")[0]
    assert trained["step"] == WINDOWS + 1
    assert trained["groups"] == collected["groups"] + len(before["buffer"]["entries"])


def test_the_resumed_validator_has_its_history(run, resumed):
    """Without it, the validator would audit the release's last window again."""
    audited = named(added_events(run, resumed, "validator"), "audited")
    assert [e["window"] // 30 for e in audited] == list(range(WINDOWS + 1, MORE_WINDOWS + 1))
    assert reports(run).items() <= reports(resumed).items()


def test_an_offline_run_goes_on_as_it_would_under_the_release(outputs, quiz, tmp_path):
    released = outputs[0]
    for name in (f"offline {STEPS}", f"further {STEPS}", f"further {MORE_STEPS}"):
        assert released.results[name]["status"] == 0, released.results[name]["error"]
    ours = shutil.copytree(released.folder / "offline", tmp_path / "offline")
    theirs = released.folder / "further"
    saved, _ = save_of(ours, tmp_path)
    assert saved["steps"] == STEPS and saved["due"] and saved["buffer"]["entries"]

    settings = quiz | OFFLINE | {"GRAIL_CACHE_DIR": str(tmp_path / "cache")}
    TODAY.grail(*offline(ours, MORE_STEPS), cwd=tmp_path, settings=settings)
    assert [source for source, _ in witnessed(tmp_path)["train"]] == [TODAY.source]

    expected, events = (read_lines(folder / "events.jsonl") for folder in (theirs, ours))
    assert [e["step"] for e in named(events, "trained")] == list(range(1, MORE_STEPS + 1))
    final = events.pop()  # which the release did not make
    assert (final["event"], final["step"]) == ("evaluated", MORE_STEPS)
    for name in {event["event"] for event in expected}:
        old, new = named(expected, name), named(events, name)
        assert_kept(key_paths(old), key_paths(new[-1:]))
        assert not differences([{k: e[k] for k in e.keys() - TIMINGS} for e in old], new, name)

    (old_progress, old_tensors), (progress, tensors) = (
        save_of(f, tmp_path) for f in (theirs, ours)
    )
    assert progress["run_id"] == saved["run_id"] and not differences(old_progress, progress)
    del old_tensors["rng"]  # nothing seeds it
    torch.testing.assert_close({name: tensors[name] for name in old_tensors}, old_tensors)
    torch.testing.assert_close(*(load_file(f / "model/model.safetensors") for f in (ours, theirs)))
