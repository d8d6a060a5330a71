"""What a finished run leaves: its summary, with the final evaluation, and its page.

This imports torch. Import it once the nodes have ended, to add nothing to their peak memory.
"""

import json
import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import Checkpoint, CheckpointFeed
from grail.envs.mix import Mix
from grail.envs.task import Task
from grail.generate.evaluate import evaluate
from grail.generate.torch_engine import TorchEngine
from grail.localnet.display import verdict_words
from grail.localnet.observer import Observer, WindowView
from grail.localnet.plan import SUMMARY_FILE, TRAINER, VALIDATOR, Node, Plan, RunFolder
from grail.model.device import DeviceConfig
from grail.model.files import read_json
from grail.model.language_model import LanguageModel
from grail.network.local.network import connect_local
from grail.ops.export import sealed_groups
from grail.ops.report import Page, ShownGroup
from grail.protocol.errors import ConfigError
from grail.runtime.files import staged
from grail.telemetry.events import Events

_EVAL_PROBLEMS = 32
_EVAL_SAMPLES = 8
_EVAL_BATCH_GROUPS = 16
_SHOWN_SLOTS = 4


def write_summary(
    folder: RunFolder, plan: Plan, views: list[WindowView], mix: Mix, device: DeviceConfig
) -> dict[str, Any]:
    """Evaluate the first and the last checkpoint, write the summary, and clear the run's caches."""
    observer = Observer(folder, plan)
    checkpoints = observer.checkpoints()
    before, after = (_evaluate(observer.fetch(checkpoints[n]), mix, device) for n in (0, -1))
    summary = {
        "format": 1,
        "seed": plan.seed,
        "model": plan.model,
        "env": plan.env,
        "windows": len(views),
        "miners": [observer.miner_summary(n, views) for n in plan.miner_nodes],
        "checkpoints": [
            {
                "window": m.window,
                "step": m.step,
                "bytes": m.download_size,
                "full_bytes": m.size,
                "weights_hash": m.weights_hash,
            }
            for m in (published.manifest for published in checkpoints)
        ],
        "eval": {"before": before, "after": after},
    }
    folder.write(SUMMARY_FILE, json.dumps(summary, indent=2))
    for scratch in (folder.cache, folder.state(TRAINER) / "outgoing"):
        shutil.rmtree(scratch)
    return summary


def _evaluate(checkpoint: Checkpoint, mix: Mix, device: DeviceConfig) -> float:
    task = Task.open(checkpoint.manifest.policy, checkpoint.folder, mix.datasets)
    with closing(TorchEngine(LanguageModel(device), _EVAL_BATCH_GROUPS)) as engine:
        engine.load(checkpoint.folder)
        return evaluate(engine, task, _EVAL_PROBLEMS, _EVAL_SAMPLES).mean_reward


def write_report(folder: RunFolder, device: DeviceConfig, target: Path) -> None:
    """Write a finished run's page, with a group of each miner that is verified here."""
    plan = folder.saved_plan() if (folder.path / SUMMARY_FILE).exists() else None
    if plan is None:
        raise ConfigError(
            f"{folder.path} holds no finished run: name the --dir of a grail localnet"
        )
    summary, observer = read_json(folder.path / SUMMARY_FILE), Observer(folder, plan)
    subnet = connect_local(folder.path, folder.hotkey(TRAINER))
    step, miners = subnet.constants.window_blocks, plan.miner_nodes
    numbers = range(1, subnet.current_window() // step + 1)
    views = [view for view in map(observer.window, numbers) if view]
    labels = {observer.addresses[node]: node.label for node in miners}

    with tempfile.TemporaryDirectory(prefix=".grail-", dir=folder.path) as scratch:
        feed = CheckpointFeed(subnet, CheckpointCache(Path(scratch)))
        sealed = sealed_groups(
            subnet, feed, LanguageModel(device), views[-1].report.window, 1, _SHOWN_SLOTS
        )
        groups = [
            ShownGroup.of(labels[s.assignment.hotkey], s)
            for s in sealed
            if s.assignment.hotkey in labels
        ]

    def events(nodes: list[Node], name: str) -> list[dict[str, float]]:
        return [event for node in nodes for event in Events(folder.state(node)).read(name)]

    stages = {
        "Mine and prove": events(miners, "mined"),
        "Audit": events([VALIDATOR], "audited"),
        "Verify for training": events([TRAINER], "collected"),
        "Train": events([TRAINER], "trained"),
        "Publish": events([TRAINER], "published"),
    }
    uploads = events(miners, "sealed")
    page = Page(
        summary=summary,
        rewards={
            "mean reward of honest rollouts": [
                (v.number, v.reward) for v in views if v.reward is not None
            ]
        },
        weights={node.label: [(v.number, 100 * v.weights[node]) for v in views] for node in miners},
        verdicts={
            n.name: [(v.number, _kind(v, n), verdict_words(v, n)) for v in views] for n in miners
        },
        megabytes={
            "checkpoint download": [
                (c["window"] / step, c["bytes"] / 1e6) for c in summary["checkpoints"][1:]
            ],
            "all miners' uploads": [
                (v.number, sum(e["bytes"] for e in uploads if e["window"] == v.report.window) / 1e6)
                for v in views
            ],
        },
        seconds={
            name: median(e["seconds"] for e in found) for name, found in stages.items() if found
        },
        groups=sorted(groups, key=lambda group: group.miner),
    )
    with staged(target) as temporary:
        temporary.write_text(page.html(), encoding="utf-8")


def _kind(view: WindowView, node: Node) -> str:
    audit = view.audits.get(node)
    if audit is None or audit.credit is None:
        return "none"
    return "failed" if audit.failure else "rejected" if any(audit.breaches()) else "accepted"
