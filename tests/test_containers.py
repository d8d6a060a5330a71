"""No Docker engine is needed: the files are resolved, linted and held against the code."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from grail.cli.settings import _FIELDS
from grail.envs.base import Grade
from grail.envs.last_word import LastWord
from grail.telemetry.events import Events
from grail.telemetry.sinks import PORTS, Metrics
from tests.support.programs import program

ROOT = Path(__file__).parent.parent
DOCKER = ROOT / "docker"


def resolved(folder, name, **variables):
    shutil.copytree(DOCKER, folder / "docker", dirs_exist_ok=True)
    shutil.copy(ROOT / ".env.example", folder / ".env")
    command = [program("docker-compose"), "--env-file", ".env", "-f", f"docker/{name}.yaml"]
    output = subprocess.check_output(
        [*command, "config", "--format", "json"], cwd=folder, env=os.environ | variables
    )
    return json.loads(output)["services"]


@pytest.mark.parametrize("role", PORTS)
def test_a_roles_service(tmp_path, role):
    wallet = {"BT_WALLET_PATH": "/keys", "BT_WALLET_COLD": "cold", "BT_WALLET_HOT": "hot"}
    service = resolved(tmp_path, role, GPUS="2,3", IMAGE="ours", MINER_IMAGE="ours", **wallet)[role]
    environment, mounts = service["environment"], {v["target"]: v for v in service["volumes"]}
    assert (service["image"], environment["NVIDIA_VISIBLE_DEVICES"]) == ("ours", "2,3")
    assert service["build"]["target"] == ("miner" if role == "miner" else "base")
    hotkey = mounts.pop(
        "{BT_WALLET_PATH}/{BT_WALLET_COLD}/hotkeys/{BT_WALLET_HOT}".format(**environment)
    )
    assert (hotkey["source"], hotkey["read_only"], list(mounts)) == (
        "/keys/cold/hotkeys/hot",
        True,
        ["/state"],
    )
    [port] = service["ports"]
    assert (port["host_ip"], port["published"]) == ("127.0.0.1", str(PORTS[role]))
    assert str(port["target"]) == environment["GRAIL_METRICS_PORT"]
    assert service["healthcheck"]["test"][-1].endswith(f":{port['target']}/healthz")
    assert (service["user"], service["cap_drop"], service["restart"]) == (
        "1000:1000",
        ["ALL"],
        "unless-stopped",
    )
    assert (
        f"127.0.0.1:{PORTS[role]}"
        in (DOCKER / "monitoring" / "prometheus.yml").read_text().split(role)[1]
    )


def test_the_other_services(tmp_path):
    service = resolved(tmp_path, "localnet")["localnet"]
    assert (service["command"], service["environment"]) == (["localnet"], {"GRAIL_REVISION": "2"})
    for service in resolved(tmp_path, "monitoring", GRAFANA_PASSWORD="x").values():
        assert all(Path(v["source"]).is_file() for v in service["volumes"] if v["type"] == "bind")


def test_the_dockerfile_passes_its_linter():
    subprocess.run([program("hadolint"), DOCKER / "Dockerfile"], check=True)


def test_an_image_can_build_triton_kernels_as_it_runs_and_compiles_no_flash_attn():
    text = (DOCKER / "Dockerfile").read_text().replace("\\\n", "")
    stages = dict(re.findall(r"(?ms)^FROM \S+ AS (\S+)$(.*?)(?=^FROM |\Z)", text))
    assert "FROM libraries AS base" in text and "FROM base AS miner" in text
    assert {"build-essential", "python3-dev"} <= set(stages["libraries"].split())
    writable = re.search(r"install -d -m 1777 (\S+)", stages["base"])[1]
    assert f"TRITON_CACHE_DIR={writable}/" in stages["base"]
    assert "ARG FLASH_ATTN=none" in stages["flash-attn"]
    assert "FLASH_ATTN" not in (ROOT / ".github" / "workflows" / "release.yml").read_text()


def test_the_docs_name_the_images_cuda_and_the_miners_build_takes_its_torch(tmp_path):
    cuda = re.search(r"nvidia/cuda:(\d+\.\d+)", (DOCKER / "Dockerfile").read_text())[1]
    assert f"The images are on CUDA {cuda}," in (ROOT / "docs" / "operations.md").read_text()
    build = resolved(tmp_path, "miner", TORCH_INDEX="wheels")["miner"]["build"]
    assert build["args"] == {"TORCH_INDEX": "wheels"}


def test_every_variable_that_is_named_is_a_setting():
    files = [
        *DOCKER.rglob("*.*"),
        DOCKER / "Dockerfile",
        *ROOT.glob("*.md"),
        *ROOT.glob("docs/*.md"),
    ]
    text = "".join(path.read_text() for path in [*files, *ROOT.glob("grail/**/*.py")])
    named = set(re.findall(r"\b(?:GRAIL|BT|R2)_[A-Z0-9_]*[A-Z0-9]\b", text))
    known = set(_FIELDS)
    assert {name for name in named - known if not name.startswith("GRAIL_TEST_")} == set()


def test_every_metric_of_the_dashboard_comes_from_a_real_window(net, monkeypatch):
    metrics, create = Metrics(lambda: True), Events.__init__
    monkeypatch.setattr(Events, "__init__", lambda self, folder: create(self, folder, [metrics]))
    monkeypatch.setattr(LastWord, "grade", lambda _, __, text: Grade(len(text) / 100, False))
    trainer = net.new_trainer(trainer_eval_windows=1, trainer_eval_problems=1)
    net.miner("miner").mine(30)
    trainer.train(30, overlap=True)
    assert trainer._collector.finishes_within(120)
    trainer._collector.join()
    trainer.publisher.wait()
    net.report(net.validator())
    net.ledger.advance(90)
    net.trainer = net.new_trainer(revision=2, group_size=2)
    net.ledger.advance(120)
    net.miner("miner").mine(120)
    net.train(120)

    samples = [
        s for f in text_string_to_metric_families(metrics.text().decode()) for s in f.samples
    ]
    panels = json.loads((DOCKER / "monitoring" / "dashboard.json").read_text())["panels"]
    queries = " ".join(target["expr"] for panel in panels for target in panel["targets"])
    documented = (ROOT / "docs" / "operations.md").read_text()
    named = set(re.findall(r"\b(?:grail|process)_[a-z_]+[a-z]\b", queries + documented))
    assert len(named) > 15 and named <= {sample.name for sample in samples}
    events = re.search(r'event=~"(.*?)"', queries)[1].split("|")
    assert set(events) <= {sample.labels.get("event") for sample in samples}
