"""Class names, and the files that give one for each frame."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import dropwhile, zip_longest
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fastdil.workflow.files import read_lines, write_text
from fastdil.workflow.reporting import InputError, quoted

Labels = NDArray[np.integer]  # (T,) class indices

NO_LABEL = -100  # of a frame that the loss and the scores leave out
UNLABELLED = "<unlabelled>"  # such a frame's line in groundTruth/

PREDICTION_HEADER = "### Frame level recognition: ###"


_SEPARATOR = r"(?:\s*[,;]\s*|\s+)"
_INDEX_FIRST = re.compile(rf"(?P<index>\d{{1,9}}){_SEPARATOR}(?P<name>\S.*)")
_NAME_FIRST = re.compile(rf"(?P<name>.*?\S){_SEPARATOR}(?P<index>\d{{1,9}})")
_COMMENT = re.compile(r"\s#(?!\d).*")  # "step #2" is a name
_LONGEST_LINE = 1000


def class_key(name: str) -> str:
    """Equal for two spellings of one class."""
    return canonical(as_word(name))


def canonical(name: str) -> str:
    """One spelling for accented letters, which macOS and Windows tools encode differently."""
    return unicodedata.normalize("NFC", name)


def as_word(name: str) -> str:
    """As a prediction file spells it, where spaces separate the frames."""
    return "_".join(name.split())


def read_mapping(path: Path) -> list[str]:
    """The class names in the order of their indices."""
    names: dict[int, str] = {}
    seen: set[str] = set()
    for number, index, name in _mapping_rows(path):
        if index in names or class_key(name) in seen:
            repeated = f"index {index}" if index in names else f"class name {quoted(as_word(name))}"
            raise InputError(f"{path}, line {number}: the {repeated} is listed twice")
        names[index] = name
        seen.add(class_key(name))
    for expected in range(len(names)):
        if expected not in names:
            raise InputError(
                f"{path}: indices must run from 0 to {len(names) - 1}, but {expected} is missing"
            )
    return [names[index] for index in range(len(names))]


def _mapping_rows(path: Path) -> Iterator[tuple[int, int, str]]:
    """Each class's line number, index and name. All lines have the index on the same side."""
    lines = [(n, line) for n, line in enumerate(read_lines(path), 1) if line.strip(",;") and line[0] != "#"]
    for number, line in lines:
        if len(line) > _LONGEST_LINE:
            raise InputError(f"{path}, line {number}: is longer than {_LONGEST_LINE} characters")
    if not lines:
        raise InputError(f"{path}: lists no classes")
    lines = list(dropwhile(lambda row: not re.search(r"\d", row[1]), lines)) or lines  # a header
    readings = [[_read_row(layout, line) for _, line in lines] for layout in (_INDEX_FIRST, _NAME_FIRST)]
    for (number, line), row in zip(lines, min(readings, key=lambda rows: rows.count(None)), strict=True):
        if row is None:
            raise InputError(f"{path}, line {number}: expected '<index> <name>', got {quoted(line)}")
        yield number, *row


def _read_row(layout: re.Pattern[str], line: str) -> tuple[int, str] | None:
    match = layout.fullmatch(_COMMENT.sub("", line).strip()) or layout.fullmatch(line)
    return (int(match["index"]), re.sub(r'^"(.*\S.*)"$', r"\1", match["name"])) if match else None


def check_same_classes(model: Path, expected: Sequence[str], mapping: Path, found: Sequence[str]) -> None:
    for index, pair in enumerate(zip_longest(expected, found, fillvalue="")):
        if class_key(pair[0]) != class_key(pair[1]):
            ours, theirs = (quoted(name) if name else "absent" for name in pair)
            raise InputError(
                f"{mapping}: the classes differ from those of {model}: "
                f"class {index} is {theirs} here and {ours} there"
            )


def read_ground_truth(path: Path, classes: Sequence[str]) -> Labels:
    """`NO_LABEL` for a frame that has none."""
    return _indices(path, read_lines(path), {UNLABELLED: NO_LABEL} | _by_name(classes), "line")


def read_prediction(path: Path, classes: Sequence[str]) -> Labels:
    lines, known = [line for line in read_lines(path) if line], _by_name(classes)
    if lines and lines[0].split() == PREDICTION_HEADER.split():
        del lines[0]
    one_to_a_line = len(lines) > 1 and all(class_key(line) in known for line in set(lines))
    return _indices(path, lines if one_to_a_line else " ".join(lines).split(), known, "frame")


def write_prediction(path: Path, labels: Labels, classes: Sequence[str]) -> None:
    words = np.array([as_word(name) for name in classes], object)
    # The official evaluation reads this layout, with no final newline.
    write_text(path, f"{PREDICTION_HEADER}\n{' '.join(words[labels])}")


def _by_name(classes: Sequence[str]) -> dict[str, int]:
    return {class_key(name): index for index, name in enumerate(classes)}


def _indices(path: Path, names: list[str], known: dict[str, int], unit: str) -> Labels:
    if not names:
        raise InputError(f"{path}: holds no labels")
    indices = {name: known.get(class_key(name), -1) for name in set(names)}
    # A file of numbers holds indices, unless a number could also be the name of another class.
    if -1 in indices.values() and all(_number(name) in (None, index) for name, index in known.items()):
        numbers = {name: _number(name) for name in indices}
        if None not in numbers.values():
            valid: dict[float | None, int] = {index: index for index in known.values()}
            indices = {name: valid.get(number, -1) for name, number in numbers.items()}
    labels = np.fromiter(map(indices.__getitem__, names), np.int32, len(names))
    if -1 in indices.values():
        first = int((labels == -1).argmax())
        cause = f"unknown label {quoted(names[first])}, which mapping.txt does not list"
        raise InputError(f"{path}, {unit} {first + 1}: {cause if names[first] else 'blank, with no label'}")
    return labels


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None
