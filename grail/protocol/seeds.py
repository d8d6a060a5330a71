"""From public randomness to each problem and each episode's seed."""

from dataclasses import dataclass

from grail.protocol.episode import Noise, PromptDigest
from grail.protocol.hashing import tagged_hash, tagged_int

# drand quicknet.
BEACON_CHAIN = "52db9ba70e0cc0f6eaf7803dd07447a1f5477735fd3f661792ba94600c84e971"
BEACON_KEY = (
    "83cf0f2896adee7eb8b5f01fcad3912212c437e0073e911fb90022d3e760183c8c4b450b6a0a6c3ac6a5776a2d1064"
    "510d1fec758c921cc22b0e17e63aaf4bcb5ed66304de9cf809bd274ca73bab4af5a6e9c76a4bc09e76eae8991ef5ec"
    "e45a"
)
BEACON_GENESIS = 1692803367
BEACON_PERIOD = 3


def beacon_round(timestamp: int) -> int:
    """Return the latest round that exists at a Unix time."""
    return (timestamp - BEACON_GENESIS) // BEACON_PERIOD + 1


def window_randomness(block_hash: bytes, beacon: bytes) -> bytes:
    """Return the randomness that fixes a window's problems and seeds."""
    return tagged_hash("window", block_hash, beacon)


def challenge_randomness(block_hash: bytes, beacon: bytes) -> bytes:
    """Return the randomness that picks an audit's sample."""
    return tagged_hash("challenge", block_hash, beacon)


def call_seed(episode_seed: int, role: str, prompt: PromptDigest, repeats: int) -> int:
    """Return the seed of an agent's call, after `repeats` of its role with the same prompt."""
    return tagged_int("call", episode_seed, role, prompt.hash, repeats)


@dataclass(frozen=True)
class Assignment:
    """One miner's part in a window. With the policy, it fixes the right answer for every slot."""

    hotkey: str
    window: int
    randomness: bytes
    checkpoint: str  # its digest
    noise: Noise  # which engine's, as the miner declares

    def problem_seed(self, group: int, attempt: int) -> int:
        """Return the seed of a group's problem, after `attempt` prompts that were too long."""
        return tagged_int("problem", self.randomness, self.hotkey, group, attempt)

    def episode_seed(self, group: int, slot: int) -> int:
        """Return the seed of a slot's draws."""
        return tagged_int("seed", self.randomness, self.hotkey, group, slot)
