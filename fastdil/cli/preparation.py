"""The command that makes a data folder from recordings."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from fastdil.cli.options import Device
from fastdil.workflow.data.record import DEFAULT_IMAGE_MODEL, DEFAULT_VIDEO_FPS, Decimal, Poses, TimeUnit
from fastdil.workflow.recordings.options import (
    DEFAULT_IMAGE_FPS,
    LabelUnit,
    Overlaps,
    Points,
    Spellings,
    Unlabelled,
    WithoutLabels,
)


def _tables(help_text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help_text, rich_help_panel="Tables", **more)


def _videos(help_text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help_text, rich_help_panel="Videos", **more)


def _labels(help_text: str, *names: str, **more: Any) -> Any:
    return Option(*names, help=help_text, rich_help_panel="Labels", **more)


def prepare(
    context: Context,
    recordings: Annotated[list[Path], Argument(help="Videos, tables or .npy files, or folders of them.")],
    labels: Annotated[
        Path, Option(help="A table with a column that names the recording, or a folder with a file for each.")
    ],
    out: Annotated[Path, Option(help="The data folder to create or renew. It remembers its options.")],
    fps: Annotated[
        float | None,
        Option(
            help="Frames a second to sample at. For rows with no clock and no --row-fps, their own rate.",
            show_default=f"videos: {DEFAULT_VIDEO_FPS:g}; tables: their own",
        ),
    ] = None,
    folds: Annotated[
        int | None, Option(help="Splits for cross-validation; 1 trains on everything.", show_default="5")
    ] = None,
    group_by: Annotated[
        str | None,
        Option(
            help="Keeps a subject's recordings in one fold: a column of the labels, "
            r"or a pattern that finds the subject in a file's name, such as 'mouse\d+'."
        ),
    ] = None,
    image_model: Annotated[
        str | None, _videos("A transformers model, by name or folder.", show_default=DEFAULT_IMAGE_MODEL)
    ] = None,
    image_fps: Annotated[
        float | None,
        _videos("Pictures a second that the image model sees.", show_default=f"{DEFAULT_IMAGE_FPS:g}"),
    ] = None,
    motion: Annotated[
        bool | None, _videos("Add features of motion.", "--motion/--no-motion", show_default="on")
    ] = None,
    crop: Annotated[
        str | None, _videos("Use only this part, in pixels from the top left.", metavar="X,Y,WIDTH,HEIGHT")
    ] = None,
    device: Device = "auto",
    row_fps: Annotated[
        float | None, _tables("The rate of rows that have no time column, so that --fps can resample them.")
    ] = None,
    time_column: Annotated[
        str | None, _tables("The column that times the rows; '' for none.", show_default="by its name")
    ] = None,
    time_unit: Annotated[TimeUnit | None, _tables("If the time column's name does not tell it.")] = None,
    time_from_start: Annotated[
        bool | None, _tables("Count each table's time from its first row.", "--time-from-start")
    ] = None,
    decimal: Annotated[
        Decimal | None, _tables("The decimal mark, where 1.000 could mean two things.")
    ] = None,
    ignore_columns: Annotated[
        list[str] | None,
        _tables("A column that is no feature, or a pattern with *; repeat it.", "--ignore-column"),
    ] = None,
    keep_columns: Annotated[
        list[str] | None,
        _tables("A feature that looks like labels or a counter; repeat it.", "--keep-column"),
    ] = None,
    differences: Annotated[
        bool | None, _tables("Add each column's change from frame to frame.", "--differences")
    ] = None,
    poses: Annotated[
        Poses | None,
        _tables(
            "relative: distances and speeds of tracked points. position: places too. raw: as they are.",
            show_default="relative, where points are recognised",
        ),
    ] = None,
    identities: Annotated[
        bool | None,
        _tables(
            "Give each animal features of its own, for labels that say who does something.",
            "--identities/--no-identities",
            show_default="on with --subject",
        ),
    ] = None,
    label_column: Annotated[
        list[str] | None,
        _labels("The column of labels; repeat it for 0/1 columns of behaviours.", show_default="by its name"),
    ] = None,
    id_column: Annotated[
        str | None, _labels("The column that names each row's recording.", show_default="by its values")
    ] = None,
    where: Annotated[
        list[str] | None, _labels("Use only such rows, as of one rater; repeat it.", metavar="COLUMN=VALUE")
    ] = None,
    label_unit: Annotated[
        LabelUnit | None, _labels("What the numbers for start and end count.", show_default="s")
    ] = None,
    subjects: Annotated[
        list[str] | None, _labels("Whose labels to use; repeat it to merge.", "--subject")
    ] = None,
    tiers: Annotated[list[str] | None, _labels("The ELAN tier to use; repeat it to merge.", "--tier")] = None,
    unlabelled: Annotated[
        Unlabelled | None,
        _labels(
            "Time with no label is a class, or is left out of loss and scores.", show_default="background"
        ),
    ] = None,
    overlaps: Annotated[
        Overlaps | None, _labels("The interval that starts later wins, or the two form a class.")
    ] = None,
    points: Annotated[Points | None, _labels("Leave point events out, or give each one frame.")] = None,
    spellings: Annotated[
        Spellings | None, _labels("Labels such as Walk and walk are one class, or stay apart.")
    ] = None,
    cut_outside: Annotated[
        bool | None, _labels("Cut intervals that go past their recording's start or end.", "--cut-outside")
    ] = None,
    without_labels: Annotated[
        WithoutLabels | None, _labels("Leave recordings with no label out, or keep them as unlabelled time.")
    ] = None,
) -> None:
    """Make a data folder from your own videos or tables, and their labels."""
    from fastdil.workflow.preparation import prepare

    # A list that was not given arrives empty. Left out, it stays as the folder remembers it.
    prepare(**{name: value for name, value in context.params.items() if value not in ((), [])})
