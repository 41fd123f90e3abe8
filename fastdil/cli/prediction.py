"""The command that labels frames."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from fastdil.cli.options import Backend, Device, Graphs, Precision, given, one_split, with_settings
from fastdil.workflow.reporting import log
from fastdil.workflow.runs.settings import Settings, hidden_fields


@with_settings(Settings, hidden_fields())
def predict(
    context: Context,
    model: Annotated[Path, Argument(help="A run folder, a cross-validation, or a .model file.")],
    inputs: Annotated[
        list[Path],
        Argument(help="A data folder, for its test videos; or recordings or .npy files, or folders of them."),
    ],
    out: Annotated[Path, Option(help="The folder for the predictions.")],
    split: Annotated[
        list[int] | None,
        Option(help="Which split to use.", show_default="the run's, or all of a cross-validation"),
    ] = None,
    sample_rate: Annotated[
        int | None, Option(help="Use every Nth frame.", show_default="the run's; else 1, or 2 for 50salads")
    ] = None,
    mapping: Annotated[
        Path | None, Option(help="The class names of a .model file, as in mapping.txt.")
    ] = None,
    format: Annotated[
        list[str] | None,
        Option(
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
    backend: Backend = "auto",
    graphs: Graphs = True,
    precision: Precision = "float32",
    **built_with: Any,
) -> None:
    """Write a label for every frame."""
    from fastdil.workflow.prediction import predict

    written = predict(**given(context.params | {"split": one_split(split)}))
    log.info(f"wrote {len(written)} predictions to {out}")
