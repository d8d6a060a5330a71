"""Each validator's recent reports, and its weights on chain."""

from dataclasses import dataclass

from grail.network.chain import Neuron
from grail.network.subnet import Subnet
from grail.protocol.errors import GrailError, MissingObjectError
from grail.reports import Report, read_report
from grail.runtime.threads import in_parallel

_AT_ONCE = 16
_LATE_WINDOWS = 3  # by which a validator's newest report may trail the chain


@dataclass(frozen=True)
class Witness:
    neuron: Neuron
    reports: list[Report]  # oldest first
    on_chain: dict[int, float]  # by UID
    problem: str | None

    def report(self, window: int) -> Report | None:
        return next((report for report in self.reports if report.window == window), None)


def witnesses(subnet: Subnet, block: int) -> list[Witness]:
    """By falling stake."""
    constants, records = subnet.constants, subnet.commitments(block)
    neurons = subnet.chain.metagraph(block).neurons.values()
    validators = [n for n in neurons if n.validator_permit and n.hotkey in records]
    newest = range(constants.window_at(block), -1, -constants.window_blocks)

    def hear(validator: Neuron) -> Witness:
        bucket, problem = subnet.store.open(records[validator.hotkey].credentials), None
        reports: list[Report] = []
        for window in newest[: constants.history_windows + _LATE_WINDOWS]:
            if reports and window <= reports[0].window - constants.history_blocks:
                break
            try:
                reports.append(read_report(bucket, validator.hotkey, window))
            except MissingObjectError:
                continue
            except GrailError as error:
                problem = str(error)
                break
        return Witness(validator, reports[::-1], subnet.chain.weights(validator.hotkey), problem)

    return in_parallel(hear, sorted(validators, key=lambda n: (-n.stake, n.uid)), _AT_ONCE)
