"""The command that trains a refiner."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastdil.cli.options import (
    Backend,
    Background,
    Data,
    Device,
    Graphs,
    Out,
    Resume,
    given,
    with_settings,
)
from fastdil.cli.training import Jobs, run_and_show
from fastdil.workflow.runs.refiner_settings import MODEL_FILE_OPTIONS, RefinerSettings
from fastdil.workflow.runs.settings import Settings


@with_settings(Settings, MODEL_FILE_OPTIONS)
@with_settings(RefinerSettings)
def refine(
    run: Annotated[
        Path, Argument(help="The backbone: a finished run or a .model file, which stays as it is.")
    ],
    data: Data,
    out: Out,
    split: Annotated[
        list[str] | None,
        Option(metavar="N|all", help="Which runs of a cross-validation. Repeat it, or pass all."),
    ] = None,
    resume: Resume = False,
    background: Background = None,
    device: Device = "auto",
    backend: Backend = "auto",
    graphs: Graphs = True,
    jobs: Jobs = None,
    **settings: Any,
) -> None:
    """Train a Temporal Segment Transformer that corrects a run's segments, then print the scores of both."""
    from fastdil.workflow.refinement import refining

    settings = given(settings)
    command = refining(run, settings)
    options: dict[str, Any] = {"resume": resume, "background": background, "jobs": jobs}
    options |= {"device": device, "backend": backend, "graphs": graphs}
    run_and_show(command, data, out, split, **options, **settings)
