"""Images as files and as parts of a message, and the same pixels from them on every node."""

import base64
import binascii
import hashlib
import io
import threading
from collections import OrderedDict
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from PIL import Image, ImageOps, UnidentifiedImageError

from grail.protocol.episode import Picture

MAX_FILE_BYTES = 20 << 20
MAX_PIXELS = 25_000_000
MAX_SIDE = 512  # a longer one is shrunk to this
MAX_IMAGES = 32  # in one prompt
PNG_URL = "data:image/png;base64,"

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_PART_TYPES = ("image_url", "image")
_KEPT = 128  # decoded pictures, since an agent sends its earlier ones again with each call

_decoded: OrderedDict[bytes, Picture] = OrderedDict()
_lock = threading.Lock()


def image_part(image: Image.Image | bytes) -> dict[str, Any]:
    """Return a Pillow image, or the bytes of an image file, as a part of a message's content.

    Raises `ValueError` if it is broken or oversized.
    """
    return part_of(decode(image) if isinstance(image, bytes) else picture_of(image))


def part_of(picture: Picture) -> dict[str, Any]:
    """Return a picture as a part in OpenAI's form."""
    return {"type": "image_url", "image_url": {"url": data_url(picture)}}


def is_image_part(part: object) -> bool:
    """Return whether a part of a message's content claims to be an image."""
    return isinstance(part, Mapping) and part.get("type") in _PART_TYPES


def read_part(part: Mapping[str, Any]) -> Picture:
    """Decode a part in OpenAI's form or in Anthropic's. Raises `ValueError`."""
    source = part.get("image_url" if part["type"] == "image_url" else "source")
    if isinstance(source, Mapping):
        if source.get("type") == "base64" and isinstance(source.get("data"), str):
            return read_base64(source["data"])
        source = source.get("url")
    if not isinstance(source, str):
        raise ValueError("an image part has no data: make it with grail.envs.base.image_part")
    return read_url(source)


def read_url(url: str) -> Picture:
    """Decode a data URL. Raises `ValueError` for any other, since none is ever fetched."""
    head, _, data = url.partition(",")
    if not (head.lower().startswith("data:") and head.lower().endswith(";base64")):
        raise ValueError(
            f"the image {url!r:.60} is not fetched, since nodes could get different ones: "
            "give its bytes in base64, as data:image/png;base64,..."
        )
    return read_base64(data)


def read_base64(text: str) -> Picture:
    """Decode an image file that is written in base64. Raises `ValueError`."""
    try:
        return decode(base64.b64decode("".join(text.split()).encode(), validate=True))
    except (binascii.Error, UnicodeError):
        raise ValueError("an image is broken: it is not valid base64") from None


def decode(data: bytes) -> Picture:
    """Decode an image file, whose size is checked first. Raises `ValueError`."""
    require_small(len(data))
    key = hashlib.sha256(data).digest()
    with _lock:
        if key in _decoded:
            _decoded.move_to_end(key)
            return _decoded[key]
    try:
        opened = Image.open(io.BytesIO(data), formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise _oversized(f"over {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise ValueError(f"an image is broken, or is none of {', '.join(_FORMATS)}") from None
    except Exception as error:  # noqa: BLE001 (a decoder raises anything at all)
        raise _broken(error) from None
    picture = picture_of(opened)
    with _lock:
        _decoded[key] = picture
        if len(_decoded) > _KEPT:
            _decoded.popitem(last=False)
    return picture


def require_small(file_bytes: int) -> None:
    """Raise `ValueError` if an image's file is too large to read."""
    if file_bytes > MAX_FILE_BYTES:
        raise _oversized(f"{file_bytes:,} bytes, and {MAX_FILE_BYTES:,} are allowed")


def picture_of(image: Image.Image) -> Picture:
    """Turn an image upright, put it on white, and shrink it to `MAX_SIDE`."""
    if image.width * image.height > MAX_PIXELS:
        raise _oversized(f"{image.width} by {image.height} pixels, and {MAX_PIXELS:,} are allowed")
    if not (image.width and image.height):
        raise ValueError("an image is broken: it has no pixels")
    try:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # converting would clip it to white
            image = image.point(lambda value: value / 256)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = image.convert("RGB")
    except Exception as error:  # noqa: BLE001 (a decoder raises anything at all)
        raise _broken(error) from None
    if (longest := max(image.size)) > MAX_SIDE:
        width, height = (max(1, (side * MAX_SIDE + longest // 2) // longest) for side in image.size)
        # Its weights are polynomials, rounded to integers, so no machine's libm has a say.
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    return Picture(image.width, image.height, image.tobytes())


def as_pillow(picture: Picture) -> Image.Image:
    """Return a picture as a Pillow image."""
    return Image.frombytes("RGB", (picture.width, picture.height), picture.rgb)


@lru_cache(_KEPT)
def data_url(picture: Picture) -> str:
    """Return a picture as a PNG in a data URL, which `read_url` gives back exactly."""
    as_pillow(picture).save(file := io.BytesIO(), "PNG")
    return PNG_URL + base64.b64encode(file.getvalue()).decode()


def _oversized(size: str) -> ValueError:
    return ValueError(f"an image is oversized: it has {size}. Shrink it")


def _broken(error: Exception) -> ValueError:
    return ValueError(f"an image is broken: {error!s:.100}")
