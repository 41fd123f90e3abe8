"""The field's standard data folder."""

import re
from functools import cached_property
from pathlib import Path

from fastdil.workflow.data.labels import Labels, read_ground_truth, read_mapping
from fastdil.workflow.files import PathLike, read_lines
from fastdil.workflow.reporting import InputError


class DataFolder:
    """`features/`, `groundTruth/`, `splits/` and `mapping.txt`, each read when first needed."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.mapping = self.path / "mapping.txt"
        if not self.path.is_dir():
            raise InputError(f"{self.path}: no such data folder")

    @cached_property
    def classes(self) -> list[str]:
        return read_mapping(self.mapping)

    def features_path(self, video: str) -> Path:
        return self.path / "features" / f"{video}.npy"

    def labels_path(self, video: str) -> Path:
        return self.path / "groundTruth" / f"{video}.txt"

    def bundle_path(self, part: str, split: int) -> Path:
        return self.path / "splits" / f"{part}.split{split}.bundle"

    def labels(self, video: str) -> Labels:
        return read_ground_truth(self.labels_path(video), self.classes)

    def videos(self, part: str, split: int) -> list[str]:
        """The names in a split's "train" or "test" part."""
        path = self.bundle_path(part, split)
        lines: dict[str, int] = {}
        for number, line in enumerate(read_lines(path), 1):
            if not line or line.startswith("#"):
                continue
            name = video_name(line)
            if not is_file_name(name):
                raise InputError(f"{path}, line {number}: {line[:80]!r} does not name a video")
            if name in lines:
                raise InputError(f"{path}, line {number}: {name} is already listed on line {lines[name]}")
            lines[name] = number
        if not lines:
            raise InputError(f"{path}: the split is empty")
        return list(lines)

    def splits(self) -> list[int]:
        matches = (re.fullmatch(r"test\.split(\d+)\.bundle", p.name) for p in self.path.glob("splits/*"))
        numbers = sorted(int(match[1]) for match in matches if match)
        if not numbers:
            raise InputError(f"{self.path / 'splits'}: holds no test.split<n>.bundle")
        return numbers


def video_name(text: str) -> str:
    """Only the last component counts, so no name leads out of a folder."""
    return re.sub(r"\.(txt|npy)$", "", re.split(r"[/\\]", text)[-1])


def is_file_name(name: str) -> bool:
    return name not in ("", "..") and Path(name).name == name


def split_folder(parent: Path, split: int) -> Path:
    """Where a cross-validation keeps one split, as the official code names it."""
    return parent / f"split_{split}"
