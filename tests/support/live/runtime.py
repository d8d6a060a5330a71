"""Subtensor's real runtime metadata, which the SDK's source distribution carries."""

import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
from functools import cache
from importlib.metadata import version
from pathlib import Path

import bittensor_core
from filelock import FileLock

SPEC_VERSION = 461


@cache
def metadata():
    """As `Metadata_metadata_at_version` returns it, less the 5 bytes that wrap it."""
    sdk = version("bittensor")
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "grail-tests"
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"subtensor-metadata-{sdk}.bin"
    with FileLock(path.with_suffix(".lock"), timeout=600):
        if not path.exists():
            path.with_suffix(".new").write_bytes(_download(sdk))
            path.with_suffix(".new").replace(path)
    # The SDK is newer than its fixture, and reads one entry that this lacks. Rename an unused one.
    return path.read_bytes().replace(b"\x30BondsResetOn", b"\x50SubnetEpochConsensus")


@cache
def metadata_with(block_seconds):
    """The fixture's own blocks take 0.25 s."""
    slot = re.search(rb"(?s)\x30SlotDuration.{1,2}\x20(\xfa\x00{7})", metadata())
    milliseconds = round(1000 * block_seconds).to_bytes(8, "little")
    return metadata()[: slot.start(1)] + milliseconds + metadata()[slot.end(1) :]


def _download(sdk):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}  # the guard
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", scratch]
        source = ["--no-binary", "bittensor", f"bittensor=={sdk}"]
        subprocess.run([*pip, *source], env=env, check=True, timeout=600)
        with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
            golden = json.load(archive.extractfile(f"bittensor-{sdk}/tests/fixtures/golden.json"))
    return bytes.fromhex(golden["metadata"]["v15_hex"].removeprefix("0x"))[5:]


class Runtime:
    def __init__(self):
        self.codec = bittensor_core.Runtime(metadata(), SPEC_VERSION, 1, 42)
        types = json.loads(self.codec.registry_json())["types"]
        self._types = {entry["id"]: entry.get("type", entry)["def"] for entry in types}
        self._pallets = {pallet["name"]: pallet for pallet in self.codec.metadata_ir()["pallets"]}

    def key(self, pallet, name, *params):
        return "0x" + bytes(self.codec.storage_key(pallet, name, list(params))).hex()

    def value(self, pallet, name, value):
        kind = self.codec.storage_entry(pallet, name).value_type
        return "0x" + bytes(self.codec.encode(kind, value)).hex()

    def metagraph(self, fields):
        """Encoded, with zeros for the fields that are not given."""
        kind = self.codec.runtime_api_map()["SubnetInfoRuntimeApi"]["get_metagraph"]["output"]
        _, some = self._types[int(kind.rpartition(":")[2])]["variant"]["variants"]
        inner = f"scale_info::{some['fields'][0]['type']}"
        zeros = self.codec.decode(inner, bytes(4096), False)
        return "0x01" + bytes(self.codec.encode(inner, zeros | fields)).hex()

    def outcome(self, index, error=None):
        """The encoded event that ends an extrinsic. `error` is a pallet's name and its error's."""
        phase, info_and_topics = b"\x00" + index.to_bytes(4, "little"), bytes(5)
        if error is None:
            return phase + b"\x00\x00" + info_and_topics
        pallet = self._pallets[error[0]]
        number = next(entry["index"] for entry in pallet["errors"] if entry["name"] == error[1])
        return phase + b"\x00\x01\x03" + bytes([pallet["index"], number, 0, 0, 0]) + info_and_topics
