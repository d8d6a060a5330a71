"""Reads what the nodes publish before it can be damaged or pruned, and keeps it for the verdict."""

from contextlib import suppress

from safetensors.torch import load_file

from grail.checkpoint.cache import CheckpointCache
from grail.checkpoint.feed import Checkpoint, CheckpointFeed
from grail.checkpoint.manifest import CheckpointManifest
from grail.localnet.plan import TRAINER, Node
from grail.network.local.network import connect_local, local_store
from grail.protocol.errors import GrailError
from grail.reports import Report, read_report
from grail.telemetry.events import EventReader
from tools.soak.network import LEARNING_RATE, STEP, VALIDATORS, Network

_WEIGHTS_FILE = "model.safetensors"
_LOOKBACK_WINDOWS = 8
_STRIDE = 8 * LEARNING_RATE  # more than a step of Adam can move a weight
_ROUNDING = 2**-7  # of bf16


class Witness:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.subnet = connect_local(network.path, network.folder.hotkey(TRAINER))
        self._feed = CheckpointFeed(self.subnet, CheckpointCache(network.path / "witness"))
        self._origin = load_file(network.model / _WEIGHTS_FILE)
        self._events = EventReader(network.folder.state(TRAINER))
        self._stamps: dict[tuple[Node, int], float] = {}
        # By validator and window number. One that lost its state may report a window again.
        self.reports: dict[tuple[Node, int], list[Report]] = {}
        self.manifests: dict[str, CheckpointManifest] = {}  # as announced, oldest first
        self.moves: dict[str, float] = {}  # how far weights have gone, over how far steps can go
        self.left_out: dict[int, int] = {}  # miners that the trainer shuns, by window number

    def look(self) -> None:
        """Take in what is new."""
        window = self._network.window
        for validator in VALIDATORS:
            for number in range(max(0, window - _LOOKBACK_WINDOWS), window):
                with suppress(GrailError):
                    self._read_report(validator, number)
        with suppress(GrailError):
            lineage = self._feed.own()
            if (digest := lineage.newest.digest) not in self.moves:
                self.manifests[digest] = lineage.read(lineage.newest).manifest
                self.moves[digest] = self.move(self._feed.fetch(lineage))
        for event in self._events.new():
            if event["event"] == "collected":
                with suppress(KeyError):  # a damaged line, read for the second time
                    self.left_out.setdefault(event["window"] // STEP, event["left_out"])

    def move(self, checkpoint: Checkpoint) -> float:
        """Return over 1 if a weight is further from the origin than training takes it."""
        weights, reach = load_file(checkpoint.folder / _WEIGHTS_FILE), checkpoint.manifest.step + 1
        moves = [
            (weights[name].float() - old.float()).abs()
            / (_STRIDE * reach + _ROUNDING * old.float().abs())
            for name, old in self._origin.items()
        ]
        return max(move.nan_to_num(float("inf")).max().item() for move in moves)

    def _read_report(self, validator: Node, number: int) -> None:
        address, key = self._network.addresses[validator], (validator, number)
        store = local_store(self._network.path, address)
        stamp = store.modified(f"reports/{address}/{number * STEP:010}.json")
        if stamp != self._stamps.get(key):
            self.reports.setdefault(key, []).append(read_report(store, address, number * STEP))
            self._stamps[key] = stamp
