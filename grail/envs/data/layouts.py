"""The usual layouts of questions and answers, each read into the same `Question`."""

import re
from dataclasses import dataclass
from typing import Any

from grail.envs.data.columns import Columns, Fields, Numeral, as_object, as_text, plain_name
from grail.envs.data.pictures import MARK, count_marks, read_images, require_places
from grail.envs.data.tables import structured
from grail.model.images import is_image_part
from grail.protocol.errors import ConfigError

_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZ"
_LETTER_COLUMNS = "abcdefghij"

COLUMNS = Columns(
    {
        "prompt": (
            *("prompt", "question", "problem", "instruction", "query"),
            *("messages", "conversations", "input"),
        )
    },
    optional={
        "answer": (
            *("answer", "answers", "reward_model.ground_truth", "ground_truth", "final_answer"),
            *("solution", "target", "output", "completion", "answerkey", "answer_key"),
        ),
        "input": ("input",),
        "system": ("system", "system_prompt"),
        "context": ("context", "passage"),
        "image": ("image", "images"),
        "choices": ("choices", "options"),
        **{key: (key, f"option_{key}", f"choice_{key}") for key in _LETTER_COLUMNS},
    },
)

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "model"), "assistant"),
}
_SPELT_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']""")
_LETTER = re.compile(r"\(?([A-Za-z])[).]?")
_LETTERED = re.compile(r"\(?([A-Za-z]) ?[).:]\s+(.+)", re.DOTALL)

Turn = tuple[str, str]  # a role, and what it says


@dataclass(frozen=True)
class Question:
    """One row, whatever its layout."""

    text: str  # the user's last message, with its context and its choices
    answers: tuple[str, ...]  # each is accepted. Of choices, their letters
    system: str
    earlier: tuple[Turn, ...]  # of a conversation, before `text`
    choices: dict[str, str]  # by letter
    images: tuple[str, ...] = ()  # as data URLs, for the marks in its texts if they have any


def read_question(fields: Fields, needs_answer: bool = True) -> Question:
    """Read a row that has `COLUMNS`. Raises `ValueError` if it is not a question and its answer."""
    parts_shown: list[Any] = []
    turns = _turns(fields.values.get("prompt"), parts_shown)
    images = _images(fields, parts_shown)
    turns = turns or [("user", fields.text("prompt").strip())]
    reply = turns.pop()[1] if turns[-1][0] == "assistant" else ""
    systems = [_optional(fields, "system")]
    while turns and turns[0][0] == "system":
        systems.append(turns.pop(0)[1])
    if not turns or turns[-1][0] != "user" or not turns[-1][1]:
        raise ValueError("its messages do not end with the user's question, or one reply to that")
    if not (answers := _answers(fields) or ([reply] if reply else [])) and needs_answer:
        if "answer" in fields.names:
            raise ValueError("its answer is empty")
        raise ConfigError(
            f"{fields.where} has no answer: end its messages with the assistant's, name a column "
            f"answer, or pass --columns answer=NAME (unused: {list(fields.unused)[:16]!r:.400})"
        )

    is_input_own = fields.names.get("input") != fields.names.get("prompt")
    parts = [_optional(fields, "context"), turns.pop()[1]]
    parts += [_optional(fields, "input")] if is_input_own else []
    choices, labels = _choices(fields, answers)
    if choices:
        is_index = _is_number(fields.values.get("answer")) and not any(map(_is_number, choices))
        if is_index and not labels:
            fields.notes.append(
                "its answer is read as an index from 0, even if a choice is that number (write "
                "the letter if it is none)"
            )
        texts = _unlettered([as_text(choice, "choice").strip() for choice in choices])
        answers = [_letter_of(each, texts, labels, is_index, fields.where) for each in answers]
        lettered = dict(zip(_LETTERS, texts, strict=False))
        parts.append("\n".join(f"{letter}. {text}" for letter, text in lettered.items()))
    text = "\n\n".join(filter(None, parts))
    asked = [text, *(said for role, said in turns if role == "user")]
    if parts_shown or (images and count_marks(asked)):
        require_places(asked, len(images))
    return Question(
        text,
        tuple(dict.fromkeys(answers)),
        "\n\n".join(dict.fromkeys(filter(None, systems))),
        tuple(turns),
        lettered if choices else {},
        images,
    )


def is_plain(fields: Fields) -> bool:
    """Return whether a row is text in the two columns that grail 0.1.0 read."""
    prompt, answer = (plain_name(fields.names.get(key, "")) for key in ("prompt", "answer"))
    return (
        prompt in ("prompt", "question", "problem")
        and answer in ("answer", "solution", "target")
        and not any(isinstance(fields.values.get(key), list) for key in ("prompt", "answer"))
        and not _SPELT_CHAT.match(str(fields.values.get("prompt")))
    )


def _optional(fields: Fields, column: str) -> str:
    if isinstance(value := fields.values.get(column), list):  # paragraphs
        return "\n\n".join(as_text(part, column).strip() for part in value)
    return "" if value is None else as_text(value, column).strip()


def _images(fields: Fields, parts: list[Any]) -> tuple[str, ...]:
    """Return the images that a row's messages hold, or else those of its column."""
    cell = fields.values.get("image")
    images = read_images(fields, parts) or read_images(fields, cell)
    if cell and not images:
        fields.pass_over(["image"])
    return tuple(images)


def _turns(value: Any, shown: list[Any]) -> list[Turn]:
    """Return the messages of a conversation, or none if this is plain text.

    Each image in them becomes a mark, and is added to `shown`.
    """
    is_spelt = isinstance(value, str) and _SPELT_CHAT.match(value)
    if is_spelt and not isinstance(value := structured(value), list):
        raise ValueError("its prompt begins as a list of messages, and is not valid JSON")
    return [_turn(each, shown) for each in value] if isinstance(value, list) else []


def _turn(value: Any, shown: list[Any]) -> Turn:
    message = as_object(value) or {}
    role = as_text(message.get("role", message.get("from")), "role").strip().lower()
    if role not in _ROLES:
        raise ValueError(f"a message's role is {role[:30]!r}, not system, user or assistant")
    content = message.get("content", message.get("value"))
    if isinstance(content, list):
        parts = [as_object(part) or {} for part in content]
        images = [*filter(is_image_part, parts)] if _ROLES[role] == "user" else []
        if any(part.get("type") != "text" and part not in images for part in parts):
            raise ValueError("a message holds something other than text, or a user's image")
        shown += images
        texts = (MARK if p in images else as_text(p.get("text"), "message") for p in parts)
        content = "\n".join(texts)
    return _ROLES[role], as_text(content, "message").strip()


def _answers(fields: Fields) -> list[str]:
    value = fields.values.get("answer")
    is_plural = fields.names.get("answer", "").strip().lower().endswith("answers")
    # Text in another column may be meant as it stands, as the interval [1, 2] is.
    if isinstance(value, str) and (is_plural or _SPELT_CHAT.match(value)):
        value = structured(value)
    if (named := as_object(value)) and "text" in named:  # as in SQuAD
        value = named["text"]
    if isinstance(value, list) and value and as_object(value[-1]):
        role, text = _turn(value[-1], [])
        value = text if role == "assistant" else ""
    if isinstance(value, list) and value[1:] and not is_plural:
        fields.notes.append(
            "its answer is a list, so any one item of it is accepted (if the whole list is the "
            'answer, write it as text: "[1, 2]")'
        )
    texts = (as_text(each, "answer") for each in (value if isinstance(value, list) else [value]))
    return [text.strip() for text in texts if text.strip()]


def _choices(fields: Fields, answers: list[str]) -> tuple[list[Any], list[str]]:
    """Return a row's choices, and the file's own labels of them if it has any."""
    keys = [key for key in _LETTER_COLUMNS if key in fields.names]
    value, labels = structured(fields.values.get("choices")), []
    if value in (None, "", []):
        if not keys:
            return [], []
        value = [fields.values.get(key) for key in _LETTER_COLUMNS]
        is_lettered = all(map(_LETTER.fullmatch, answers))
        # Two columns a and b are as often a sum's terms.
        if not (len(keys) > 1 if is_lettered else keys[:3] == ["a", "b", "c"]):
            fields.pass_over(keys)
            return [], []
    else:
        fields.pass_over(keys)
        if (named := as_object(value)) and {"text", "label"} <= named.keys():  # as in ARC
            value, labels = named["text"], named["label"]
        elif named:
            value, labels = list(named.values()), list(named)
        elif isinstance(value, list) and all(objects := list(map(as_object, value))):
            value = [each.get("text") for each in objects if each]
            labels = [each.get("label") for each in objects if each]
    if not isinstance(value, list) or not isinstance(labels, list):
        raise ValueError('its choices are not a list, such as ["Mars", "Venus"]')
    texts = [as_text(choice, "choice").strip() for choice in value]
    while texts and not texts[-1]:
        texts.pop()
    if texts and not (2 <= len(texts) <= len(_LETTERS) and all(texts)):
        raise ValueError(f"it needs 2 to {len(_LETTERS)} choices, with no empty one between them")
    return value[: len(texts)], [as_text(x, "label").lower() for x in labels[: len(texts)]]


def _unlettered(texts: list[str]) -> list[str]:
    """Drop the letters of choices that all have theirs already."""
    matches = list(filter(None, map(_LETTERED.fullmatch, texts)))
    is_lettered = "".join(match[1] for match in matches).upper() == _LETTERS[: len(texts)]
    return [match[2] for match in matches] if is_lettered else texts


def _is_number(value: object) -> bool:
    return isinstance(value, Numeral | int | float) and not isinstance(value, bool)


def _letter_of(answer: str, texts: list[str], labels: list[str], is_index: bool, where: str) -> str:
    """Return the letter that an answer names by its label, letter, text or index from 0."""
    if answer.lower() in labels:
        return _LETTERS[labels.index(answer.lower())]
    places = {texts.index(answer)} if answer in texts and not is_index else set()
    if letter := _LETTER.fullmatch(answer):
        if (place := _LETTERS.index(letter[1].upper())) < len(texts):
            places.add(place)
    elif (both := _LETTERED.fullmatch(answer)) and both[2] in texts and not places:
        places = {_LETTERS.index(both[1].upper()), texts.index(both[2])}
    elif index := re.fullmatch(r"([0-9]{1,2})(?:\.0)?", answer):
        if int(index[1]) < len(texts):
            places.add(int(index[1]))
        elif int(index[1]) == len(texts) and not places:  # so the other rows would be misread
            raise ConfigError(
                f"{where}: its answer is {answer}, and choices count from 0: write letters instead"
            )
    if not places and not is_index:
        places = {at for at, text in enumerate(texts) if text.casefold() == answer.casefold()}
    if len(places) != 1:
        raise ValueError(
            f"its answer {answer[:60]!r} names {len(places)} of its choices (write the letter, or "
            "if these are no choices, drop them by --columns choices= or a=)"
        )
    return _LETTERS[places.pop()]
