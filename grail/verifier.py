"""The one verifier: validators, the trainer and offline tools all check episodes with it."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from grail.envs.base import Grade
from grail.envs.task import Prompt, Task
from grail.model.language_model import LanguageModel
from grail.model.scoring import Scores
from grail.network.wallet import is_signed_by
from grail.proof import Proof
from grail.protocol.episode import Call, Episode, Group, Noise, Tokens
from grail.protocol.errors import OutageError, ProtocolViolationError
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Breach, Findings, Outcome, Verdict
from grail.window import WindowContext

_REWARD_SLACK = 1e-6
# A grade that took this share of its time limit here may have run out of time elsewhere.
_SLOW_GRADE = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Verification:
    """A slot's verdict, with the findings and the scores that it rests on."""

    verdict: Verdict
    findings: Findings
    scores: Scores | None  # None if the episode failed before it reached the model
    grade: Grade | None = None


@dataclass(frozen=True)
class Verifier:
    """Checks episodes on a loaded model. Without a task, prompts and rewards go unchecked."""

    model: LanguageModel
    proof: Proof
    task: Task | None = None

    @classmethod
    def load(cls, model: LanguageModel, context: WindowContext) -> "Verifier":
        """Load a window's checkpoint into `model`, and return the verifier of that window."""
        model.load(context.checkpoint.folder)
        return cls(model, context.proof, context.task)

    def verify(
        self,
        assignment: Assignment,
        group: Group,
        slots: Sequence[int],
        challenge: bytes,
        may_grade: bool = True,
    ) -> list[Verification]:
        """Check these slots of a group in one scoring pass, and return a result for each."""
        proof, number = self.proof, group.number
        prompt, bindings, findings = self._examine(assignment, group, slots)
        episodes = {slot: group.episodes[slot] for slot in slots}

        def sound() -> list[int]:
            return [slot for slot in slots if not any(findings[slot].values())]

        # Only what passed those reaches the model, so that no id or length can harm it.
        calls = {
            s: replace(episodes[s].call, seed=assignment.episode_seed(number, s)) for s in sound()
        }
        if prompt:
            calls = {slot: call.with_prompt(prompt.tokens) for slot, call in calls.items()}
        scored = self.score([*calls.values()], assignment.noise) if calls else []
        scores = dict(zip(calls, scored, strict=True))
        for slot, own in scores.items():
            findings[slot] |= proof.check_evidence(
                episodes[slot], own, assignment.randomness, challenge, bindings[slot]
            )

        # Text that is rejected already may have been made to stall or break a grader.
        may_grade = may_grade and proof.has_claims
        grades = self._grade(prompt, {s: episodes[s] for s in sound()}) if may_grade else {}
        is_corrected = bool(self.task and prompt and self.task.is_corrected(prompt.env))
        for slot, grade in grades.items():
            claimed = episodes[slot].reward
            breach = check_reward(claimed, grade, proof.reward_tolerance)
            if breach and is_corrected and claimed is not None and math.isfinite(claimed):
                continue  # it may be the former grader's, of which we have no copy
            findings[slot]["reward"] = breach
        return [
            self._conclude(number, slot, findings[slot], scores.get(slot), grades.get(slot))
            for slot in slots
        ]

    def score(self, calls: Sequence[Call], noise: Noise) -> list[Scores]:
        """Run the scoring pass."""
        return self.proof.score(self.model, calls, noise)

    def check_exact(
        self, assignment: Assignment, group: Group, slots: Sequence[int]
    ) -> dict[int, Findings]:
        """Run by slot just the checks that need no forward pass: signature, ids, prompt, ending."""
        return self._examine(assignment, group, slots)[2]

    def _examine(
        self, assignment: Assignment, group: Group, slots: Sequence[int]
    ) -> tuple[Prompt | None, dict[int, bytes], dict[int, Findings]]:
        """Return the assigned prompt, and each slot's binding and exact findings."""
        number, episodes = group.number, group.episodes
        prompt = self.task.assigned_prompt(assignment, number) if self.task else None
        bindings = {s: self.proof.binding(assignment, number, s, episodes[s]) for s in slots}
        findings = {
            s: self._exact_checks(assignment.hotkey, bindings[s], episodes[s], prompt)
            for s in slots
        }
        return prompt, bindings, findings

    def _exact_checks(
        self, hotkey: str, binding: bytes, episode: Episode, prompt: Prompt | None
    ) -> Findings:
        findings: Findings = {}
        if self.proof.has_claims:
            findings["signature"] = check_signature(hotkey, binding, episode.signature)
        elif not prompt:
            raise ProtocolViolationError("tokens alone can be checked only with their task")
        elif len(episode.calls) != 1:
            return {"prompt": Breach(check="prompt", detail="not the calls that its problem makes")}
        vocabulary, context = len(self.model.head), self.model.context_length
        findings["tokens"] = check_tokens(episode.call, vocabulary, context)
        if prompt:
            findings["prompt"] = check_prompt(episode.call, prompt.tokens)
        return findings | self.proof.check_ending(episode.call)

    def _grade(self, prompt: Prompt | None, episodes: dict[int, Episode]) -> dict[int, Grade]:
        """Grade by slot. If our grader fails, none is graded."""
        if not (self.task and prompt):
            return {}
        try:
            grades = self.task.grade_all(prompt, [*episodes.values()])
        except OutageError as error:
            log.error("rewards are not checked: %s", error)
            return {}
        return dict(zip(episodes, grades, strict=True))

    def _conclude(
        self, group: int, slot: int, findings: Findings, scores: Scores | None, grade: Grade | None
    ) -> Verification:
        breaches = tuple(breach for breach in findings.values() if breach)
        lacks_grade = self.task and self.proof.has_claims and grade is None
        outcome = Outcome.UNDECIDED if lacks_grade else Outcome.ACCEPTED
        verdict = Verdict(
            group=group,
            slot=slot,
            outcome=Outcome.REJECTED if breaches else outcome,
            breaches=breaches,
            tokens=len(scores.logprobs) if scores else 0,
            margin_sum=self.proof.margin_sum(scores) if scores else 0.0,
            strained_stop=self.proof.is_strained_stop(scores) if scores else False,
            reward=grade.reward if grade else None,
            steered=self.proof.steered_tokens(scores) if scores else 0,
        )
        return Verification(verdict, findings, scores, grade)


def check_signature(hotkey: str, message: bytes, signature: bytes) -> Breach | None:
    """Require the miner's signature on a message."""
    if is_signed_by(hotkey, message, signature):
        return None
    return Breach(check="signature", detail="not signed by the miner", conclusive=True)


def check_prompt(call: Call, expected: Tokens) -> Breach | None:
    """Require the prompt that the group's seed gives. Another digest is no proof of fabrication."""
    if call.has_prompt(expected):
        return None
    detail = "not the problem that its seed gives"
    return Breach(check="prompt", detail=detail, conclusive=not call.prompt_digest)


def check_tokens(call: Call, vocabulary: int, context: int) -> Breach | None:
    """Require ids and a length that the model can take."""
    prompt, tokens = call.prompt, np.concatenate((call.prompt, call.completion))
    outside = np.flatnonzero((tokens < 0) | (tokens >= vocabulary))
    if len(outside):
        return Breach(
            check="tokens",
            detail="id outside the vocabulary:",
            value=int(tokens[outside[0]]),
            limit=vocabulary - 1,
            position=int(outside[0]) - len(prompt) if outside[0] >= len(prompt) else None,
            conclusive=True,
        )
    if (length := call.prompt_length + len(call.completion)) > context:
        detail = "longer than the model's context:"
        return Breach(check="tokens", detail=detail, value=length, limit=context, conclusive=True)
    return None


def check_reward(claimed: float | None, own: Grade, relative: float) -> Breach | None:
    """Compare a claimed reward with ours. Only our clock can say that timing explains a gap."""
    if claimed is None or not math.isfinite(claimed):
        return Breach(check="reward", detail="not finite")
    if math.isclose(claimed, own.reward, rel_tol=relative, abs_tol=_REWARD_SLACK):
        return None
    if own.clock_share is not None and own.clock_share >= _SLOW_GRADE:
        return None
    check = "reward" if own.clock_share is None else "timed_reward"
    return Breach(check=check, detail="not the grader's, claimed", value=claimed, limit=own.reward)
