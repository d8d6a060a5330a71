"""Why a task gives nothing to learn from: a sample, and the likely cause."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass

from grail.envs.base import Grade
from grail.envs.tags import read_reply
from grail.generate.graded import GradedGroup, Rollout
from grail.model.messages import text_of

EXAMINED_GROUPS = 16  # which are enough to tell

_SHOWN_CHARS = 400
_ASKED_FOR = re.compile(r"<SOLUTION>|<answer>|\\boxed\{\}")
_ENDINGS = {
    "bound": "reached a bound: raise GRAIL_EPISODE_MAX_CALLS, or another of those bounds",
    "error": "ended on an error in play: run grail env check",
    "timeout": "ran out of time in play: raise GRAIL_EPISODE_TOOL_SECONDS",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Symptoms:
    """What can be seen of one rollout that failed."""

    rollout: Rollout
    is_cut_off: bool
    timed_out: bool
    missing_mark: str | None  # what the prompt asked it to put its answer in
    has_reference: bool

    @classmethod
    def of(cls, graded: GradedGroup, rollout: Rollout, grade: Grade) -> "_Symptoms":
        task, text = graded.task, rollout.completion
        asked = _ASKED_FOR.search(text_of(graded.prompt.messages[0]["content"]))
        is_marked = read_reply(task.envs[rollout.env].thinking_mode, text).answered
        reference = rollout.reference.strip()
        word = rf"(?<![\w.]){re.escape(reference)}(?!\w|\.\d)"
        return cls(
            rollout,
            is_cut_off=task.tokenizer.stop_ids.isdisjoint(rollout.completion_tokens[-1:]),
            timed_out=grade.clock_share == 1,
            missing_mark=asked[0] if asked and not is_marked else None,
            has_reference=bool(reference and re.search(word, text, re.IGNORECASE)),
        )


def warn_if_unrewarded(groups: Sequence[GradedGroup], where: str) -> None:
    """Log a rollout and the likely causes, if all of them fail and earn the same."""
    grades = [grade for graded in groups for grade in graded.grades]
    if not grades or any(grade.success or grade.reward != grades[0].reward for grade in grades):
        return
    seen = [
        _Symptoms.of(graded, rollout, grade)
        for graded in groups[:EXAMINED_GROUPS]
        for rollout, grade in zip(graded.rollouts(), graded.grades, strict=True)
    ]
    sample = max(seen, key=lambda each: (each.has_reference, not each.is_cut_off)).rollout
    log.warning("every reward is %g %s. A sample:", grades[0].reward, where)
    log.warning("  question:   %s", _shortened(sample.question))
    log.warning("  reference:  %s", _shortened(sample.reference))
    log.warning("  completion: %s", _shortened(sample.completion))
    for cause in _causes(seen, groups[0].task.policy.sampling.max_tokens):
        log.warning("likely cause: %s", cause)


def _causes(seen: Sequence[_Symptoms], max_tokens: int) -> list[str]:
    """Name what is wrong with at least half of the rollouts, each with its remedy."""
    total, right = len(seen), sum(each.has_reference for each in seen)
    if 2 * (empty := sum(not each.rollout.completion.strip() for each in seen)) >= total:
        return [f"{empty} of {total} completions are empty: try another --chat-template or model"]
    causes = []
    endings = [each.rollout.ending for each in seen]
    for ending, cause in _ENDINGS.items():
        if 2 * endings.count(ending) >= total:
            causes.append(f"{endings.count(ending)} of {total} episodes {cause}")
    marks = [each.missing_mark for each in seen if each.missing_mark]
    if 2 * len(marks) >= total:
        though = f", though {right} contain the reference" if right else ""
        causes.append(
            f"{len(marks)} of {total} completions have no answer in {marks[0]}{though}. "
            "If the model does not follow that format, use --answer-format plain"
        )
    if 2 * (cut := sum(each.is_cut_off for each in seen)) >= total:
        cause = (
            f"{cut} of {total} completions were cut off at {max_tokens} tokens: "
            "raise GRAIL_GEN_MAX_TOKENS (in eval, --max-tokens)"
        )
        causes.insert(len(causes) if right else 0, cause)
    if 2 * (slow := sum(each.timed_out for each in seen)) >= total:
        causes.append(f"the grader timed out on {slow} of {total}: see if this machine is too busy")
    if not causes and 4 * right >= total:
        causes.append(
            f"{right} of {total} completions contain the reference, and the grader reads another "
            "answer: try another of its variants (grail env list), or another --answer-format"
        )
    return causes or [
        "the answers are wrong: check the reference, or use an easier task or a stronger model"
    ]


def _shortened(text: str) -> str:
    if len(text) <= _SHOWN_CHARS:
        return text
    return f"{text[: _SHOWN_CHARS // 2]} [...] {text[-_SHOWN_CHARS // 2 :]}"
