"""The commands and their flags. Each imports its code only when run, so that --help is quick."""

import atexit
import gc
import logging
import os
import signal
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Annotated

import typer
from typer import Argument, Option

from grail import __version__
from grail.cli import bench, checkpoint, inspect, roles
from grail.cli import env as environments
from grail.cli.engine_options import EngineFlag, EngineUrls
from grail.cli.options import Config, Data, Device, Env, Json, Model
from grail.cli.settings import CalibrateSettings, LocalnetSettings, VerifySettings
from grail.cli.sources import load_settings
from grail.localnet.catalogue import CHEATS
from grail.protocol.errors import ConfigError, GrailError
from grail.telemetry.logs import configure_logging, printable

app = typer.Typer(
    help="Verifiable RL post-training of language models, as a Bittensor subnet.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they can show local variables, and so secrets
    rich_markup_mode=None,
)

app.add_typer(roles.app)
app.add_typer(inspect.app)
app.add_typer(environments.app)
app.add_typer(checkpoint.app, name="checkpoint")
app.add_typer(bench.app, name="bench")


@app.callback()
def common(
    context: typer.Context,
    verbose: Annotated[int, Option("--verbose", "-v", count=True, help="Log more.")] = 0,
    exit_with_stdin: Annotated[bool, Option("--exit-with-stdin", hidden=True)] = False,
) -> None:
    command = context.invoked_subcommand or "grail"
    usual = logging.INFO if command in ("mine", "validate", "train") else logging.WARNING
    configure_logging(command, max(logging.DEBUG, usual - 10 * verbose))
    if exit_with_stdin:
        threading.Thread(target=_terminate_at_end_of_input, daemon=True).start()


@app.command(epilog="\b\nCheats:\n" + "\n".join(f"  {k:<14} {v}" for k, v in CHEATS.items()))
def localnet(
    directory: Annotated[
        Path | None,
        Option(
            "--dir", metavar="DIR", help="Holds the run, and resumes it. [default: runs/seed-S]"
        ),
    ] = None,
    windows: Annotated[int, Option(min=1, max=100_000, help="Windows to mine in all.")] = 14,
    seed: Annotated[
        int | None, Option(min=0, max=2**32, help="Fixes keys and randomness. [default: 0]")
    ] = None,
    model: Model = None,
    env: Env = None,
    data: Data = None,
    miners: Annotated[int | None, Option(min=0, max=32, help="Honest miners. [default: 2]")] = None,
    cheat: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Add a cheating miner; repeatable. [default: best-of-n]"),
    ] = None,
    no_cheats: Annotated[bool, Option("--no-cheats", help="Honest miners only.")] = False,
    engine: EngineFlag = None,
    engine_url: EngineUrls = None,
    device: Device = None,
    config: Config = None,
) -> None:
    """Run a whole subnet on this machine."""
    if cheat and no_cheats:
        raise ConfigError("--cheat and --no-cheats contradict each other: give one")
    settings = load_settings(
        LocalnetSettings,
        config,
        train_model_id=model,
        env_id=env,
        env_data=data,
        device=device,
        pipeline_backend=engine,
        pipeline_url=engine_url or None,
    )
    from grail.cli.localnet import run_localnet

    run_localnet(settings, directory, windows, seed, miners, [] if no_cheats else cheat or None)


@app.command()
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
    from grail.cli.verify import run_verify

    if not run_verify(settings, file, model, policy, randomness, as_json):
        raise typer.Exit(1)


@app.command()
def calibrate(
    model: Model = None,
    engine: EngineFlag = None,
    engine_url: EngineUrls = None,
    device: Device = None,
    env: Env = None,
    data: Data = None,
    temperature: Annotated[float | None, Option(help="The policy's. [default: 0.7]")] = None,
    max_tokens: Annotated[int | None, Option(help="The longest completion. [default: 256]")] = None,
    rollouts: Annotated[int, Option(min=1, max=10**6, help="Honest rollouts in all.")] = 960,
    seed: Annotated[int, Option(min=0, max=2**32, help="Picks the rollouts.")] = 0,
    no_cheats: Annotated[bool, Option("--no-cheats", help="Honest set-ups only.")] = False,
    as_json: Json = False,
    config: Config = None,
) -> None:
    """Measure honest drift and cheats, and propose tolerances."""
    settings = load_settings(
        CalibrateSettings,
        config,
        train_model_id=model,
        env_id=env,
        env_data=data,
        device=device,
        pipeline_backend=engine,
        pipeline_url=engine_url or None,
        gen_temperature=temperature,
        gen_max_tokens=max_tokens,
    )
    from grail.cli.calibrate import run_calibrate

    run_calibrate(settings, rollouts, seed, not no_cheats, as_json)


@app.command()
def version() -> None:
    """Print the version."""
    print(f"grail {__version__}")


def main() -> None:
    signal.signal(signal.SIGTERM, _exit_cleanly)
    atexit.register(gc.freeze)  # collecting torch's modules would delay the exit by a second
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # On a CPU, oneDNN keeps kernels for 1,024 shapes, which is most of a GB. Ours seldom recur.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "32")
    try:
        app(prog_name="grail")
    except (GrailError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ConfigError) else 1)


def _exit_cleanly(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)


def _terminate_at_end_of_input() -> None:
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)
