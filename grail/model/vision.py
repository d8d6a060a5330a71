"""The families that take images: how one is written into a prompt, and sized for the tower.

In each, an image is one square, whose features replace the embeddings of a run of placeholders.
Positions and attention are those of text. Admission checks that on the weights.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from grail.model.adapter import Adapter
from grail.model.files import (
    CONFIG_FILE,
    IMAGE_FAMILIES,
    IMAGE_PROCESSOR_FILE,
    PROCESSOR_FILE,
    named_config,
    parse_config,
    read_json,
)
from grail.model.images import as_pillow
from grail.protocol.episode import Images, Picture, PlacedImage
from grail.protocol.errors import ConfigError
from grail.protocol.schema import describe

_AROUND = "<fake_token_around_image>"
_MOST_TOKENS = 4096  # of one image
_LONGEST_SIDE = 2048

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class _Processor(BaseModel, frozen=True, allow_inf_nan=False):
    """What we take of an image processor's settings."""

    image_mean: tuple[float, float, float]
    image_std: tuple[_Positive, _Positive, _Positive]
    do_normalize: bool = True
    do_rescale: bool = True
    rescale_factor: _Positive = 1 / 255
    resample: Image.Resampling = Image.Resampling.BICUBIC


@dataclass(frozen=True)
class Vision:
    """How one model takes an image."""

    placeholder: int  # the id of a token that stands for a feature
    length: int  # the features of an image
    frame: tuple[str, str]  # the text before them, and after
    side: int  # of the square that the tower takes
    processor: _Processor

    @classmethod
    def read(cls, folder: Path) -> "Vision | None":
        """Describe the model in a folder, or return None if it takes no images here."""
        config = read_json(folder / CONFIG_FILE) if (folder / CONFIG_FILE).exists() else {}
        if not takes_images(config):
            return None
        try:
            processor = _Processor.model_validate(_processor_settings(folder))
        except ValidationError as error:
            raise ConfigError(f"the image processor in {folder}: {describe(error)}") from None
        try:
            whole = parse_config(config)
            tower, frame = whole.vision_config, ("", "")
            length = (tower.image_size // tower.patch_size) ** 2
            if whole.model_type == "llava":
                has_class_token = tower.model_type == "clip_vision_model"
                length += has_class_token - (whole.vision_feature_select_strategy == "default")
            else:
                length, frame = length // whole.scale_factor**2, (f"{_AROUND}<global-img>", _AROUND)
            if not (0 < length <= _MOST_TOKENS and tower.image_size <= _LONGEST_SIDE):
                raise ValueError(f"an image has {length} tokens, and a side of {tower.image_size}")
            return cls(int(whole.image_token_id), length, frame, tower.image_size, processor)
        except Exception as error:  # a bad config raises anything at all
            raise ConfigError(f"cannot read the model's vision config: {error!r:.300}") from error

    def fitted(self, picture: Picture) -> Picture:
        """Stretch a picture to the tower's square."""
        square = as_pillow(picture).resize((self.side, self.side), self.processor.resample)
        return Picture(self.side, self.side, square.tobytes())

    def pixel_values(self, picture: Picture) -> NDArray[np.float32]:
        """Return the tower's input: [3, side, side]."""
        own = self.processor
        values = np.frombuffer(self.fitted(picture).rgb, np.uint8).reshape(self.side, self.side, 3)
        scaled = values * (own.rescale_factor if own.do_rescale else 1.0)
        if own.do_normalize:
            scaled = (scaled - own.image_mean) / own.image_std
        return np.ascontiguousarray(scaled.transpose(2, 0, 1), np.float32)

    def collapsed(self, prompt: list[int], images: Images) -> list[int]:
        """Return a prompt with one placeholder for each image, which a server expands."""
        tokens = list(prompt)
        for image in reversed(images):
            before, after = image.frame
            tokens[image.start - before : image.start + image.length + after] = [self.placeholder]
        return tokens

    def processor_files(self, folder: Path) -> dict[str, bytes]:
        """Return a folder's processor, set to size an image as we do: as one square, untiled."""
        side, settings = self.side, _processor_settings(folder)
        if any(self.frame):
            edges = dict.fromkeys(("size", "max_image_size"), {"longest_edge": side})  # noqa: RUF024
            settings |= edges | {"do_resize": False, "do_image_splitting": False}
        else:
            square = {"height": side, "width": side}
            settings |= {
                "size": square,
                "do_resize": True,
                "do_center_crop": False,
                "do_pad": False,
            }
        files = {IMAGE_PROCESSOR_FILE: settings}
        if (folder / PROCESSOR_FILE).exists():
            whole = files[PROCESSOR_FILE] = read_json(folder / PROCESSOR_FILE)
            if "image_processor" in whole:
                whole["image_processor"] = settings
        return {name: json.dumps(content, indent=2).encode() for name, content in files.items()}


@dataclass(frozen=True)
class Placeholders:
    """How a tokenizer spells an image."""

    vision: Vision
    mark: str  # the placeholder's text, which a template writes once for each image
    frame: tuple[int, int]  # in tokens

    def as_parts(self, message: Mapping[str, Any]) -> dict[str, Any]:
        """Return a message whose text has marks with parts, as a processor's template takes it."""
        if not isinstance(content := message.get("content"), str):
            return dict(message)
        parts: list[dict[str, str]] = []
        for number, text in enumerate(content.split(self.mark)):
            parts += [{"type": "image"}] * bool(number) + [{"type": "text", "text": text}] * bool(
                text
            )
        return {**message, "content": parts or [{"type": "text", "text": ""}]}

    def expanded(self, text: str) -> str:
        """Give each mark its frame, and a placeholder for each feature."""
        before, after = self.vision.frame
        return text.replace(self.mark, before + self.mark * self.vision.length + after)

    def placed(self, pictures: Sequence[Picture], tokens: Sequence[int], offset: int) -> Images:
        """Find each picture's placeholders among tokens that start at `offset` of their prompt."""
        places, length = (
            np.flatnonzero(np.equal(tokens, self.vision.placeholder)),
            self.vision.length,
        )
        if len(places) != len(pictures) * length:
            raise ConfigError(
                f"the chat template writes {len(places) // length} images for a chat's "
                f"{len(pictures)}: use the model's own template"
            )
        pairs = zip(pictures, places[::length].tolist(), strict=True)
        return tuple(PlacedImage(each, offset + start, length, self.frame) for each, start in pairs)


def takes_images(config: Mapping[str, Any]) -> bool:
    """Return whether a `config.json` is of a family whose images we score."""
    return config.get("model_type") in IMAGE_FAMILIES


def is_vision_model(name: str) -> bool:
    """Return whether a named model takes images, or its base if the name is a PEFT folder."""
    return takes_images(named_config(adapter.base if (adapter := Adapter.find(name)) else name))


def no_images() -> ConfigError:
    """Return the error for an image that is shown to any other model."""
    return ConfigError(
        "a prompt has an image, and this model takes none here: use one of the families "
        f"{', '.join(IMAGE_FAMILIES)}, or leave a data set's images out by --columns image="
    )


def _processor_settings(folder: Path) -> dict[str, Any]:
    """Newer folders have the image processor inside the processor's own file."""
    whole = read_json(folder / PROCESSOR_FILE) if (folder / PROCESSOR_FILE).exists() else {}
    if isinstance(inner := whole.get("image_processor"), dict):
        return inner
    if not (folder / IMAGE_PROCESSOR_FILE).exists():
        raise ConfigError(
            f"the vision model in {folder} has no {IMAGE_PROCESSOR_FILE}: save its processor there"
        )
    return read_json(folder / IMAGE_PROCESSOR_FILE)
