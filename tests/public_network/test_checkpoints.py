"""The public network's deltas and buckets."""

import hashlib

import numpy as np
import pytest
import zstandard

from grail.checkpoint.weights import Weights
from grail.network.local.store import FolderBucket
from grail.protocol.errors import ConfigError, MalformedError
from grail.public_network.checkpoints import PublicCheckpoints, patch_public, read_changes
from tests.support.records import VECTORS, public_bucket, vectors
from tests.support.weights import TRAINER

V5 = VECTORS / "v5"
BASE, RESULT = V5 / "delta_base.safetensors", V5 / "delta_result.safetensors"
BLOBS = {blob["file"]: blob for blob in vectors("v5/delta.json")["blobs"]}
SIGNER = vectors("v5/checkpoint.json")["trainer_hotkey"]


@pytest.mark.parametrize(
    "name", ["delta_v2.bin", "delta_v3.bin", "delta_v3_1.bin", "delta_empty.bin"]
)
def test_each_codec_gives_the_known_result(name, tmp_path):
    blob = zstandard.decompress((V5 / name).read_bytes())
    assert hashlib.sha256(blob).hexdigest() == BLOBS[name]["decompressed_sha256"]
    patch_public(BASE, V5 / name, tmp_path / "out")
    expected = BASE if "empty" in name else RESULT
    assert Weights.open(tmp_path / "out").hash() == Weights.open(expected).hash()


def test_wide_indices_and_float32_values():
    [change] = read_changes(V5 / "delta_wide.bin", limit=1000)
    known = BLOBS["delta_wide.bin"]
    assert [list(divmod(p, 80000)) for p in change.positions.tolist()] == known["row_col"]
    assert change.bits.view(np.float32).tolist() == known["values"]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda blob: zstandard.compress(blob)[:-20], "truncated"),
        (lambda blob: zstandard.compress(blob[:-1]), "truncated"),
        (lambda blob: zstandard.compress(b"\xff" * 4 + blob[4:]), "header is over"),
        (lambda blob: zstandard.compress(blob + bytes(20 << 20)), "inflates"),
        (lambda blob: zstandard.compress(blob.replace(b"[600]", b"[100]")), "outside its shape"),
        (lambda blob: zstandard.compress(blob.replace(b"norm.", b"worm.")), "wrong base"),
        (lambda blob: zstandard.compress(blob.replace(b":31,", b":32,")), "version"),
    ],
)
def test_a_damaged_delta_is_refused_by_name_and_leaves_nothing(tmp_path, damage, message):
    delta = tmp_path / "delta"
    delta.write_bytes(damage(zstandard.decompress((V5 / "delta_v3_1.bin").read_bytes())))
    with pytest.raises(MalformedError, match=message):
        patch_public(BASE, delta, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [delta]


@pytest.mark.parametrize(
    ("window", "expected"), [(7204800, BASE), (7204830, RESULT), (None, RESULT)]
)
def test_full_and_delta_checkpoints_are_exported(tmp_path, window, expected):
    checkpoints = PublicCheckpoints(FolderBucket(public_bucket(tmp_path)), SIGNER)
    found = checkpoints.export(window, tmp_path / "out")
    assert found == Weights.open(tmp_path / "out").hash() == Weights.open(expected).hash()


def test_signature_hashes_and_the_chain_are_all_required(tmp_path):
    bucket, out = FolderBucket(public_bucket(tmp_path)), tmp_path / "out"
    with pytest.raises(MalformedError, match="not signed by"):
        PublicCheckpoints(bucket, TRAINER.address).export(None, out)
    next(tmp_path.rglob("*.zst")).write_bytes((V5 / "delta_v2.bin").read_bytes())
    with pytest.raises(MalformedError, match="manifest's hash"):
        PublicCheckpoints(bucket, SIGNER).export(None, out)
    next(tmp_path.rglob("FULL/FULL")).unlink()
    with pytest.raises(ConfigError, match="not in the bucket"):
        PublicCheckpoints(bucket, SIGNER).export(None, out)
    assert not out.exists()
