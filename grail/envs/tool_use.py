"""The loop of an environment that offers one tool, which takes one text."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from grail.envs.base import Agent

MAX_USES = 6  # in one episode


@dataclass(frozen=True)
class Tool:
    """A function from text to text. `run` gets whatever a stranger's machine wrote."""

    name: str
    description: str
    parameter: str
    run: Callable[[str], str]

    @property
    def schema(self) -> dict[str, Any]:
        """The tool in OpenAI's form."""
        parameters = {
            "type": "object",
            "properties": {self.parameter: {"type": "string"}},
            "required": [self.parameter],
        }
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}

    def answer(self, function: Mapping[str, str]) -> str:
        """Return the result of a call, or what is wrong with it."""
        if function["name"] != self.name:
            return f"Error: the only tool is {self.name}."
        if not isinstance(text := json.loads(function["arguments"]).get(self.parameter), str):
            return f"Error: {self.parameter} must be a string."
        return self.run(text)


async def solve_with(tool: Tool, agent: Agent, messages: Sequence[Any]) -> str:
    """Answer an agent's calls, and return its first reply without any, or else its last."""
    chat, uses = list(messages), 0
    while True:
        chat.append(reply := await agent.chat(chat, [tool.schema]))
        if not reply.get("tool_calls") or uses > MAX_USES:
            return str(reply["content"])
        for call in reply["tool_calls"]:
            uses += 1
            spent = f"Error: all {MAX_USES} uses of the tool are spent. Give your answer."
            result = tool.answer(call["function"]) if uses <= MAX_USES else spent
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": result})
