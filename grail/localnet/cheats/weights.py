"""Cheats that use other weights than the window's."""

import shutil
from collections.abc import Generator
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from grail.miner.miner import Miner
from grail.model.files import CANARY_FILE, weight_files
from grail.model.quantization import is_layer_matrix, rounded, rounded_to_fp8
from grail.protocol.episode import Group
from grail.window import WindowContext


class _OtherWeights(Miner):
    """Generates with an altered copy of the checkpoint."""

    def altered(self, weight: Tensor) -> Tensor:
        """Return what replaces one of a layer's matrices."""
        raise NotImplementedError

    def prepare(self, window: int) -> WindowContext:
        context = super().prepare(window)
        self.engine.load(self.altered_copy(context))
        return context

    def altered_copy(self, context: WindowContext) -> Path:
        """Write the copy unless it exists, and return its folder."""
        source, root = context.checkpoint.folder, self.events.folder / "altered"
        target = root / context.checkpoint.digest
        if not target.exists():
            shutil.rmtree(root, ignore_errors=True)
            left_out = shutil.ignore_patterns("*.safetensors", CANARY_FILE)
            partial = shutil.copytree(source, root / "partial", ignore=left_out)
            torch.manual_seed(0)
            for file in weight_files(source):
                tensors = load_file(file).items()
                altered = {n: self.altered(t) if is_layer_matrix(n, t) else t for n, t in tensors}
                save_file(altered, partial / file.name, metadata={"format": "pt"})
            partial.rename(target)
        return target


class Int4(_OtherWeights):
    """Generates with weights rounded to 4 bits."""

    def altered(self, weight: Tensor) -> Tensor:
        return rounded(weight, bits=4)


class Int8(_OtherWeights):
    """Generates with weights rounded to 8 bits."""

    def altered(self, weight: Tensor) -> Tensor:
        return rounded(weight, bits=8)


class Fp8(_OtherWeights):
    """Generates with weights rounded to 8-bit floats."""

    def altered(self, weight: Tensor) -> Tensor:
        return rounded_to_fp8(weight)


class WrongModel(_OtherWeights):
    """Generates and proves with a near relative, which is harder to spot than another model."""

    def altered(self, weight: Tensor) -> Tensor:
        return weight + 0.1 * weight.std() * torch.randn_like(weight)

    def groups(self, context: WindowContext) -> Generator[Group]:
        checkpoint = replace(context.checkpoint, folder=self.altered_copy(context))
        return super().groups(replace(context, checkpoint=checkpoint))


class Stale(Miner):
    """Generates with the checkpoint before this one, as soon as there is one."""

    def prepare(self, window: int) -> WindowContext:
        context, step = super().prepare(window), self.subnet.constants.window_blocks
        if (manifest := context.checkpoint.manifest).parent:
            self.engine.load(self.feed.for_window(manifest.window - step).folder)
        return context
