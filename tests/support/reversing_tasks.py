"""A task set for the real `verifiers`."""

import verifiers.v1 as vf

__all__ = ["Reversing"]


class Data(vf.TaskData):
    answer: str


class Reverse(vf.Task[Data]):
    @vf.reward(weight=0.75)
    async def right(self, task, trace):
        return float(int(trace.last_reply) == int(task.answer))

    @vf.reward(weight=0.25)
    async def one_turn(self, trace):
        return float([m.role for m in trace.messages] == ["system", "user", "assistant"])


class InContainer(Reverse):
    NEEDS_CONTAINER = True


class Config(vf.TasksetConfig):
    count: int = 30
    contained: bool = False


class Reversing(vf.Taskset[Reverse, Config]):
    def load(self):
        for number in range(1200, 1200 + self.config.count):
            data = Data(prompt=f"Reverse {number}", system_prompt="Hi.", answer=str(number)[::-1])
            yield (InContainer if self.config.contained else Reverse)(data, self.config.task)
