"""A plan of memory, its comparison with what is free, and the search for settings that fit."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations, product

from grail.config import variable_name
from grail.model.device import FreeMemory
from grail.protocol.errors import ConfigError

_SLACK = 1.05  # an allocator cannot fill a device to the last byte
_MOST_REMEDIES = 3

# By setting, the values worth trying, mildest first.
Candidates = Mapping[str, Sequence[object]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    """A process's tensors at their peak, as bytes by their purpose."""

    held: Counter[str] = field(default_factory=Counter)  # on the device, all the time
    working: Counter[str] = field(default_factory=Counter)  # on the device, for a while
    host: Counter[str] = field(default_factory=Counter)  # whatever the device is
    mapped: int = 0  # a CPU's weights, which stay in their file and so need no free memory
    processes: int = 1  # like this one, on one host

    def __add__(self, other: "Plan") -> "Plan":
        """Return the plan of both at once."""
        return replace(self | other, working=self.working + other.working)

    def __or__(self, other: "Plan") -> "Plan":
        """Return the plan of both, if they take turns."""
        working = max(self.working, other.working, key=Counter.total)
        held, host = self.held + other.held, self.host + other.host
        return Plan(held, working, host, self.mapped + other.mapped, self.processes)

    def peak(self, device: str) -> int:
        """Return the bytes of all tensors on the device."""
        on_host = self.host.total() + self.mapped
        return (self.held + self.working).total() + (on_host if device == "cpu" else 0)

    def fits(self, free: FreeMemory) -> bool:
        """Return whether the device and the host both have room."""
        return all(_need(parts) <= room for _, parts, room in self._places(free))

    def describe(self, free: FreeMemory) -> str:
        """Say what is needed where and for what, and what is free there."""
        return ", and ".join(
            f"{_size(_need(parts))} on {place} ({_listed(parts)}), which has {_size(room)} free"
            for place, parts, room in self._places(free)
        )

    def _places(self, free: FreeMemory) -> Iterator[tuple[str, Counter[str], int]]:
        on_device, on_host = self.held + self.working, self.host
        if free.device == "cpu":
            on_host = on_device + on_host
        else:
            yield free.device, on_device, free.on_device
        if on_host:
            together = Counter({name: self.processes * size for name, size in on_host.items()})
            yield "the host", together, free.on_host


@dataclass(frozen=True)
class Need:
    """A role's plan as a function of the settings that could be changed."""

    role: str
    plan_with: Callable[[dict[str, object]], Plan]
    candidates: Candidates = field(default_factory=dict)
    last_resort: str = "use a larger device, or stop what else runs on this one"
    least: Plan | None = None  # if the plan has a cache that grows, then before that has grown

    @property
    def plan(self) -> Plan:
        return self.plan_with({})

    def describe(self, free: FreeMemory) -> str:
        """Say what the role needs and what is free. If that is too little, say what would fit."""
        found = f"{self.role} needs {self.plan.describe(free)}"
        if self.plan.fits(free):
            return found
        remedies = ", or ".join(map(_as_variables, self.remedies(free)))
        return f"{found}: {f'set {remedies}' if remedies else self.last_resort}"

    def is_refused(self, free: FreeMemory, may_refuse: bool) -> bool:
        """Return whether the role must not start. On a CPU paging decides, so it always may.

        A cache that would not fit if every completion reached the limit is only a warning.
        """
        return may_refuse and free.device != "cpu" and not (self.least or self.plan).fits(free)

    def refusal(self, free: FreeMemory) -> str:
        """Say why the role must not start, and what would let it."""
        return f"{self.describe(free)}. GRAIL_CHECK_MEMORY=false tries it as it is"

    def require(self, free: FreeMemory, may_refuse: bool) -> None:
        """Raise `ConfigError` if the role is refused, and else log its need."""
        if self.is_refused(free, may_refuse):
            raise ConfigError(self.refusal(free))
        log.log(
            logging.INFO if self.plan.fits(free) else logging.WARNING, "%s", self.describe(free)
        )

    def remedies(self, free: FreeMemory) -> list[dict[str, object]]:
        """Return ways to make the plan fit that change the fewest settings, each the least."""
        for count in range(1, len(self.candidates) + 1):
            found = (self._mildest(names, free) for names in combinations(self.candidates, count))
            if remedies := list(filter(None, found)):
                return remedies[:_MOST_REMEDIES]
        return []

    def _mildest(self, names: Sequence[str], free: FreeMemory) -> dict[str, object] | None:
        choices = product(*(self.candidates[name] for name in names))
        changes = (dict(zip(names, values, strict=True)) for values in choices)
        return next((each for each in changes if self.plan_with(each).fits(free)), None)


def _need(parts: Counter[str]) -> int:
    return round(_SLACK * parts.total())


def _listed(parts: Counter[str]) -> str:
    return ", ".join(f"{name} {_size(size)}" for name, size in parts.most_common())


def _size(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e8 else f"{size / 1e6:.1f} MB"


def _as_variables(changes: Mapping[str, object]) -> str:
    return " and ".join(f"{variable_name(n)}={str(value).lower()}" for n, value in changes.items())
