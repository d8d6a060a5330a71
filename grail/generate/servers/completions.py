"""The completions in flight, each carried through aborts and server faults."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Condition, Thread

import numpy as np

from grail.generate.engine import EngineError, Request
from grail.generate.servers.api import Answer, Ask
from grail.generate.servers.endpoint import Calls, UnavailableError
from grail.generate.servers.host import Host, Served
from grail.protocol.episode import Tokens
from grail.protocol.errors import GrailError, OutageError
from grail.protocol.policy import Sampling

_FAULTS = 6  # in a row, before a completion is given up
_PAUSE_SECONDS = 0.05
HOPELESS_SECONDS = 900
QUIET_SECONDS = 20  # after which a busy server is asked whether it lives


@dataclass
class _Seat:
    host: Host  # where a completion counts as in flight


@dataclass(eq=False)
class Completions:
    """One call of `generate`. Each completion has a thread, which mostly waits on its socket."""

    hosts: Sequence[Host]
    changed: Condition
    served: Served
    sampling: Sampling
    stop_ids: frozenset[int]
    groups: dict[Request, dict[int, Tokens]] = field(default_factory=dict)  # oldest first
    error: BaseException | None = None
    _is_stopped: bool = False
    _calls: dict[Host, Calls] = field(default_factory=lambda: defaultdict(Calls))
    _asked: dict[Host, float] = field(default_factory=dict)  # when each was asked if it lives
    _heard: dict[Host, float] = field(default_factory=dict)  # when each last gave tokens
    _began: float = field(default_factory=time.monotonic)

    def least_busy(self) -> Host | None:
        ready = (host for host in self.hosts if host.is_ready)
        return min(ready, key=lambda host: host.in_flight, default=None)

    def take_finished(self) -> list[tuple[Request, list[Tokens]]]:
        done = [request for request, got in self.groups.items() if len(got) == len(request.seeds)]
        return [(r, [tokens for _, tokens in sorted(self.groups.pop(r).items())]) for r in done]

    def keep_watch(self) -> None:
        now = time.monotonic()
        if now > max(self._heard.values(), default=self._began) + HOPELESS_SECONDS:
            raise OutageError(f"no engine has given a token for {HOPELESS_SECONDS} s")
        for host in self.hosts:
            since = max(self._heard.get(host, self._began), self._asked.get(host, 0))
            if host.in_flight and host.is_ready and now > since + QUIET_SECONDS:
                self._asked[host] = now
                Thread(target=self._check_on, args=(host, host.epoch), daemon=True).start()

    def start(self, request: Request, host: Host) -> None:
        """A whole group goes to one server, whose cache then holds its prompt."""
        self._require_known(request.prompt.tolist(), "a prompt")  # such an id kills SGLang
        with self.changed:
            self.groups[request] = {}
            host.in_flight += len(request.seeds)
        for slot in range(len(request.seeds)):
            Thread(target=self._work, args=(request, slot, _Seat(host)), daemon=True).start()

    def stop(self) -> None:
        with self.changed:
            self._is_stopped = True
            for host, calls in self._calls.items():
                if host not in self._heard and host in self._asked:
                    host.suspect(host.epoch, "no completion has ended in this window")
                calls.drop()
            self.changed.notify_all()

    def _check_on(self, host: Host, epoch: int) -> None:
        try:
            host.api.require_alive()
        except GrailError as error:
            with self.changed:
                if host.epoch == epoch and not self._is_stopped:
                    host.suspect(epoch, error)
                    self._calls.pop(host, Calls()).drop()  # its completions go elsewhere

    def _work(self, request: Request, slot: int, seat: _Seat) -> None:
        try:
            drawn = self._complete(request.prompt.tolist(), request.seeds[slot], seat)
            tokens = np.array(drawn, np.int32)
            with self.changed:
                if request.on_completion and not self._is_stopped:
                    request.on_completion(slot, tokens)
                self.groups[request][slot] = tokens
        except BaseException as error:  # noqa: BLE001 (`generate` raises it)
            self.error = self.error or error
        finally:
            with self.changed:
                seat.host.in_flight -= 1
                self.changed.notify_all()

    def _complete(self, prompt: list[int], seed: int, seat: _Seat) -> list[int]:
        """The noise depends on the position alone, so a cut completion goes on unchanged."""
        tokens: list[int] = []
        faults, limit = 0, self.sampling.max_tokens
        while len(tokens) < limit and not (tokens and tokens[-1] in self.stop_ids):
            epoch, calls = self._find_ready_host(seat)
            ask = Ask(prompt + tokens, seed, limit - len(tokens), self.sampling, self.stop_ids)
            try:
                more = self._usable(seat.host.api.complete(ask, calls), ask)
            except OutageError as error:
                faults += not isinstance(error, UnavailableError)
                if self._is_stopped or faults == _FAULTS:
                    raise
                seat.host.suspect(epoch, error)
                more = []
            if more:
                tokens, faults = tokens + more, 0
                with self.changed:
                    self._heard[seat.host] = time.monotonic()
            else:
                time.sleep(_PAUSE_SECONDS * 2**faults)
        return tokens

    def _find_ready_host(self, seat: _Seat) -> tuple[int, Calls]:
        """Returns its epoch, and the calls that are dropped if it hangs."""
        with self.changed:
            while not self._is_stopped:
                if host := seat.host if seat.host.is_ready else self.least_busy():
                    seat.host.in_flight -= 1
                    seat.host = host
                    host.in_flight += 1
                    return host.epoch, self._calls[host]
                self.changed.wait()
        raise OutageError("the completion was cancelled")

    def _usable(self, answer: Answer, ask: Ask) -> list[int]:
        """Up to the first stop id or the budget, whatever made the server stop."""
        if not (answer.tokens or answer.aborted):
            raise EngineError(
                f"the engine cannot go past {len(ask.tokens)} tokens: start it with a context of "
                f"over {self.served.context_length}, and with memory for that"
            )
        if answer.tokens and answer.versions != {self.served.version}:
            raise OutageError(f"the engine drew from other weights: {answer.versions!r:.100}")
        self._require_known(answer.tokens, "the engine's reply")
        ends = (answer.tokens.index(stop) + 1 for stop in self.stop_ids if stop in answer.tokens)
        return answer.tokens[: min([ask.budget, *ends])]

    def _require_known(self, tokens: list[int], what: str) -> None:
        size = self.served.config["vocab_size"]
        if tokens and not 0 <= min(tokens) <= max(tokens) < size:
            raise EngineError(
                f"{what} has ids outside the model's vocabulary of {size}: "
                "they are of another tokenizer"
            )
