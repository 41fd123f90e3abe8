"""The commands that train a model."""

import shlex
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fastdil.cli.options import Backend, Background, Data, Device, Graphs, given, with_settings
from fastdil.cli.output import show_scores
from fastdil.workflow.reporting import log
from fastdil.workflow.runs.refiner_settings import MODEL_FILE_OPTIONS, RefinerSettings
from fastdil.workflow.runs.settings import Settings

_SPLITS = "The split. Repeat it, or pass all, to cross-validate; none trains on every video."
_JOBS = "How many splits, seeds or folds train at once."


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


def _run_and_show(
    command: Any,
    *,
    data: Data,
    out: Annotated[Path, Option(help="The run folder to create.")],
    split: Annotated[
        list[str] | None, Option(metavar="N|all", help=_SPLITS, show_default="the run's, or 1")
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue the run in --out, with its own settings.")
    ] = False,
    background: Background = None,
    device: Device = "auto",
    backend: Backend = "auto",
    graphs: Graphs = True,
    jobs: Annotated[int | None, Option(help=_JOBS, show_default="by cores and memory, or one a GPU")] = None,
    **settings: Any,
) -> None:
    settings |= {"split": split, "resume": resume, "background": background, "jobs": jobs}
    rows, of_backbones = command.run(
        data, out, device=device, backend=backend, graphs=graphs, **given(settings)
    )
    if any(rows.values()):
        show_scores({f"backbone, {name}": scores for name, scores in of_backbones.items() if scores}, rows)
    else:
        log.info(f"wrote {out}")


def _with_run_options(command: Any) -> Any:
    """Adds the keyword arguments of `_run_and_show`, which reach the command's `**`."""
    own, shared = (list(signature(one).parameters.values()) for one in (command, _run_and_show))
    command.__signature__ = Signature(own[:-1] + shared[1:])
    return command


@with_settings(Settings)
@_with_run_options
def train(**options: Any) -> None:
    """Train a model, then print its scores on the test videos."""
    from fastdil.workflow.training import TRAIN

    _run_and_show(TRAIN, **options)


@with_settings(Settings, MODEL_FILE_OPTIONS)
@with_settings(RefinerSettings)
@_with_run_options
def refine(
    run: Annotated[Path, Argument(help="The backbone: a finished run or a .model file, which is only read.")],
    **options: Any,
) -> None:
    """Train a Temporal Segment Transformer that corrects a run's segments, then print the scores of both."""
    from fastdil.workflow.refinement import refining

    options = given(options)
    command = refining(run, options)
    _run_and_show(command, **options)
