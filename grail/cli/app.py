"""The root command. Each command imports its code only when run, so that --help is quick."""

import atexit
import gc
import logging
import os
import sys
from typing import Annotated

import typer
from typer import Option

from grail import __version__
from grail.cli import bench, calibrate, checkpoint, env, evaluate, inspect, localnet, roles, sft
from grail.protocol.errors import ConfigError, GrailError
from grail.runtime.process import end_with_parent
from grail.runtime.signals import exit_on_sigterm, interrupt_main_thread
from grail.telemetry.logs import configure_logging, printable

app = typer.Typer(
    help="Verifiable RL post-training of language models, as a Bittensor subnet.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,  # they can show local variables, and so secrets
    rich_markup_mode=None,
)

app.command(epilog=localnet.EPILOG)(localnet.localnet)
app.command()(inspect.verify)
app.command()(calibrate.calibrate)
app.add_typer(roles.app)
app.command()(sft.sft)
app.add_typer(inspect.app)
app.add_typer(env.app)
app.add_typer(evaluate.app)
app.add_typer(checkpoint.app, name="checkpoint")
app.add_typer(bench.app, name="bench")


def _version_flag(is_given: bool) -> None:
    if is_given:
        version()
        raise typer.Exit


@app.callback()
def common(
    context: typer.Context,
    verbose: Annotated[int, Option("--verbose", "-v", count=True, help="Log more.")] = 0,
    exit_with_stdin: Annotated[bool, Option("--exit-with-stdin", hidden=True)] = False,
    _: Annotated[
        bool, Option("--version", callback=_version_flag, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Set up logging, before any command."""
    command = context.invoked_subcommand or "grail"
    usual = logging.INFO if command in ("mine", "validate", "train", "sft") else logging.WARNING
    configure_logging(command, max(logging.DEBUG, usual - 10 * verbose))
    if exit_with_stdin:
        end_with_parent(interrupt_main_thread)


@app.command()
def version() -> None:
    """Print the version."""
    print(f"grail {__version__}")


def main() -> None:
    """Run the command, and turn an error of ours into one line and an exit status."""
    exit_on_sigterm()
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
