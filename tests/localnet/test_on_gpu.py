"""The whole subnet on one GPU."""

import json

import pytest

from tests.support.commands import grail


@pytest.mark.gpu
@pytest.mark.parametrize("revision", [1, 2])
def test_honest_miners_are_paid_and_the_cheat_is_not(tmp_path, tiny, revision):
    flags = ["--model", tiny, "--device", "cuda", "--revision", revision, "--windows", 4]
    result = grail("localnet", "--dir", "run", *flags, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    summary = json.loads((tmp_path / "run" / "summary.json").read_text())
    *honest, cheat = summary["miners"]
    assert [(bool(m["accepted"]), m["rejected"]) for m in honest] == [(True, 0)] * 2
    assert cheat["weight"] < min(miner["weight"] for miner in honest) / 2
    assert len({checkpoint["weights_hash"] for checkpoint in summary["checkpoints"]}) > 2
