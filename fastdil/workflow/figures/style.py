"""Colours, fonts and saving, which all figures share."""

import warnings
from collections.abc import Callable, Collection
from itertools import product
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.textpath import text_to_path

from fastdil.workflow.files import replacing
from fastdil.workflow.reporting import InputError, log, printable

Colour = tuple[float, float, float]

FONT_POINTS = 8
_BACKGROUND: Colour = (0.93, 0.93, 0.93)
_SENSITIVITY = np.array([0.3, 0.59, 0.11])  # of the eye, to red, green and blue


def picture_format(out: Path) -> str:
    if (file_format := out.suffix[1:].lower()) not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"{out}: the name must end in a picture format, such as .png, .pdf or .svg")
    return file_format


def save(draw: Callable[[], Figure], out: Path, text: str) -> Figure:
    """Draws and writes a figure, in fonts that cover `text`."""
    file_format, families = picture_format(out), _font_families(text)
    # Names are text, whatever dollar signs they hold.
    style = {
        "text.parse_math": False,
        "text.usetex": False,
        "font.size": FONT_POINTS,
        "font.family": families,
    }
    with matplotlib.rc_context(style), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # reported once, above
        figure = draw()
        try:
            with replacing(out) as file:
                figure.savefig(file, format=file_format, dpi=150, bbox_inches="tight")
        except (OSError, MemoryError):
            raise
        except Exception as error:  # each format's writer has errors of its own, as for a missing LaTeX
            raise InputError(f"{out}: cannot be written as {file_format}: {str(error)[:200]}") from error
    return figure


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


def ink_on(colour: Colour) -> str:
    return "white" if np.dot(colour, _SENSITIVITY) < 0.5 else "black"


def text_width(text: str) -> float:
    """In inches."""
    return text_to_path.get_text_width_height_descent(text, font_manager.FontProperties(), False)[0] / 72


def shortened(text: str, most: int = 48) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2]}…{text[1 - most // 2 :]}"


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
