"""Why a miner earns what it earns, from the chain, the published reports and the trainer's grades.

A miner's details are those of the reporting validator with the most stake.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from grail.network.chain import Neuron
from grail.network.subnet import Subnet
from grail.ops.market import WindowMarket, find_grades
from grail.protocol.commitment import Commitment, SealKind
from grail.protocol.constants import Constants
from grail.protocol.errors import ConfigError, GrailError, MissingObjectError
from grail.protocol.revision import Revision, revision_for
from grail.protocol.verdict import Breach, Outcome
from grail.reports import MinerAudit, Report, read_report
from grail.runtime.threads import in_parallel

_AT_ONCE = 16
_LATE_WINDOWS = 3  # by which a validator's newest report may trail the chain
# Of the cap, or in a market of the larger credit: validators can differ on a rollout near a limit.
_AGREEING_CREDIT = 0.05
_NEWCOMER_SHARES = (0.01, 0.1, 1)  # of demand: the outputs that are priced, unless one is asked for
_SMALLEST_WEIGHT = 0.5 / 65535  # of the largest

_ENGINE = "Run grail mine --dry-run with an unquantised engine that no other client uses"
_PROVER = "Prove on the window's checkpoint, in bfloat16, with a current grail"
_UNKNOWN = "Upgrade grail, which does not know this check"
_UPGRADE = "Run a current, unchanged grail, and check the host's memory and disk"
# What an honest miner should do about each check.
REMEDIES = {
    "draw": f"Send exactly the seeded sample, and never the best of several. {_ENGINE}",
    "termination": f"End each completion at its first stop token, or at max_tokens. {_ENGINE}",
    "distribution": f"Sample with the policy's own settings. {_ENGINE}",
    "rejections": "Mend the cause of the single rejections, since their number fails a miner",
    "sketch": _PROVER,
    "logprobs": _PROVER,
    "reward": "Run the policy's version of the environment, and check grail doctor miner",
    "timed_reward": "Give the grader more CPU, so that it ends answers within its limits",
    "delivery": "Upload each sealed part before the seal, and check grail doctor miner",
    "seal": "Keep the sealed objects unchanged and readable, and check grail doctor miner",
    "duplicate": "Nothing, if it is rare: under proof v5 equal rollouts count once",
    "copy": "Send your own work. Under proof v5 the earlier of two equal uploads counts",
    "signature": _UPGRADE,
    "prompt": _UPGRADE,
    "replay": "Nothing, if it is rare: the environment failed on the validator. Tell its operator",
    "tokens": _UPGRADE,
    "format": _UPGRADE,
}


@dataclass(frozen=True)
class Rejection:
    """How often a miner failed one check, and its newest breach of it."""

    check: str
    count: int
    window: int
    value: float | None
    limit: float | None
    message: str
    remedy: str


@dataclass(frozen=True)
class Forecast:
    """The weight that this much work in every window would earn, if the others' stayed the same."""

    work: int
    weight: float


@dataclass(frozen=True)
class MinerStatus:
    """A miner's recent audits, its credit and its weight, with an explanation."""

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
    mean_credit: float  # in rollouts or, under a market, in work
    to_cap: float  # in rollouts
    expected_weight: float  # by the newest reports, in proportion to stake
    chain_weight: float
    validators_agree: bool | None  # None unless two have judged it in one window
    explanation: str
    forecasts: list[Forecast]


@dataclass(frozen=True)
class Status:
    """The subnet's validators and miners at one block, as `grail status --json` prints them."""

    block: int
    window: int
    cap: int
    validators: list[dict[str, str | int | None]]
    validators_agree: bool | None
    miners: list[MinerStatus]
    market: WindowMarket | None  # of the newest report
    forecasts: list[Forecast]  # for a newcomer


@dataclass(frozen=True)
class _ValidatorReports:
    """A validator's recent reports, and its weights on chain."""

    neuron: Neuron
    reports: list[Report]  # oldest first
    earlier: list[Report]  # newest first, and read only to stand in for undecided windows
    on_chain: dict[int, float]  # by UID
    problem: str | None


def read_status(
    subnet: Subnet, hotkey: str | None, work: int | None = None, trainer: str | None = None
) -> Status:
    """Read the status of one hotkey, or of every miner that has sealed a window.

    `work` is an output to forecast. `trainer` is by default the subnet's owner.
    """
    block, constants = subnet.chain.finalized(), subnet.constants
    neurons, records = subnet.chain.metagraph(block).neurons, subnet.commitments(block)
    if hotkey and hotkey not in neurons:
        raise ConfigError(f"{hotkey!r:.60} is not registered on this subnet: check the address")
    validators = _read_validators(subnet, block)
    reporting = [validator for validator in validators if validator.reports]
    audited = {audit.hotkey for v in reporting for report in v.reports for audit in report.miners}
    shown = (
        [hotkey] if hotkey else [h for h in neurons if h in audited or _last_seal(records.get(h))]
    )
    newest = reporting[0].reports[-1] if reporting else None
    market = _read_market(subnet, newest, trainer, block) if newest else None
    if work is not None and not market:
        raise ConfigError("--work needs a validator's report under revision 2, and there is none")
    miners = [
        _miner_status(neurons[h], _last_seal(records.get(h)), validators, constants, block, work)
        for h in shown
    ]
    outputs = [share * market.demand for share in _NEWCOMER_SHARES] if market else []
    opinions = [miner.validators_agree for miner in miners if miner.validators_agree is not None]
    return Status(
        block=block,
        window=constants.window_at(block),
        cap=_cap(newest, constants),
        validators=[
            {
                "hotkey": v.neuron.hotkey,
                "uid": v.neuron.uid,
                "stake": v.neuron.stake,
                "last_report": v.reports[-1].window if v.reports else None,
                "problem": v.problem,
            }
            for v in validators
        ],
        validators_agree=all(opinions) if opinions else None,
        miners=sorted(miners, key=lambda miner: (-miner.expected_weight, miner.uid)),
        market=market,
        forecasts=_forecasts(market, outputs if work is None else [work]),
    )


def _read_market(
    subnet: Subnet, report: Report, trainer: str | None, block: int
) -> WindowMarket | None:
    if not report.market:
        return None
    trainer = trainer or subnet.chain.metagraph(block).owner_hotkey
    record = subnet.commitment(trainer, block)
    bucket = subnet.store.open(record.credentials) if record else None
    return WindowMarket.of(report, find_grades(bucket, trainer, report.window) if bucket else None)


def _cap(report: Report | None, constants: Constants) -> int:
    """Return the most rollouts that count in a window."""
    market = report.market if report else None
    return constants.max_groups * market.group_size if market else constants.rollout_cap


def _forecasts(
    market: WindowMarket | None, outputs: Sequence[float], in_place_of: float = 0
) -> list[Forecast]:
    works = sorted({round(output) for output in outputs} - {0})
    return [Forecast(w, market.weight_for(w, in_place_of)) for w in works] if market else []


def _read_validators(subnet: Subnet, block: int) -> list[_ValidatorReports]:
    """Read each validator's reports, and return them by falling stake."""
    constants, records = subnet.constants, subnet.commitments(block)
    neurons = subnet.chain.metagraph(block).neurons.values()
    validators = [n for n in neurons if n.validator_permit and n.hotkey in records]
    newest = range(constants.window_at(block), -1, -constants.window_blocks)
    late_blocks = _LATE_WINDOWS * constants.window_blocks

    def read(validator: Neuron) -> _ValidatorReports:
        bucket, problem = subnet.store.open(records[validator.hotkey].credentials), None
        reports: list[Report] = []  # newest first, as are the earlier ones
        earlier: list[Report] = []
        for window in newest[: 2 * constants.history_windows + _LATE_WINDOWS]:
            age = (reports[0].window if reports else newest[0]) - window
            if not reports and age >= constants.history_blocks + late_blocks:
                break
            is_earlier = bool(reports) and age >= constants.history_blocks
            if is_earlier and (age >= 2 * constants.history_blocks or not _any_undecided(reports)):
                break
            try:
                report = read_report(bucket, validator.hotkey, window)
                revision_for(constants.preset, report.revision)  # or we cannot explain it
            except MissingObjectError:
                continue
            except GrailError as error:
                problem = f"its report of window {window}: {error}"
                break
            (earlier if is_earlier else reports).append(report)
        on_chain = subnet.chain.weights(validator.hotkey)
        return _ValidatorReports(validator, reports[::-1], earlier, on_chain, problem)

    return in_parallel(read, sorted(validators, key=lambda n: (-n.stake, n.uid)), _AT_ONCE)


def _any_undecided(reports: Sequence[Report]) -> bool:
    return any(audit.credit is None for report in reports for audit in report.miners)


def _last_seal(record: Commitment | None) -> int | None:
    seal = record.seal if record else None
    return seal.window if seal and seal.kind == SealKind.SUBMISSION else None


def _audit_in(report: Report, hotkey: str) -> MinerAudit | None:
    return next((audit for audit in report.miners if audit.hotkey == hotkey), None)


def _miner_status(
    neuron: Neuron,
    sealed: int | None,
    validators: Sequence[_ValidatorReports],
    constants: Constants,
    block: int,
    work: int | None,
) -> MinerStatus:
    reporting = [validator for validator in validators if validator.reports]
    hotkey, reports = neuron.hotkey, reporting[0].reports if reporting else []
    audits = {r.window: audit for r in reports if (audit := _audit_in(r, hotkey))}
    revision = revision_for(constants.preset, (reports[-1] if reports else constants).revision)

    def alike(some: Sequence[Report]) -> list[MinerAudit | None]:
        """Each revision has its own unit of credit, so a mean is of the newest one's windows."""
        return [_audit_in(r, hotkey) for r in some if r.revision == revision.constants.revision]

    recent, earlier = alike(reports), alike(reporting[0].earlier if reporting else ())
    credit = revision.mean_credit(
        [audit.credit for audit in recent if audit],
        len(recent),
        [audit.credit if audit else 0.0 for audit in earlier],
    )
    market = WindowMarket.of(reports[-1], None) if reports else None
    rollouts = fmean(audit.claimed if audit else 0 for audit in recent) if market else credit
    newest = recent[-1] if recent else None
    supplied = newest.credit or 0 if newest and newest.share else 0
    failure = next((str(a.failure) for a in reversed(audits.values()) if a.failure), None)
    gated = reports[-1].gated.get(hotkey) if reports else None

    expected = _by_stake(reporting, lambda v: v.reports[-1].weights.get(hotkey, 0))
    voting = [v for v in validators if v.on_chain]
    cap = _cap(reports[-1] if reports else None, constants)
    if not reports and any(validator.problem for validator in validators):
        why = "No validator's recent reports can be read, so its audits are unknown."
    elif not reports:
        why = "No validator has published a recent report, so its audits are unknown."
    elif gated is not None:
        minutes = max(0, gated - block) * constants.block_seconds // 60
        why = f"No weight until window {gated}, in {minutes} min: it failed an audit ({failure})."
    elif not audits:
        why = f"No weight: it sealed none of the last {len(reports)} judged windows in time."
    else:
        why = (
            _selling(credit, market)
            if market
            else _earning(credit, expected, reports[-1], revision)
        )
        if former := len(reports) - len(recent):
            why += f" Its weight still has the pay of {former} windows of another revision."
        if missed := len(reports) - len(audits):
            why += f" It did not seal {missed} of {len(reports)} windows, which count as 0."
    return MinerStatus(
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
        to_cap=max(0, cap - rollouts),
        expected_weight=expected,
        chain_weight=_by_stake(voting, lambda v: v.on_chain.get(neuron.uid, 0)),
        validators_agree=_agree(hotkey, reporting, constants.rollout_cap),
        explanation=why,
        forecasts=_forecasts(market, [credit, 2 * credit] if work is None else [work], supplied),
    )


def _by_stake(
    validators: Sequence[_ValidatorReports], weight: Callable[[_ValidatorReports], float]
) -> float:
    stakes = [max(1, validator.neuron.stake) for validator in validators]
    return fmean(map(weight, validators), stakes) if validators else 0.0


def _selling(credit: float, market: WindowMarket) -> str:
    credited = f"Its mean credit is {credit:,.0f} work a window."
    if market.supply <= market.demand:
        return f"{credited} Supply is within demand, up to which work has a fixed price."
    pool = f"miners share the {1 - market.burn:.0%} that is not burned, by their credit"
    return f"{credited} Supply is over demand, so {pool}."


def _earning(credit: float, weight: float, report: Report, revision: Revision) -> str:
    cap, burn = revision.constants.rollout_cap, revision.constants.burn
    credited = f"Its mean credit is {credit:,.0f} rollouts a window, and the cap is {cap:,}."
    if weight < _SMALLEST_WEIGHT * max(report.weights.values(), default=1):
        return f"{credited} Its weight rounds to 0 on chain."
    if credit >= cap:
        return f"{credited} Miners at the cap share the {1 - burn:.0%} that is not burned."
    share = (credit / cap) ** revision.constants.exponent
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
        Rejection(
            check, counts[check], window, b.value, b.limit, str(b), REMEDIES.get(check, _UNKNOWN)
        )
        for check, (window, b) in sorted(newest.items(), key=lambda item: -counts[item[0]])
    ]


def _agree(hotkey: str, reporting: Sequence[_ValidatorReports], cap: int) -> bool | None:
    """Return whether validators agree on each window that several have decided, if any."""
    by_window = defaultdict(list)
    for report in (report for validator in reporting for report in validator.reports):
        if (audit := _audit_in(report, hotkey)) and audit.credit is not None:
            scale = audit.credit if report.market else cap
            by_window[report.window].append((audit.credit, scale, bool(audit.failure)))
    opinions = []
    for decided in by_window.values():
        if len(decided) > 1:
            credits, scales, failures = zip(*decided, strict=True)
            is_close = max(credits) - min(credits) <= _AGREEING_CREDIT * max(scales)
            opinions.append(is_close and len(set(failures)) == 1)
    return all(opinions) if opinions else None
