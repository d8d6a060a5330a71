"""Safetensors files made of bit patterns, and a run of checkpoints that needs no model."""

import json
import os

import numpy as np

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import CheckpointFeed
from grail.checkpoint.publish import (
    Parent,
    Snapshot,
    announced_link,
    prune_checkpoints,
    publish_checkpoint,
)
from grail.network.local.chain import Ledger
from grail.network.local.network import LEDGER_FILE, connect_local
from grail.network.wallet import Hotkey
from tests.support.records import policy

WIDTHS = {"BF16": 2, "F16": 2, "F32": 4, "F64": 8, "I64": 8, "I16": 2, "U8": 1, "F8_E4M3": 1}
TRAINER = Hotkey.from_seed(b"t" * 32)


def write_tensors(path, tensors):
    """`tensors` maps a name to a safetensors dtype and an array of its bit patterns."""
    layout, end = {"__metadata__": {"format": "pt"}}, 0
    for name, (dtype, bits) in tensors.items():
        layout[name] = {
            "dtype": dtype,
            "shape": bits.shape,
            "data_offsets": [end, end + bits.nbytes],
        }
        end += bits.nbytes
    header = json.dumps(layout).encode()
    data = b"".join(bits.tobytes() for _, bits in tensors.values())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


def random_bits(rng, dtype, shape):
    size = int(np.prod(shape, dtype=int)) * WIDTHS[dtype]
    return np.frombuffer(rng.bytes(size), f"<u{WIDTHS[dtype]}").reshape(shape).copy()


def bf16(values):
    return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def write_step(folder, step, size=20_000):
    """A model's folder, whose weights drift with `step` as trained ones do."""
    rng = np.random.default_rng(0)
    weights = 0.1 * rng.normal(size=size) + step * 1e-5 * rng.normal(size=size)
    write_tensors(folder / "model.safetensors", {"weight": ("BF16", bf16(weights))})
    (folder / "config.json").write_text("{}")
    return folder


class Run:
    """A trainer's hotkey on a local network in `folder`, which may exist already."""

    def __init__(self, folder):
        self.folder = folder
        if not (folder / LEDGER_FILE).exists():
            ledger = Ledger.create(folder / LEDGER_FILE, b"test", TRAINER.address)
            ledger.register(0, TRAINER.address)
            ledger.advance(1)
            ledger.close()
        self.subnet = connect_local(folder, TRAINER)
        self.ledger, self.store = self.subnet.chain._ledger, self.subnet.store

    def feed(self, name="cache"):
        return CheckpointFeed(self.subnet, CheckpointCache(self.folder / name))

    def newest(self, name="cache"):
        feed = self.feed(name)
        return feed.fetch(feed.own())

    def publish(self, step, block=None, keep=None, folder=None, manifests=1000, **changes):
        """By default, in time for window 30 * (step + 1)."""
        self.ledger.advance(30 * step + 1 if block is None else block)
        parent = None
        if announced_link(self.subnet):
            last = next(iter(self.feed().own()))
            parent = Parent(last.link, last.manifest, self.folder / f"step-{last.manifest.step}")
        folder = folder or write_step(self.folder / f"step-{step}", step)
        snapshot = Snapshot(folder, policy(**changes), step, None)
        manifest = publish_checkpoint(self.subnet, snapshot, parent).manifest
        if keep:
            prune_checkpoints(self.store, self.feed().own(), keep, manifests)
        self.ledger.advance(self.ledger.head() + 1)
        return manifest

    def path(self, window, name):
        [path] = self.folder.glob(f"store/*/checkpoints/{window:010}-*/{name}")
        return path


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


def zero_a_block(path):
    """Zero 4 KB in place and keep the file's times, as a failing disk does."""
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(stat.st_size // 2)
        file.write(bytes(min(4096, stat.st_size // 2)))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
