"""Finding equal episodes, which count once under a proof that has no seeded draw."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from grail.protocol.episode import Group
from grail.protocol.hashing import tagged_hash
from grail.protocol.verdict import Breach

SlotKey = tuple[str, int, int]  # hotkey, group, slot

_DUPLICATE = Breach(check="duplicate", detail="the same as another of this miner's rollouts")
_COPY = Breach(check="copy", detail="another miner uploaded the same rollout earlier")


@dataclass(frozen=True)
class Fingerprint:
    """The hash of an episode that passed its checks, with where and when it was uploaded."""

    key: SlotKey
    digest: bytes
    uploaded: float
    repeats_its_group: bool = False


def fingerprints(
    hotkey: str, group: Group, slots: Iterable[int], uploaded: float
) -> list[Fingerprint]:
    """Hash these slots. The whole group is at hand, so each is compared with unsampled ones too."""
    calls = (episode.call for episode in group.episodes)
    digests = [tagged_hash("content", c.prompt.tobytes(), c.completion.tobytes()) for c in calls]
    return [
        Fingerprint((hotkey, group.number, n), digests[n], uploaded, digests[n] in digests[:n])
        for n in slots
    ]


def find_copies(seen: Iterable[Fingerprint]) -> dict[SlotKey, Breach]:
    """Return the breach of each episode that repeats another.

    The earliest upload never loses, and neither does another miner's at the same time.
    """
    by_digest = defaultdict(list)
    copies = {}
    for fingerprint in seen:
        if fingerprint.repeats_its_group:
            copies[fingerprint.key] = _DUPLICATE
        else:
            by_digest[fingerprint.digest].append(fingerprint)
    for equal in by_digest.values():
        earliest: dict[str, float] = {}
        for fingerprint in sorted(equal, key=lambda each: each.uploaded):
            hotkey = fingerprint.key[0]
            if hotkey in earliest:
                copies[fingerprint.key] = _DUPLICATE
            elif any(time < fingerprint.uploaded for time in earliest.values()):
                copies[fingerprint.key] = _COPY
            earliest.setdefault(hotkey, fingerprint.uploaded)
    return copies
