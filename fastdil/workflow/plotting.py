"""Colour-bar timelines: the truth against one or more predictions."""

import math
import warnings
from collections.abc import Collection, Sequence
from itertools import product
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.textpath import text_to_path

from fastdil.intervals import runs_of
from fastdil.workflow.data.folder import DataFolder, video_name
from fastdil.workflow.data.labels import Labels
from fastdil.workflow.evaluation import background_indices, find_predictions, matching_prediction
from fastdil.workflow.files import PathLike, replacing
from fastdil.workflow.reporting import InputError, log, printable

DEFAULT_VIDEOS = 6
MOST_BARS = 400

Colour = tuple[float, float, float]

# Sizes in inches, but for the font's.
_BAR_WIDTH, _BAR_HEIGHT, _ABOVE_BARS, _BELOW_BARS, _FONT_POINTS = 11.0, 0.3, 0.3, 0.5, 8
_BACKGROUND: Colour = (0.93, 0.93, 0.93)
_SENSITIVITY = np.array([0.3, 0.59, 0.11])  # of the eye, to red, green and blue


def plot(
    data: PathLike,
    predictions: Sequence[PathLike],
    out: PathLike,
    *,
    split: int | None = None,
    videos: Sequence[str] | None = None,
    names: Sequence[str] | None = None,
    fps: float | None = None,
    background: Sequence[str] | None = None,
) -> Figure:
    """Draws `videos`, by default a split's first test videos, in the format that `out`'s suffix names.

    The first run among `predictions` supplies the default split and background.
    """
    folder, out = DataFolder(data), Path(out)
    file_format, formats = out.suffix[1:].lower(), FigureCanvasBase.get_supported_filetypes()
    if file_format not in formats:
        raise InputError(f"{out}: the name must end in a picture format, such as .png, .pdf or .svg")
    if fps is not None and not 0 < fps < math.inf:
        raise InputError(f"--fps must be above 0, got {fps}")
    if names and len(names) != len(predictions):
        raise InputError(f"got {len(names)} of --name for {len(predictions)} folders of predictions")
    if split is None:
        found = (find_predictions(Path(path), None) for path in predictions if not _has_splits(Path(path)))
        split = next((source.split for source in found if source.of_run), 1)
    sources = [find_predictions(Path(path), split) for path in predictions]
    if background is None:
        background = next((source.background for source in sources if source.of_run), None)
    if videos:
        videos = [name if folder.labels_path(name).exists() else video_name(name) for name in videos]
    else:
        available = folder.videos("test", split)
        videos = available[:DEFAULT_VIDEOS]
        if len(available) > len(videos):
            log.warning(f"showing {len(videos)} of {len(available)} test videos; choose others with --video")
    if (bars := len(videos) * (1 + len(predictions))) > MOST_BARS:
        raise InputError(f"a plot holds at most {MOST_BARS} bars, got {bars}; choose fewer videos")

    timelines = {}
    for video in videos:
        truth = folder.labels(video)
        timelines[video] = [
            truth,
            *(matching_prediction(folder, one.folder, video, truth) for one in sources),
        ]
    rows = ["ground truth", *(names or _distinct_names([Path(path).absolute() for path in predictions]))]
    families = _font_families("".join([*folder.classes, *rows, *videos]))
    # Names are text, whatever dollar signs they hold.
    style = {
        "text.parse_math": False,
        "text.usetex": False,
        "font.size": _FONT_POINTS,
        "font.family": families,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # reported once, above
        figure = _draw(timelines, rows, folder.classes, background_indices(folder, background), fps)
        try:
            with replacing(out) as file:
                figure.savefig(file, format=file_format, dpi=150, bbox_inches="tight")
        except (OSError, MemoryError):
            raise
        except Exception as error:  # each format's writer has errors of its own, as for a missing LaTeX
            raise InputError(f"{out}: cannot be written as {file_format}: {str(error)[:200]}") from error
    return figure


def _has_splits(path: Path) -> bool:
    return any(path.glob("split_*/"))


def class_colours(count: int, background: Collection[int]) -> list[Colour]:
    """Matplotlib's usual colours but for grey, then each the farthest from all before."""
    palette = [matplotlib.colormaps["tab10"](index)[:3] for index in range(10) if index != 7]
    candidates = np.array(list(product(np.linspace(0.15, 0.92, 8), repeat=3)))
    distance = np.full(len(candidates), np.inf)
    for index in range(count):
        for taken in [palette[-1]] if index else [*palette, _BACKGROUND]:
            distance = np.minimum(distance, np.square(candidates - taken) @ _SENSITIVITY)
        palette.append(tuple(candidates[distance.argmax()]))
    unused = iter(palette)
    return [_BACKGROUND if index in background else next(unused) for index in range(count)]


def _draw(
    timelines: dict[str, list[Labels]],
    rows: Sequence[str],
    classes: Sequence[str],
    background: Collection[int],
    fps: float | None,
) -> Figure:
    colours, names = class_colours(len(classes), background), [_shortened(name) for name in classes]
    # Colours alone cannot tell dozens of classes apart, so a segment shows its name or its number.
    captions = [[] if k in background else [names[k], str(k)] for k in range(len(classes))]
    bars = _BAR_HEIGHT * len(rows)
    panel = _ABOVE_BARS + bars + _BELOW_BARS
    height = panel * len(timelines)
    figure = Figure(figsize=(_BAR_WIDTH, height))
    for index, (video, sequences) in enumerate(timelines.items()):
        axes = figure.add_axes((0, 1 - (index * panel + _ABOVE_BARS + bars) / height, 1, bars / height))
        unit = 1 / (fps or 1)
        axes.set(xlim=(0, len(sequences[0]) * unit), ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlabel("seconds" if fps else "frames", loc="right", labelpad=1)
        axes.set_title(
            _shortened(video, 120), loc="left", fontweight="bold", fontsize=_FONT_POINTS + 1, pad=3
        )
        axes.set_yticks(range(len(rows)), [_shortened(row) for row in rows])
        axes.tick_params("y", length=0)
        axes.spines[["left", "top", "right"]].set_visible(False)
        for row, labels in enumerate(sequences):
            _draw_bar(axes, row, labels, unit, colours, captions)

    shown = sorted({int(k) for sequences in timelines.values() for one in sequences for k in np.unique(one)})
    entries = [f"{k} {names[k]}" for k in shown]
    columns = int(_BAR_WIDTH / (max(map(_text_width, entries)) + 0.6))
    figure.legend(
        [Patch(facecolor=colours[k], edgecolor="0.5", linewidth=0.3) for k in shown],
        entries,
        loc="upper left",
        bbox_to_anchor=(0, 0),
        ncols=max(columns, 1),
        frameon=False,
        borderaxespad=0,
    )
    return figure


def _draw_bar(
    axes: Axes,
    row: int,
    labels: Labels,
    unit: float,
    colours: Sequence[Colour],
    captions: Sequence[list[str]],
) -> None:
    starts, ends, classes = runs_of(labels)
    spans = np.stack([starts, ends - starts], 1) * unit
    axes.broken_barh(spans.tolist(), (row - 0.43, 0.86), facecolors=np.array(colours)[classes], linewidth=0)
    inches = spans[:, 1] * _BAR_WIDTH / axes.get_xlim()[1] - 0.03
    for index in np.flatnonzero(inches >= _text_width("0")):
        fitting = [text for text in captions[classes[index]] if _text_width(text) <= inches[index]]
        if fitting:
            dark = np.dot(colours[classes[index]], _SENSITIVITY) < 0.5
            centre = spans[index, 0] + spans[index, 1] / 2
            axes.text(centre, row, fitting[0], ha="center", va="center", color="white" if dark else "black")


def _text_width(text: str) -> float:
    return text_to_path.get_text_width_height_descent(text, font_manager.FontProperties(), False)[0] / 72


def _shortened(text: str, most: int = 48) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


def _distinct_names(paths: Sequence[Path]) -> list[str]:
    """The fewest trailing components that tell the folders apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(path.parts[-depth:]) for path in paths]


def _font_families(text: str) -> list[str]:
    """Matplotlib's own font, and installed ones for the scripts that it lacks."""
    families, missing = ["DejaVu Sans"], set(map(ord, printable(text)))
    missing -= font_manager.get_font(font_manager.findfont(families[0])).get_charmap().keys()
    for font in font_manager.fontManager.ttflist:
        if missing and not font.name.startswith("Last Resort") and Path(font.fname).exists():
            covered = missing & font_manager.get_font(font.fname).get_charmap().keys()
            families += [font.name] * bool(covered)
            missing -= covered
    if missing:
        log.warning(f"no installed font has {''.join(map(chr, sorted(missing)))[:40]}, so boxes stand in")
    return families
