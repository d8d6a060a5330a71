"""Environments that `grail env check` must fault, as variants of one plug-in."""

import asyncio
import random
import time
import uuid
from datetime import datetime

from grail.envs.base import Environment, Grade, Problem, in_split

TOOL = {"type": "function", "function": {"name": "look", "parameters": {"properties": {"at": {}}}}}


def user(text):
    return {"role": "user", "content": text}


class Unsound(Environment):
    id, version = "unsound", 1
    variants = (
        *("sound", "clock", "date", "random", "reseeded", "state", "hash", "race", "uuid"),
        *("crash", "hang", "bad_problem", "bad_grader", "one_split"),
    )
    episodes = 0

    def problem(self, seed, split):
        def generate(seed):
            number = 1 if self.variant == "one_split" else seed % 1000
            number //= self.variant != "bad_problem"
            return Problem([user(f"Say {number}."), {"role": "assistant", "content": None}], "")

        return in_split(generate, seed, split)

    async def play(self, problem, agents):
        async def ask(text):
            return (await agents["assistant"].chat([user(text)]))["content"]

        if self.variant == "reseeded":
            random.seed(0)
        messages = [problem.messages[0]]
        messages.append(reply := await agents["assistant"].chat(messages, [TOOL]))
        ended = [await each for each in asyncio.as_completed([ask("one two"), ask("red blue")])]
        self.episodes += 1
        seen = {
            "clock": lambda: int(time.time() // 86400),
            "date": lambda: datetime.now().date(),
            "random": random.random,
            "reseeded": random.random,
            "state": lambda: self.episodes,
            "hash": lambda: set("abcdefgh"),
            "race": lambda: ended,
            "uuid": uuid.uuid4,
            "crash": lambda: {}["missing"],
            "hang": lambda: time.sleep(60),
        }.get(self.variant, str)()
        result = {
            "role": "tool",
            "tool_call_id": reply["tool_calls"][0]["id"],
            "content": str(seen),
        }
        return await agents["assistant"].chat([*messages, result], [TOOL])

    def grade(self, problem, outcome):
        return Grade(1 / (self.variant != "bad_grader"), True)
