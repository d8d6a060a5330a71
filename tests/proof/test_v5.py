import numpy as np
import pytest
import torch

from grail.network.wallet import is_signed_by
from grail.proof import v5
from grail.protocol.episode import Call
from tests.support.records import sampling, vectors

SKETCHES = vectors("v5/sketches.json")


def cases(name):
    return pytest.mark.parametrize("case", vectors(f"v5/{name}.json")["cases"])


def unhex(text):
    """Read hex that may have a prefix or an odd length."""
    digits = text.strip().lower().removeprefix("0x")
    return bytes.fromhex(digits.zfill(len(digits) + len(digits) % 2))


def tokens(values):
    return np.array(values, np.int64).astype(np.int32)


@cases("prf")
def test_prf(case):
    parts = [bytes.fromhex(part) for part in case["parts_hex"]]
    assert v5.prf(case["label"].encode(), parts, case["out_bytes"]).hex() == case["out_hex"]


@cases("r_vec")
def test_coefficients(case):
    assert v5.coefficients(unhex(case["randomness"])).tolist() == case["r_vec"]


def test_buckets():
    known = vectors("v5/buckets.json")
    assert v5.buckets(np.array([float(v) for v in known["values"]])).tolist() == known["buckets"]


@cases("sketches")
def test_sketch(case):
    hidden = torch.tensor([case["hidden"]], dtype=torch.bfloat16)
    sketch = v5.make_sketch(hidden, unhex(case["randomness"]))
    assert int.from_bytes(sketch, "little") == case["sketch"]


def test_tolerance():
    for case in SKETCHES["tolerance"]:
        assert v5.sketch_tolerance(case["position"]) == case["tolerance"]


@pytest.mark.parametrize("edge", SKETCHES["verify"])
def test_verdicts_at_the_tolerances_edge(edge):
    case, position = SKETCHES["cases"][edge["case"]], edge["position"]
    assert v5.sketch_distance(edge["claimed"], case["sketch"]) == edge["distance"]
    states = torch.tensor(case["hidden"])[None]
    claims = np.full(position + 1, edge["claimed"], "<i4").tobytes()
    breach = v5._check_sketch(
        claims, position + 1, states, unhex(case["randomness"]), [position], 0
    )
    assert (breach is None) == edge["accepted"]


@cases("challenge_indices")
def test_challenge_indices(case):
    indices = v5.challenge_indices(tokens(case["tokens"]), case["start"], unhex(case["randomness"]))
    assert indices == case["indices"]


@cases("token_hash")
def test_token_hash_and_completion_digest(case):
    assert v5.token_hash(tokens(case["tokens"])).hex() == case["token_hash"]
    completion = tokens(case["tokens"][case["prompt_length"] :])
    assert v5.completion_digest(completion) == case["completion_digest"]


@cases("commit_binding")
def test_commit_binding(case):
    binding = v5.commit_binding(
        tokens(case["tokens"]),
        unhex(case["randomness"]),
        case["model_name"],
        tokens([entry["sketch"] for entry in case["commitments"]]),
        case["layer_index"],
    )
    assert binding.hex() == case["binding"]
    assert is_signed_by(case["hotkey"], binding, bytes.fromhex(case["signature"]))


def test_row_signatures():
    for row in vectors("v5/commit_binding.json")["row_signatures"]:
        assert is_signed_by(
            row["hotkey"], row["challenge"].encode(), bytes.fromhex(row["signature"])
        )


@pytest.mark.parametrize(
    ("probabilities", "breached"),
    [
        ([0.31] * 30, []),
        ([0.29] * 30, ["median probability"]),
        ([0.9] * 99 + [1e-6], ["lowest probability"]),
        ([0.9] * 80 + [0.02] * 20, ["10th percentile"]),
        ([0.02] * 6 + [0.9] * 194, ["10th percentile of the opening"]),
    ],
)
def test_the_distributions_floors(probabilities, breached):
    floors = v5.distribution_floors(np.array(probabilities, np.float32))
    assert len(floors) == 4
    assert [floor.name for floor in floors if floor.value <= floor.limit] == breached


def test_a_short_completion_has_no_distribution():
    assert v5.distribution_floors(np.zeros(29, np.float32)) == []


@pytest.mark.parametrize(
    ("completion", "probability", "accepted"),
    [
        ([7, 7, 7], 1e-9, True),
        ([7, 0], 0.021, True),
        ([0, 0], 0.5, True),
        ([7, 0], 0.019, False),
        ([7, 7], 0.5, False),
        ([7, 7, 7, 0], 0.5, False),
    ],
)
def test_termination(completion, probability, accepted):
    logprobs = np.full(len(completion), np.log(probability), np.float32)
    proof = v5.ProofV5(sampling(max_tokens=3), frozenset([0]))
    breach = proof.check_ending(Call(tokens([9]), tokens(completion))).get("termination")
    assert ((breach or v5._check_stop_probability(logprobs, 3)) is None) == accepted
