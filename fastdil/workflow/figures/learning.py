"""Learning curves: how each run's loss and scores change over its epochs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fastdil.workflow.figures.style import FONT_POINTS, class_colours, shortened

_PANEL = 2.6  # inches
_TITLES = {  # by their columns in a run's log
    "loss": "training loss",
    "accuracy": "training accuracy",
    "validation_Acc": "validation accuracy",
    "validation_Edit": "validation Edit",
    "validation_F1@50": "validation F1@50",
}


class History(NamedTuple):
    epochs: np.ndarray
    columns: dict[str, np.ndarray]


def draw_learning(folders: Sequence[Sequence[History]], captions: Sequence[str]) -> Figure:
    """Each folder has a colour, and a line for each of its splits and seeds."""
    colours = class_colours(len(folders), ())
    shown = [name for name in _TITLES if any(name in one.columns for own in folders for one in own)]
    figure = Figure(figsize=(_PANEL * len(shown), _PANEL), layout="constrained")
    for axes, name in zip(figure.subplots(1, len(shown), squeeze=False)[0], shown, strict=True):
        for own, colour in zip(folders, colours, strict=True):
            for epochs, columns in (one for one in own if name in one.columns):
                axes.plot(epochs, columns[name], ".-", color=colour, linewidth=1, markersize=2)
        axes.set_title(_TITLES[name], loc="left", fontweight="bold", fontsize=FONT_POINTS + 1)
        axes.set_xlabel("epoch")
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    lines = [Line2D([], [], color=colour) for colour in colours]
    figure.legend(lines, list(map(shortened, captions)), loc="outside lower left", ncols=3, frameon=False)
    return figure
