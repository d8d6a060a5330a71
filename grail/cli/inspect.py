"""`grail status`, `grail verify`, `grail export` and `grail report`. None needs a wallet."""

import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from grail.cli.options import Config, Device, Json, LocalDir, Output
from grail.cli.settings import Settings, VerifySettings, load_settings
from grail.protocol.errors import ConfigError
from grail.runtime.files import expand_home
from grail.telemetry.logs import printable

if TYPE_CHECKING:
    from grail.ops.market import WindowMarket
    from grail.ops.status import Forecast, MinerStatus, Status

app = typer.Typer()

_AGREEMENT = {True: "agree", False: "DISAGREE", None: "have no window in common to compare"}


@app.command()
def status(
    hotkey: Annotated[str | None, Option(metavar="ADDRESS", help="Only this miner.")] = None,
    work: Annotated[
        int | None, Option(min=1, max=2**48, help="Forecast the weight of this much work a window.")
    ] = None,
    as_json: Json = False,
    local_dir: LocalDir = None,
    config: Config = None,
) -> None:
    """Show the market, and explain what each miner earns, from what nodes have published."""
    settings = _or_last_run(load_settings(Settings, config, local_dir=local_dir))
    from grail.localnet.plan import RunFolder
    from grail.node.connect import connect_reader
    from grail.ops.status import read_status

    found = read_status(
        connect_reader(settings), hotkey and hotkey.strip(), work, settings.trainer_hotkey
    )
    if as_json:
        print(json.dumps(asdict(found)))
        return
    labels = RunFolder(settings.local_dir).labels() if settings.local_dir else {}
    for line in _status_lines(found, labels):
        print(printable(line))


def verify(
    file: Annotated[
        Path, Argument(help="A submission's folder, manifest or part, or a v5 parquet file.")
    ],
    model: Annotated[str, Option(help="The checkpoint's folder, or a Hugging Face model's name.")],
    policy: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="The checkpoint's manifest.json, or for parquet metadata.json."
        ),
    ] = None,
    challenge: Annotated[
        str, Option(metavar="HEX", help="Picks the positions that are checked.")
    ] = "00",
    as_json: Json = False,
    device: Device = None,
    config: Config = None,
) -> None:
    """Re-check a submission offline. Exits 1 if a check fails, 2 if it is unreadable."""
    settings = load_settings(VerifySettings, config, device=device)
    try:
        randomness = bytes.fromhex(challenge.removeprefix("0x"))
    except ValueError:
        raise ConfigError("--challenge is not hex: give the challenge of a report") from None
    from grail.generate.transcript import Turn, transcript_lines
    from grail.ops.verify import verify_file

    found = verify_file(file, model, policy, randomness, settings, settings.cache_dir)
    if as_json:
        print(json.dumps(found))
    else:
        if episode := found.get("episode"):
            print(f"group {episode['group']} slot {episode['slot']}, as it replays here:")
            turns = [Turn(**turn) for turn in episode["turns"]]
            print(*transcript_lines(turns, episode["ending"], sys.stdout.isatty()), "", sep="\n")
        sys.stdout.writelines(f"{printable(line)}\n" for line in _verify_lines(found))
    if found["failures"]:
        raise typer.Exit(1)


@app.command()
def export(
    context: typer.Context,
    output: Annotated[Path, Option("--output", "-o", help="Parquet, or JSON lines if *.jsonl.")],
    directory: Annotated[
        Path | None, Argument(metavar="[DIR]", help="The --dir of an offline run or a localnet.")
    ] = None,
    windows: Annotated[
        int, Option(min=1, max=100_000, help="The newest to take. Offline, by default every round.")
    ] = 2,
    groups: Annotated[int | None, Option(min=1, help="The most of each miner's window.")] = None,
    local_dir: LocalDir = None,
    device: Device = None,
    config: Config = None,
) -> None:
    """Write rollouts as a data set: the sealed groups that verify, or an offline run's."""
    if directory and local_dir:
        raise ConfigError("DIR and --local-dir both name a run: give one")
    settings = _or_last_run(
        load_settings(VerifySettings, config, local_dir=directory or local_dir, device=device)
    )
    from grail.ops.outputs import EXPORT, checked_output

    output = checked_output(output, EXPORT)
    from grail.model.language_model import LanguageModel
    from grail.node.connect import connect_reader, open_feed
    from grail.ops.export import export_groups, export_rounds, newest_sealed_windows
    from grail.trainer.experiment import is_offline_run

    if settings.local_dir and is_offline_run(settings.local_dir):
        source = context.get_parameter_source("windows")
        newest = windows if source and source.name == "COMMANDLINE" else None
        counts = export_rounds(settings.local_dir, newest, groups, output)
        print(f"Wrote {counts['groups']} groups of {counts['rounds']} rounds.")
        return
    subnet = connect_reader(settings)
    model, chosen = LanguageModel(settings.activate()), newest_sealed_windows(subnet, windows)
    counts = export_groups(subnet, open_feed(settings, subnet), model, chosen, groups, output)
    print(
        f"Wrote {counts['groups']} groups of {len(chosen) - counts['skipped']} windows. "
        f"{counts['rejected']} groups did not verify."
    )
    if counts["unchecked"]:
        print(
            f"{counts['unchecked']} are on the trainer's word, since their checkpoints are pruned."
        )


@app.command()
def report(
    directory: Annotated[
        Path, Argument(metavar="DIR", help="The --dir of an offline run or a localnet.")
    ],
    output: Output,
    device: Device = None,
    config: Config = None,
) -> None:
    """Write a run as one self-contained page of HTML."""
    settings = load_settings(VerifySettings, config, device=device)
    from grail.ops.outputs import REPORT, checked_output

    output, folder = checked_output(output, REPORT), expand_home(directory).absolute()
    from grail.localnet.plan import RunFolder
    from grail.localnet.results import write_report
    from grail.ops.offline_report import write_offline_report
    from grail.trainer.experiment import is_offline_run

    if is_offline_run(folder):
        write_offline_report(folder, output)
    else:
        write_report(RunFolder(folder), settings.activate(), output)


def _or_last_run(settings: Settings) -> Settings:
    """With no network named, choose the run that `grail localnet` last wrote here."""
    if settings.local_dir or settings.netuid:
        return settings
    from grail.localnet.plan import RunFolder

    if not (run := RunFolder.last_written(Path("runs"))):
        raise ConfigError("no network to read: set NETUID, or pass --local-dir for a local one")
    last = run.path
    print(printable(f"NETUID is not set, so this is the local network in {last}."), file=sys.stderr)
    return settings.model_copy(update={"local_dir": last.absolute()})


def _status_lines(status: "Status", names: Mapping[str, str]) -> Iterator[str]:
    reporting = sum(validator["last_report"] is not None for validator in status.validators)
    agreement = f". They {_AGREEMENT[status.validators_agree]}" if reporting > 1 else ""
    validators = f"Validators with reports: {reporting} of {len(status.validators)}{agreement}."
    yield f"Block {status.block}, window {status.window}. {validators}"
    for validator in status.validators:
        if validator["problem"]:
            yield f"Validator UID {validator['uid']} cannot be read: {validator['problem']}"
    if status.market:
        yield from ("", f"Market in window {status.market.window}")
        yield from _indented(_market_rows(status.market, status.forecasts))
    if not status.miners:
        yield "No miner has sealed a window."
    for miner in status.miners:
        yield ""
        yield " ".join(filter(None, (f"UID {miner.uid}", names.get(miner.hotkey), miner.hotkey)))
        yield from _indented(_miner_rows(miner, status.market is not None))


def _indented(rows: Iterator[tuple[str, str]]) -> Iterator[str]:
    return (f"  {label:<9}{text}" for label, text in rows)


def _market_rows(
    market: "WindowMarket", forecasts: Sequence["Forecast"]
) -> Iterator[tuple[str, str]]:
    demand = f"{market.supply / market.demand:.0%} of the demand of {market.demand:,}"
    yield "supply", f"{market.supply:,.0f} work, which is {demand}"
    if market.trained is None:
        yield "used", "unknown: the trainer has stored no grades of this window"
    if market.used_share is not None:
        yield "used", f"{market.used_share:.1%} of paid work was trained on"
    if market.flat_share is not None:
        yield "flat", f"{market.flat_share:.1%} of graded groups have equal rewards"
    yield "newcomer", _forecast_words(forecasts)


def _forecast_words(forecasts: Sequence["Forecast"]) -> str:
    return ", ".join(f"weight {each.weight:.3g} for {each.work:,} work" for each in forecasts)


def _miner_rows(miner: "MinerStatus", has_market: bool) -> Iterator[tuple[str, str]]:
    last = "never" if miner.last_sealed is None else f"last for window {miner.last_sealed}"
    expected = f"{miner.expected_weight:.4g} expected, " if miner.windows_judged else ""
    yield "weight", f"{expected}{miner.chain_weight:.4g} on chain"
    yield "why", miner.explanation
    if not miner.windows_judged:  # all else comes from reports
        yield "sealed", last
        return
    yield "sealed", f"{miner.windows_sealed} of {miner.windows_judged} judged windows, {last}"
    yield (
        "audits",
        f"{miner.accepted} accepted, {miner.rejected} rejected, {miner.undecided} undecided",
    )
    if not has_market:
        yield "to cap", f"{miner.to_cap:,.0f} rollouts a window"
    if miner.forecasts:
        yield "forecast", _forecast_words(miner.forecasts)
    for rejection in miner.rejections:
        times = "once," if rejection.count == 1 else f"{rejection.count} times, last"
        yield "rejected", f"{times} in window {rejection.window}: {rejection.message}"
        yield "remedy", rejection.remedy
    if miner.validators_agree is False:
        yield "note", "Validators disagree on it: re-check a submission with grail verify."


def _verify_lines(report: dict[str, Any]) -> Iterator[str]:
    for failure in report["failures"]:
        where = "" if failure["position"] is None else f", at token {failure['position']}"
        yield f"group {failure['group']} slot {failure['slot']}: {failure['message']}{where}"
        if failure["text"]:
            yield f"    {failure['text']}"
    yield f"{'check':<14}{'passed':>8}{'failed':>8}{'not run':>9}"
    for check, count in report["checks"].items():
        yield f"{check:<14}{count['passed']:>8}{count['failed']:>8}{count['skipped']:>9}"
    for note in report["notes"]:
        yield f"note: {note}"
    failed = len({(failure["group"], failure["slot"]) for failure in report["failures"]})
    yield f"{failed} of {report['rollouts']} rollouts failed a check."
