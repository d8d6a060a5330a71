"""The page of a local network's run."""

import tempfile
from pathlib import Path
from statistics import median

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.localnet.display import verdict_words
from grail.localnet.observer import Observer, WindowView
from grail.localnet.plan import SUMMARY_FILE, TRAINER, VALIDATOR, Node, RunFolder
from grail.model.device import Placement
from grail.model.files import read_json
from grail.model.language_model import LanguageModel
from grail.network.local.network import connect_local
from grail.ops.report.page import Page, ShownGroup
from grail.ops.sealed import sealed_groups
from grail.protocol.errors import ConfigError
from grail.runtime.files import staged
from grail.telemetry.events import Events

_SHOWN_SLOTS = 4


def write_report(folder: RunFolder, placement: Placement, target: Path) -> None:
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
            subnet, feed, LanguageModel(placement), views[-1].report.window, 1, _SHOWN_SLOTS
        )
        groups = [
            ShownGroup.of(labels[s.submission.assignment.hotkey], s)
            for s in sealed
            if s.submission.assignment.hotkey in labels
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
    with staged(target) as draft:
        draft.write_text(page.html(), encoding="utf-8")


def _kind(view: WindowView, node: Node) -> str:
    audit = view.audits.get(node)
    if audit is None or audit.credit is None:
        return "none"
    return "failed" if audit.failure else "rejected" if any(audit.breaches()) else "accepted"
