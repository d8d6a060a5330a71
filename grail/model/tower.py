"""A vision tower's features, and their place among a row's embeddings."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

from grail.model.device import to_device
from grail.model.vision import Vision
from grail.protocol.episode import Picture

_KEPT_BYTES = 128 << 20  # of features, on the model's device


class ImageEncoder:
    """Encodes pictures one at a time, so that none's features depend on a batch."""

    def __init__(self, module: Any, vision: Vision) -> None:
        self._module, self.vision = module, vision
        self._kept: OrderedDict[bytes, Tensor] = OrderedDict()
        base = module.base_model
        self._tower = base.vision_model if hasattr(base, "vision_model") else base.vision_tower
        self._is_frozen = False

    def freeze(self) -> frozenset[str]:
        """Keep gradients out of the tower, and return the names of its parameters."""
        self._is_frozen = True
        self._tower.forward = torch.no_grad()(self._tower.forward)
        ids = {id(weight) for weight in self._tower.parameters()}
        return frozenset(n for n, weight in self._module.named_parameters() if id(weight) in ids)

    def features(self, pictures: Sequence[Picture]) -> Tensor | None:
        """Return [pictures * length, hidden]. Those of a model that does not learn are kept."""
        if torch.is_grad_enabled():
            return self._with_gradients(pictures)
        if not pictures:
            return None
        if any(weight.requires_grad for weight in self._module.parameters()):
            return torch.cat([self._encode(picture) for picture in pictures])
        return torch.cat([self._kept_or_encoded(picture) for picture in pictures])

    def _kept_or_encoded(self, picture: Picture) -> Tensor:
        features = self._kept.pop(picture.digest, None)
        features = self._kept[picture.digest] = (
            self._encode(picture) if features is None else features
        )
        if len(self._kept) * features.nbytes > _KEPT_BYTES:
            self._kept.popitem(last=False)
        return features

    def _with_gradients(self, pictures: Sequence[Picture]) -> Tensor:
        if len(pictures) > 1 and not self._is_frozen:  # so memory holds one image's activations
            parts = [checkpoint(self._encode, each, use_reentrant=False) for each in pictures]
        else:
            parts = [self._encode(picture) for picture in pictures]
        # Sharded ranks must have gradients of the same parameters, with an image or without.
        skipped = (self._module.get_decoder(), *([self._tower] * self._is_frozen))
        own = (part for part in self._module.base_model.children() if part not in skipped)
        zero = 0 * torch.stack([w.flatten()[0] for part in own for w in part.parameters()]).sum()
        return torch.cat([*parts, zero.expand(1, self._module.config.text_config.hidden_size)])

    def _encode(self, picture: Picture) -> Tensor:
        weight = next(self._tower.parameters())
        pixels = to_device(self.vision.pixel_values(picture), weight.device).to(weight.dtype)
        output = self._module.get_image_features(**stock_inputs(self.vision, pixels))
        features: Tensor = output.pooler_output[0]
        return features


def unused_tower(module: Any) -> frozenset[str]:
    """Return the parameters that text never reaches, in a model that has a vision tower."""
    if not hasattr(module.config, "vision_config"):
        return frozenset()
    parts = (module.get_decoder(), module.get_output_embeddings())
    used = {id(weight) for part in parts for weight in part.parameters()}
    return frozenset(name for name, weight in module.named_parameters() if id(weight) not in used)


def stock_inputs(vision: Vision, pixels: Tensor) -> dict[str, Tensor]:
    """Return one image as its family's forward pass takes it. Some have an axis for tiles."""
    return {"pixel_values": pixels[None, None] if any(vision.frame) else pixels[None]}


def embedded(module: Any, input_ids: Tensor, features: Tensor) -> Tensor:
    """Embed a row in which the id -1 - n stands for the nth feature: -> [tokens, hidden]."""
    words: Tensor = module.get_input_embeddings()(input_ids.clamp(min=0))
    # Indexing would add up a repeated image's gradients in no fixed order.
    seen = embedding((-1 - input_ids).clamp(min=0), features.to(words.dtype))
    return torch.where(input_ids[:, None] < 0, seen, words)
