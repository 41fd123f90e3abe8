"""The `fastdil` command. Each subcommand imports its libraries when it runs."""

import io
import sys

import typer

from fastdil.cli import info, results, training
from fastdil.cli.output import report_to_terminal, show_error
from fastdil.workflow.reporting import InputError, PeerError

app = typer.Typer(
    help="Temporal action segmentation with MS-TCN and MS-TCN++ on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command()(training.demo)
app.command()(training.train)
app.command()(training.refine)
app.command()(results.predict)
app.command("eval")(results.evaluate)
app.command()(results.plot)
app.command()(info.info)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a narrow encoding must not lose the scores
    try:
        with report_to_terminal():
            app(arguments, prog_name="fastdil")
    except PeerError:
        sys.exit(1)
    except InputError as error:
        show_error(error)
        sys.exit(1)
    except OSError as error:
        path = error.filename2 or error.filename
        show_error(f"{path}: {error.strerror}" if path else error)
        sys.exit(1)
