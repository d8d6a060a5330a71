"""Replaying a stored episode: the same `play`, whose agents return the recorded tokens.

So every observation is computed again here, and none is believed.
"""

import time
from collections import defaultdict, deque
from dataclasses import replace
from itertools import pairwise

from grail.envs.base import EpisodeOverError
from grail.envs.play import Game, PlayedEpisode, Seat, Stage, report_ending
from grail.model.batch import common_prefix
from grail.protocol.episode import Call, Episode, PromptDigest
from grail.protocol.verdict import Breach

# A replay has this much more of the policy's `tool_seconds`, for a slower machine's sake.
_EXTRA_TIME = 0.5
# A miner's tools may have run out of time if ours have taken this share of it.
_SLOW_TOOLS = 0.5
# After a call that was not recorded, for another branch to run into the bound that explains it.
_GRACE_SECONDS = 1
_GRACES_WITH_BRANCHES = 30  # once the replay has shown that there are any


class _Replay(Game):
    """Looks each reply up by its role and prompt, so concurrent calls may come in any order."""

    tick_seconds = 0.25

    def __init__(self, stage: Stage, seed: int, stored: Episode) -> None:
        super().__init__(stage, seed)
        self._stored = stored
        self._unused = defaultdict[tuple[int, PromptDigest], deque[int]](deque)
        for index, call in enumerate(stored.calls):
            self._unused[call.role_index, call.digest].append(index)
        self._used: dict[int | None, int] = {}  # each stored call's index, by its seed
        self._full = self._counted_bound(len(stored.calls), stored.sampled_tokens)
        self._has_strayed = False  # if `play` has made a call that was not recorded
        self._is_oversized = self._is_slow = False
        self._started = self._last_request = time.monotonic()

    async def _complete(self, seat: Seat, prompt: Call | str) -> Call:
        self._last_request = time.monotonic()
        if isinstance(prompt, str):
            self._bound, self._is_oversized = self._bound or prompt, True
        elif self._stands_in and self._has_strayed and not self._is_oversized:
            pass  # `play` did make a call
        elif unused := self._unused[seat.role_index, prompt.digest]:
            call, index = self._new_call(seat, prompt), unused.popleft()
            self._used[call.seed] = index
            return replace(call, completion=self._stored.calls[index].completion)
        elif not self._stands_in:
            slow = _SLOW_TOOLS * self.stage.limits.tool_seconds
            is_late = not self._has_strayed and self._last_request - self._started > slow
            self._is_slow |= is_late and len(self._used) == len(self._stored.calls)
            self._has_strayed, self._bound = True, self._bound or self._full
        # A miner refuses a call only after all those that it has answered.
        self._changed.notify()
        await self._changed.wait_for(lambda: self._has_ended or (self._bound and self._is_spent()))
        raise EpisodeOverError(self._bound or "the episode has ended")

    def _is_spent(self) -> bool:
        """Return whether no call is left, but for the one that stands in where `play` has none."""
        calls = self._stored.calls
        if len(calls) == 1 and not self._used and self._is_oversized:
            return True
        return len(self._used) == len(calls)

    def _gives_up(self, idle_seconds: float, left_seconds: float) -> bool:
        if (self._has_strayed or self._is_oversized) and not (self._bound and self._is_spent()):
            graces = _GRACES_WITH_BRANCHES if self._has_branches() else 1
            if time.monotonic() - self._last_request > graces * _GRACE_SECONDS:
                return True
        return left_seconds <= -_EXTRA_TIME * self.stage.limits.tool_seconds

    def _has_branches(self) -> bool:
        """Return whether some call does not go on from the one before it."""
        calls = [reply.call for reply in self._replies]
        return any(
            common_prefix(first.prompt, second.prompt) < len(first.prompt)
            or len(first.prompt) == len(second.prompt)
            or first.images != second.images[: len(first.images)]
            for first, second in pairwise(calls)
        )

    def _episode(self, ended: PlayedEpisode) -> PlayedEpisode:
        made = {self._used[reply.call.seed]: reply for reply in self._replies}
        calls = [made[n].call if n in made else call for n, call in enumerate(self._stored.calls)]
        return replace(
            ended,
            calls=tuple(calls),
            replies=tuple(made[index] for index in sorted(made)),
            is_replay=True,
            mismatch=self._mismatch(ended, min({*range(len(calls))} - {*made}, default=None)),
        )

    def _mismatch(self, ended: PlayedEpisode, left_over: int | None) -> Breach | None:
        """No difference is proof of fabrication: an environment may fail to repeat."""
        calls = self._stored.calls
        if left_over is None:
            if not self._has_strayed or ended.ending == "bound" or self._is_slow:
                return None
            detail = f"its environment makes another call after these {len(calls)}"
            return Breach(check="prompt", detail=detail)
        position = sum(len(call.completion) for call in calls[:left_over])
        if self._has_strayed or ended.ending in ("returned", "bound"):
            detail = f"call {left_over + 1} of {len(calls)} is not one that its environment makes"
            return Breach(check="prompt", detail=detail, position=position)
        detail = (
            f"our environment {'failed' if ended.error else 'hung'} before call {left_over + 1}"
        )
        return Breach(check="replay", detail=detail, position=position)


async def replay_episode(stage: Stage, seed: int, stored: Episode) -> PlayedEpisode:
    """Return a stored episode with our own prompts, seeds and outcome, and with any mismatch.

    If the environment raises `OutageError`, this machine is at fault, and no mismatch is known.
    """
    limits, calls, tokens = stage.limits, len(stored.calls), stored.sampled_tokens
    longest = max(len(call.completion) for call in stored.calls)
    for what, value, limit in (
        ("calls than an episode", calls, limits.max_calls),
        ("tokens than an episode", tokens, limits.max_tokens),
        ("tokens than a call", longest, stage.policy.sampling.max_tokens),
    ):
        if value > limit:
            detail = f"more {what} may have:"
            over = Breach(check="prompt", detail=detail, value=value, limit=limit, conclusive=True)
            return PlayedEpisode(stored.calls, ending="bound", is_replay=True, mismatch=over)
    episode = await _Replay(stage, seed, stored).run()
    if episode.error:
        episode = await _Replay(stage, seed, stored).run()
    if episode.had_outage:
        episode = replace(episode, mismatch=None)
    if not episode.mismatch or episode.mismatch.check == "replay":
        report_ending(stage, episode)
    return episode
