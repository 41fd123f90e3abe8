"""The `fastdil` command. Each subcommand imports its libraries when it runs."""

import io
import re
import sys
from typing import Annotated

import typer

import fastdil
from fastdil.cli import evaluation, exporting, info, plotting, prediction, preparation, training
from fastdil.cli.options import with_plain_errors
from fastdil.cli.output import report_to_terminal, show_error
from fastdil.workflow.reporting import InputError, PeerError

# On the CPU, torch reports a failed allocation as a plain RuntimeError.
_OUT_OF_MEMORY = re.compile(
    "out of memory|not enough memory|can't allocate memory|bad_alloc|size calculation overflowed"
)

app = typer.Typer(
    help="Label every frame of a recording with its action. `fastdil demo` shows how.",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for _name, _command in {
    "demo": training.demo,
    "prepare": preparation.prepare,
    "train": training.train,
    "refine": training.refine,
    "predict": prediction.predict,
    "eval": evaluation.evaluate,
    "plot": plotting.plot,
    "export": exporting.export,
    "info": info.info,
}.items():
    app.command(_name)(with_plain_errors(_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fastdil {fastdil.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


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
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        show_error(
            "out of memory; use shorter videos, or train a new run with a smaller --width or --batch-size"
        )
        sys.exit(1)
