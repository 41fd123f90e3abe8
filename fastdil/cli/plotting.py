"""The command that draws."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from fastdil.cli.options import Background, Data, one_split
from fastdil.workflow.reporting import log


def plot(
    context: Context,
    data: Data,
    predictions: Annotated[list[Path], Argument(help="Folders of predictions, or run folders.")],
    out: Annotated[Path, Option(help="The picture to write: .png, .pdf, .svg and so on.")],
    split: Annotated[
        list[int] | None,
        Option(help="The split whose test videos are drawn.", show_default="the run's, or all"),
    ] = None,
    videos: Annotated[
        list[str] | None, Option("--video", help="A video to draw; repeat it.", show_default="the first 6")
    ] = None,
    names: Annotated[
        list[str] | None, Option("--name", help="A caption for each folder, in their order.")
    ] = None,
    fps: Annotated[
        float | None,
        Option(help="Labels per second, for an axis in seconds.", show_default="that of prepared data"),
    ] = None,
    background: Background = None,
    start: Annotated[
        float | None, Option(help="Draw from this second, or frame if the rate is unknown.")
    ] = None,
    end: Annotated[float | None, Option(help="Draw up to this one.")] = None,
    confidence: Annotated[bool, Option("--confidence", help="Show how sure each prediction is.")] = False,
    confusion: Annotated[bool, Option("--confusion", help="Draw which classes are taken for which.")] = False,
    learning_curve: Annotated[
        bool, Option("--learning-curve", help="Draw each run's loss and scores over its epochs.")
    ] = False,
) -> None:
    """Draw the true and the predicted segments as colour bars, a confusion matrix or learning curves."""
    from fastdil.workflow.plotting import plot

    plot(**context.params | {"split": one_split(split)})
    log.info(f"wrote {out}")
