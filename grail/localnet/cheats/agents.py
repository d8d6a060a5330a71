"""Cheats within an episode that its environment plays."""

from collections.abc import Sequence
from dataclasses import replace

from grail.envs.task import Task
from grail.generate.rollouts import GroupRequest
from grail.miner.miner import Miner
from grail.model.chat import ChatTemplate, Reply
from grail.model.messages import Message
from grail.protocol.episode import Episode
from grail.window import WindowContext


class _Prompter(ChatTemplate):
    """Tells the model the answer, in the place of each observation."""

    def __init__(self, task: Task, answer: str) -> None:
        super().__init__(task.tokenizer, task.policy.thinking_mode)
        self._told = f"The answer is {answer}."

    def continuation(self, reply: Reply, following: Sequence[Message]) -> list[int]:
        return super().continuation(reply, [each | {"content": self._told} for each in following])


class FakeObservation(Miner):
    """Samples, by the seeded draw, against observations of its own."""

    async def play(self, context: WindowContext, request: GroupRequest, seed: int) -> Episode:
        if stage := request.prompt.stage:
            stage = replace(stage, template=_Prompter(context.task, stage.problem.answer))
        prompt = replace(request.prompt, stage=stage)
        return await super().play(context, replace(request, prompt=prompt), seed)


class DropTurn(Miner):
    """Leaves out each episode's last call, unless that is its only one."""

    async def play(self, context: WindowContext, request: GroupRequest, seed: int) -> Episode:
        calls = (await super().play(context, request, seed)).calls
        return Episode(calls[:-1] or calls)


class SwapRoles(Miner):
    """Gives each call to the next role, which would hand one player another's reward."""

    async def play(self, context: WindowContext, request: GroupRequest, seed: int) -> Episode:
        calls = (await super().play(context, request, seed)).calls
        roles = max(2, len(context.task.envs[request.prompt.env].roles))
        return Episode(tuple(replace(c, role_index=(c.role_index + 1) % roles) for c in calls))
