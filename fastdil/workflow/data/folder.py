"""The field's standard data folder."""

import os
import re
from functools import cached_property
from pathlib import Path

from fastdil.workflow.data.labels import Labels, canonical, read_ground_truth, read_mapping
from fastdil.workflow.files import PathLike, as_stored, read_lines
from fastdil.workflow.reporting import InputError, quoted

NEEDS_PREPARE = (
    "make a data folder with `fastdil prepare RECORDINGS --labels FILE --out DATA`, and train on that"
)
ALL_SPLITS = "all"
NO_SPLIT = -1  # in place of a split's number: every labelled video trains, and none tests


class DataFolder:
    """`features/`, `groundTruth/`, `splits/` and `mapping.txt`, each read when first needed."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.mapping = as_stored(self.path / "mapping.txt")
        if self.path.is_file():
            raise InputError(f"{self.path}: is a file, not a data folder; {NEEDS_PREPARE}")
        if not self.path.is_dir():
            raise InputError(f"{self.path}: no such data folder")

    @cached_property
    def classes(self) -> list[str]:
        return read_mapping(self.mapping)

    def features_path(self, video: str) -> Path:
        return as_stored(self.path / "features" / f"{video}.npy")

    def labels_path(self, video: str) -> Path:
        return as_stored(self.path / "groundTruth" / f"{video}.txt")

    def bundle_path(self, part: str, split: int) -> Path:
        return as_stored(self.path / "splits" / f"{part}.split{split}.bundle")

    def labels(self, video: str) -> Labels:
        return read_ground_truth(self.labels_path(video), self.classes)

    def videos(self, part: str, split: int) -> list[str]:
        """The names in a split's "train" or "test" part."""
        if split == NO_SPLIT:
            return self.stems("groundTruth", ".txt") if part == "train" else []
        return self.read_bundle(self.bundle_path(part, split))

    def read_bundle(self, path: Path) -> list[str]:
        names, lines = [], dict[str, int]()
        for number, line in enumerate(read_lines(path), 1):
            name = video_name(line)
            if not line or (line.startswith("#") and not (name.startswith("#") and self._has(name))):
                continue
            if not is_file_name(name):
                raise InputError(f"{path}, line {number}: {quoted(line)} does not name a video")
            if (first := lines.setdefault(canonical(name), number)) != number:
                raise InputError(f"{path}, line {number}: {name} is already listed on line {first}")
            names.append(name)
        if not names:
            raise InputError(f"{path}: the split is empty")
        return names

    def stems(self, subfolder: str, suffix: str) -> list[str]:
        """Every video that has a file there."""
        files = (self.path / subfolder).glob("[!.]*")
        if not (names := sorted(file.stem for file in files if file.suffix.lower() == suffix)):
            raise InputError(f"{self.path / subfolder}: holds no {suffix} files")
        return names

    def default_split(self) -> int:
        return 1 if any(self.path.glob("splits/[!.]*")) else NO_SPLIT

    def splits(self) -> list[int]:
        matches = (re.fullmatch(r"test\.split(\d+)\.(?i:bundle)", p.name) for p in self.path.glob("splits/*"))
        numbers = sorted({int(match[1]) for match in matches if match})
        if not numbers:
            raise InputError(f"{self.path / 'splits'}: holds no test.split<n>.bundle")
        return numbers

    def _has(self, video: str) -> bool:
        return os.path.isfile(self.labels_path(video)) or os.path.isfile(self.features_path(video))


def video_name(text: str) -> str:
    """Only the last component counts, so no name leads out of a folder."""
    return re.sub(r"\.(?i:txt|npy)$", "", re.split(r"[/\\]", text)[-1])


def is_file_name(name: str) -> bool:
    return name not in ("", "..") and Path(name).name == name


def split_number(split: int | str | None) -> int | None:
    if split is not None and split != "none" and not re.fullmatch("[0-9]{1,9}", str(split)):
        raise InputError(f"--split must be a number, all or none, got {split!r}")
    return None if split is None else NO_SPLIT if split == "none" else int(split)


def split_name(split: int | None) -> str:
    """As `--split` takes it."""
    return "none" if split == NO_SPLIT else str(split)


def split_folder(parent: Path, split: int) -> Path:
    """Where a cross-validation keeps one split, as the official code names it."""
    return parent / f"split_{split}"


def splits_in(folder: Path) -> list[int]:
    """The splits that a cross-validation holds. Any other folder has none."""
    matches = (re.fullmatch(r"split_(0|[1-9][0-9]*)", one.name) for one in folder.glob("split_*/"))
    return sorted(int(match[1]) for match in matches if match)
