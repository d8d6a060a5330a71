import json
import shutil
import sys
from dataclasses import replace

import pytest

from grail.cli import app
from grail.localnet.cheats import MINERS
from grail.submissions.tokens import TokenManifest
from tests.support.commands import grail
from tests.support.models import write_tiny_model
from tests.support.net import Net
from tests.support.parquet import PARQUET, edited
from tests.support.records import VECTORS, vectors


@pytest.fixture(scope="module")
def public_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("public")
    shutil.copy(VECTORS / "v5" / "tiny_model.safetensors", folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(vectors("v5/rollouts.json")["model_config"]))
    return folder


@pytest.fixture
def verify(monkeypatch, capsys, tmp_path):
    """The command, in this process: its exit status and what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(app, "configure_logging", lambda *_: None)
    monkeypatch.setattr(app, "exit_on_sigterm", lambda: None)

    def run(file, model, *flags):
        capsys.readouterr()
        arguments = ["grail", "verify", file, "--model", model, *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
        with pytest.raises(SystemExit) as ended:
            app.main()
        out, err = capsys.readouterr()
        return ended.value.code, json.loads(out) if "--json" in flags else out + err

    return run


def where(report, outcome):
    return {name: count[outcome] for name, count in report["checks"].items() if count[outcome]}


def submission(net, name, cheat=None):
    (net.miner(name, MINERS[cheat]) if cheat else net.miner(name)).mine(30)
    [folder] = net.folder.glob(f"store/*/submissions/{net.address(name)}/*")
    return folder


def test_the_public_networks_file_passes_and_what_lacks_inputs_is_not_run(public_model, tmp_path):
    result = grail("verify", PARQUET, "--model", public_model, "--json", cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (result.returncode, report["rollouts"]) == (0, 32)
    passed = ("format", "advantage", "signature", "tokens", "sketch", "logprobs")
    assert where(report, "passed") == dict.fromkeys(passed, 32)
    assert where(report, "skipped") == dict.fromkeys(
        ("prompt", "termination", "reward", "distribution"), 32
    )


def test_each_fault_in_a_public_file_is_found_in_its_row(verify, public_model, tmp_path):
    def edit(rows):
        commits = [row["commit"] for row in rows]
        commits[0]["proof_version"] = "v4"
        commits[1]["proof_version"] = "v2"
        commits[2]["tokens"][7] = 96
        commits[3]["rollout"]["token_logprobs"][9] = float("nan")
        commits[4]["rollout"]["token_logprobs"] = [-9.0] * len(commits[4]["tokens"])
        commits[5]["commitments"] = json.dumps([{"sketch": 10**6}] * len(commits[5]["tokens"]))
        rows[6]["signature"] = rows[7]["signature"]
        commits[8]["rollout"]["prompt_length"] += 1
        rows[9]["nonce"] = rows[10]["nonce"]
        commits[11]["rollout"]["advantage"] += 0.005

    code, report = verify(edited(tmp_path / "file.parquet", edit), public_model, "--json")
    assert code == 1
    assert sorted((failure["slot"], failure["check"]) for failure in report["failures"]) == [
        *((1, "format"), (2, "signature"), (2, "tokens"), (3, "logprobs"), (4, "logprobs")),
        *((5, "signature"), (6, "signature"), (8, "format"), (9, "format"), (10, "format")),
        (11, "advantage"),
    ]


def test_the_public_networks_metadata_brings_the_distribution_check(verify, public_model, tmp_path):
    settings = {
        "max_tokens": 16384,
        "temperature": 2,
        "top_p": 0.9,
        "top_k": 50,
        "repetition_penalty": 1,
    }
    (tmp_path / "metadata.json").write_text(
        json.dumps({"window": 1, "generation_params": settings})
    )
    _, report = verify(PARQUET, public_model, "--json", "--policy", "metadata.json")
    assert report["checks"]["distribution"] == {"passed": 16, "failed": 16, "skipped": 0}


def test_an_honest_submission_passes_every_check_however_it_is_named(verify, net, tiny):
    folder = submission(net, "miner")
    for name in (".", "manifest.json", "part-0000.bin"):
        code, report = verify(folder / name, tiny, "--json")
        [note] = report["notes"]
        assert code == 0 and net.address("trainer") in note
        assert where(report, "passed") == dict.fromkeys(report["checks"], 32)
    assert {"signature", "sketch", "logprobs", "draw"} <= report["checks"].keys()


def test_a_failure_is_shown_with_its_size_and_its_place_in_the_text(verify, net, tiny):
    code, text = verify(submission(net, "cheat", "edit"), tiny)
    assert code == 1
    assert "draw: not the seeded draw, margin" in text and "(limit" in text
    assert "at token 14" in text and "»" in text


def test_missing_inputs_are_never_passes(verify, net, tiny, tmp_path):
    folder = submission(net, "cheat", "best-of-n")
    bare = shutil.copytree(tiny, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    code, report = verify(folder, bare, "--json")
    assert (code, set(where(report, "skipped"))) == (1, {"prompt", "termination", "reward"})

    policy = (folder / "checkpoint.json").rename(tmp_path / "policy.json")
    code, report = verify(folder, tiny, "--json")
    assert (code, set(where(report, "skipped"))) == (0, {"prompt", "termination", "reward", "draw"})
    assert verify(folder, tiny, "--policy", policy)[0] == 1


def test_another_model_is_pointed_out(verify, net, tmp_path):
    code, text = verify(submission(net, "miner"), write_tiny_model(tmp_path / "other", seed=3))
    assert code == 1 and "weights are not the checkpoint's" in text


def test_a_changed_part_or_manifest_fails_the_seal(verify, net, tiny):
    folder = submission(net, "miner")
    part, manifest = folder / "part-0000.bin", folder / "manifest.json"
    part.write_bytes(part.read_bytes()[:-1])
    assert where(verify(folder, tiny, "--json")[1], "failed") == {"seal": 16}
    manifest.write_bytes(manifest.read_bytes().replace(b'{"format"', b'{ "format"'))
    assert where(verify(folder, tiny, "--json")[1], "failed") == {"seal": 32}


@pytest.mark.parametrize("content", [None, b"", b"hello", b"PAR1junk"])
def test_an_unreadable_file_exits_2(verify, tiny, tmp_path, content):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    code, text = verify("file", tiny)
    assert code == 2 and text.startswith("error: cannot verify file") and text.count("\n") == 1


def test_a_submission_of_format_2(tmp_path, tiny, provers, verify):
    (tmp_path / "net").mkdir()
    net = Net(tmp_path / "net", tiny, provers, revision=2, group_size=4)
    miner, context, groups = net.honest_work("miner")
    swapped = replace(groups[1], episodes=groups[1].episodes[::-1])
    writer = miner.writer(context)
    writer.add(groups[0])
    writer.add(swapped)
    writer.add_encoded(2, TokenManifest.encode_group(groups[2]), 99_999)
    miner.seal(context, writer)
    [folder] = net.folder.glob("store/*/submissions/*/*")

    status, result = verify(folder, context.checkpoint.folder, "--json")
    assert (status, result["rollouts"]) == (1, 12)
    assert list(result["checks"]) == ["seal", "format", "prompt", "tokens", "termination", "draw"]
    assert {(f["group"], f["check"]) for f in result["failures"]} == {(1, "draw"), (2, "format")}
    assert result["checks"]["draw"] == {"passed": 4, "failed": 4, "skipped": 4}

    (folder / "checkpoint.json").unlink()
    status, text = verify(folder, context.checkpoint.folder)
    assert status == 2 and "only with its policy" in " ".join(text.split())
