"""The commands that train a backbone."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Option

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
from fastdil.cli.output import show_scores
from fastdil.workflow.reporting import log
from fastdil.workflow.runs.settings import Settings

Jobs = Annotated[
    int | None,
    Option(
        help="How many splits, seeds or folds train at once.",
        show_default="as cores and memory allow, or one for each GPU",
    ),
]


def demo(
    out: Annotated[Path, Option(help="The folder to create.")] = Path("fastdil-demo"), device: Device = "auto"
) -> None:
    """Generate a small data set, train on it, print the scores and draw a timeline."""
    from fastdil.workflow import demo

    show_scores({"test": demo.demo(out, device=device)})
    data, run, picture, new = (shlex.quote(str(out / name)) for name in ("data", "run", demo.TIMELINE, "new"))
    for line in (
        "Those are the scores on 4 generated test videos of someone making a drink. The demo wrote:",
        f"  {data}: features and labels, in the layout that `fastdil train` reads",
        f"  {run}: an MS-TCN++ model, with its log and its predictions",
        f"  {picture}: the true and the predicted actions, as coloured bars",
        "Try next:",
        f"  fastdil eval {data} {run} --per-class",
        f"  fastdil train {data} --out {new} --model ms-tcn --epochs 15",
        "  fastdil prepare --help, for your own videos or sensor tables",
    ):
        log.info(line)


@with_settings(Settings)
def train(
    data: Data,
    out: Out,
    split: Annotated[
        list[str] | None,
        Option(
            metavar="N|all",
            help="The split, by default 1. Repeat it, or pass all; none trains on every video.",
        ),
    ] = None,
    resume: Resume = False,
    background: Background = None,
    device: Device = "auto",
    backend: Backend = "auto",
    graphs: Graphs = True,
    jobs: Jobs = None,
    **settings: Any,
) -> None:
    """Train a model, then print its scores on the test videos."""
    from fastdil.workflow.training import TRAIN

    options: dict[str, Any] = {"resume": resume, "background": background, "jobs": jobs}
    options |= {"device": device, "backend": backend, "graphs": graphs}
    run_and_show(TRAIN, data, out, split, **options, **settings)


def run_and_show(command: Any, data: Path, out: Path, split: list[str] | None, **options: Any) -> None:
    rows, of_backbones = command.run(data, out, split=split, **given(options))
    if any(rows.values()):
        show_scores({f"backbone, {name}": scores for name, scores in of_backbones.items() if scores}, rows)
    else:
        log.info(f"wrote {out}")
