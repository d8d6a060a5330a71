"""The miner's settings."""

from grail.config import setting
from grail.generate.config import EngineConfig


class MinerConfig(EngineConfig):
    """The engine's settings, and those of proving and sealing."""

    miner_proof_workers: int = setting(1, "Proof workers on a CPU, under revision 1", ge=1, le=64)
    miner_max_groups: int | None = setting(
        None, "The most groups in a window. By default, all that there is time for", ge=1
    )
    miner_safety_blocks: int = setting(
        3,
        "Blocks before the deadline for upload and seal. Past two, one goes to the last groups",
        ge=1,
        le=20,
    )
