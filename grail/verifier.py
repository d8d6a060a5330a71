"""The one verifier: validators, the trainer and offline tools all check episodes with it."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grail.envs.base import Grade
from grail.envs.play import PlayedEpisode
from grail.envs.task import Prompt, Task
from grail.model.batch import Indices
from grail.model.device import to_device
from grail.model.language_model import LanguageModel
from grail.model.scoring import Scores
from grail.network.wallet import is_signed_by
from grail.proof import Proof
from grail.proof.base import Claim
from grail.protocol.episode import Call, Episode, Group, Images, Noise, Tokens
from grail.protocol.errors import OutageError, ProtocolViolationError
from grail.protocol.seeds import Assignment
from grail.protocol.verdict import Breach, Findings, Outcome, Verdict
from grail.window import WindowContext

_REWARD_SLACK = 1e-6
# A grade that took this share of its time limit here may have run out of time elsewhere.
_SLOW_GRADE = 0.1

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Examined:
    """Chosen slots of a group, after the checks that need no forward pass."""

    number: int
    prompt: Prompt | None
    findings: dict[int, Findings]  # by slot
    # Of the slots that passed. No other reaches the model, so that no id or length can harm it.
    claims: dict[int, Claim]
    episodes: dict[int, Episode]  # with our own prompts, where they are ours


@dataclass(frozen=True, eq=False)
class Checked:
    """What the model found of a claim. All but `scores` is small, and holds no tensor."""

    findings: Findings
    scores: Scores | None = None
    tokens: int = 0
    margin_sum: float = 0.0
    strained_stop: bool = False
    steered: int = 0


@dataclass(frozen=True, eq=False)
class Verification:
    """A slot's verdict, with the findings and the scores that it rests on."""

    verdict: Verdict
    findings: Findings
    scores: Scores | None  # of its calls in a row, or None if it never reached the model
    episode: Episode
    grade: Grade | None = None


@dataclass(frozen=True)
class Verifier:
    """Checks episodes on a loaded model. Without a task, prompts and rewards go unchecked.

    `verify` is three steps: `examine`, `check` and `conclude`. Only the second uses the device, and
    it takes the claims of any groups and miners at once.
    """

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
        examined = self.examine(assignment, group, slots, challenge)
        claims = [*examined.claims.values()]
        checked = dict(zip(claims, self.check(claims), strict=True))
        return self.conclude(examined, checked, may_grade)

    def examine(
        self, assignment: Assignment, group: Group, slots: Sequence[int], challenge: bytes
    ) -> Examined:
        """Run the checks that need no forward pass: signature, ids, prompts, endings.

        An agent's episode is replayed for that, unless it has been. That runs its tools.
        """
        number = group.number
        prompt = self.task.assigned_prompt(assignment, number) if self.task else None
        [group] = self.task.replayed(assignment, [(group, slots)]) if self.task else [group]
        findings, claims, episodes = {}, {}, {}
        for slot in slots:
            episode = episodes[slot] = group.episodes[slot]
            binding = self.proof.binding(assignment, number, slot, episode)
            findings[slot] = self._exact_checks(assignment.hotkey, binding, episode, prompt)
            breaches = [breach for breach in findings[slot].values() if breach]
            if isinstance(episode, PlayedEpisode):
                # Calls before a mismatch are checked too, or made-up text could stall tools freely.
                calls = tuple(reply.call for reply in episode.replies)
                if calls and breaches in ([], [episode.mismatch]):
                    claims[slot] = Claim(Episode(calls), calls, assignment, challenge, binding)
            elif not breaches:
                call = replace(episode.call, seed=assignment.episode_seed(number, slot))
                call = call.with_prompt(prompt.tokens, prompt.images) if prompt else call
                claims[slot] = Claim(episode, (call,), assignment, challenge, binding)
                episodes[slot] = replace(episode, calls=(call,))
        return Examined(number, prompt, findings, claims, episodes)

    def check_exact(
        self, assignment: Assignment, group: Group, slots: Sequence[int]
    ) -> dict[int, Findings]:
        """Return just the findings of `examine`, by slot."""
        return self.examine(assignment, group, slots, b"").findings

    def check(self, claims: Sequence[Claim]) -> list[Checked]:
        """Run the checks on the model, in one scoring pass for each noise.

        Each pass waits for the device once for its scores, and under revision 1 once for its
        sketches. It holds the hidden states of all its claims.
        """
        proof, checked = self.proof, {}
        for noise in dict.fromkeys(claim.assignment.noise for claim in claims):
            own = [claim for claim in claims if claim.assignment.noise == noise]
            by_call = iter(self.score([call for claim in own for call in claim.calls], noise))
            scored = [_joined([*islice(by_call, len(claim.calls))]) for claim in own]
            places = [proof.checked_places(*pair) for pair in zip(own, scored, strict=True)]
            rows = _rows_on_cpu(scored[0].hidden_states, places)
            for claim, scores, states in zip(own, scored, rows, strict=True):
                checked[claim] = Checked(
                    proof.check_evidence(claim, scores, states),
                    scores,
                    len(scores.logprobs),
                    proof.margin_sum(scores),
                    proof.is_strained_stop(scores),
                    proof.steered_tokens(scores),
                )
        return [checked[claim] for claim in claims]

    def score(self, calls: Sequence[Call], noise: Noise) -> list[Scores]:
        """Run the scoring pass."""
        return self.proof.score(self.model, calls, noise)

    def conclude(
        self, examined: Examined, checked: Mapping[Claim, Checked], may_grade: bool = True
    ) -> list[Verification]:
        """Grade a group's checked slots, and return the result of each examined one."""
        proof, prompt, claims = self.proof, examined.prompt, examined.claims
        found = {s: checked[claims[s]] if s in claims else Checked({}) for s in examined.findings}
        findings = {slot: exact | found[slot].findings for slot, exact in examined.findings.items()}

        # Text that is rejected already may have been made to stall or break a grader.
        sound = {s: claim.episode for s, claim in claims.items() if not any(findings[s].values())}
        grades = self._grade(prompt, sound) if may_grade and proof.has_claims else {}
        is_corrected = bool(self.task and prompt and self.task.is_corrected(prompt.env))
        for slot, grade in grades.items():
            claimed = sound[slot].reward
            breach = check_reward(claimed, grade, proof.reward_tolerance)
            if breach and is_corrected and claimed is not None and math.isfinite(claimed):
                continue  # it may be the former grader's, of which we have no copy
            findings[slot]["reward"] = breach
        return [
            self._verification(examined, slot, findings[slot], found[slot], grades.get(slot))
            for slot in findings
        ]

    def _exact_checks(
        self, hotkey: str, binding: bytes, episode: Episode, prompt: Prompt | None
    ) -> Findings:
        findings: Findings = {}
        if self.proof.has_claims:
            findings["signature"] = check_signature(hotkey, binding, episode.signature)
        elif not prompt:
            raise ProtocolViolationError("tokens alone can be checked only with their task")
        elif len(episode.calls) != 1 and not prompt.stage:
            return {"prompt": Breach(check="prompt", detail="not the calls that its problem makes")}
        if isinstance(episode, PlayedEpisode):
            findings["prompt"] = episode.mismatch
        vocabulary, context, start = len(self.model.head), self.model.context_length, 0
        for call in episode.calls:
            own = {"tokens": check_tokens(call, vocabulary, context)}
            if prompt and not prompt.stage:
                own["prompt"] = check_prompt(call, prompt.tokens, prompt.images)
            for check, breach in (own | self.proof.check_ending(call)).items():
                findings[check] = findings.get(check) or _moved(breach, start)
            start += len(call.completion)
        return findings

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

    def _verification(
        self,
        examined: Examined,
        slot: int,
        findings: Findings,
        checked: Checked,
        grade: Grade | None,
    ) -> Verification:
        breaches = tuple(breach for breach in findings.values() if breach)
        lacks_grade = self.task and self.proof.has_claims and grade is None
        episode = examined.episodes[slot]
        had_outage = isinstance(episode, PlayedEpisode) and episode.had_outage
        outcome = Outcome.UNDECIDED if lacks_grade or had_outage else Outcome.ACCEPTED
        verdict = Verdict(
            group=examined.number,
            slot=slot,
            outcome=Outcome.REJECTED if breaches else outcome,
            breaches=breaches,
            tokens=checked.tokens,
            margin_sum=checked.margin_sum,
            strained_stop=checked.strained_stop,
            reward=grade.reward if grade else None,
            steered=checked.steered,
        )
        return Verification(verdict, findings, checked.scores, episode, grade)


def _moved(breach: Breach | None, start: int) -> Breach | None:
    """Count a breach's position from its episode's first sampled token, not from its call's."""
    if breach is None or breach.position is None:
        return breach
    return breach.model_copy(update={"position": start + breach.position})


def _joined(scores: Sequence[Scores]) -> Scores:
    """Join the scores of one episode's calls, which are of one pass."""
    first = scores[0]
    if len(scores) == 1:
        return first
    calls = tuple(call for each in scores for call in each.batch.calls)
    paths = tuple(path for each in scores for path in each.batch.paths)
    columns: dict[str, Any] = {
        name: torch.cat([getattr(each, name) for each in scores])
        for name in (field.name for field in fields(first))
        if name != "hidden_states" and isinstance(getattr(first, name), Tensor)
    }
    return replace(first, batch=replace(first.batch, calls=calls, paths=paths), **columns)


def _rows_on_cpu(hidden_states: Tensor, places: Sequence[Indices]) -> Sequence[Tensor]:
    """Return these sets of a pass's rows, with one gather and one copy for all of them."""
    every = np.concatenate(places)
    rows = torch.empty(0)
    if len(every):
        rows = hidden_states[to_device(every, hidden_states.device)].cpu()
    return torch.split(rows, [len(each) for each in places])


def check_signature(hotkey: str, message: bytes, signature: bytes) -> Breach | None:
    """Require the miner's signature on a message."""
    if is_signed_by(hotkey, message, signature):
        return None
    return Breach(check="signature", detail="not signed by the miner", conclusive=True)


def check_prompt(call: Call, expected: Tokens, images: Images = ()) -> Breach | None:
    """Require the prompt that the group's seed gives. Another digest is no proof of fabrication."""
    if call.has_prompt(expected, images):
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
