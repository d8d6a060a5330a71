"""Prints known answers of a revision, for checking another implementation against this one.

python -m tools.v6_vectors [1 | 2]
"""

import json
import sys
from dataclasses import asdict

import numpy as np
import torch

from grail.proof.draw import allowed_outliers
from grail.proof.runs import count_steered
from grail.proof.v6 import ProofV6, challenged_positions, make_sketch
from grail.protocol import seeds
from grail.protocol.commitment import Commitment, ReadCredentials, Seal, SealKind
from grail.protocol.draw import draw_position, token_noise
from grail.protocol.episode import Call, Episode, Evidence, Group
from grail.protocol.hashing import shuffled, tagged_hash
from grail.protocol.policy import Market
from grail.protocol.revision import revision_for
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Outcome, Verdict
from grail.submissions.tokens import TokenManifest
from tests.support.records import policy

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
            revision.audit_sample(challenge, HOTKEY, [16] * 3, 8, policy()).items()
        ),
        "audit order of a to e": revision.audit_order(challenge, "abcde"),
        "commitment: keys 'id', 'secret'; account ef..; manifest cd..; 3 groups": Commitment(
            ReadCredentials("ef" * 16, "id", "secret"), seal
        )
        .encode()
        .hex(),
    }


def revision_two_vectors() -> dict:
    """Compute the known answers for what revision 2 changes. Seeds and draws are revision 1's."""
    market = Market(
        burn=0.9, demand=10_000, group_size=3, cost_length=64, audit_tokens=9000, outlier_rate=0.001
    )
    rules, revision = policy(revision=2, market=market), revision_for("mainnet", 2)
    completions = [[1], [151_935, 0, 70_000], list(range(100, 140))]
    prompt = np.array(PROMPT, np.int32)
    group = Group(0, tuple(Episode((Call(prompt, np.array(c, np.int32)),)) for c in completions))
    work = [revision.group_work(group, rules), 900, 35, 400]
    challenge = seeds.challenge_randomness(BLOCK_HASH, BEACON)
    budget = revision.audit_sizes({HOTKEY: len(work), "other": 10}, rules)[HOTKEY]
    sample = revision.audit_sample(challenge, HOTKEY, work, budget, rules)
    audits = [[(True, 1000, 2.0)] * 8, [(True, 1000, 2.0)] * 7 + [(False, 10, 1.0)]]
    audits.append([(True, 1000, 12.0)] * 4 + [(True, 100, 0.1)] * 4)

    def credit(audit: list[tuple[bool, int, float]]) -> float:
        outcomes = {True: Outcome.ACCEPTED, False: Outcome.REJECTED}
        verdicts = [
            Verdict(group=n, slot=0, outcome=outcomes[passed], tokens=tokens, margin_sum=margins)
            for n, (passed, tokens, margins) in enumerate(audit)
        ]
        return round(revision.window_credit(sum(work), verdicts, rules), 6)

    # Stretches of equal tokens, as (length, logprob, margin).
    looping = [(30, -1.0, 0.0), (100, -0.01, 0.0), (2, -2.0, 1.1), (200, -0.001, 0.0)]
    lengths, *columns = zip(*looping, strict=True)
    logprobs, margins = (np.repeat(np.float32(column), lengths) for column in columns)
    steered = count_steered(
        logprobs, margins, rules.tolerances.margin, rules.tolerances.mean_margin
    )

    credits = [{"a": 1000, "b": 3000}, {"a": 10_000, "b": 30_000}]
    return {
        "inputs": {
            "hotkey": HOTKEY,
            "challenge": challenge.hex(),
            "market": market.model_dump(exclude_defaults=True),
            "tolerances": rules.tolerances.model_dump(),
            "temperature": rules.sampling.temperature,
            "prompt": PROMPT,
            "completions of group 0": completions,
            "work of groups 1 to 3": work[1:],
            "groups of all miners": 14,
            "audits, as (accepted, tokens, sum of clipped margins)": audits,
            "an episode, as (tokens, logprob, margin)": looping,
            "credits": credits,
        },
        "group 0": TokenManifest.encode_group(group).hex(),
        "work of group 0": work[0],
        "budget": budget,
        "points by group": sorted(sample.items()),
        "slot at each point of group 0": revision.slots_at(group, range(work[0] + 3), rules),
        "outliers allowed in 10, 1000 and 32768 tokens": [
            allowed_outliers(tokens, market.outlier_rate, 1) for tokens in (10, 1000, 32_768)
        ],
        "steered tokens of that episode": steered,
        "credit of each audit": [credit(audit) for audit in audits],
        "shares": [
            {h: round(s, 12) for h, s in revision.window_pay(each, rules).items()}
            for each in credits
        ],
    }


if __name__ == "__main__":
    known = revision_two_vectors() if sys.argv[1:] == ["2"] else vectors()
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in known.items())
    print("{\n" + ",\n".join(lines) + "\n}")
