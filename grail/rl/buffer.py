"""The replay buffer, and the groups that wait in it."""

from collections.abc import Collection, Iterable
from dataclasses import KW_ONLY, dataclass

from grail.protocol.episode import Call, Floats, Group

CAPACITY = 4096  # groups


@dataclass(eq=False)
class BufferedGroup:
    """A group to learn from, and where it came from. Its rewards and logprobs are our own."""

    group: Group
    _: KW_ONLY
    window: int
    hotkey: str
    step: int  # the optimizer step of the weights that drew it
    env: str
    temperature: float
    max_tokens: int
    uses: int = 0

    @property
    def key(self) -> tuple[int, str, int]:
        return self.window, self.hotkey, self.group.number

    @property
    def is_scored(self) -> bool:
        """Whether it has logprobs. If not, only the weights that drew it can learn from it."""
        return all(call.logprobs is not None for call in self.group.calls)


def sampling_logprobs(call: Call) -> Floats:
    """Return the logprobs that a call was sampled with. Raises if it has none."""
    if call.logprobs is None:
        raise ValueError("the call has not been scored")
    return call.logprobs


class ReplayBuffer:
    """Holds groups until they are used up or stale."""

    def __init__(self, entries: Iterable[BufferedGroup] = ()) -> None:
        self.entries = list(entries)

    def add(self, groups: Iterable[BufferedGroup]) -> None:
        """Add the groups that it does not hold yet. Over its capacity, the oldest go."""
        known = {entry.key for entry in self.entries}
        self.entries += {entry.key: entry for entry in groups if entry.key not in known}.values()
        del self.entries[:-CAPACITY]

    def drop_miners(self, hotkeys: Collection[str]) -> None:
        """Drop these miners' groups."""
        self.entries = [entry for entry in self.entries if entry.hotkey not in hotkeys]

    def take(self, size: int, step: int, max_staleness: int, max_uses: int) -> list[BufferedGroup]:
        """Take a step's groups: the least used, of those the freshest, and then the first added.

        Hotkeys play no part. Whoever adds groups gives miners their shares, by the order.
        """
        # A group from a later step is of weights that were rolled back.
        self.entries = [entry for entry in self.entries if 0 <= step - entry.step <= max_staleness]
        taken = sorted(self.entries, key=lambda entry: (entry.uses, -entry.window))[:size]
        for entry in taken:
            entry.uses += 1
        self.entries = [entry for entry in self.entries if entry.uses < max_uses]
        return taken
