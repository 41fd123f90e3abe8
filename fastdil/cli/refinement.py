"""The command that trains a refiner."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from fastdil.cli.options import Background, Data, Device, Out, Resume, split_option, with_settings
from fastdil.cli.training import run_and_show
from fastdil.workflow.runs.refiner_settings import RefinerSettings


@with_settings(RefinerSettings)
def refine(
    run: Annotated[Path, Argument(help="The finished run of the backbone, which stays as it is.")],
    data: Data,
    out: Out,
    split: Annotated[str | None, split_option("The split, by default the run's; all refines each.")] = None,
    resume: Resume = False,
    background: Background = None,
    device: Device = "auto",
    **settings: Any,
) -> None:
    """Train a Temporal Segment Transformer that corrects a run's segments, then print its scores."""
    from fastdil.workflow.refinement import refining

    run_and_show(
        refining(run), data, out, split, resume=resume, background=background, device=device, **settings
    )
