import random
import shutil
import struct

import numpy as np
import pytest
import torch
import zstandard
from safetensors.torch import load_file, save_file

from grail.checkpoint.codec import Ranking, encode_chunk, patch_chunk
from grail.checkpoint.delta import Delta, diff, patch, write_delta
from grail.checkpoint.manifest import FileEntry
from grail.checkpoint.weights import Weights
from grail.protocol.errors import ConfigError, MalformedError, UnknownRevisionError
from tests.support.models import reference_model
from tests.support.records import VECTORS, vectors
from tests.support.weights import WIDTHS, bf16, random_bits, write_step, write_tensors

SHAPES = [(), (0,), (1,), (63,), (64,), (7, 11), (3, 0, 2), (2000,), (40, 130)]


def round_trip(base, new, folder):
    diff(base, new, folder / "delta")
    patch(base, folder / "delta", folder / "out")
    return folder / "out"


@pytest.mark.parametrize("case", vectors("v5/weights_hash.json")["cases"], ids=lambda c: c["file"])
def test_the_weights_hash_is_the_public_networks_however_sharded(case, tmp_path):
    assert Weights.open(VECTORS / "v5" / case["file"]).hash() == case["weights_hash"]
    tensors = list(load_file(VECTORS / "v5" / case["file"]).items())
    for shard in (0, 1):
        save_file(dict(tensors[shard::2]), tmp_path / f"{shard}.safetensors")
    assert Weights.open(tmp_path).hash() == case["weights_hash"]


def test_ranks_are_places_in_a_stable_sort():
    rng = np.random.default_rng(0)
    for size in (1, 63, 64, 65, 5000):
        keys = rng.integers(1, 1 + rng.integers(1, 32), size, dtype=np.uint8)
        order, ranking = np.argsort(keys, kind="stable"), Ranking(keys, np.unique(keys).tolist())
        assert ranking.ranks(order, keys[order]).tolist() == list(range(size))
        assert ranking.positions(np.arange(size)).tolist() == order.tolist()


@pytest.mark.parametrize("seed", range(60))
def test_any_change_of_any_tensors_round_trips_bit_for_bit(seed, tmp_path, monkeypatch):
    rng, pick = np.random.default_rng(seed), random.Random(seed).choice
    monkeypatch.setattr("grail.checkpoint.delta.CHUNK_BYTES", pick([64, 1024, 8 << 20]))
    base, new = {}, {}
    for name in rng.permutation([*"abcdefgh", "é.10", "é.2"]).tolist():
        dtype, shape = pick([*WIDTHS, "BF16", "BF16"]), pick(SHAPES)
        old, noise = random_bits(rng, dtype, shape), random_bits(rng, dtype, shape)
        changed = rng.random(shape) < pick([0, 0.002, 0.05, 0.45, 1])
        base[name] = dtype, old
        new[name] = dtype, np.where(changed, noise if pick([0, 1]) else old ^ noise % 4, old)
        fate = pick(["added", "removed", "retyped", *["kept"] * 7])
        if fate == "retyped":
            base[name] = "U8", random_bits(rng, "U8", (5,))
        elif fate != "kept":
            del (base if fate == "added" else new)[name]

    for folder, tensors, shards in (("base", base, pick([1, 3])), ("new", new, pick([1, 2]))):
        for shard in range(shards):
            name = f"model-{shard + 1:05}-of-{shards:05}.safetensors"
            write_tensors(tmp_path / folder / name, dict(list(tensors.items())[shard::shards]))
        (tmp_path / folder / "config.json").write_text(pick(["{}", folder]))
    out = round_trip(tmp_path / "base", tmp_path / "new", tmp_path)
    assert FileEntry.of_folder(out) == FileEntry.of_folder(tmp_path / "new")


def test_nan_payloads_and_signed_zeros_are_kept(tmp_path):
    special = np.array([0, 0x8000, 0x7FC0, 0x7FC1, 0xFFC0, 0x7F80, 0xFF80, 1, 0xFFFF], np.uint16)
    pairs = np.stack(np.meshgrid(special, special)).reshape(2, -1)
    base, new = (
        write_tensors(tmp_path / name, {"w": ("BF16", np.pad(bits, (0, 500)))})
        for name, bits in zip("ab", pairs, strict=True)
    )
    assert round_trip(base, new, tmp_path).read_bytes() == new.read_bytes()


def test_a_real_tied_model_loads_after_patching(smol, tmp_path):
    new = shutil.copytree(smol, tmp_path / "new")
    tensors = load_file(smol / "model.safetensors")
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"] + 1e-5
    (new / "model.safetensors").unlink()
    save_file(tensors, new / "model.safetensors", metadata={"format": "pt"})
    model = reference_model(round_trip(smol, new, tmp_path), torch.bfloat16)
    assert torch.equal(model.lm_head.weight, tensors["model.embed_tokens.weight"])
    assert (tmp_path / "delta").stat().st_size < 300_000


def test_a_step_costs_little_more_than_its_entropy_given_the_old_exponent():
    rng = np.random.default_rng(0)
    weights = 0.1 * rng.normal(size=2_000_000)
    old, new = bf16(weights), bf16(weights + 5e-6 * rng.normal(size=len(weights)))
    _, counts = np.unique((old >> 7 & 255).astype(np.int64) << 16 | new - old, return_counts=True)
    classes = np.bincount(old >> 7 & 255)
    entropy = sum(
        sign * (c[c > 0] * np.log2(c[c > 0])).sum() for sign, c in [(1, classes), (-1, counts)]
    )
    assert entropy / 8 < len(encode_chunk(old, new, "BF16")) < 1.12 * entropy / 8


class TestRefusals:
    @pytest.fixture(autouse=True)
    def files(self, tmp_path):
        self.base, self.new = (write_step(tmp_path / str(step), step) for step in (0, 1))
        self.delta, self.outputs = tmp_path / "delta", tmp_path / "outputs"
        self.outputs.mkdir()
        diff(self.base, self.new, self.delta)

    def refused(self, message, error=MalformedError, base=None):
        with pytest.raises(error, match=message):
            patch(base or self.base, self.delta, self.outputs / "out")
        assert not list(self.outputs.iterdir())

    def forge(self, payloads=None, **changes):
        """With a valid checksum."""
        delta = Delta.open(self.delta)
        payloads = payloads or list(delta.payloads())
        self.delta.unlink()
        write_delta(self.delta, delta.header.model_copy(update=changes), payloads)

    def test_a_wrong_base(self):
        self.refused("wrong base: the delta is for weights", base=self.new)
        (self.base / "config.json").write_text("{ }")
        self.refused("wrong base: it lacks the config.json")

    def test_every_truncation(self):
        whole = self.delta.read_bytes()
        for size in range(len(whole)):
            self.delta.write_bytes(whole[:size])
            self.refused("truncated")

    def test_a_flip_in_every_byte(self):
        whole = self.delta.read_bytes()
        for at in range(len(whole)):
            self.delta.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :])
            self.refused("corrupt" if at >= 24 else "delta", (MalformedError, UnknownRevisionError))

    def test_an_oversized_header(self):
        whole = self.delta.read_bytes()
        self.delta.write_bytes(whole[:12] + struct.pack("<I", 2**31) + whole[16:])
        self.refused("header is over")

    def test_a_header_that_inflates(self, monkeypatch):
        bomb = zstandard.compress(bytes(70 << 20))
        monkeypatch.setattr(zstandard, "compress", lambda *_: bomb)
        self.forge()
        self.refused("header inflates to over")

    def test_a_path(self):
        self.forge(weight_files={"../model.safetensors": "{}"})
        self.refused("weight_files")

    def test_a_result_larger_than_the_disk(self):
        size = 2**50
        tensor = f'{{"w":{{"dtype":"U8","shape":[{size}],"data_offsets":[0,{size}]}}}}'
        self.forge(weight_files={"model.safetensors": tensor})
        self.refused("there is room for")

    def test_chunks_that_give_other_weights(self):
        self.forge(payloads=[b""])
        self.refused("does not give the weights")

    def test_an_output_folder_that_is_in_use(self):
        with pytest.raises(ConfigError, match="not empty"):
            patch(self.base, self.delta, self.new)


@pytest.mark.parametrize("share", [0.05, 1])
def test_fuzzed_chunks_decode_or_are_refused(share):
    rng, refused = np.random.default_rng(0), 0
    old = random_bits(rng, "BF16", (999,))
    whole = encode_chunk(old, old + (rng.random(999) < share), "BF16")
    for _ in range(2000):
        data = bytearray(whole[: rng.choice([len(whole), rng.integers(1, len(whole))])])
        data[rng.integers(len(data))] = rng.integers(256)
        try:
            patch_chunk(old.copy(), bytes(data), "BF16")
        except MalformedError:
            refused += 1
    assert 1000 < refused < 2000


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "not a safetensors"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: b"\xff" * 8 + data[8:], "header is too long"),
        (lambda data: data.replace(b"[0, ", b"[2, "), "overlap or leave gaps"),
        (lambda data: data.replace(b'"dtype"', b'"dtypo"'), "malformed"),
    ],
)
def test_a_damaged_safetensors_file_is_named(tmp_path, damage, message):
    path = write_step(tmp_path, 0) / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(MalformedError, match=message):
        Weights.open(path)
