"""What a finished run leaves: its summary, with the final evaluation, and its page.

This imports torch. Import it once the nodes have ended, to add nothing to their peak memory.
"""

import json
import logging
import shutil
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.envs.config import GraderConfig
from grail.envs.mix import Mix
from grail.envs.own_grader import equip
from grail.envs.task import Task
from grail.generate.evaluate import evaluate
from grail.generate.torch_engine import TorchEngine
from grail.localnet.display import verdict_words
from grail.localnet.observer import Observer, WindowView
from grail.localnet.plan import PLAN_FILE, SUMMARY_FILE, TRAINER, VALIDATOR, Node, Plan, RunFolder
from grail.model.device import DeviceConfig
from grail.model.files import read_json
from grail.model.language_model import LanguageModel
from grail.network.local.network import connect_local
from grail.ops.export import sealed_groups
from grail.ops.market import used_share
from grail.ops.report import Page, ShownGroup
from grail.protocol.errors import ConfigError, MissingObjectError
from grail.protocol.schema import Count, describe
from grail.runtime.files import staged
from grail.telemetry.events import EVENTS_FILE

_EVAL_PROBLEMS = 32
_EVAL_SAMPLES = 8
_EVAL_BATCH_GROUPS = 16
_SHOWN_SLOTS = 4

log = logging.getLogger(__name__)


class _Download(BaseModel):
    window: Count
    step: Count
    bytes: Count
    full_bytes: Count


class _Rewards(BaseModel, allow_inf_nan=False):
    before: float
    after: float


class _Summary(BaseModel):
    """What the page takes from the summary."""

    seed: int
    model: str
    env: str
    windows: Count
    checkpoints: list[_Download] = Field(min_length=1)
    eval: _Rewards


def write_summary(
    folder: RunFolder,
    plan: Plan,
    views: list[WindowView],
    mix: Mix,
    device: DeviceConfig,
    graders: GraderConfig,
) -> dict[str, Any]:
    """Evaluate the first and the last checkpoint, write the summary, and clear the run's caches.

    Both are evaluated under the last policy, so that they compare even if that has changed.
    """
    observer = Observer(folder, plan)
    checkpoints = observer.checkpoints()
    last = observer.fetch(checkpoints[-1])
    task = Task.open(last.manifest.policy, last.folder, mix.datasets)
    equip(task.envs.values(), graders)
    after = _evaluate(last.folder, task, device)
    before = _evaluate(observer.fetch(checkpoints[0]).folder, task, device)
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
        "used_share": used_share(view.market for view in views if view.market),
    }
    folder.write(SUMMARY_FILE, json.dumps(summary, indent=2))
    for scratch in (folder.cache, folder.state(TRAINER) / "outgoing"):
        shutil.rmtree(scratch, ignore_errors=True)
    return summary


def _evaluate(model: Path, task: Task, device: DeviceConfig) -> float:
    with closing(TorchEngine(LanguageModel(device), _EVAL_BATCH_GROUPS)) as engine:
        engine.load(model)
        return evaluate(engine, task, _EVAL_PROBLEMS, _EVAL_SAMPLES).mean_reward


def write_report(folder: RunFolder, device: DeviceConfig, target: Path) -> None:
    """Write a finished run's page, with a group of each miner that is verified here."""
    for name in (PLAN_FILE, SUMMARY_FILE):
        if not (folder.path / name).exists():
            raise ConfigError(
                f"{folder.path} holds no finished run, since it lacks {name}: "
                "name the --dir of a grail localnet, or of an offline run"
            )
    with folder.reading():
        page = _page(folder, folder.plan(), device)
    with staged(target) as temporary:
        temporary.write_text(page.html(), encoding="utf-8")


def _read_summary(path: Path) -> _Summary:
    try:
        return _Summary.model_validate(read_json(path))
    except ValidationError as error:
        raise ConfigError(
            f"{path} is damaged ({describe(error)}): grail localnet writes it again"
        ) from None


def _read_windows(observer: Observer, current: int, audited: int) -> list[WindowView]:
    """Read each report. The summary counted `audited`, of which the oldest may since be pruned."""
    found = {number: observer.window(number) for number in range(1, current + 1)}
    views = [view for view in found.values() if view]
    gap = next((number for number, view in found.items() if not view), current + 1)
    if not views or (len(views) < audited and gap > 1):
        raise MissingObjectError(f"the validator's report of window number {gap} is missing")
    if gap < views[-1].number:
        log.warning("the page lacks windows that have no report, such as number %d", gap)
    return views


def _page(folder: RunFolder, plan: Plan, device: DeviceConfig) -> Page:
    summary, observer = _read_summary(folder.path / SUMMARY_FILE), Observer(folder, plan)
    subnet = connect_local(folder.path, folder.hotkey(TRAINER))
    step, miners = subnet.constants.window_blocks, plan.miner_nodes
    views = _read_windows(observer, subnet.current_window() // step, summary.windows)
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

    def seconds(nodes: list[Node], name: str) -> list[float]:
        return [e.seconds for e in observer.events(nodes, name) if e.seconds is not None]

    for node in plan.nodes:
        if not (path := folder.state(node) / EVENTS_FILE).exists():
            log.warning("%s is missing, so the page lacks that node's times and sizes", path)
    stages = {
        "Mine" if views[-1].market else "Mine and prove": seconds(miners, "mined"),
        "Audit": seconds([VALIDATOR], "audited"),
        "Verify for training": seconds([TRAINER], "collected"),
        "Train": seconds([TRAINER], "trained"),
        "Publish": seconds([TRAINER], "published"),
    }
    return Page(
        # Verdicts are worded afresh, from the reports.
        summary=summary.model_dump()
        | {"miners": [observer.miner_summary(n, views) for n in miners]},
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
                (c.window / step, c.bytes / 1e6) for c in summary.checkpoints[1:]
            ],
            "all miners' uploads": [
                (
                    v.number,
                    sum(e.bytes for e in observer.events(miners, "sealed", v.report.window)) / 1e6,
                )
                for v in views
            ],
        },
        seconds={name: median(found) for name, found in stages.items() if any(found)},
        groups=sorted(groups, key=lambda group: group.miner),
        markets={view.number: view.market for view in views if view.market},
    )


def _kind(view: WindowView, node: Node) -> str:
    audit = view.audits.get(node)
    if audit is None or audit.credit is None:
        return "none"
    return "failed" if audit.failure else "rejected" if any(audit.breaches()) else "accepted"
