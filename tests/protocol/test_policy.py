import json

import pytest

from grail.protocol.constants import LOCAL, MAINNET
from grail.protocol.errors import MalformedError, UnknownRevisionError
from grail.protocol.policy import EnvSpec, Policy, Sampling
from grail.protocol.revision import revision_for
from grail.protocol.schema import parse_json
from tests.support.records import policy


def parse_with(path, value):
    fields = target = policy().model_dump()
    *parents, last = path.split(".")
    for parent in parents:
        target = target[parent]
    if value is ...:
        del target[last]
    else:
        target[last] = value
    return parse_json(Policy, json.dumps(fields).encode(), "the policy")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("sampling.top_k", 50, "v5"),
        ("sampling.top_p", 0.9, "v5"),
        ("sampling.repetition_penalty", 1.1, "v5"),
        ("sampling.max_tokens", 8193, "8192"),
        ("sampling.max_tokens", 512, "no room for a prompt"),
        ("sampling.max_tokens", "16", "integer"),
        ("sampling.temperature", float("nan"), "finite"),
        ("tolerances.margin", 100, "tolerances.margin"),
        ("envs", [{"id": "os.system", "version": 1}], "envs.0.id"),
        ("envs", [{"id": "sat", "version": 1, "weight": 0}], "envs.0.weight"),
        ("envs", [{"id": "sat", "version": 1}] * 2, "once"),
        ("envs", [], "at least 1"),
        ("proof", "v1", "refused"),
        ("proof", "v2", "refused"),
        ("surprise", 1, "surprise"),
        ("thinking_mode", ..., "required"),
        *((f"sampling.{name}", ..., "required") for name in policy().sampling.model_dump()),
    ],
)
def test_a_bad_policy_is_refused_by_name(path, value, message):
    with pytest.raises(MalformedError, match=message):
        parse_with(path, value)


def test_presets_and_revisions():
    assert revision_for("local", 1).constants == LOCAL
    assert (MAINNET.group_cap, LOCAL.group_cap, MAINNET.audit_offset) == (313, 2, 33)
    with pytest.raises(UnknownRevisionError, match="upgrade"):
        revision_for("mainnet", 99)


# The first release's `model_dump_json()`, from which the ids of its offline runs were made.
RELEASED_IDENTITIES = [
    (
        '{"run_id":"0000000000000000","revision":1,"proof":"v6","envs":[{"id":"last_word",'
        '"version":1,"variant":null,"weight":1,"data_digest":null,"data_source":null}],'
        '"sampling":{"max_tokens":16,"temperature":1.0,"top_p":1.0,"top_k":0,'
        '"repetition_penalty":1.0},"context_length":512,"thinking_mode":"instructed",'
        '"tolerances":{"margin":0.69,"mean_margin":0.003,"sketch_error":0.099},'
        '"tokenizer_digest":"' + "0" * 64 + '"}'
    ),
    (
        '{"run_id":"0000000000000000","revision":1,"proof":"v5","envs":[{"id":"custom","version":2,'
        '"variant":null,"weight":1,"data_digest":"' + "f" * 64 + '",'
        '"data_source":"naïve \\"rows\\".jsonl"},{"id":"sat","version":0,"variant":"hard",'
        '"weight":3,"data_digest":null,"data_source":null}],"sampling":{"max_tokens":16,'
        '"temperature":0.7,"top_p":0.9,"top_k":50,"repetition_penalty":1.1},"context_length":512,'
        '"thinking_mode":"native","tolerances":{"margin":4.0,"mean_margin":0.001,'
        '"sketch_error":0.25},"tokenizer_digest":"' + "0" * 64 + '"}'
    ),
]


@pytest.mark.parametrize("released", RELEASED_IDENTITIES, ids=["plain", "varied"])
def test_a_policys_identity_is_the_first_releases(released):
    assert Policy.model_validate_json(released).identity() == released


def test_whole_numbers_are_floats_in_an_identity():
    assert policy().identity() == RELEASED_IDENTITIES[0]


class LaterEnvSpec(EnvSpec):
    turns: int = 1


class LaterSampling(Sampling):
    min_p: float = 0


class LaterPolicy(Policy):
    envs: tuple[LaterEnvSpec, ...]
    sampling: LaterSampling
    demand: int = 0


@pytest.mark.parametrize(
    ("beside", "name", "default"),
    [('"revision"', "demand", 0), ('"top_k"', "min_p", 0), ('"weight"', "turns", 1)],
)
@pytest.mark.parametrize("released", RELEASED_IDENTITIES, ids=["plain", "varied"])
def test_a_new_field_changes_an_identity_only_if_it_is_used(released, beside, name, default):
    def identity(value):
        text = released.replace(beside, f'"{name}":{value},{beside}')
        return LaterPolicy.model_validate_json(text).identity()

    assert LaterPolicy.model_validate_json(released).identity() == identity(default) == released
    assert len({released, identity(2), identity(3)}) == 3
