"""Class names, and the files that give one for each frame."""

import unicodedata
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastdil.workflow.files import read_lines, write_text
from fastdil.workflow.reporting import InputError

Labels = NDArray[np.integer]  # (T,) class indices

NO_LABEL = -100  # of a frame that the loss and the scores leave out
UNLABELLED = "<unlabelled>"  # such a frame's line in groundTruth/

PREDICTION_HEADER = "### Frame level recognition: ###"


def canonical(name: str) -> str:
    """One spelling for accented letters, which macOS and Windows tools encode differently."""
    return unicodedata.normalize("NFC", name)


def read_mapping(path: Path) -> list[str]:
    """The class names in the order of their indices."""
    names: dict[int, str] = {}
    seen: set[str] = set()
    for number, line in enumerate(read_lines(path), 1):
        if not line or line.startswith("#"):
            continue
        where, (index, *words) = f"{path}, line {number}", line.split()
        if not words or not index.isdecimal() or len(index) > 9:
            raise InputError(f"{where}: expected '<index> <name>', got {line[:80]!r}")
        if len(words) > 1:
            raise InputError(
                f"{where}: the class name {' '.join(words)[:80]!r} holds a space, which separates "
                "frames in prediction files; rename it here and in groundTruth/"
            )
        if int(index) in names or canonical(words[0]) in seen:
            repeated = f"index {index}" if int(index) in names else f"class name {words[0]!r}"
            raise InputError(f"{where}: the {repeated} is listed twice")
        names[int(index)] = words[0]
        seen.add(canonical(words[0]))
    if not names:
        raise InputError(f"{path}: lists no classes")
    for expected in range(len(names)):
        if expected not in names:
            raise InputError(
                f"{path}: indices must run from 0 to {len(names) - 1}, but {expected} is missing"
            )
    return [names[index] for index in range(len(names))]


def check_same_classes(model: Path, expected: Sequence[str], mapping: Path, found: Sequence[str]) -> None:
    for index, pair in enumerate(zip_longest(expected, found, fillvalue="")):
        if canonical(pair[0]) != canonical(pair[1]):
            ours, theirs = (repr(name) if name else "absent" for name in pair)
            raise InputError(
                f"{mapping}: the classes differ from those of {model}: "
                f"class {index} is {theirs} here and {ours} there"
            )


def read_ground_truth(path: Path, classes: Sequence[str]) -> Labels:
    return _indices(path, read_lines(path), classes, "line")


def read_prediction(path: Path, classes: Sequence[str]) -> Labels:
    lines = [line for line in read_lines(path) if line]
    if lines and lines[0].split() == PREDICTION_HEADER.split():
        del lines[0]
    return _indices(path, " ".join(lines).split(), classes, "frame")


def write_prediction(path: Path, labels: Labels, classes: Sequence[str]) -> None:
    # The official evaluation reads this layout, with no final newline.
    write_text(path, f"{PREDICTION_HEADER}\n{' '.join(np.array(classes, object)[labels])}")


def _indices(path: Path, names: list[str], classes: Sequence[str], unit: str) -> Labels:
    if not names:
        raise InputError(f"{path}: holds no labels")
    known = {canonical(name): index for index, name in enumerate(classes)}
    indices = {name: known.get(canonical(name), -1) for name in set(names)}
    labels = np.fromiter(map(indices.__getitem__, names), np.int32, len(names))
    if labels.min() < 0:
        first = int(labels.argmin())
        cause = f"unknown label {names[first][:80]!r}, which mapping.txt does not list"
        raise InputError(f"{path}, {unit} {first + 1}: {cause if names[first] else 'blank, with no label'}")
    return labels
