"""One miner's standing. The details are those of the reporting validator with the most stake."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from grail.network.chain import Neuron
from grail.network.subnet import Subnet
from grail.ops.status.remedies import remedy
from grail.ops.status.sources import Witness, witnesses
from grail.protocol.commitment import Commitment, SealKind
from grail.protocol.constants import Constants
from grail.protocol.errors import ConfigError
from grail.protocol.verdict import Breach, Outcome
from grail.reports import MinerAudit, Report

_AGREEING_CREDIT = 0.05  # of the cap: validators can differ on a rollout that is near a limit
_SMALLEST_WEIGHT = 0.5 / 65535  # of the largest


@dataclass(frozen=True)
class Rejection:
    """The newest of one check."""

    check: str
    count: int
    window: int
    value: float | None
    limit: float | None
    message: str
    remedy: str


@dataclass(frozen=True)
class Standing:
    hotkey: str
    uid: int
    last_sealed: int | None  # by the chain
    windows_judged: int
    windows_sealed: int
    accepted: int
    rejected: int
    undecided: int
    rejections: list[Rejection]
    failure: str | None
    gated_until: int | None  # the first window that can pay it again
    mean_credit: float
    to_cap: float
    expected_weight: float  # by the newest reports, in proportion to stake
    chain_weight: float
    validators_agree: bool | None  # None unless two have judged it in one window
    explanation: str


@dataclass(frozen=True)
class Status:
    block: int
    window: int
    cap: int
    validators: list[dict[str, str | int | None]]
    validators_agree: bool | None
    miners: list[Standing]


def read_status(subnet: Subnet, hotkey: str | None) -> Status:
    block, constants = subnet.chain.finalized(), subnet.constants
    neurons, records = subnet.chain.metagraph(block).neurons, subnet.commitments(block)
    if hotkey and hotkey not in neurons:
        raise ConfigError(f"{hotkey!r:.60} is not registered on this subnet: check the address")
    everyone = witnesses(subnet, block)
    heard = [witness for witness in everyone if witness.reports]
    audited = {audit.hotkey for w in heard for report in w.reports for audit in report.miners}
    shown = (
        [hotkey] if hotkey else [h for h in neurons if h in audited or _last_seal(records.get(h))]
    )
    miners = [
        _standing(neurons[h], _last_seal(records.get(h)), heard, constants, block) for h in shown
    ]
    opinions = [miner.validators_agree for miner in miners if miner.validators_agree is not None]
    return Status(
        block=block,
        window=constants.window_at(block),
        cap=constants.rollout_cap,
        validators=[
            {
                "hotkey": w.neuron.hotkey,
                "uid": w.neuron.uid,
                "stake": w.neuron.stake,
                "last_report": w.reports[-1].window if w.reports else None,
                "problem": w.problem,
            }
            for w in everyone
        ],
        validators_agree=all(opinions) if opinions else None,
        miners=sorted(miners, key=lambda miner: (-miner.expected_weight, miner.uid)),
    )


def _last_seal(record: Commitment | None) -> int | None:
    seal = record.seal if record else None
    return seal.window if seal and seal.kind == SealKind.SUBMISSION else None


def _audit_in(report: Report, hotkey: str) -> MinerAudit | None:
    return next((audit for audit in report.miners if audit.hotkey == hotkey), None)


def _standing(
    neuron: Neuron, sealed: int | None, heard: Sequence[Witness], constants: Constants, block: int
) -> Standing:
    hotkey, reports = neuron.hotkey, heard[0].reports if heard else []
    audits = {r.window: audit for r in reports if (audit := _audit_in(r, hotkey))}
    credits = [audit.credit for audit in audits.values() if audit.credit is not None]
    judged = len(reports) - len(audits) + len(credits)
    credit = sum(credits) / max(1, judged)
    failure = next((str(a.failure) for a in reversed(audits.values()) if a.failure), None)
    gated = reports[-1].gated.get(hotkey) if reports else None

    def by_stake(weight: Callable[[Witness], float]) -> float:
        stakes = [max(1, witness.neuron.stake) for witness in heard]
        return fmean(map(weight, heard), stakes) if heard else 0.0

    expected, cap = by_stake(lambda w: w.reports[-1].weights.get(hotkey, 0)), constants.rollout_cap
    if not reports:
        why = "No validator has published a recent report, so nothing is known yet."
    elif gated is not None:
        minutes = max(0, gated - block) * constants.block_seconds // 60
        why = f"No weight until window {gated}, in {minutes} min: it failed an audit ({failure})."
    elif not audits:
        why = f"No weight: it sealed none of the last {len(reports)} judged windows in time."
    else:
        why = _earning(credit, expected, reports[-1], constants)
        if missed := len(reports) - len(audits):
            why += f" It did not seal {missed} of {len(reports)} windows, which count as 0."
    return Standing(
        hotkey=hotkey,
        uid=neuron.uid,
        last_sealed=sealed,
        windows_judged=len(reports),
        windows_sealed=len(audits),
        accepted=sum(audit.count(Outcome.ACCEPTED) for audit in audits.values()),
        rejected=sum(audit.count(Outcome.REJECTED) for audit in audits.values()),
        undecided=sum(audit.count(Outcome.UNDECIDED) for audit in audits.values()),
        rejections=_rejections(audits),
        failure=failure,
        gated_until=gated,
        mean_credit=credit,
        to_cap=max(0, cap - credit),
        expected_weight=expected,
        chain_weight=by_stake(lambda w: w.on_chain.get(neuron.uid, 0)),
        validators_agree=_agree(hotkey, heard, cap),
        explanation=why,
    )


def _earning(credit: float, weight: float, report: Report, constants: Constants) -> str:
    cap, share = constants.rollout_cap, (credit / constants.rollout_cap) ** constants.exponent
    credited = f"Its mean credit is {credit:,.0f} rollouts a window, and the cap is {cap:,}."
    if weight < _SMALLEST_WEIGHT * max(report.weights.values(), default=1):
        return f"{credited} Its weight rounds to 0 on chain."
    if credit >= cap:
        return (
            f"{credited} Miners at the cap share the {1 - constants.burn:.0%} that is not burned."
        )
    return f"{credited} That earns {share:.2%} of what the cap would."


def _rejections(audits: dict[int, MinerAudit]) -> list[Rejection]:
    counts: Counter[str] = Counter()
    newest: dict[str, tuple[int, Breach]] = {}
    for window, audit in audits.items():
        breaches = list(audit.breaches())
        if audit.failure and all(breach.check != audit.failure.check for breach in breaches):
            breaches.append(audit.failure)  # of the audit as a whole
        for breach in breaches:
            counts[breach.check] += 1
            newest[breach.check] = window, breach
    return [
        Rejection(check, counts[check], window, b.value, b.limit, str(b), remedy(check))
        for check, (window, b) in sorted(newest.items(), key=lambda item: -counts[item[0]])
    ]


def _agree(hotkey: str, heard: Sequence[Witness], cap: int) -> bool | None:
    """On every window that several have decided."""
    opinions = []
    for window in {report.window for witness in heard for report in witness.reports}:
        audits = (_audit_in(r, hotkey) for w in heard if (r := w.report(window)))
        decided = [(a.credit, bool(a.failure)) for a in audits if a and a.credit is not None]
        if len(decided) > 1:
            credits, failures = zip(*decided, strict=True)
            is_close = max(credits) - min(credits) <= _AGREEING_CREDIT * cap
            opinions.append(is_close and len(set(failures)) == 1)
    return all(opinions) if opinions else None
