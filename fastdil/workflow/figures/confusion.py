"""Which classes are taken for which."""

from collections.abc import Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from fastdil.workflow.figures.style import FONT_POINTS, ink_on, shortened, text_width

MOST_CLASSES = 200

_CELL, _LEAST_SIDE, _MOST_SIDE, _MARGIN = 0.3, 2.5, 24.0, 0.8  # inches


def draw_confusion(matrices: Sequence[np.ndarray], captions: Sequence[str], classes: Sequence[str]) -> Figure:
    """A panel for each (K,K) count of frames. Each row is in percent of its true class, however rare."""
    names, colours = [shortened(name, 32) for name in classes], matplotlib.colormaps["Blues"]
    side = float(np.clip(_CELL * len(names), _LEAST_SIDE, _MOST_SIDE))
    pitch = side + max(map(text_width, names)) + _MARGIN
    figure = Figure(figsize=(pitch * len(matrices), side))
    for index, (counts, caption) in enumerate(zip(matrices, captions, strict=True)):
        totals = counts.sum(1)
        percent = 100 * counts / np.where(totals, totals, np.nan)[:, None]
        axes = figure.add_axes((index / len(matrices), 0, side / figure.get_figwidth(), 1))
        axes.imshow(percent, colours, vmin=0, vmax=100, interpolation="none")
        axes.set_title(shortened(caption), loc="left", fontweight="bold", fontsize=FONT_POINTS + 1)
        axes.set_xticks(range(len(names)), names, rotation=45, ha="right", rotation_mode="anchor")
        axes.set_yticks(range(len(names)), names)
        axes.set(xlabel="predicted, in % of the true class's frames", ylabel="true")
        frames = axes.secondary_yaxis("right")
        frames.set_yticks(range(len(names)), list(map(str, totals)), color="0.4")
        frames.tick_params(length=0)
        if side / len(names) >= text_width("100"):
            # A class that is never found shows its 0.
            for row, column in np.argwhere((percent >= 0.5) | np.diag(totals > 0)):
                ink = ink_on(colours(percent[row, column] / 100)[:3])
                axes.text(column, row, f"{percent[row, column]:.0f}", ha="center", va="center", color=ink)
        if not index:
            axes.set_title("frames", loc="right", x=1 + 0.45 / side, color="0.4", fontsize=FONT_POINTS)
    return figure
