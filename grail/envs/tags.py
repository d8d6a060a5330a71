"""How an answer is asked for, and how a completion is read, in each answer format."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import cast

from grail.envs.graders.number import boxes, unboxed
from grail.envs.prose import Kind, final_answer
from grail.protocol.policy import AnswerFormat, ThinkingMode

MAX_ANSWER_CHARS = 100_000

_REASONING: dict[ThinkingMode, tuple[str, str]] = {
    "instructed": ("<start_working_out>", "</end_working_out>"),
    "native": ("<think>", "</think>"),
}
_ANSWER_TAGS: dict[AnswerFormat, str] = {"tags": "SOLUTION", "answer_tag": "answer"}
_ANY_CASE = re.IGNORECASE | re.ASCII
# As in <|im_end|>, with the full-width bars that DeepSeek's tokenizers use.
_END_OF_TEXT = re.compile(r"<[|\uff5c][\w\u2581]{1,30}[|\uff5c]>|</s>|<eos>|<end_of_turn>")
_FENCE = re.compile(r"```(?:[\w+-]*[ \t]*\n)?(.*)```", re.DOTALL)
_TIDY_TRAILING_CHARS = 50
_CODE_LINE = re.compile(r"^[ \t]*(?:def|class|import|return) ", re.MULTILINE)
_BOX = re.compile(r"\\(?:boxed|fbox)")
_EMPTY_BOX = re.compile(r"\\boxed\{\s*\}")  # as a reply quotes it from the instructions
_CLOSING_MARKS = "} \t\n.$*\\])"  # of the formula and the sentence that a box is in


class Style(str):
    """A thinking mode that also carries the answer format.

    An environment passes its `thinking_mode` to `chat` and `read_reply`. So it follows every
    format, even if it was written when there was only one.
    """

    answer_format: AnswerFormat


def styled(mode: ThinkingMode, answer_format: AnswerFormat) -> ThinkingMode:
    """Return the `thinking_mode` to give an environment. It equals `mode`."""
    style = Style(mode)
    style.answer_format = answer_format
    return cast(ThinkingMode, style)


def format_of(mode: ThinkingMode) -> AnswerFormat:
    """Return the answer format that an environment's `thinking_mode` carries."""
    return getattr(mode, "answer_format", "tags")


def chat(
    mode: ThinkingMode, question: str, answer_is: str, kind: Kind = "text"
) -> list[dict[str, str]]:
    """Return the messages that ask a question, and say how to mark the answer.

    `answer_is` completes "Then give ... between the tags". `kind` is as for `read_reply`.
    """
    asked, answer_format = {"role": "user", "content": question}, format_of(mode)
    if answer_format == "plain":
        return [asked]
    first, where = "Think the problem through", "in \\boxed{}"
    if tag := _ANSWER_TAGS.get(answer_format):
        where = f"between <{tag}> and </{tag}>"
        if mode == "instructed":  # a native model's template opens its own
            first += " between {} and {}".format(*_REASONING[mode])
    elif kind == "code":
        where = "in a fenced code block"
    system = f"{first}. Then give {answer_is} {where}. Give one answer, and write nothing after it."
    return [{"role": "system", "content": system}, asked]


def marked(mode: ThinkingMode, answer: str) -> str:
    """Return a completion that gives this answer, and nothing else."""
    if tag := _ANSWER_TAGS.get(format_of(mode)):
        return f"<{tag}>{answer}</{tag}>"
    if format_of(mode) == "boxed":
        return f"\\boxed{{{answer}}}"
    return f"```\n{answer}\n```" if "\n" in answer else f"Answer: {answer}"


@dataclass(frozen=True)
class Reply:
    """A completion, as read in its answer format."""

    answer: str  # as written. Empty if it is missing, blank, unclosed, too long or one of several
    reasoned: bool  # it closed its reasoning, or answered where no such tag was asked for
    trailing: int  # characters after the answer
    tags: int  # around answers, opening and closing. An answer without tags counts as two
    whole: str = ""  # all of a plain reply, which may be one answer: "Life is Beautiful"

    @property
    def answered(self) -> bool:
        return bool(self.answer)

    @property
    def is_tidy(self) -> bool:
        """Whether it has an answer, with little after it."""
        return self.answered and self.trailing < _TIDY_TRAILING_CHARS

    @property
    def ending(self) -> float:
        """0.2 for stopping at the answer, falling to 0 over 200 characters."""
        return self.answered * max(0, 200 - self.trailing) / 1000

    @property
    def plain(self) -> str:
        """The answer without the fence, bold type or space around it."""
        text = self.answer.strip()
        if fenced := _FENCE.fullmatch(text):
            text = fenced[1].strip()
        for mark in ("**", "`"):
            if text.count(mark) == 2 and text.startswith(mark) and text.endswith(mark):
                text = text[len(mark) : -len(mark)].strip()
        return text


def read_reply(mode: ThinkingMode, completion: str, kind: Kind = "text") -> Reply:
    """Find a completion's answer. `kind` says what to look for where no tag marks it."""
    if tag := _ANSWER_TAGS.get(format_of(mode)):
        return _read_tags(mode, completion, tag)
    *thoughts, text = re.split("</think>", completion.replace("\r\n", "\n"), flags=_ANY_CASE)
    text = _END_OF_TEXT.sub("", text)
    answer, after = _read_untagged(text, format_of(mode), kind)
    is_thinking = re.search("<think>", text, _ANY_CASE)
    if is_thinking or not answer.strip() or len(answer) > MAX_ANSWER_CHARS:
        return Reply("", mode == "native" and bool(thoughts), 0, 0)
    whole = text.strip() if format_of(mode) == "plain" else ""
    return Reply(answer, mode != "native" or bool(thoughts), len(after.strip()), 2, whole)


def _read_tags(mode: ThinkingMode, completion: str, name: str) -> Reply:
    """The blocks after the reasoning count, or all if there is none after it. They must agree."""
    reasoning = re.search(re.escape(_REASONING[mode][1]), completion, _ANY_CASE)
    tags = list(re.finditer(f"<(/?){name}>", completion, _ANY_CASE))
    blocks = [(start, end) for start, end in pairwise(tags) if not start[1] and end[1]]
    if reasoning and any(tag.start() >= reasoning.end() for tag in tags):
        blocks = [block for block in blocks if block[0].start() >= reasoning.end()]
    answers = [completion[start.end() : end.start()] for start, end in blocks]
    distinct = {answer.strip() for answer in answers}
    if len(distinct) != 1 or not distinct.pop() or len(answers[0]) > MAX_ANSWER_CHARS:
        return Reply("", bool(reasoning), 0, len(tags))
    trailing = _END_OF_TEXT.sub("", completion[blocks[0][1].end() :]).strip()
    return Reply(answers[0].replace("\r\n", "\n"), bool(reasoning), len(trailing), len(tags))


def _read_untagged(text: str, answer_format: AnswerFormat, kind: Kind) -> tuple[str, str]:
    """Return the answer and what follows it: code blocks, or boxes, or else the prose's own."""
    is_plain = answer_format == "plain"
    if kind == "code":
        if "```" in text:
            return _read_fences(text)
        return text if is_plain and _CODE_LINE.search(text) else "", ""
    text = _EMPTY_BOX.sub("", text)
    if (boxed := boxes(text)) != []:
        # Only an expression can be a list, such as the two roots of an equation.
        if not boxed or (len(set(boxed)) > 1 and kind != "expression"):
            return "", ""
        if not (answer := unboxed(text)):
            return "", ""
        last_box = _BOX.split(text)[-1]
        return answer, last_box.partition(boxed[-1] or "}")[2].lstrip(_CLOSING_MARKS)
    if not is_plain:
        return "", ""
    if kind == "text" and "```" in text:
        return _read_fences(text)
    return final_answer(text, kind)


def _read_fences(text: str) -> tuple[str, str]:
    """Return all from the first fence to the last, or to the end if that one is not closed."""
    end = len(text) if text.count("```") % 2 else text.rindex("```") + 3
    return text[text.index("```") : end], text[end:]
