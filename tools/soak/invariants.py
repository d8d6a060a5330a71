"""What must hold after a storm, judged from the chain and the reports."""

from statistics import median

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.localnet.plan import TRAINER
from grail.network.local.network import connect_local, local_store
from grail.protocol.errors import MissingObjectError
from grail.reports import read_report
from tests.support.processes import survivors
from tools.soak.storm import STEP, VALIDATORS, Storm

SETTLED = 10  # windows after which a process has all that it needs
MEMORY_GROWTH = 1.1
FILES_GROWTH = 4
DISK_GROWTH = 1.25


def judge(storm: Storm, windows: int) -> tuple[dict, list[str]]:
    broken: list[str] = []
    figures = {"windows": windows, "seconds": round(storm.seconds), **storm.faults}
    figures |= _rewards(storm, windows, broken) | _resources(storm, broken)
    if left := survivors(storm.orphans, 10):
        broken.append(f"killed nodes left processes behind: {left}")
    return figures, broken


def _rewards(storm: Storm, windows: int, broken: list[str]) -> dict:
    subnet = connect_local(storm.folder.path, storm.folder.hotkey(TRAINER))
    miners = {storm.addresses[node]: node for node in storm.plan.miner_nodes}
    seals = compared = 0
    for window in range(STEP, (windows + 1) * STEP, STEP):
        reports = []
        for address in (storm.addresses[node] for node in VALIDATORS):
            try:
                reports.append(
                    read_report(local_store(storm.folder.path, address), address, window)
                )
            except MissingObjectError:
                broken.append(f"window {window} has no report of {address}")
        sealed = subnet.sealed_miners(window)
        seals += len(sealed)
        for report in reports:
            audits = {audit.hotkey: audit for audit in report.miners}
            for hotkey, node in miners.items():
                audit, where = audits.get(hotkey), f"{node.label} in window {window}"
                claim = 16 * sealed[hotkey].sealed_groups if hotkey in sealed else 0
                if node.cheat and report.weights.get(hotkey):
                    broken.append(f"{where} is paid")
                if not node.cheat and hotkey in report.gated:
                    broken.append(f"{where} is failed")
                # One rollout may be lost to drift.
                if not node.cheat and claim and not (audit and (audit.credit or 0) >= claim - 1):
                    broken.append(
                        f"{where} sealed {claim} rollouts, and got {audit and audit.credit}"
                    )
        if len(reports) == 2:
            compared += 1
            if len({report.model_dump_json(exclude={"hotkey"}) for report in reports}) > 1:
                broken.append(f"the validators disagree on window {window}")

    feed = CheckpointFeed(subnet, CheckpointCache(storm.folder.path / "newcomer"))
    newest = feed.fetch(feed.own()).manifest
    steps = newest.step
    if newest.trained_through < (windows - 2) * STEP:
        broken.append(f"nothing was published after window {newest.trained_through}")
    if steps < windows / 2 or seals < windows * len(miners) / 2:
        broken.append(f"little work was done: {steps} steps and {seals} seals")
    return {"seals": seals, "windows with equal reports": compared, "steps": steps}


def _resources(storm: Storm, broken: list[str]) -> dict:
    """Each process's last windows against its first settled ones, and likewise the disk."""
    worst_memory, worst_files, longest = 1.0, 0, 0
    unjudged = set(storm.plan.nodes)
    for (node, _), samples in storm.usage.items():
        longest, settled = max(longest, len(samples)), samples[SETTLED:]
        if len(settled) >= 2 * SETTLED:
            (memory, files), (later_memory, later_files) = (
                map(median, zip(*part, strict=True))
                for part in (settled[:SETTLED], settled[-SETTLED:])
            )
            unjudged.discard(node)
            worst_memory = max(worst_memory, later_memory / memory)
            worst_files = max(worst_files, later_files - files)
            if later_memory > MEMORY_GROWTH * memory or later_files > files + FILES_GROWTH:
                broken.append(f"{node.name} grew to {later_memory} bytes and {later_files} files")
    quarter = len(storm.disk) // 4
    if unjudged:
        broken.append(f"too short to show a leak in {sorted(node.name for node in unjudged)}")
    second, last = (
        median(level for level, _ in part)
        for part in (storm.disk[quarter : 2 * quarter], storm.disk[-quarter:])
    )
    if last > DISK_GROWTH * second:
        broken.append(f"the disk grew from {second} to {last} bytes")
    return {
        "longest life in windows": longest,
        "worst memory growth": round(worst_memory, 3),
        "worst growth in open files": worst_files,
        "disk MB in the second and last quarter": [round(second / 1e6, 1), round(last / 1e6, 1)],
        "kB of records a window": round(storm.disk[-1][1] / len(storm.disk) / 1e3),
    }
