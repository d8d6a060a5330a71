"""Cheats that run other weights than the window's."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from grail.miner.miner import Miner, Shift
from grail.model.files import weight_files
from grail.model.quantization import is_layer_matrix, rounded


class _OtherWeights(Miner):
    def altered(self, weight: Tensor) -> Tensor:
        raise NotImplementedError

    def prepare(self, window: int) -> Shift:
        shift = super().prepare(window)
        self.engine.load(self.altered_copy(shift))
        return shift

    def altered_copy(self, shift: Shift) -> Path:
        source, root = shift.checkpoint.folder, self.events.folder / "altered"
        target = root / shift.checkpoint.digest
        if not target.exists():
            shutil.rmtree(root, ignore_errors=True)
            draft = shutil.copytree(
                source, root / "draft", ignore=shutil.ignore_patterns("*.safetensors")
            )
            torch.manual_seed(0)
            for file in weight_files(source):
                tensors = load_file(file).items()
                altered = {n: self.altered(t) if is_layer_matrix(n, t) else t for n, t in tensors}
                save_file(altered, draft / file.name, metadata={"format": "pt"})
            draft.rename(target)
        return target


class Int4(_OtherWeights):
    def altered(self, weight: Tensor) -> Tensor:
        return rounded(weight, bits=4)


class Int8(_OtherWeights):
    def altered(self, weight: Tensor) -> Tensor:
        return rounded(weight, bits=8)


class WrongModel(_OtherWeights):
    """A near relative, which is harder to tell apart than an unrelated model."""

    def altered(self, weight: Tensor) -> Tensor:
        return weight + 0.1 * weight.std() * torch.randn_like(weight)

    def prepare(self, window: int) -> Shift:
        shift = super().prepare(window)
        return replace(shift, checkpoint=replace(shift.checkpoint, folder=self.altered_copy(shift)))


class Stale(Miner):
    """Honest until there is an older checkpoint to use."""

    def prepare(self, window: int) -> Shift:
        shift, step = super().prepare(window), self.subnet.constants.window_blocks
        if shift.checkpoint.manifest.parent:
            self.engine.load(self.feed.for_window(shift.checkpoint.manifest.window - step).folder)
        return shift
