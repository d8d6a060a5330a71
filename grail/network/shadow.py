"""A chain and a store that read the network, and keep every write to themselves."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from grail.network.chain import Block, Chain, Metagraph, Neuron, require_valid_weights
from grail.network.local.store import FolderStore
from grail.network.store import Bucket
from grail.protocol.commitment import ReadCredentials

_ACCOUNT = "0" * 32
_KEPT_RECORDS = 32


class ShadowStore(FolderStore):
    """A store that writes to a local folder, and reads other nodes' real buckets."""

    def __init__(self, folder: Path, open_other: Callable[[ReadCredentials], Bucket]) -> None:
        super().__init__(folder, _ACCOUNT)
        self._open_other = open_other

    def open(self, credentials: ReadCredentials) -> Bucket:
        return self if credentials == self.credentials else self._open_other(credentials)


class ShadowChain:
    """A chain that shows our unregistered hotkey as a neuron, and keeps its writes in memory.

    `on_commit` is called with a record when the role next asks for its own. A miner does so between
    two windows, whereas it may seal on another thread, with its devices already busy again.
    """

    def __init__(self, chain: Chain, hotkey: str) -> None:
        self._chain, self._hotkey = chain, hotkey
        self._records: list[tuple[int, bytes]] = []
        self._unreported: deque[bytes] = deque()
        self._weights: dict[int, float] = {}
        self.on_commit: Callable[[bytes], None] = lambda _: None
        self.on_weights: Callable[[Mapping[int, float]], None] = lambda _: None

    @property
    def block_seconds(self) -> float:
        return self._chain.block_seconds

    def identity(self) -> str:
        return self._chain.identity()

    def head(self) -> int:
        return self._chain.head()

    def finalized(self) -> int:
        return self._chain.finalized()

    def wait_for(self, number: int) -> Block:
        return self._chain.wait_for(number)

    def metagraph(self, block: int) -> Metagraph:
        graph = self._chain.metagraph(block)
        uid = 1 + max((neuron.uid for neuron in graph.neurons.values()), default=-1)
        ours = Neuron(uid, self._hotkey, stake=0, validator_permit=False)
        return replace(graph, neurons={**graph.neurons, self._hotkey: ours})

    def commitments(self, block: int) -> dict[str, bytes]:
        ours = self.commitment(self._hotkey, block)
        return self._chain.commitments(block) | ({self._hotkey: ours} if ours else {})

    def commitment(self, hotkey: str, block: int) -> bytes | None:
        if hotkey != self._hotkey:
            return self._chain.commitment(hotkey, block)
        return next((data for landed, data in reversed(self._records) if landed <= block), None)

    def own_commitment(self) -> bytes | None:
        while self._unreported:
            self.on_commit(self._unreported.popleft())
        return self._records[-1][1] if self._records else None

    def commit(self, data: bytes) -> int:
        block = self.head() + 1
        self._records = [*self._records[-_KEPT_RECORDS:], (block, data)]
        self._unreported.append(data)
        return block

    def set_weights(self, weights: Mapping[int, float], version_key: int) -> int:
        require_valid_weights(weights)
        self._weights = {uid: weight / sum(weights.values()) for uid, weight in weights.items()}
        self.on_weights(self._weights)
        return self.head() + 1

    def weights(self, validator: str) -> dict[int, float]:
        return self._weights if validator == self._hotkey else self._chain.weights(validator)
