"""The command that labels frames."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastdil.cli.options import Device, given, with_settings
from fastdil.workflow.reporting import log
from fastdil.workflow.runs.settings import Settings, hidden_fields


@with_settings(Settings, hidden_fields())
def predict(
    model: Annotated[Path, Argument(help="A run folder, or a .model file.")],
    inputs: Annotated[
        list[Path],
        Argument(help="A data folder, for its test videos; or recordings or .npy files, or folders of them."),
    ],
    out: Annotated[Path, Option(help="The folder for the predictions.")],
    split: Annotated[
        int | None, Option(help="The data folder's split.", show_default="the run's, or 1")
    ] = None,
    sample_rate: Annotated[
        int | None, Option(help="Use every Nth frame.", show_default="the run's; else 1, or 2 for 50salads")
    ] = None,
    mapping: Annotated[
        Path | None, Option(help="The class names of a .model file, as in mapping.txt.")
    ] = None,
    formats: Annotated[
        list[str] | None,
        Option(
            "--format",
            metavar="csv|srt|eaf",
            help="Also write the segments in seconds; repeat it for several.",
        ),
    ] = None,
    fps: Annotated[float | None, Option(help="Labels per second, if the input does not tell.")] = None,
    segments: Annotated[
        bool, Option("--segments", help="Also write the segments, in frames, to <id>.json.")
    ] = False,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Also write (K,T) probabilities to <id>.probabilities.npy.")
    ] = False,
    device: Device = "auto",
    **built_with: Any,
) -> None:
    """Write a label for every frame. The Model options are for a .model file that does not record them."""
    from fastdil.workflow.prediction import predict

    options = {"split": split, "sample_rate": sample_rate, "mapping": mapping, **given(built_with)}
    written = predict(
        model,
        inputs,
        out,
        format=formats or (),
        fps=fps,
        segments=segments,
        probabilities=probabilities,
        device=device,
        **options,
    )
    log.info(f"wrote {len(written)} predictions to {out}")
