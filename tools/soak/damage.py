"""Picks something that a node has stored, and deletes or damages it."""

import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

from grail.checkpoint.manifest import DELTA_FILE, MANIFEST_FILE
from grail.localnet.plan import TRAINER, Node
from tools.soak.network import Network

CHECKPOINT = ("delta", "anchor", "manifest")
# What each role can lose, on its own disk and in its bucket.
ON_DISK = {
    "train": ("cache", "outgoing", "save", "state"),
    "validate": ("cache", "state"),
    "mine": ("cache", "state"),
}
IN_BUCKET = {"train": CHECKPOINT, "validate": ("report",), "mine": ("submission",)}
_ALL_CHANCE = 0.2  # that a whole folder goes
_NEWEST_CHANCE = 0.7
_LIKELY = (".safetensors", ".distcp", ".sqlite")


def targets(network: Network, node: Node, kind: str, rng: random.Random) -> list[Path]:
    """Return one file, or all that a folder holds. Recent files and weights are likelier."""
    state, bucket = network.folder.state(node), network.bucket(node)
    checkpoints = network.bucket(TRAINER) / "checkpoints"
    if kind in ("delta", "manifest"):
        name = DELTA_FILE if kind == "delta" else MANIFEST_FILE
        return _recent(sorted(checkpoints.glob(f"*/{name}")), rng)
    if kind == "report":
        return _recent(sorted(bucket.glob("reports/*/*.json")), rng)
    if kind == "state":
        entries = [path for path in sorted(state.iterdir()) if path.name != "node.log"]
        return entries if rng.random() < 2 * _ALL_CHANCE else _one_file(entries, rng)

    root, folders = {
        "anchor": (None, [path.parent for path in checkpoints.glob("*/*.safetensors")]),
        "submission": (None, bucket.glob("submissions/*/*")),
        "copy": (None, bucket.glob("copies/*/*/")),
        "cache": (network.cache(node), network.cache(node).glob("checkpoints/*/")),
        "outgoing": (state / "outgoing", state.glob("outgoing/*/")),
        "save": (state / "state", state.glob("state/save-*")),
    }[kind]
    if root and root.exists() and rng.random() < _ALL_CHANCE:
        return [root]
    chosen = _recent(sorted(folders, key=lambda folder: folder.stat().st_mtime_ns), rng)
    return _one_file([path for folder in chosen for path in sorted(folder.iterdir())], rng)


def harm(path: Path, rng: random.Random) -> str:
    """Delete or damage a file, or delete a folder. Return which."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
        return "deleted"
    before = path.stat()
    ways = ["deleted", "zeroed", "flipped", "cut short"]
    if path.suffix == ".safetensors" and "buckets" not in path.parts:
        ways.pop()  # a process that has mapped the file would get SIGBUS
    if (way := rng.choice(ways) if before.st_size else "deleted") == "deleted":
        path.unlink()
        return way
    with path.open("r+b", buffering=0) as file:
        at = rng.choice([n for n, byte in enumerate(file.read()) if byte] or [0])  # not padding
        old = os.pread(file.fileno(), 4096 if way == "zeroed" else 4, at)
        if way == "cut short":
            file.truncate(rng.choice([0, at]))
        else:
            # One of four such bits is a float's highest of the exponent, so a weight shows it.
            new = bytes(len(old)) if way == "zeroed" else bytes(byte ^ 0x40 for byte in old)
            os.pwrite(file.fileno(), new, at)
    if rng.random() < 0.5:  # a failing disk leaves no new time stamp
        with suppress(FileNotFoundError):
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return way


def _recent(oldest_first: list[Path], rng: random.Random) -> list[Path]:
    if not oldest_first or rng.random() < _NEWEST_CHANCE:
        return oldest_first[-1:]
    return [rng.choice(oldest_first[-4:])]


def _one_file(paths: list[Path], rng: random.Random) -> list[Path]:
    files = [path for path in paths if path.is_file() and path.stat().st_size]
    odds = [len(files) if path.suffix in _LIKELY else 1 for path in files]
    return rng.choices(files, odds) if files else []
