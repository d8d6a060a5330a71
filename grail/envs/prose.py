"""Finds the final answer of a reply that was given no instructions.

The reference is never consulted, so exactly one answer is read, and a list of guesses gains
nothing over one guess. A reply that plainly offers several has none.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from grail.envs.graders.number import is_bare_number, read_number
from grail.envs.graders.text import read_choice

Kind = Literal["text", "number", "choice", "expression", "code"]

_LAST_CHARS = 4000  # of a reply. This also bounds the patterns' work

_LIST_MARK = re.compile(r"^ {0,8}\d{1,2}[.)] (?=\S)", re.MULTILINE)
# Neither prose nor an answer: a program, GSM8K's calculator, and a closing courtesy.
_ASIDE = re.compile(
    r"```[a-z]+\n.*?```|```|<<[^<>]{1,80}>>|\b(?:I hope|Hope this|Let me know)\b[^\n.!]*[.!]?\s*\Z",
    re.DOTALL,
)
_TAGGED = re.compile(r"<(answer|solution)>\s*([^<]*)</\1>", re.IGNORECASE)
_DISPLAY = re.compile(r"\\\[.{1,500}?\\\]|\$\$.{1,500}?\$\$", re.DOTALL)
_BREAK_AFTER_LEAD = re.compile(r"(?:(?<=:)|(?<=:\*\*)|(?<=\bis))[ \t]*\n\s*")
# Not after `St.`, or after the label in `B. Paris`.
_SENTENCE_END = r"(?<=[.!?])(?<!\b(?:St|Mr|Ms|Dr|Mt)\.)(?<!^[A-Z]\.)(?!\xa0)\s+(?![a-z])"
# The space after an initial, as in `John F. Kennedy` and `J. K. Rowling`, ends no sentence.
_INITIAL = re.compile(
    r"\b((?:[A-Z][a-z]+ [A-Z]\.|[A-Z]\. ?[A-Z]\.)(?: [A-Z]\.)*) "
    r"(?!(?:It|The|This|That|These|They|There|He|She|We|So|Or|An|In|Maybe)\b)(?=[A-Z][a-z])"
)
_EXPLANATION = re.compile(r"^\W{0,4}(?:Explanation|Reason|Justification)\**:", re.MULTILINE)
_YES_OR_NO = re.compile(r"\W*(yes|no)\**(?:[,!]|\.(?! ?\d))", re.IGNORECASE)
_LONE_YES_OR_NO = re.compile(r"\b(?:yes|no\b(?! [a-z]))\b", re.IGNORECASE)
DECLARED = re.compile(
    r"\b(?:answer|correct (?:option|choice))\**(?: is\b\**:?|:)(?:\*\*(?= ))?|####(?= ?[-$\d])",
    re.IGNORECASE,
)
_LINK = re.compile(
    r"\b(?:is|are|was|were|equals?(?: to)?|gives|gets?|makes|results in):? |:\** ", re.IGNORECASE
)
_HEDGE = re.compile(
    r"\b(?:or|either|maybe|perhaps|possibly|alternatively|(?:could|might) (?:also )?be)\b|"
    r"\b(?:not|isn't|wrong|incorrect)\b",
    re.IGNORECASE,
)
_SECOND_THOUGHT = re.compile(
    r"\W*(?:(?:or|maybe|perhaps|alternatively|actually|wait|sorry|oops|correction)\b|no,)",
    re.IGNORECASE,
)
_REASON = re.compile(r",? \(?(?:because|since) |, which ")
_OPENER = re.compile(r"\A(?:so|thus|therefore|hence),? ", re.IGNORECASE)
_BOLD = re.compile(r"\*\*([^*]+)\*\*")
_FORMULA = re.compile(r"(?<!\\)\$\$?(.+?)(?<!\\)\$\$?|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_ARITHMETIC = re.compile(r"\A(?:(?:\\[a-z]+\b|[^a-zA-Z=<>,\\])+=)+")
_LABEL = re.compile(r"\(?[A-Za-z](?:[).:]|\Z)")
# Before a word, `A` and `I` are English.
_LETTER = re.compile(
    r"(?<![\w'])(?!A (?!(?:is|or|and|as|because|since|which|seems)\b)[a-z]|I[ '][a-z])"
    r"([A-Z])(?![\w'])|\(([a-z])\)"
)
_MENTIONS: dict[Kind, re.Pattern[str]] = {
    "text": re.compile(r"\w"),
    "number": re.compile(r"\d"),
    "choice": re.compile(rf"{_LETTER.pattern}|\A\W*[a-z]\W*\Z"),
    "expression": re.compile(r"[\d\\$=]|\A\w+\.?\Z"),
}
# A sentence that states an answer, and one that only remarks on it or on another choice.
_REMARKS: dict[Kind, tuple[re.Pattern[str], re.Pattern[str]]] = {
    "text": (
        re.compile(r"(?:\b(?:is|are|was|were)|'s|:) \**[A-Z\d]"),
        re.compile(
            rf"(?!.*(?:{_HEDGE.pattern}|\bactually\b))"
            r"(?:It|Its|This|That|They|He|She)(?:'s| [a-z]+) [a-z]"
        ),
    ),
    "choice": (
        re.compile(r"(?:\b(?:is|be|choose|pick)|'s|:) (?:option )?[*(]*[A-Z][*).!]*\Z"),
        re.compile(
            r"(?!.*(?<!not )(?<!not the )\b(?:correct|right|best|better|answer|also)\b)"
            r"(?:Option )?\(?[A-Z]\)?(?:(?:,|,? and) [A-Z])* (?:is|are|was|were|has|does|would)"
        ),
    ),
}
_VALUES: dict[Kind, Callable[[str], object]] = {"number": read_number, "choice": read_choice}


@dataclass(frozen=True)
class _Claim:
    """A sentence that says something of the wanted kind."""

    answer: str  # empty if the sentence hedges, or has no single answer
    value: object  # equal for two spellings of one answer
    wording: str  # equal for two sentences that differ only in their answers


def final_answer(reply: str, kind: Kind) -> tuple[str, str]:
    """Return a reply's answer, which is empty if it has none, and the text after its sentence.

    Sentences like "The answer is 8" decide, and must agree. Without one, the last sentence
    that mentions something of the kind does, or a "Yes" or "No" that opens the reply.
    """
    reply, mention = reply[-_LAST_CHARS:], _MENTIONS[kind].search
    sentences = _sentences(reply, kind)
    declared = [
        (place, _claim(rest.strip(), kind, is_declared=True))
        for place, sentence in enumerate(sentences)
        for rest in DECLARED.split(sentence)[1:]
        if mention(rest.strip())
    ]
    if not declared and kind == "text" and (opening := _YES_OR_NO.match(reply)):
        is_firm = len({word.lower() for word in _LONE_YES_OR_NO.findall(reply)}) == 1
        return opening[1] if is_firm else "", " ".join(sentences[1:])
    places = [place for place, _ in declared] or [
        n for n, sentence in enumerate(sentences) if mention(sentence)
    ]
    is_explained = places[:1] == [0] and _EXPLANATION.match("".join(sentences[1:2]))
    if is_explained and not declared and _claim(sentences[0], kind).answer:
        places = [0]  # what explains an answer names wrong ones too
    if not declared and kind in _REMARKS:
        states, remarks = _REMARKS[kind]
        last_said = max((n for n in places if not remarks.match(sentences[n])), default=None)
        said = "" if last_said is None else sentences[last_said]
        if states.search(said) and _claim(said, kind).answer:
            places = [n for n in places if n <= (last_said or 0)]
    if not places:
        return "", ""
    if declared:
        *rivals, last = (claim for _, claim in declared)
    else:
        *before, last = (_claim(sentences[place], kind) for place in places[-2:])
        rivals = [claim for claim in before if claim.answer and claim.wording == last.wording]
    after = sentences[places[-1] + 1 :]
    if any(rival.value != last.value for rival in rivals) or any(map(_SECOND_THOUGHT.match, after)):
        return "", ""
    return last.answer, " ".join(after)


def _sentences(text: str, kind: Kind) -> list[str]:
    text = _TAGGED.sub(r"\n\nAnswer: \2\n\n", _ASIDE.sub("", text))
    if kind != "text" and len(_LIST_MARK.findall(text)) > 1:
        text = _LIST_MARK.sub("", text)
    text = _DISPLAY.sub(lambda formula: " ".join(formula[0].split()), text)
    line_end = r"\n"
    if kind == "text":  # a grid is one answer
        line_end = rf"\n[ \t]*\n|\n(?={_EXPLANATION.pattern})"
    if kind == "text" or (kind == "choice" and _LABEL.match(text)):
        text = _INITIAL.sub(lambda name: name[0].replace(". ", ".\xa0"), text)
    parts = re.split(f"{_SENTENCE_END}|{line_end}", _BREAK_AFTER_LEAD.sub(" ", text), flags=re.M)
    return [part.replace("\xa0", " ").strip() for part in parts if part.strip()]


def _claim(sentence: str, kind: Kind, is_declared: bool = False) -> _Claim:
    if _MENTIONS[kind].search(statement := _REASON.split(sentence)[0]):
        sentence = statement
    sentence = sentence.rstrip(". " if kind == "expression" else ".! ")  # 5! is a factorial
    is_labelled = kind == "choice" and bool(_LABEL.match(sentence.lstrip("*")))
    if kind == "choice":
        lead, answer = _split_letter(sentence, is_labelled)
    else:
        lead, answer = _split(sentence, kind, is_declared)
    # In an answer that is text, these words may be its own.
    doubted = "" if is_labelled else lead if kind == "text" else sentence
    value = _VALUES.get(kind, str.casefold)(answer)
    if _HEDGE.search(doubted) or value is None or sentence.endswith("?"):
        return _Claim("", None, "")
    if kind == "number" and (lead.endswith((" !=", "<=", ">=")) or _is_contradictory(lead, value)):
        return _Claim("", None, "")
    if not (lead or is_labelled):
        lead = re.sub(r"\w+" if kind == "text" else r"-?[\d.]+", "#", answer)
    return _Claim(answer, value, lead.casefold())


def _is_contradictory(lead: str, value: object) -> bool:
    """Return whether a sentence gave another result first: `4+4=7, 4+4=8` or `4+4 = 7 = 8`."""
    *earlier, last = (clause.strip().casefold() for clause in re.split(r"[,;] | and ", lead))
    results = [clause.removeprefix(last) for clause in earlier if clause.startswith(last)]
    results += [side for side in last.split("=") if is_bare_number(side)]
    return any(read_number(result) not in (None, value) for result in results)


def _split_letter(sentence: str, is_labelled: bool) -> tuple[str, str]:
    """Return a sentence's wording, and the choice that it names."""
    if is_labelled:
        return "", sentence.replace("**", "")
    if (link := list(_LINK.finditer(sentence))) and not _LETTER.search(sentence[: link[-1].end()]):
        rest = sentence[link[-1].end() :].replace("**", "")
        if _LABEL.match(rest):
            return sentence[: link[-1].end()], rest
    letters = {"".join(groups).upper() for groups in _LETTER.findall(sentence)}
    return _LETTER.sub("#", sentence), letters.pop() if len(letters) == 1 else ""


def _split(sentence: str, kind: Kind, is_declared: bool) -> tuple[str, str]:
    """Cut a sentence where its answer begins: after its last `is`, colon or equals sign."""
    start = 0
    if not (is_declared and kind == "text"):
        links = (link.end() for link in _LINK.finditer(sentence))
        start = max((end for end in links if _MENTIONS[kind].search(sentence[end:])), default=0)
    if kind == "number" or (kind == "text" and sentence.count("=") == 1):
        start = max(start, sentence.rfind("=") + 1)
    lead, answer = sentence[:start], _OPENER.sub("", sentence[start:].strip())
    if kind == "text" and len(bold := _BOLD.findall(answer)) == 1 and not _HEDGE.search(answer):
        answer = bold[0]
    if kind == "expression":
        if (formulas := _FORMULA.findall(answer)) and not re.search(
            r"\d", _FORMULA.sub("", answer)
        ):
            answer = ", ".join(map("".join, formulas))
        answer = _ARITHMETIC.sub("", answer)
    return lead, answer.strip().removeprefix("**").removesuffix("**").strip()
