"""Checkpoints as the public network's trainer lays them out in its bucket."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, JsonValue, RootModel

from grail.checkpoint.weights import Weights
from grail.model.files import is_model_file
from grail.network.store import Bucket
from grail.network.wallet import is_signed_by
from grail.protocol.errors import ConfigError, MalformedError
from grail.protocol.schema import Count, Digest, parse_json
from grail.public_network.delta import patch_in_place
from grail.runtime.files import staged

Kind = Literal["FULL", "DELTA"]

_PREFIX = "grail/checkpoints/"
_KEY = re.compile(_PREFIX + r"checkpoint-(\d{1,15})/(?:(FULL|DELTA)/\2|READY-(\d{1,15}))")
_DELTA_FILE = "delta_sparse.bin.zst"
_MAX_METADATA_BYTES = 1 << 20
_MAX_FILE_BYTES = 1 << 38


class _Metadata(BaseModel):
    window: Count
    checkpoint_type: Kind
    prev_window: Count | None
    weights_hash: str
    file_manifest: dict[str, Digest]


@dataclass
class Listed:
    window: int
    kinds: list[str]
    ready: int | None = None  # the window in which its upload ended


@dataclass(frozen=True)
class PublicCheckpoints:
    bucket: Bucket
    trainer: str

    def listing(self) -> dict[int, Listed]:
        found: dict[int, Listed] = {}
        for match in filter(None, map(_KEY.fullmatch, self.bucket.keys(_PREFIX))):
            listed = found.setdefault(int(match[1]), Listed(int(match[1]), []))
            if match[2]:
                listed.kinds.append(match[2])
            else:
                listed.ready = int(match[3])
        return dict(sorted(found.items()))

    def export(self, window: int | None, target: Path) -> str:
        """Write the checkpoint of `window`, or the newest ready one. Returns its weights hash."""
        listing = self.listing()
        if window is None:
            window = max(
                (w for w, listed in listing.items() if listed.ready is not None), default=None
            )
        deltas: list[_Metadata] = []
        while window in listing and listing[window].kinds == ["DELTA"]:
            deltas.insert(0, self._metadata(window, "DELTA"))
            earlier = deltas[0].prev_window
            window = earlier if earlier is not None and earlier < window else None
        if window is None or window not in listing or "FULL" not in listing[window].kinds:
            raise ConfigError("that checkpoint, or one that it rests on, is not in the bucket")

        with staged(target) as draft:
            draft.mkdir()
            full = self._metadata(window, "FULL")
            for name in filter(is_model_file, full.file_manifest):
                self._download(full, name, draft / name)
            for metadata in (full, *deltas):
                if metadata is not full:
                    self._download(metadata, _DELTA_FILE, draft.with_name(_DELTA_FILE))
                    patch_in_place(draft, draft.with_name(_DELTA_FILE))
                if Weights.open(draft).hash() != metadata.weights_hash:
                    raise MalformedError(
                        f"checkpoint {metadata.window} does not have its weights hash"
                    )
        return metadata.weights_hash

    def _metadata(self, window: int, kind: Kind) -> _Metadata:
        """The network's own nodes skip the signature. We do not."""
        folder, what = (
            f"{_PREFIX}checkpoint-{window}/{kind}/",
            f"the metadata of checkpoint {window}",
        )
        data = self.bucket.read(folder + "metadata.json", _MAX_METADATA_BYTES)
        signature = self.bucket.read(folder + "manifest.sig", 1024).decode("latin-1").strip()
        fields = parse_json(RootModel[JsonValue], data, what).root
        signed = json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()
        if not re.fullmatch("[0-9a-f]{128}", signature) or not is_signed_by(
            self.trainer, signed, bytes.fromhex(signature)
        ):
            raise MalformedError(f"{what} is not signed by {self.trainer}")
        metadata = parse_json(_Metadata, data, what)
        if (metadata.window, metadata.checkpoint_type) != (window, kind):
            raise MalformedError(f"{what} is another checkpoint's")
        return metadata

    def _download(self, metadata: _Metadata, name: str, target: Path) -> None:
        key = f"{_PREFIX}checkpoint-{metadata.window}/{metadata.checkpoint_type}/{name}"
        self.bucket.download(key, target, _MAX_FILE_BYTES)
        with target.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != metadata.file_manifest.get(name):
                raise MalformedError(f"{key} does not have its manifest's hash")
