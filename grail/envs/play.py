"""Running an environment's `play` for one episode, with replies that an engine samples.

`play` has a thread and a loop of its own. All else here runs on the process's loop.
"""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from threading import Lock
from typing import Any, Literal

from grail.envs import endpoint
from grail.envs.base import Agent, Environment, EpisodeOverError, Problem
from grail.envs.faults import warn_of_fault
from grail.model.chat import ChatTemplate, Conversation, Reply
from grail.model.messages import Chat
from grail.protocol.episode import Call, Episode, Tokens
from grail.protocol.errors import ConfigError, OutageError
from grail.protocol.policy import EpisodeLimits, Policy
from grail.protocol.seeds import call_seed
from grail.protocol.verdict import Breach
from grail.runtime.isolation import Isolated
from grail.runtime.loop import Notifier, call_soon, cancel

_MAX_REFUSALS = 64  # before a `play` that keeps asking is stopped
_CHARS_A_TOKEN = 64  # more than any text has, so that what is far too long is never tokenized
_STALLED_SECONDS = 5  # of one tool, before a miner that is out of time gives up on it

Ending = Literal["returned", "bound", "error", "timeout"]
Sample = Callable[[Call], Awaitable[Tokens]]  # given a call's prompt and seed


@dataclass(frozen=True, eq=False)
class PlayedEpisode(Episode):
    """An episode that has been through its environment's `play` here."""

    replies: tuple[Reply, ...] = ()  # to those of its calls that `play` made, in their order
    outcome: Any = None  # what `play` returned
    ending: Ending = "returned"
    error: BaseException | None = None
    is_replay: bool = False
    mismatch: Breach | None = None  # between a replay and the stored calls

    @property
    def had_outage(self) -> bool:
        """Whether its environment has said that this machine is at fault."""
        return isinstance(self.error, OutageError)


@dataclass(frozen=True, eq=False)
class Stage:
    """All that is the same for the episodes of one problem."""

    env: Environment
    problem: Problem  # as miners have it
    policy: Policy
    limits: EpisodeLimits
    template: ChatTemplate
    opening: Chat  # the one call of an episode in which `play` makes none


def opening_of(env: Environment, problem: Problem, system_prompt: str) -> Chat:
    """Return a problem's own messages as a chat. If it has none, a question mark stands in."""
    try:
        chat = Chat.of(problem.messages or [{"role": "user", "content": "?"}])
    except ValueError as error:
        raise ConfigError(f"a problem of {env.id} is no chat: {error}") from None
    return chat.with_system(system_prompt)


class Seat(Agent):
    """One role of one episode. Any thread may use it."""

    def __init__(self, game: "Game", role_index: int) -> None:
        self._game, self.role_index = game, role_index
        self.role = game.stage.env.roles[role_index]
        self.conversation = Conversation(game.stage.template)
        self._key: str | None = None
        self._opening, self._access = Lock(), ExitStack()

    async def chat(
        self, messages: Sequence[Any], tools: Sequence[Any] | None = None
    ) -> dict[str, Any]:
        return deepcopy((await asyncio.wrap_future(self.ask(messages, tools))).message)

    def ask(self, messages: Sequence[Any], tools: Sequence[Any] | None = None) -> Future[Reply]:
        """Start a call. Raises `ValueError` if it is malformed."""
        chat = Chat.of(messages, tools).with_system(self._game.stage.policy.system_prompt)
        reply: Future[Reply] = Future()
        reply.set_running_or_notify_cancel()  # a call that has been made counts, wanted or not
        call_soon(partial(self._game.accept, self, chat, self._prompt(chat), reply))
        return reply

    @property
    def base_url(self) -> str:
        return f"{self.anthropic_base_url}/v1"

    @property
    def anthropic_base_url(self) -> str:
        return endpoint.address()

    @property
    def api_key(self) -> str:
        with self._opening:
            if self._key is None:
                self._key = self._access.enter_context(endpoint.admitted(self.ask))
            return self._key

    def close(self) -> None:
        """Withdraw its key."""
        with self._opening:
            self._key = self._key or "withdrawn"
            self._access.close()

    def _prompt(self, chat: Chat) -> Call | str:
        """Return a chat's tokens and images, or else the bound that it is over."""
        stage = self._game.stage
        policy, most = stage.policy, stage.limits.max_observation
        for text in chat.observations:
            if len(text) > _CHARS_A_TOKEN * most or stage.template.count_tokens(text) > most:
                return f"an observation has more than {most} tokens"
        room = policy.context_length - policy.sampling.max_tokens
        if sum(len(message["content"]) for message in chat.messages) <= _CHARS_A_TOKEN * room:
            request = self.conversation.request(chat)
            if len(request.prompt) <= room:
                return request
        return f"a prompt is over the {room} tokens that max_tokens leaves of the context"


class Game(ABC):
    """One run of `play`. A subclass supplies the tokens, and says when a bound is reached."""

    tick_seconds = 1.0  # how often `_gives_up` is asked

    def __init__(self, stage: Stage, seed: int) -> None:
        self.stage, self._seed = stage, seed
        self._seats = [Seat(self, index) for index in range(len(stage.env.roles))]
        self._changed = Notifier()
        self._sent = Counter[tuple[int, bytes]]()
        self._replies: list[Reply] = []
        self._answering: set[asyncio.Task[None]] = set()
        self._sampling = self._refusals = 0
        self._bound: str | None = None  # the one that has been reached
        self._has_ended = self._stands_in = False
        self._fault: BaseException | None = None  # our own, which `play` must not see

    async def run(self) -> PlayedEpisode:
        """Play to the end. Only our own faults are raised, such as the engine's."""
        env, agents = self.stage.env, {seat.role: seat for seat in self._seats}
        # A copy, or one episode's changes to the messages would reach the others.
        play = Isolated(lambda: env.play(_copied(self.stage.problem), agents))
        play.ended.add_done_callback(lambda _: call_soon(self._changed.notify))
        try:
            in_time = await self._watch(play.ended)
            has_result = play.ended.done()
            error = play.ended.exception() if has_result else None
            outcome = play.ended.result() if has_result and not error else None
            play.stop()
            bound = await self._finish()
        finally:
            self._has_ended = True
            play.stop()
            for seat in self._seats:
                seat.close()
            if self._answering:
                cancel(self._answering)
                await asyncio.wait(self._answering)
        ending: Ending = "bound" if bound else "error" if error else "returned"
        return self._episode(
            PlayedEpisode(
                (),
                outcome=outcome,
                ending=ending if in_time or bound else "timeout",
                error=None if bound else error,
            )
        )

    def accept(self, seat: Seat, chat: Chat, prompt: Call | str, reply: Future[Reply]) -> None:
        """Take a seat's request, with its prompt or the bound that it is over."""
        if self._has_ended:
            reply.set_exception(EpisodeOverError("the episode has ended"))
            return
        task = asyncio.create_task(self._answer(seat, chat, prompt, reply))
        self._answering.add(task)
        task.add_done_callback(partial(self._on_answered, reply))

    @abstractmethod
    async def _complete(self, seat: Seat, prompt: Call | str) -> Call:
        """Return a request's finished call, or raise `EpisodeOverError`."""

    @abstractmethod
    def _gives_up(self, idle_seconds: float, left_seconds: float) -> bool:
        """Return whether to stop a `play` that has had no call under way for this long."""

    @abstractmethod
    def _episode(self, ended: PlayedEpisode) -> PlayedEpisode:
        """Add the calls and the replies."""

    def _new_call(self, seat: Seat, prompt: Call) -> Call:
        call = replace(prompt, role=seat.role, role_index=seat.role_index)
        digest = call.digest
        repeats = self._sent[seat.role_index, digest.hash]
        self._sent[seat.role_index, digest.hash] += 1
        return replace(call, seed=call_seed(self._seed, seat.role, digest, repeats))

    def _counted_bound(self, calls: int, tokens: int) -> str | None:
        """Return the bound that keeps a call from starting after this many of each."""
        limits = self.stage.limits
        if calls >= limits.max_calls:
            return f"the episode has made its {limits.max_calls} calls"
        if tokens + self.stage.policy.sampling.max_tokens > limits.max_tokens:
            return f"the episode's {limits.max_tokens} tokens leave no room for another reply"
        return None

    async def _answer(
        self, seat: Seat, chat: Chat, prompt: Call | str, reply: Future[Reply]
    ) -> None:
        try:
            self._replies.append(seat.conversation.add(chat, await self._complete(seat, prompt)))
        except EpisodeOverError as error:
            self._refusals += 1
            reply.set_exception(error)
        else:
            reply.set_result(self._replies[-1])

    def _on_answered(self, reply: Future[Reply], task: asyncio.Task[None]) -> None:
        self._answering.remove(task)
        if not task.cancelled():
            self._fault = self._fault or task.exception()
        if not reply.done():
            reply.set_exception(EpisodeOverError("the episode has ended"))
        self._changed.notify()

    async def _watch(self, ended: Future[Any]) -> bool:
        """Wait for the end of `play`, and return whether that came in time."""

        def is_over() -> bool:
            return bool(ended.done() or self._fault or self._refusals > _MAX_REFUSALS)

        left = self.stage.limits.tool_seconds
        while not is_over():
            since = time.monotonic()
            while not (self._sampling or is_over()):
                if self._gives_up(idle := time.monotonic() - since, left - idle):
                    return False
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(self.tick_seconds, max(0.05, left - idle))):
                        await self._changed.wait_for(lambda: self._sampling or is_over())
            left -= time.monotonic() - since
            await self._changed.wait_for(lambda: not self._sampling or is_over())
        return True

    async def _finish(self) -> str | None:
        """Wait for the calls that are under way, and return the bound that was reached, if any."""
        await asyncio.sleep(0)  # for requests that have been sent, and not yet accepted
        self._has_ended = True
        self._changed.notify()
        await self._changed.wait_for(lambda: self._fault or not self._answering)
        if self._fault:
            raise self._fault
        bound, seat, opening = self._bound, self._seats[0], self.stage.opening
        if not self._replies:  # a slot without a call would be a gap
            self._bound, self._stands_in = None, True
            prompt = seat.conversation.request(opening)
            with suppress(EpisodeOverError):
                call = await self._complete(seat, prompt)
                self._replies.append(seat.conversation.add(opening, call))
        return bound


class _LiveGame(Game):
    """Samples each reply. A call starts only if its longest reply fits the episode's tokens."""

    def __init__(
        self, stage: Stage, seed: int, sample: Sample, is_late: Callable[[], bool]
    ) -> None:
        super().__init__(stage, seed)
        self._sample, self._is_late = sample, is_late
        self._seeds: list[int | None] = []  # of the calls, as they started
        self._tokens = 0  # sampled, and reserved for the calls under way

    async def _complete(self, seat: Seat, prompt: Call | str) -> Call:
        def bound() -> str | None:
            return self._bound or self._counted_bound(len(self._seeds), self._tokens)

        if isinstance(prompt, str):
            self._bound = self._bound or prompt
        # A refusal waits for the calls under way, as it does in a replay.
        await self._changed.wait_for(lambda: not (bound() and self._sampling))
        if isinstance(prompt, str) or bound():
            self._bound = bound()
            raise EpisodeOverError(self._bound)
        call, longest = self._new_call(seat, prompt), self.stage.policy.sampling.max_tokens
        self._seeds.append(call.seed)
        self._tokens += longest
        self._sampling += 1
        self._changed.notify()
        try:
            completion = await self._sample(call)
        finally:
            self._sampling -= 1
        self._tokens -= longest - len(completion)
        return replace(call, completion=completion)

    def _gives_up(self, idle_seconds: float, left_seconds: float) -> bool:
        return left_seconds <= 0 or (idle_seconds > _STALLED_SECONDS and self._is_late())

    def _episode(self, ended: PlayedEpisode) -> PlayedEpisode:
        by_seed = {reply.call.seed: reply for reply in self._replies}
        replies = tuple(by_seed[seed] for seed in self._seeds)
        return replace(ended, calls=tuple(reply.call for reply in replies), replies=replies)


async def play_episode(
    stage: Stage, seed: int, sample: Sample, is_late: Callable[[], bool] = lambda: False
) -> PlayedEpisode:
    """Play one slot. Whatever its environment does, the episode has at least one call.

    After an error it is played once more, on the replies that it already has. Once `is_late`, a
    tool that seems stuck is given up.
    """
    known: dict[int | None, Tokens] = {}

    async def once(call: Call) -> Tokens:
        if call.seed not in known:
            known[call.seed] = await sample(call)
        return known[call.seed]

    episode = await _LiveGame(stage, seed, once, is_late).run()
    if episode.error:
        episode = await _LiveGame(stage, seed, once, is_late).run()
    report_ending(stage, episode)
    return episode


def report_ending(stage: Stage, episode: PlayedEpisode) -> None:
    """Log an episode that its environment's fault has ended."""
    if episode.error:
        warn_of_fault(f"an episode of {stage.env.id} ended on an error in play", episode.error)
    elif episode.ending == "timeout":
        warn_of_fault(
            f"an episode of {stage.env.id} was stopped, since play made no call in time "
            f"(GRAIL_EPISODE_TOOL_SECONDS is {stage.limits.tool_seconds:g})"
        )


def _copied(problem: Problem) -> Problem:
    return replace(problem, messages=deepcopy(problem.messages), details=deepcopy(problem.details))
