"""From problems to graded completions, on any engine."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from threading import Event

from grail.envs.base import Grade
from grail.envs.task import Prompt, Task
from grail.generate.engine import Engine, Request
from grail.protocol.episode import Tokens
from grail.protocol.seeds import Assignment, rollout_seed


@dataclass(frozen=True)
class Order:
    """A group to generate."""

    number: int
    prompt: Prompt
    seeds: Sequence[int]
    on_completion: Callable[[int, Tokens], None] | None = None


@dataclass(eq=False)
class Draft:
    """A generated group that is not yet proved."""

    task: Task
    order: Order
    completions: Sequence[Tokens]
    _grades: list[Grade] | None = field(default=None, init=False)

    @property
    def grades(self) -> list[Grade]:
        """Worked out on first use, so that the engine's thread need not wait for a grader."""
        if self._grades is None:
            self._grades = self.task.grade_all(self.order.prompt, self.completions)
        return self._grades


def assigned_order(task: Task, assignment: Assignment, number: int, group_size: int) -> Order:
    seeds = [rollout_seed(assignment, number, slot) for slot in range(group_size)]
    return Order(number, task.assigned_prompt(assignment, number), seeds)


def generate_groups(
    engine: Engine, task: Task, orders: Iterable[Order], cancel: Event | None = None
) -> Iterator[Draft]:
    """Drafts, in the order that they finish. `orders` is read only as the engine has room."""
    started: dict[int, Order] = {}

    def requests() -> Iterator[Request]:
        for order in orders:
            started[order.number] = order
            yield Request(order.number, order.prompt.tokens, order.seeds, order.on_completion)

    sampling, stop_ids = task.policy.sampling, task.tokenizer.stop_ids
    for request, completions in engine.generate(requests(), sampling, stop_ids, cancel or Event()):
        yield Draft(task, started.pop(request.number), completions)
