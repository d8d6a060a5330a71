"""Images in a table's cells, and their way from there into a problem's messages."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from grail.envs.data.columns import Columns, Fields, as_object, plain_name
from grail.envs.data.tables import structured
from grail.model import images
from grail.protocol.episode import Picture

MARK = "<image>"  # where a row's text has its next image

_FILE_NAME = re.compile(r".{1,4096}\.(?:png|jpe?g|webp|gif|bmp|tiff?|svg)(?:\?.*)?", re.IGNORECASE)
_BARE_BASE64 = ("iVBORw0KGg", "/9j/", "UklGR", "R0lGOD")  # as PNG, JPEG, WebP and GIF begin


# Says whether the model takes images. That may need the hub, so only a table of them asks.
Sight = Callable[[], bool]


def blind() -> bool:
    """The `Sight` of a text model, and of no model."""
    return False


@dataclass(frozen=True)
class SightedColumns(Columns):
    """Columns whose optional `image` goes unused unless the model takes images."""

    sees: Sight = blind

    def places(self, header: Sequence[str]) -> dict[str, tuple[int, list[str]]]:
        has_images = set(map(plain_name, header)).intersection(self.optional.get("image", ()))
        if has_images and not self.sees():
            return self.renamed({"image": ""}).places(header)
        return super().places(header)


def read_images(fields: Fields, value: object) -> list[str]:
    """Return a cell's images, sized and as data URLs. Text that names no image gives none."""
    if isinstance(value, str) and value.startswith("["):  # a list, in a table of text
        value = structured(value)
    if len(cells := value if isinstance(value, list) else [value]) > images.MAX_IMAGES:
        raise ValueError(f"it has over {images.MAX_IMAGES} images")
    pictures = [picture for cell in cells if (picture := _picture(cell, fields.folder))]
    return [images.data_url(picture) for picture in pictures]


def with_images(
    messages: Sequence[Mapping[str, Any]], urls: Sequence[str]
) -> list[Mapping[str, Any]]:
    """Put images at the marks in the user's messages, or if there is none, before the question."""
    if not urls:
        return list(messages)
    if not count_marks(m["content"] for m in messages if m["role"] == "user"):
        last = messages[-1]
        messages = [*messages[:-1], {**last, "content": MARK * len(urls) + last["content"]}]
    left, shown = iter(urls), list[Mapping[str, Any]]()
    for message in messages:
        if message["role"] != "user" or MARK not in message["content"]:
            shown.append(message)
            continue
        parts: list[dict[str, Any]] = []
        for number, text in enumerate(message["content"].split(MARK)):
            if number:
                parts.append({"type": "image_url", "image_url": {"url": next(left)}})
            if text.strip():
                parts.append({"type": "text", "text": text.strip()})
        shown.append({**message, "content": parts})
    return shown


def count_marks(texts: Iterable[str]) -> int:
    """Count the places that these texts keep for images."""
    return sum(text.count(MARK) for text in texts)


def require_places(texts: Iterable[str], count: int) -> None:
    """Raise `ValueError` unless these texts have a mark for each of so many images."""
    if (marks := count_marks(texts)) != count:
        hint = "" if count else " (a column is read for a vision model, or by --columns image=NAME)"
        raise ValueError(f"it has places for {marks} images, and {count} images{hint}")


def _picture(cell: object, folder: Path | None) -> Picture | None:
    if named := as_object(cell):  # as `datasets` stores an image, or a part of a message
        keys = ("bytes", "path", "image_url", "url", "image")
        cell = next((named[key] for key in keys if named.get(key)), None)
        return _picture(cell, folder)
    if isinstance(cell, bytes):
        return images.decode(cell)
    if not isinstance(cell, str):
        return None
    if (text := cell.strip()).lower().startswith(("http://", "https://")):
        raise ValueError(
            f"its image {text!r:.60} is not fetched (save it beside the data, or leave images "
            "out by --columns image=)"
        )
    if text[:5].lower() == "data:":
        return images.read_url(text)
    if _FILE_NAME.fullmatch(text):
        return _from_file(text, folder)
    return images.read_base64(text) if text.startswith(_BARE_BASE64) else None


def _from_file(name: str, folder: Path | None) -> Picture:
    """Rows are published, so a stranger's table must not name any other file of this machine."""
    path = PurePath(name.replace("\\", "/"))
    if folder is None or path.is_absolute() or ".." in path.parts:
        raise ValueError(f"its image {name!r:.100} is outside the data's folder (move it there)")
    file = folder / path
    try:
        if not Path(os.path.realpath(file)).is_relative_to(os.path.realpath(folder)):
            raise ValueError("a link leads out of the data's folder (copy the file there)")
        if not file.is_file():
            raise ValueError("it is no file")
        images.require_small(file.stat().st_size)
        return images.decode(file.read_bytes())
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise ValueError(f"its image {name!r:.100} cannot be used: {cause}") from None
