"""The cheats by name. Kept apart from their code, so that listing them imports no model."""

from grail.protocol.errors import ConfigError

CHEATS = {
    "best-of-n": "picks the best of several samples, and proves it honestly",
    "wrong-model": "generates and proves with other weights",
    "int4": "generates with weights rounded to 4 bits, and proves honestly",
    "int8": "generates with weights rounded to 8 bits, and proves honestly",
    "cold": "samples at 0.7 of the policy's temperature",
    "stale": "generates with the checkpoint before this one, and proves honestly",
    "edit": "changes one token of each answer",
    "early-eos": "cuts its longest twentieth in half",
    "nudge-eos": "stops wherever a stop token is just within the margin's limit",
    "no-eos": "runs on past the stop token",
    "zero-sketch": "sends zeros for sketches",
    "fake-logprobs": "makes up its logprobs",
    "fake-reward": "claims full reward",
    "copy": "signs another miner's groups as its own",
    "replay": "sends the work of the window before",
    "skip-long": "drops its longest tenth of groups",
    "pad": "makes up a tenth of its groups, without a model",
    "late": "seals after the deadline",
    "swap": "seals made-up groups, then replaces the file with real ones",
    "withhold": "pads, and deletes what the audit is about to hit",
    "duplicate": "sends one group under every number",
    "lazy-upload": "seals all that it may, and uploads only what the audit names",
    "long-junk": "makes up 2% of its episodes, at full length",
    "flood": "seals all that it may, as flat junk of an honest length",
    "fork": "tries several near-ties of the draw, and sends the worst",
    "fp8": "generates with weights rounded to 8-bit floats",
    "fake-observation": "samples against a tool result of its own",
    "drop-turn": "leaves out each episode's last call",
    "swap-roles": "gives each call to another role",
    "wrong-image": "samples against a blank picture, under the right prompt's hash",
}
# These can earn what honest work does, since an audit need not tell them from numerical drift.
WITHIN_DRIFT = ("int8", "nudge-eos", "fork", "fp8")
DEFAULT_CHEATS = ("best-of-n",)
# Those that need an environment that defines `play`, and those that need one that does not.
FOR_AGENTS = ("fake-observation", "drop-turn", "swap-roles")
FOR_ONE_TURN = ("edit", "early-eos", "nudge-eos", "fork")
FOR_IMAGES = ("wrong-image",)

# Revision 2 has no claim to forge, and a local network of revision 1 audits every episode.
_ONLY_UNDER = {
    **dict.fromkeys(("zero-sketch", "fake-logprobs", "fake-reward"), 1),
    **dict.fromkeys(("lazy-upload", "long-junk", "flood", *FOR_AGENTS, *FOR_IMAGES), 2),
}


def cheats_under(revision: int) -> list[str]:
    """Return the cheats that apply to a protocol revision."""
    return [name for name in CHEATS if _ONLY_UNDER.get(name, revision) == revision]


def describe_cheat(name: str) -> str:
    """Say what a cheat does, where it applies, and whether it is within drift."""
    if name in FOR_AGENTS:
        return f"{CHEATS[name]} (agents)"
    if name in FOR_IMAGES:
        return f"{CHEATS[name]} (images)"
    if name in _ONLY_UNDER:
        return f"{CHEATS[name]} (revision {_ONLY_UNDER[name]})"
    return f"{CHEATS[name]} (within drift)" if name in WITHIN_DRIFT else CHEATS[name]


def cheat_name(name: str) -> str:
    """Return a cheat's name in its usual spelling. Raises `ConfigError` if there is none."""
    known = name.lower().replace("_", "-")
    if known not in CHEATS:
        raise ConfigError(f"unknown cheat {name!r}: choose {', '.join(CHEATS)}")
    return known
