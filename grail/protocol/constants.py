"""Protocol constants. No setting changes one: a change is a new revision."""

from dataclasses import dataclass, replace
from typing import Literal

Preset = Literal["mainnet", "local", "local-no-drand"]


@dataclass(frozen=True)
class Constants:
    """The numbers that all nodes of a subnet must share, under one preset and revision."""

    preset: Preset
    revision: int = 1
    uses_beacon: bool = True

    # Time. Offsets are in blocks from a window's first block.
    block_seconds: int = 12
    window_blocks: int = 30
    checkpoint_offset: int = -10
    randomness_offset: int = -5
    seal_offset: int = 29
    challenge_offset: int = 30
    challenge_delay_seconds: int = 30
    unreadable_offset: int = 60

    # Work.
    group_size: int = 16
    token_cap: int = 8192
    rollout_cap: int = 5000
    max_groups: int = 16_384  # under revision 2, in the place of that cap

    # Audit.
    audit_budget: int = 2240
    audit_min: int = 4
    audit_max: int = 64

    # Weights.
    history_windows: int = 12
    weight_interval_windows: int = 12
    exponent: int = 4
    burn: float = 0.9

    @property
    def group_cap(self) -> int:
        """The fewest whole groups that reach the rollout cap."""
        return -(-self.rollout_cap // self.group_size)

    @property
    def audit_offset(self) -> int:
        """The first block by which the challenge's beacon round exists."""
        return self.challenge_offset - (-self.challenge_delay_seconds // self.block_seconds)

    @property
    def history_blocks(self) -> int:
        return self.history_windows * self.window_blocks

    def window_at(self, block: int) -> int:
        """Return the window that holds a block. A window is named by its first block."""
        return block - block % self.window_blocks


MAINNET = Constants("mainnet")
# Under mainnet's cap, a laptop's output would round to weight 0 in the chain's 16 bits.
LOCAL = replace(MAINNET, preset="local", rollout_cap=32, max_groups=12, weight_interval_windows=1)
# A preset and no switch: checkpoints name it, so a node that disagrees refuses to work on them.
LOCAL_NO_DRAND = replace(LOCAL, preset="local-no-drand", uses_beacon=False)
