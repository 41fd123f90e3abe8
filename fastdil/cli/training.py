"""The commands that train a backbone."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fastdil.cli.options import ALL_SPLITS, Background, Data, Device, Out, Resume, split_option, with_settings
from fastdil.cli.output import show_scores
from fastdil.workflow.reporting import log
from fastdil.workflow.runs.settings import Settings


def demo(
    out: Annotated[Path, Option(help="The folder to create.")] = Path("fastdil-demo"), device: Device = "auto"
) -> None:
    """Generate a small data set, train on it, print the scores and draw a timeline."""
    from fastdil.workflow import demo

    show_scores({"test": demo.demo(out, device=device)})
    log.info(f"wrote {out / demo.TIMELINE}")


@with_settings(Settings)
def train(
    data: Data,
    out: Out,
    split: Annotated[str | None, split_option("The split, by default 1; all cross-validates.")] = None,
    resume: Resume = False,
    background: Background = None,
    device: Device = "auto",
    **settings: Any,
) -> None:
    """Train a model, then print the last epoch's scores on the test videos."""
    from fastdil.workflow.training import TRAIN

    run_and_show(TRAIN, data, out, split, resume=resume, background=background, device=device, **settings)


def run_and_show(command: Any, data: Path, out: Path, split: str | None, **options: Any) -> None:
    given = {name: value for name, value in options.items() if value is not None}
    if split == ALL_SPLITS:
        show_scores(command.all_splits(data, out, **given))
    else:
        show_scores({"test": command.one_split(data, out, split=int(split) if split else None, **given)})
