"""The tags around reasoning and answers: asking for them, and reading a completion by them."""

import re
from dataclasses import dataclass
from itertools import pairwise

from grail.protocol.policy import ThinkingMode

MAX_ANSWER_CHARS = 100_000

_REASONING: dict[ThinkingMode, tuple[str, str]] = {
    "instructed": ("<start_working_out>", "</end_working_out>"),
    "native": ("<think>", "</think>"),
}
_SOLUTION_TAG = re.compile(r"<(/?)solution>", re.IGNORECASE | re.ASCII)
# As in <|im_end|>, with the full-width bars that DeepSeek's tokenizers use.
_END_OF_TEXT = re.compile(r"<[|\uff5c][\w\u2581]{1,30}[|\uff5c]>|</s>|<eos>|<end_of_turn>")
_FENCE = re.compile(r"```(?:[\w+-]*[ \t]*\n)?(.*)```", re.DOTALL)
_TIDY_TRAILING_CHARS = 50


def chat(mode: ThinkingMode, question: str, answer_is: str) -> list[dict[str, str]]:
    """Return the messages that ask a question and name the tags for the reply.

    `answer_is` completes "Then give ... between the tags".
    """
    opening, closing = _REASONING[mode]
    first = "Think the problem through"
    if mode == "instructed":  # a native model's template opens its own
        first += f" between {opening} and {closing}"
    system = (
        f"{first}. Then give {answer_is} between <SOLUTION> and </SOLUTION>. "
        "Give one answer, and write nothing after it."
    )
    return [{"role": "system", "content": system}, {"role": "user", "content": question}]


@dataclass(frozen=True)
class Reply:
    """A completion, as read by its tags."""

    answer: str  # as written. Empty if it is missing, blank, unclosed, too long or one of several
    reasoned: bool  # it closed its reasoning
    trailing: int  # characters after the answer
    tags: int  # SOLUTION tags, opening and closing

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


def read_reply(mode: ThinkingMode, completion: str) -> Reply:
    """Find a completion's answer.

    The blocks after the reasoning count, or all if there is none after it. They must agree.
    """
    reasoning = re.search(re.escape(_REASONING[mode][1]), completion, re.IGNORECASE | re.ASCII)
    tags = list(_SOLUTION_TAG.finditer(completion))
    blocks = [(start, end) for start, end in pairwise(tags) if not start[1] and end[1]]
    if reasoning and any(tag.start() >= reasoning.end() for tag in tags):
        blocks = [block for block in blocks if block[0].start() >= reasoning.end()]
    answers = [completion[start.end() : end.start()] for start, end in blocks]
    distinct = {answer.strip() for answer in answers}
    if len(distinct) != 1 or not distinct.pop() or len(answers[0]) > MAX_ANSWER_CHARS:
        return Reply("", bool(reasoning), 0, len(tags))
    trailing = _END_OF_TEXT.sub("", completion[blocks[0][1].end() :]).strip()
    return Reply(answers[0].replace("\r\n", "\n"), bool(reasoning), len(trailing), len(tags))
