import json
import os

import pytest
from transformers import AutoTokenizer

from tests.support.commands import grail
from tests.support.models import reference_model
from tests.support.net import Net
from tests.support.records import VECTORS, public_bucket, vectors

V5 = VECTORS / "v5"
BASE, RESULT = V5 / "delta_base.safetensors", V5 / "delta_result.safetensors"
RESULT_HASH = "8c6c8479e9c660ba7d6fb450f16726fc\n"


@pytest.fixture
def checkpoint(tmp_path):
    folders = {"GRAIL_CACHE_DIR": tmp_path / "cache", "BT_WALLET_PATH": tmp_path / "wallets"}
    env = os.environ | {name: str(path) for name, path in folders.items()}
    return lambda *arguments: grail("checkpoint", *arguments, cwd=tmp_path, env=env)


def test_hash_diff_and_apply_ours_and_theirs(checkpoint, tmp_path):
    assert checkpoint("hash", RESULT).stdout == RESULT_HASH
    assert checkpoint("diff", BASE, RESULT, "-o", "delta").returncode == 0
    assert checkpoint("apply", BASE, "delta", "-o", "ours").stdout == RESULT_HASH
    assert (tmp_path / "ours").read_bytes() == RESULT.read_bytes()
    assert checkpoint("apply", BASE, V5 / "delta_v3.bin", "-o", "theirs").stdout == RESULT_HASH

    for arguments, message in [
        (("apply", RESULT, "delta", "-o", "out"), "wrong base"),
        (("apply", BASE, BASE, "-o", "out"), "not a grail delta"),
        (("apply", "ours", "delta", "-o", "ours"), "would overwrite"),
        (("diff", BASE, RESULT, "-o", "theirs"), "is not a delta"),
        (("hash", "absent"), "neither a safetensors file"),
    ]:
        result = checkpoint(*arguments)
        [line] = result.stderr.splitlines()
        assert result.returncode and message in line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["delta", "ours", "theirs"]


def test_the_public_networks_bucket_is_listed_and_exported(checkpoint, tmp_path):
    bucket, signer = public_bucket(tmp_path), vectors("v5/checkpoint.json")["trainer_hotkey"]
    assert json.loads(checkpoint("list", "--public", bucket, "--json").stdout) == [
        {"window": 7204800, "kinds": ["FULL"], "ready": 7204800},
        {"window": 7204830, "kinds": ["DELTA"], "ready": 7204860},
    ]
    exported = checkpoint("export", "--public", bucket, "--trainer", signer, "-o", "out")
    assert exported.stdout == RESULT_HASH


def test_list_export_and_rollback_under_a_running_trainer(checkpoint, tmp_path, tiny, provers):
    net = Net(tmp_path, tiny, provers, env_id="open_ended")
    miner = net.miner("miner")
    for window in (30, 60):
        miner.mine(window)
        net.train(window)
    wallet = ("--local-dir", ".", "--wallet", "test", "--hotkey", "trainer")
    assert "Step 0" in checkpoint("rollback", "--window", 60, *wallet).stdout
    for window in (90, 120):  # the first was mined on weights that are rolled back
        miner.mine(window)
        net.train(window)
    net.ledger.advance(200)

    rows = json.loads(checkpoint("list", "--local-dir", ".", "--json").stdout)
    assert [(row["step"], row["kind"]) for row in rows] == [
        *((0, "anchor"), (1, "delta"), (2, "delta"), (0, "anchor"), (1, "delta"))
    ]
    assert rows[3]["weights_hash"] == rows[0]["weights_hash"]
    exported = checkpoint("export", "--local-dir", ".", "--window", 100, "-o", "out")
    assert exported.stdout.strip() == rows[1]["weights_hash"]
    assert reference_model(tmp_path / "out").config.model_type == "llama"
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert "as old as" in checkpoint("export", "--local-dir", ".", "--window", 0, "-o", "x").stderr


@pytest.mark.parametrize("workload", [("--synthetic-gb", 0.03), ("--warmup", 1, "--model")])
@pytest.mark.slow
def test_the_benchmark_reports_on_a_real_round_trip(tmp_path, tiny, workload):
    flags = (*workload, tiny) if "--model" in workload else workload
    figures = json.loads(
        grail("bench", "delta", *flags, "--repeats", 1, "--json", cwd=tmp_path).stdout
    )
    changed = figures["changed_share"] * figures["model_bytes"] / 2
    assert figures["bytes_per_changed"] == pytest.approx(figures["delta_bytes"] / changed)
    assert 0 < figures["changed_share"] < 0.1 and figures["ratio"] > 20
    assert {"encode_s", "apply_s"} <= figures.keys()
