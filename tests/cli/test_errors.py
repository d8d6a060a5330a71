import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from grail import __version__
from grail.protocol.errors import ConfigError
from tests.support.commands import grail, in_process


class EmptyHub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def env():
    with HTTPServer(("127.0.0.1", 0), EmptyHub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        yield os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "NO_PROXY": "*"}
        hub.shutdown()


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "grail", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert all(name in result.stdout for name in ("localnet", "mine", "validate", "train"))
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "bittensor", "boto3"}


def test_nor_do_status_checkpoint_and_a_local_networks_driver():
    modules = ("localnet.driver", "node.connect", "ops.checkpoints", "ops.status")
    code = "".join(f"import grail.{module};" for module in modules)
    code += "import sys; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["localnet", "--model", "nobody/nothing"], "unknown model 'nobody/nothing'"),
        (["localnet", "--model", "./absent\x1b[2J"], r"unknown model './absent\x1b[2J'"),
        (["localnet", "--model", "~nobody-here/x"], "unknown model"),
        (["localnet", "--env", "chess"], "unknown environment 'chess'"),
        (["localnet", "--cheat", "bribe"], "unknown cheat 'bribe'"),
        (["localnet", "--cheat", "best-of-n", "--no-cheats"], "contradict"),
        (["localnet", "--miners", "0", "--no-cheats"], "needs a miner"),
        (["localnet", "--device", "tpu"], "bad value for device"),
        (["localnet", "--config", "absent.toml"], "cannot read absent.toml"),
        (["mine", "--device", "cpu"], "no network to join"),
        (["validate", "--local-dir", ".", "--device", "cpu"], "cannot open hotkey"),
        (["mine", "--device", "cpu", "--no-drand"], "the whole subnet must agree"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, env, arguments, message):
    result = grail(*arguments, cwd=tmp_path, env=env | {"BT_WALLET_PATH": str(tmp_path)})
    assert result.returncode == 2
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ") and message in line
    assert not list(tmp_path.iterdir())


def test_a_folder_of_other_things_is_not_taken_over(tmp_path, tiny):
    (tmp_path / "store").mkdir()
    result = grail("localnet", "--dir", ".", "--model", tiny, cwd=tmp_path)
    assert result.returncode == 2 and "use another --dir" in result.stderr
    assert (tmp_path / "store").is_dir()


def test_the_version_is_a_flag_too(monkeypatch):
    assert in_process(monkeypatch, "--version").stdout == f"grail {__version__}\n"


@pytest.mark.parametrize(
    "command",
    [
        *("localnet", "train", "train --offline", "calibrate", "eval", "verify SUBMISSION"),
        *(f"bench {name}" for name in ("delta", "prove", "verify", "generate", "train")),
    ],
)
def test_a_missing_gpu_is_found_before_the_hub_is_asked(command, tmp_path, monkeypatch):
    def asked(*arguments, **_):
        pytest.fail(f"the hub was asked for {arguments}")

    for module in ("model.files", "envs.data.hub"):
        monkeypatch.setattr(f"grail.{module}.open_repository", asked)
    submission = next(Path(__file__).parents[1].glob("samples/first/store/*/submissions/*/*"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRAIL_ENV_ID", "gsm8k")
    monkeypatch.setenv("GRAIL_ENV_DATA", "some/rows")
    words = [submission if word == "SUBMISSION" else word for word in command.split()]
    with pytest.raises(ConfigError, match="device cuda:99 is not available"):
        in_process(monkeypatch, *words, "--model", "some/model", "--device", "cuda:99")
