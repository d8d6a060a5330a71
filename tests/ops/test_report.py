"""A hostile rollout, from a miner's bucket to a browser and a terminal."""

import html
import os
import re
import shutil
import subprocess
import xml.etree.ElementTree as ElementTree

import numpy as np
import pytest
from tokenizers import Tokenizer
from typer.testing import CliRunner

from grail.cli.app import app
from grail.miner.miner import Miner
from grail.ops.export import sealed_groups
from grail.ops.report import Page, ShownGroup, line_chart
from tests.support.models import WORDS, loaded
from tests.support.net import Net, changed
from tests.support.programs import program

HOSTILE = "</span><script>document.title='run'</script><img src=x>\x1b[2J\u202e[bold red]x[/]"
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")


class Hostile(Miner):
    async def play(self, context, request, seed):
        return changed(
            await super().play(context, request, seed),
            completion=np.array([len(WORDS), 0], np.int32),
        )


@pytest.fixture
def hostile(tmp_path, tiny, provers):
    model = shutil.copytree(tiny, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens([HOSTILE])
    tokenizer.save(str(model / "tokenizer.json"))
    net = Net(tmp_path, model, provers)
    net.miner("miner", Hostile).mine(30)
    return net


def test_in_chromium_it_is_text(hostile, tmp_path):
    owner, model = hostile.owner, loaded(tmp_path / "model")
    [sealed] = sealed_groups(owner, hostile.feed(owner), model, 30, groups=1, slots=2)
    miner = {
        "name": HOSTILE,
        "cheat": None,
        "hotkey": HOSTILE,
        "weight": 0,
        "accepted": 0,
        "rejected": 1,
    }
    summary = {
        "model": HOSTILE,
        "env": "env",
        "seed": 0,
        "windows": 1,
        "eval": {"before": 0, "after": 1},
        "miners": [miner | {"last_failure": HOSTILE}],
        "checkpoints": [{"step": 1, "full_bytes": 1}],
    }
    series = {HOSTILE: [(1, 0.5)]}
    verdicts, groups = {HOSTILE: [(1, "failed", '"' + HOSTILE)]}, [ShownGroup.of("miner", sealed)]
    page = Page(summary, series, series, verdicts, series, {"Train": 1}, groups).html()
    assert not re.search(r"[\x00-\x09\x0b-\x1f\u202e]|(src|href)=[\"']|url\(", page)
    # Without its policy, so that escaping alone is what is tested.
    (tmp_path / "page.html").write_text(re.sub("<meta http-equiv.*", "", page))

    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{what}" for what in quiet)]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [program("chromium"), *flags, "--dump-dom", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert "<title>grail: env, seed 0</title>" in dom and not re.search(
        "<(script|img)", re.sub('"[^"]*"', "", dom)
    )
    shaded = re.findall(r'<span class="over" style="background: rgba[^>]*>([^<]*)</span>', dom)
    assert sum(SHOWN in html.unescape(text) for text in shaded) == 2


def test_in_a_terminal_it_is_text(hostile, tmp_path, monkeypatch):
    monkeypatch.setattr("grail.cli.app.configure_logging", lambda *_: None)
    [submission] = tmp_path.glob("store/*/submissions/*/*")
    result = CliRunner().invoke(
        app, ["verify", str(submission), "--model", str(tmp_path / "model")]
    )
    assert result.exit_code == 1 and SHOWN in result.stdout and "\x1b" not in result.stdout


@pytest.mark.parametrize("points", [[], [(1, 0)], [(1, -3e-7), (2, 0)], [(0, 1), (5000, 1e9)]])
def test_a_chart_of_any_data_stays_in_its_frame(points):
    svg = ElementTree.fromstring(line_chart({"a <b>": points}, "window"))
    width, height = map(float, svg.get("viewBox").split()[2:])
    drawn = [p.split(",") for p in svg.find("{*}polyline").get("points").split()]
    assert len(drawn) >= len(points)
    assert all(0 <= float(x) <= width and 0 <= float(y) <= height for x, y in drawn)
