import json
import shutil

import pytest

from grail.public_network.parquet import decode_parquet
from grail.public_network.submission import PublicSubmission
from grail.verifier import Verifier
from tests.support.models import loaded
from tests.support.parquet import edited
from tests.support.records import VECTORS, vectors


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    shutil.copy(VECTORS / "v5" / "tiny_model.safetensors", folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(vectors("v5/rollouts.json")["model_config"]))
    return loaded(folder)


def failures(model, path, edit):
    submission = PublicSubmission(decode_parquet(edited(path, edit), budget=32 << 20))
    results = list(submission.verify(Verifier(model, submission.proof(None, None)), b"challenge"))
    assert len(results) == 32
    breaches = ((r.slot, breach) for r in results for breach in r.findings.values() if breach)
    return sorted((slot, breach.check) for slot, breach in breaches)


def test_each_row_is_held_to_its_own_model_name_and_beacon(model, tmp_path):
    def edit(rows):
        rows[2]["commit"]["model"]["name"] = "another"
        rows[5]["commit"]["beacon"] = json.dumps({"randomness": "abc"})
        rows[7]["commit"]["beacon"] = json.dumps({"randomness": "0xab"})

    expected = [(2, "signature"), (5, "signature"), (7, "format")]
    assert failures(model, tmp_path / "file", edit) == expected


def test_a_file_may_number_its_groups_in_any_way(model, tmp_path):
    def edit(rows):
        for row in rows:
            row["rollout_group"] = -1 - row["rollout_group"]

    assert failures(model, tmp_path / "file", edit) == []


@pytest.mark.parametrize("length", [-3, 0, 10**6])
def test_a_prompt_length_outside_the_tokens_is_a_fault_of_format(model, tmp_path, length):
    def edit(rows):
        commit = rows[4]["commit"]
        rest = len(commit["tokens"]) - length
        commit["rollout"].update(prompt_length=length, completion_length=rest)

    assert failures(model, tmp_path / "file", edit) == [(4, "format")]
