import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tests.support.commands import grail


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
