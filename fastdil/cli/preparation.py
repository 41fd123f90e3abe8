"""The command that makes a data folder from recordings."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastdil.cli.options import Device, with_settings
from fastdil.workflow.recordings.options import Options


@with_settings(Options)
def prepare(
    recordings: Annotated[list[Path], Argument(help="Videos, tables or .npy files, or folders of them.")],
    labels: Annotated[
        Path, Option(help="A table with a column that names the recording, or a folder with a file for each.")
    ],
    out: Annotated[Path, Option(help="The data folder to create or renew. It remembers its options.")],
    device: Device = "auto",
    **options: Any,
) -> None:
    """Make a data folder from your own videos or tables, and their labels."""
    from fastdil.workflow.preparation import prepare

    prepare(recordings, labels, out, device=device, **options)
