"""A real OpenEnv server of one session, on the socket whose descriptor is the argument."""

import socket
import sys
import time

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Guess(Action):
    number: int


class Hint(Observation):
    hint: str


class Guessing(Environment):
    def reset(self, seed=None, **_):
        self._secret = 1 + seed % 3
        return Hint(hint="Guess 1 to 3.", metadata={"time": time.time()})

    def step(self, action, **_):
        if action.number < 0:
            raise ValueError(f"negative at {time.time()}")
        is_right = action.number == self._secret
        return Hint(hint="No.", done=is_right, reward=1 if is_right else -0.25)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    config = uvicorn.Config(create_fastapi_app(Guessing, Guess, Hint), log_level="error")
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
