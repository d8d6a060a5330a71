"""Under v5, equal rollouts count once. Under v6 each slot has its own seed, and equal is honest."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from grail.protocol import v5
from grail.protocol.episode import Group
from grail.protocol.hashing import tagged_hash
from grail.protocol.verdict import Breach

Place = tuple[str, int, int]  # hotkey, group, slot

_DUPLICATE = Breach(check="duplicate", detail="the same as another of this miner's rollouts")
_COPY = Breach(check="copy", detail="another miner uploaded the same rollout earlier")


@dataclass(frozen=True)
class Sighting:
    """A rollout that passed its checks."""

    place: Place
    content: bytes
    uploaded: float
    repeats_its_group: bool = False


def sightings_in(
    hotkey: str, group: Group, slots: Iterable[int], uploaded: float
) -> list[Sighting]:
    """The whole group is at hand, so a sampled slot is compared with unsampled ones too."""
    contents = [
        tagged_hash("content", group.prompt.tobytes(), v5.completion_digest(rollout.tokens))
        for rollout in group.rollouts
    ]
    return [
        Sighting((hotkey, group.number, n), contents[n], uploaded, contents[n] in contents[:n])
        for n in slots
    ]


def find_repeats(sightings: Iterable[Sighting]) -> dict[Place, Breach]:
    """The earliest upload never loses, and neither does one at the same time."""
    by_content = defaultdict(list)
    repeats = {}
    for sighting in sightings:
        if sighting.repeats_its_group:
            repeats[sighting.place] = _DUPLICATE
        else:
            by_content[sighting.content].append(sighting)
    for equal in by_content.values():
        earliest: dict[str, float] = {}
        for sighting in sorted(equal, key=lambda sighting: sighting.uploaded):
            hotkey = sighting.place[0]
            if hotkey in earliest:
                repeats[sighting.place] = _DUPLICATE
            elif any(time < sighting.uploaded for time in earliest.values()):
                repeats[sighting.place] = _COPY
            earliest.setdefault(hotkey, sighting.uploaded)
    return repeats
