"""The real processes on a tiny random model."""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from grail.generate.endpoint import Endpoint
from grail.generate.server import ServerProcess
from grail.generate.server_api import LaunchOptions, SGLang
from grail.generate.server_engine import ServerEngine
from grail.localnet.plan import RunFolder
from tests.support.commands import GRAIL, grail
from tests.support.manual import shell_blocks
from tests.support.models import SMOL
from tests.support.processes import survivors

pytestmark = pytest.mark.serial

RUN = "runs/seed-0"  # where the docs look for it


def start(folder, *arguments):
    """A running network that has shown its first window, and all its descendants."""
    command = [*GRAIL, "localnet", "--dir", RUN, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    driver = subprocess.Popen(command, cwd=folder, text=True, start_new_session=True, **pipes)
    if not any(line.startswith("window 1:") for line in driver.stdout):
        pytest.fail(driver.communicate()[1])
    return driver, psutil.Process(driver.pid).children(recursive=True)


@pytest.mark.slow
def test_a_run_is_interrupted_resumed_and_summarised(tmp_path, tiny):
    driver, family = start(tmp_path, "--model", tiny, "--windows", 1000)
    roles = [word for p in family for word in p.cmdline() if word in ("mine", "validate", "train")]
    assert sorted(roles) == ["mine", "mine", "mine", "train", "validate"]
    assert len(family) == 5 + 3
    os.killpg(driver.pid, signal.SIGINT)
    _, errors = driver.communicate(timeout=60)
    assert driver.returncode == 130 and "Traceback" not in errors
    assert survivors(family) == []

    refused = grail("localnet", "--dir", RUN, "--seed", 5, cwd=tmp_path)
    assert refused.returncode == 2 and "holds a run with seed 0" in refused.stderr

    shorter = os.environ | {"GRAIL_GEN_MAX_TOKENS": "12"}
    resumed = grail("localnet", "--dir", RUN, "--windows", 8, cwd=tmp_path, env=shorter)
    assert resumed.returncode == 0, resumed.stderr
    trainer_log = (tmp_path / RUN / "nodes" / "trainer" / "node.log").read_text()
    assert all("gen_max_tokens from 16 to 12" in text for text in (resumed.stdout, trainer_log))
    assert RunFolder(tmp_path / RUN).plan().recipe["gen_max_tokens"] == 12
    assert "Resuming" in resumed.stdout and "FAILED [draw" in resumed.stdout
    summary = json.loads((tmp_path / RUN / "summary.json").read_text())
    *honest, cheat = summary["miners"]
    assert len(honest) == 2
    for miner in honest:
        assert (miner["cheat"], miner["accepted"], miner["rejected"]) == (None, 8 * 32, 0)
        assert miner["weight"] == pytest.approx(0.05, abs=1e-4)
    assert (cheat["cheat"], cheat["weight"]) == ("best-of-n", 0)
    assert list(cheat["reasons"]) == ["draw"]
    checkpoints = summary["checkpoints"]
    # The new policy came with the weights of the checkpoint before it.
    assert len({c["weights_hash"] for c in checkpoints}) == len(checkpoints) - 1 > 2
    assert checkpoints[0]["window"] == 30 and checkpoints[0]["bytes"] > 100_000
    assert all(checkpoint["bytes"] < checkpoint["full_bytes"] / 5 for checkpoint in checkpoints[1:])
    assert all(0 <= summary["eval"][when] <= 1 for when in ("before", "after"))
    page = (tmp_path / RUN / "report.html").read_text()
    assert page.count("<svg") == 3 and 'class="over"' in page and page.count("cell failed") == 8 + 1

    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv" / "bin").symlink_to(Path(sys.executable).parent)
    shown = [block for block in shell_blocks() if RUN in block or ".venv/bin/grail status" in block]
    script = "".join(shown).replace(SMOL, str(tiny)).replace("make ", "true ")
    script = f'PATH="$PWD/.venv/bin:$PATH"\n{script}'
    result = subprocess.run(
        ["bash", "-e"], input=script, cwd=tmp_path, text=True, capture_output=True
    )
    assert result.returncode == 0 and len(shown) >= 4, result.stderr
    for words in (
        "miner-3 (best-of-n)",
        "it failed an audit (draw",
        "share the 10%",
        "0 of 32 rollouts failed",
    ):
        assert words in result.stdout
    assert (tmp_path / "report.html").stat().st_size and (
        tmp_path / "trained" / "config.json"
    ).exists()


@pytest.mark.slow
def test_a_node_that_cannot_start_stops_the_run_and_a_killed_driver_leaves_nothing(tmp_path, tiny):
    arguments = ["--model", tiny, "--miners", 1, "--no-cheats", "--windows", 1000]
    env = os.environ | {"GRAIL_GEN_TOP_K": "50"}
    failed = grail("localnet", "--dir", RUN, *arguments, "--seed", 9, cwd=tmp_path, env=env)
    [line] = failed.stderr.splitlines()
    assert failed.returncode == 1 and "trainer exited" in line and "v5" in line

    # The run never began, so its folder is not yet tied to that seed.
    driver, family = start(tmp_path, *arguments, "--seed", 1)
    driver.kill()
    driver.communicate()
    assert survivors(family, seconds=30) == []


@pytest.mark.slow
def test_a_killed_node_stops_the_run(tmp_path, tiny):
    driver, family = start(
        tmp_path, "--model", tiny, "--miners", 1, "--no-cheats", "--windows", 1000
    )
    next(process for process in family if "mine" in process.cmdline()).kill()
    _, errors = driver.communicate(timeout=60)
    assert driver.returncode == 1 and "miner-1 was killed by signal 9" in errors
    assert survivors(family, seconds=5) == []


@pytest.mark.engines
def test_miners_on_a_real_sglang_server_cross_weight_changes(tmp_path, smol):
    api = SGLang(Endpoint(""))
    options = LaunchOptions(os.environ["GRAIL_TEST_SGLANG"], (), 1, 32)
    with closing(ServerEngine([(api, ServerProcess(options, tmp_path / "log"))], 32)) as server:
        server.load(smol, 2040)
        flags = ["--engine", "sglang", "--engine-url", api.endpoint.url, "--windows", 4]
        env = os.environ | {"GRAIL_PIPELINE_ADMIN_KEY": api.endpoint.key}
        result = grail(
            "localnet",
            "--dir",
            RUN,
            "--model",
            smol,
            "--no-cheats",
            *flags,
            cwd=tmp_path,
            env=env,
            timeout=1800,
        )
    assert result.returncode == 0, result.stderr
    print(result.stdout)
    summary = json.loads((tmp_path / RUN / "summary.json").read_text())
    assert len({c["weights_hash"] for c in summary["checkpoints"] if c["window"] <= 120}) >= 3
    for miner in summary["miners"]:
        assert miner["accepted"] >= 4 * 32 - 1 and not miner["failed_windows"]
