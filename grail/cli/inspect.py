"""`grail status`, `grail export` and `grail report`. None needs a wallet."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from grail.cli.options import Config, Device, Json, LocalDir, Output
from grail.cli.placing import place
from grail.cli.settings import Settings, VerifySettings
from grail.cli.sources import load_settings
from grail.protocol.errors import ConfigError
from grail.runtime.files import expand_home
from grail.telemetry.logs import printable

app = typer.Typer()


@app.command()
def status(
    hotkey: Annotated[str | None, Option(metavar="ADDRESS", help="Only this miner.")] = None,
    as_json: Json = False,
    local_dir: LocalDir = None,
    config: Config = None,
) -> None:
    """Explain what each miner earns, from the chain and the validators' reports."""
    settings = _or_last_run(load_settings(Settings, config, local_dir=local_dir))
    from grail.cli.connect import connect_reader
    from grail.cli.status import status_lines
    from grail.localnet.plan import RunFolder
    from grail.ops.status.standing import read_status

    found = read_status(connect_reader(settings), hotkey and hotkey.strip())
    if as_json:
        print(json.dumps(asdict(found)))
        return
    labels = RunFolder(settings.local_dir).labels() if settings.local_dir else {}
    for line in status_lines(found, labels):
        print(printable(line))


@app.command()
def export(
    output: Output,
    windows: Annotated[int, Option(min=1, max=14, help="The newest sealed windows to take.")] = 2,
    groups: Annotated[int | None, Option(min=1, help="The most of each miner's window.")] = None,
    local_dir: LocalDir = None,
    device: Device = None,
    config: Config = None,
) -> None:
    """Verify sealed groups, and write those that pass as a Parquet data set."""
    settings = _or_last_run(
        load_settings(VerifySettings, config, local_dir=local_dir, device=device)
    )
    from grail.cli.connect import connect_reader, open_feed
    from grail.model.language_model import LanguageModel
    from grail.ops.export import export_groups

    subnet = connect_reader(settings)
    constants, model = subnet.constants, LanguageModel(place(settings))
    newest = constants.window_at(subnet.chain.finalized() - constants.audit_offset)
    chosen = range(newest, 0, -constants.window_blocks)[:windows][::-1]
    counts = export_groups(subnet, open_feed(settings, subnet), model, chosen, groups, output)
    print(
        f"Wrote {counts['groups']} groups of {len(chosen) - counts['skipped']} windows. "
        f"{counts['rejected']} groups did not verify."
    )


@app.command()
def report(
    directory: Annotated[Path, Argument(metavar="DIR", help="The --dir of a grail localnet.")],
    output: Output,
    device: Device = None,
    config: Config = None,
) -> None:
    """Write a run as one self-contained page of HTML."""
    settings = load_settings(VerifySettings, config, device=device)
    from grail.cli.report import write_report
    from grail.localnet.plan import RunFolder

    write_report(RunFolder(expand_home(directory).absolute()), place(settings), output)


def _or_last_run(settings: Settings) -> Settings:
    """With no network named, the run that `make demo` last wrote here."""
    if settings.local_dir or settings.netuid:
        return settings
    from grail.localnet.plan import PLAN_FILE

    runs = [plan.parent for plan in Path("runs").glob(f"*/{PLAN_FILE}")]
    if not runs:
        raise ConfigError("no network to read: set NETUID, or pass --local-dir for a local one")
    last = max(runs, key=lambda run: run.stat().st_mtime)
    print(printable(f"NETUID is not set, so this is the local network in {last}."), file=sys.stderr)
    return settings.model_copy(update={"local_dir": last.absolute()})
