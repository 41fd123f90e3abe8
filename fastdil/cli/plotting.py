"""The command that draws."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fastdil.cli.options import Background, Data
from fastdil.workflow.reporting import log


def plot(
    data: Data,
    predictions: Annotated[list[Path], Argument(help="Folders of predictions, or run folders.")],
    out: Annotated[Path, Option(help="The picture to write: .png, .pdf, .svg and so on.")],
    split: Annotated[
        int | None, Option(help="The split whose test videos are drawn.", show_default="the run's, or 1")
    ] = None,
    video: Annotated[
        list[str] | None, Option(help="A video to draw; repeat it.", show_default="the first 6")
    ] = None,
    name: Annotated[list[str] | None, Option(help="A caption for each folder, in their order.")] = None,
    fps: Annotated[float | None, Option(help="Labels per second, for an axis in seconds.")] = None,
    background: Background = None,
) -> None:
    """Draw the true and the predicted segments as colour bars."""
    from fastdil.workflow.plotting import plot

    plot(data, predictions, out, split=split, videos=video, names=name, fps=fps, background=background)
    log.info(f"wrote {out}")
