"""An OpenEnv server's environment, over its websocket. Each node runs a server of its own."""

import asyncio
import json
import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from importlib.util import find_spec
from typing import Any

import httpx2

from grail.envs.base import Agent, Environment, EpisodeOverError, Grade, Problem, Split
from grail.envs.config import AdapterConfig
from grail.model.tool_calls import load_json
from grail.protocol.errors import ConfigError, OutageError
from grail.protocol.hashing import tagged_int

_SECONDS = 30  # for each of the server's answers
_PAUSE_SECONDS = 0.1  # while all its sessions are taken
_INSTRUCTIONS = (
    "You act in an environment. Each message is an observation. Reply with your next action, as a "
    "JSON object of this schema:\n{}"
)


class OpenEnv(Environment):
    """Whatever your OpenEnv server runs. The reward is the sum of its steps'."""

    id = "openenv"
    version = 1
    _schema: dict[str, Any]  # of an action

    def start(self) -> None:
        if not find_spec("websockets"):
            raise ConfigError('openenv needs an extra: run `pip install "websockets>=15,<17"`')
        url = _url()
        try:
            reply = httpx2.get(f"{url}/schema", timeout=_SECONDS, trust_env=False)
            self._schema = dict(reply.raise_for_status().json()["action"])
        except (httpx2.HTTPError, ValueError, LookupError, TypeError) as error:
            raise ConfigError(
                f"no OpenEnv server answers at {url} ({type(error).__name__}): start it, or "
                "correct GRAIL_OPENENV_URL"
            ) from None

    def problem(self, seed: int, split: Split) -> Problem:
        if not hasattr(self, "_schema"):
            self.start()
        own = 2 * (tagged_int("openenv", seed) % 2**30) + (split == "held_out")
        system = _INSTRUCTIONS.format(json.dumps(self._schema, sort_keys=True))
        return Problem([{"role": "system", "content": system}], "", {"seed": [str(own)]})

    async def play(self, problem: Problem, agents: Mapping[str, Agent]) -> float:
        """Return the steps' rewards so far, once it is done or at a bound."""
        chat, total = list(problem.messages), 0.0
        async with _session(int(problem.details["seed"][0])) as (server, state):
            with suppress(EpisodeOverError):
                while not state.get("done"):
                    chat.append({"role": "user", "content": _shown(state)})
                    chat.append(reply := await agents["assistant"].chat(chat))
                    # Never an outage from here on: the action may be why the server fails.
                    state = await _ask(server, "step", self._action(reply["content"]))
                    total += float(state.get("reward") or 0)
        return total

    def grade(self, problem: Problem, completion: float | None) -> Grade:
        reward = completion if completion and math.isfinite(completion) else 0.0
        return Grade.of(reward > 0, steps=reward)

    def _action(self, reply: str) -> dict[str, Any]:
        """Read a reply's JSON object. Other text is the value of the one required field."""
        text = reply.rpartition("</think>")[2].strip()
        with suppress(ValueError):
            return dict(load_json(text[text.index("{") : text.rindex("}") + 1]))
        required = self._schema.get("required", [])
        return {required[0]: text} if len(required) == 1 else {}


@asynccontextmanager
async def _session(seed: int) -> AsyncIterator[tuple[Any, dict[str, Any]]]:
    """Wait for a free session, and yield it with its first state."""
    from websockets.asyncio.client import connect
    from websockets.exceptions import ConnectionClosed, WebSocketException

    url, state = _url(), dict[str, Any]()
    while True:
        try:
            server = await connect(f"ws{url[4:]}/ws", proxy=None, open_timeout=_SECONDS)
        except (OSError, WebSocketException) as error:
            raise OutageError(f"the OpenEnv server at {url} cannot be reached: {error}") from error
        async with server:
            try:
                state = await _ask(server, "reset", {"seed": seed})
            except (OSError, ValueError, LookupError, ConnectionClosed) as error:
                raise OutageError(f"the OpenEnv server at {url} failed: {error!r:.200}") from error
            if "observation" in state:
                yield server, state
                return
        if state.get("code") != "CAPACITY_REACHED":
            raise OutageError(f"the OpenEnv server at {url} cannot reset: {state!r:.200}")
        await asyncio.sleep(_PAUSE_SECONDS)


async def _ask(server: Any, kind: str, data: Mapping[str, Any]) -> dict[str, Any]:
    from websockets.exceptions import ConnectionClosed

    async with asyncio.timeout(_SECONDS):
        with suppress(ConnectionClosed):  # a full server says so, and hangs up at once
            await server.send(json.dumps({"type": kind, "data": data}))
        return dict(json.loads(await server.recv())["data"])


def _shown(state: Mapping[str, Any]) -> str:
    """An error's own text, and `metadata`, are left out: they hold paths, times and ids."""
    if "observation" not in state:
        return f"That action failed: {state.get('code')}"
    seen = {key: value for key, value in state["observation"].items() if key != "metadata"}
    return json.dumps(seen, sort_keys=True, ensure_ascii=False)


def _url() -> str:
    if not (url := AdapterConfig.shared().openenv_url):
        raise ConfigError("openenv needs this node's own server: set GRAIL_OPENENV_URL")
    return url.rstrip("/")
