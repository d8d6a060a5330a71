"""Dishonest miners, for showing and measuring what the protocol catches."""

from grail.localnet.cheats.agents import DropTurn, FakeObservation, SwapRoles
from grail.localnet.cheats.forgery import (
    Copy,
    Duplicate,
    FakeLogprobs,
    FakeReward,
    Flood,
    Late,
    LazyUpload,
    LongJunk,
    Pad,
    Replay,
    SkipLong,
    Swap,
    Withhold,
    ZeroSketch,
)
from grail.localnet.cheats.images import WrongImage
from grail.localnet.cheats.tokens import BestOfN, Cold, EarlyEos, Edit, Fork, NoEos, NudgeEos
from grail.localnet.cheats.weights import Fp8, Int4, Int8, Stale, WrongModel
from grail.miner.miner import Miner

MINERS: dict[str, type[Miner]] = {
    "best-of-n": BestOfN,
    "wrong-model": WrongModel,
    "int4": Int4,
    "int8": Int8,
    "cold": Cold,
    "stale": Stale,
    "edit": Edit,
    "early-eos": EarlyEos,
    "nudge-eos": NudgeEos,
    "no-eos": NoEos,
    "zero-sketch": ZeroSketch,
    "fake-logprobs": FakeLogprobs,
    "fake-reward": FakeReward,
    "copy": Copy,
    "replay": Replay,
    "skip-long": SkipLong,
    "pad": Pad,
    "late": Late,
    "swap": Swap,
    "withhold": Withhold,
    "duplicate": Duplicate,
    "lazy-upload": LazyUpload,
    "long-junk": LongJunk,
    "flood": Flood,
    "fork": Fork,
    "fp8": Fp8,
    "fake-observation": FakeObservation,
    "drop-turn": DropTurn,
    "swap-roles": SwapRoles,
    "wrong-image": WrongImage,
}
