"""Prints known answers for proof v6, for checking another implementation against this one."""

import json
from dataclasses import asdict

import numpy as np
import torch

from grail.proof.v6 import ProofV6, challenged_positions, make_sketch
from grail.protocol import seeds
from grail.protocol.commitment import Commitment, ReadCredentials, Seal, SealKind
from grail.protocol.draw import draw_position, token_noise
from grail.protocol.episode import Call, Episode, Evidence
from grail.protocol.hashing import shuffled, tagged_hash
from grail.protocol.revision import revision_for
from grail.protocol.seeds import Assignment
from research.records import policy

HOTKEY = "5GrwvaEF5zXb26Fz9rcQpDWS57CtERHpNehXCPcNoHGKutQY"
BLOCK_HASH, BEACON = bytes(range(32)), bytes(range(32, 64))
GROUP, SLOT, PROMPT, LENGTH = 3, 0, [5, 6, 7], 40
STATES = "states[i][j] = ((37 * j + 11 * i) mod 127 - 63.25) / 4, for j below 64"
LOGITS = "logits[i][j] = ((13 * j + 7 * i) mod 31) / 8, for j below 100, at temperature 0.5"


def draws(seed: int, noise: str) -> list[int]:
    """Draw a completion from `LOGITS`."""
    index, token = torch.arange(LENGTH)[:, None], torch.arange(100)
    positions = draw_position(len(PROMPT), 0) + index[:, 0]
    noised = token_noise(torch.full((LENGTH,), seed), positions, 100, noise)
    return (noised + (13 * token + 7 * index) % 31 / 8 / 0.5).argmax(1).tolist()


def vectors() -> dict:
    """Compute the known answers, with their inputs."""
    randomness = seeds.window_randomness(BLOCK_HASH, BEACON)
    challenge = seeds.challenge_randomness(BLOCK_HASH, BEACON)
    assignment = Assignment(HOTKEY, 7_204_860, randomness, "ab" * 32, "sglang")
    seed = assignment.episode_seed(GROUP, SLOT)
    tokens = np.array(draws(seed, "sglang"), np.int32)
    states = ((37 * torch.arange(64) + 11 * torch.arange(LENGTH)[:, None]) % 127 - 63.25) / 4
    evidence = Evidence(np.full(LENGTH, -0.5, np.float32), make_sketch(states))
    episode = Episode((Call(np.array(PROMPT, np.int32), tokens),), 0.25, evidence)
    signed, revision = (
        ProofV6().binding(assignment, GROUP, SLOT, episode),
        revision_for("mainnet", 1),
    )
    seal = Seal(SealKind.SUBMISSION, assignment.window, "cd" * 32, groups=3)
    return {
        "inputs": {
            "block_hash": BLOCK_HASH.hex(),
            "beacon": BEACON.hex(),
            **asdict(assignment) | {"randomness": randomness.hex()},
            "proof": ProofV6.version,
            "group": GROUP,
            "slot": SLOT,
            "prompt": PROMPT,
            "logits": LOGITS,
            "states": STATES,
            "every_logprob": -0.5,
            "reward": episode.reward,
        },
        "hash of ('example', 'text', 258)": tagged_hash("example", "text", 258).hex(),
        "shuffle of 10 under the beacon": list(shuffled(10, BEACON)),
        "challenge": challenge.hex(),
        "problem seeds of attempts 0 and 1": [
            assignment.problem_seed(GROUP, attempt) for attempt in (0, 1)
        ],
        "rollout seed": seed,
        "tokens": tokens.tolist(),
        "tokens under vllm noise": draws(seed, "vllm"),
        "sketch": evidence.sketch.hex(),
        "binding": signed.hex(),
        "challenged positions": challenged_positions(LENGTH, challenge, signed),
        "audit of 8 among 3 groups": list(
            revision.audit_sample(challenge, HOTKEY, [16] * 3, 8, policy("v6")).items()
        ),
        "audit order of a to e": revision.audit_order(challenge, "abcde"),
        "commitment: keys 'id', 'secret'; account ef..; manifest cd..; 3 groups": Commitment(
            ReadCredentials("ef" * 16, "id", "secret"), seal
        )
        .encode()
        .hex(),
    }


if __name__ == "__main__":
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in vectors().items())
    print("{\n" + ",\n".join(lines) + "\n}")
