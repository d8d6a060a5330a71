"""The miner's settings."""

from grail.config import setting
from grail.generate.config import EngineConfig


class MinerConfig(EngineConfig):
    """The engine's settings, and those of proving and sealing."""

    miner_proof_workers: int = setting(1, "Proof worker processes on a CPU", ge=1, le=64)
    miner_safety_blocks: int = setting(
        3,
        "Blocks before the deadline for upload and seal. Past two, one goes to the last groups",
        ge=1,
        le=20,
    )
