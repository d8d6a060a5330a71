"""Ready-made records."""

import json
from pathlib import Path

from grail.protocol.policy import DEFAULT_TOLERANCES, Market, Policy, Sampling

VECTORS = Path(__file__).parent.parent / "vectors"
MARKET = Market(
    burn=0.9, demand=1, group_size=4, cost_length=64, audit_tokens=1, outlier_rate=0.001
)


def vectors(name):
    return json.loads((VECTORS / name).read_text())


def sampling(**changes):
    plain = {"max_tokens": 16, "temperature": 1, "top_p": 1, "top_k": 0, "repetition_penalty": 1}
    return Sampling(**plain | changes)


def policy(**changes):
    fields = {
        "run_id": "0" * 16,
        "revision": 1,
        "proof": "v6",
        "envs": ({"id": "last_word", "version": 1},),
        "sampling": sampling(),
        "context_length": 512,
        "thinking_mode": "instructed",
        "tolerances": DEFAULT_TOLERANCES,
        "tokenizer_digest": "0" * 64,
    }
    return Policy(**fields | changes)


def public_bucket(folder):
    """A public-network trainer's bucket, with a FULL checkpoint and the DELTA after it."""
    for entry in vectors("v5/checkpoint.json")["objects"]:
        path = folder / "bucket" / entry["key"]
        path.parent.mkdir(parents=True, exist_ok=True)
        is_text = "text" in entry
        path.write_bytes(
            entry["text"].encode() if is_text else (VECTORS / "v5" / entry["file"]).read_bytes()
        )
    return folder / "bucket"
