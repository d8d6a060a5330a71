"""The real hub client, against a hub of our own on loopback."""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.envs import sums

OLD, NEW = "a" * 40, "b" * 40
READ = """
import sys
from grail.envs.mix import read_mix
from grail.protocol.errors import ConfigError
for argument in sys.argv[1:]:
    try:
        mix = read_mix("gsm8k", argument or None)
        [data] = mix.datasets.values()
        print(mix.specs[0].data_source, len(data.train), len(data.held_out))
    except ConfigError as error:
        print(error)
"""
RESOLVE = """
import sys
from grail.model.files import resolve_model
from grail.protocol.errors import ConfigError
for argument in sys.argv[1:]:
    try:
        folder = resolve_model(argument)
        print(folder.name, *sorted(path.name for path in folder.iterdir()))
    except ConfigError as error:
        print(error)
"""


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), buffer := io.BytesIO())
    return buffer.getvalue()


def commit(train):
    return {
        "main/train-00000-of-00001.parquet": parquet([*train, {"question": "?", "answer": "no"}]),
        "main/test-00000-of-00001.parquet": parquet(sums(2)),
        "socratic/train-00000-of-00001.parquet": parquet(sums(50)),
        "README.md": b"Sums",
    }


MODEL = {
    "config.json": b'{"model_type": "llama"}',
    "model.safetensors": b"weights",
    "tokenizer.json": b"{}",
    "modeling.py": b"never fetched",
}
COMMITS = {
    "datasets": {OLD: commit(sums(5)), NEW: commit(sums(9))},
    "models": {OLD: MODEL, NEW: MODEL},
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        if asked := re.fullmatch(r"/api/(\w+)/(\w+/(?:gsm8k|tiny))(?:/revision/(a{40}))?", path):
            sha = asked[3] or NEW
            files = [{"rfilename": n, "size": len(d)} for n, d in COMMITS[asked[1]][sha].items()]
            self.reply(json.dumps({"id": asked[2], "sha": sha, "siblings": files}).encode(), sha)
        elif asked := re.fullmatch(r"/datasets/\w+/gsm8k/resolve/([ab]{40})/(.+)", path):
            self.reply(COMMITS["datasets"][asked[1]][asked[2]], asked[1])
        elif asked := re.fullmatch(r"/\w+/tiny/resolve/(?:main|([ab]{40}))/(.+)", path):
            self.reply(MODEL[asked[2]], asked[1] or NEW)
        else:
            self.send_error(404)

    do_HEAD = do_GET

    def reply(self, body, sha):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", sha)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_variables(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever).start()
        ours = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        others = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        yield others | ours | {"NO_PROXY": "*", "HF_HUB_DISABLE_TELEMETRY": "1"}
        hub.shutdown()


def run_and_expect(program, expected, variables, folder):
    """Run a program on each key, find its value in that key's line, and return the log."""
    result = subprocess.run(
        [sys.executable, "-c", program, *expected],
        env=variables,
        cwd=folder,
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    )
    for line, wanted in zip(result.stdout.splitlines(), expected.values(), strict=True):
        assert wanted in line
    return result.stderr


def test_the_revision_is_resolved_and_recorded(hub_variables, tmp_path):
    expected = {
        # The two test rows are among the training rows too, and are taken out of those.
        "": f"openai/gsm8k@{NEW} 7 2",
        f"openai/gsm8k@{OLD}": f"openai/gsm8k@{OLD} 3 2",
        "mine/gsm8k/main": f"mine/gsm8k/main@{NEW} 7 2",
        "mine/gsm8k": "several folders (main, socratic)",
        "openai/gsm8k@absent": "(HTTP 404)",
        "nobody/nothing": "is not a file, nor a data set",
    }
    assert "left out 1 rows" in run_and_expect(READ, expected, hub_variables, tmp_path)


def test_a_model_comes_from_one_commit_and_is_found_again_offline(hub_variables, tmp_path):
    files = "config.json model.safetensors tokenizer.json"
    found = {"mine/tiny": f"{NEW} {files}", f"mine/tiny@{OLD}": f"{OLD} {files}"}
    unknown = {
        "mine/tiny@absent": "unknown model 'mine/tiny@absent'",
        "nobody/nothing": "the Hugging Face hub offers (HTTP 404). Check the name",
    }
    run_and_expect(RESOLVE, found | unknown, hub_variables, tmp_path)
    offline = hub_variables | {"HF_HUB_OFFLINE": "1"}
    run_and_expect(RESOLVE, found | {"nobody/nothing": "not in the hub's cache"}, offline, tmp_path)
