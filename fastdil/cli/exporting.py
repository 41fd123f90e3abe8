"""The command that writes a run for other runtimes."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastdil.cli.options import one_split
from fastdil.workflow.reporting import log


def export(
    run: Annotated[Path, Argument(help="A run folder.")],
    out: Annotated[Path, Option(help="The .onnx file to write.")],
    split: Annotated[list[int] | None, Option(help="Which run of a cross-validation.")] = None,
    streaming: Annotated[
        bool, Option("--streaming", help="For a causal run: take chunks, and a state that links them.")
    ] = False,
) -> None:
    """Write a run as ONNX, with its class names and preprocessing."""
    from fastdil.workflow.exporting import export

    export(run, out, split=one_split(split), streaming=streaming)
    log.info(f"wrote {out}")
