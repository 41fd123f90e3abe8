"""Finds recordings, and tells their kinds apart."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

from fastdil.workflow.data.record import Kind
from fastdil.workflow.reporting import InputError, listed, log, printable

_SUFFIXES: dict[Kind, str] = {
    "video": ".mp4 .mov .m4v .avi .mkv .webm .mpg .mpeg .mts .m2ts .ts .wmv .asf .flv .ogv .3gp .mxf .gif",
    "table": ".csv .tsv .txt .dat .tab .xlsx .h5 .slp",
    "array": ".npy",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
POSE_SUFFIXES = (".h5", ".slp")
# In a folder, these are copies or notes if any recording has a lower rank. Other suffixes have the rank 0.
_LATER_CHOICES = {".slp": 1, ".h5": 2, ".xlsx": 3}
# What DeepLabCut and SLEAP add to the name of a video.
_TRACKER_ENDING = re.compile(r"_?(DLC|DeepCut)_.*|_superanimal_.*|\.(predictions|analysis)\b.*")

DESCRIPTIONS: dict[Kind, str] = {"video": "a video", "table": "a table", "array": "a .npy array"}
_ANY_KIND = "videos, tables (.csv, .tsv, .txt, .xlsx), poses (.h5, .slp) or .npy files"


def kind_of(path: Path) -> Kind | None:
    return _KINDS.get(path.suffix.lower())


def visible_files(folder: Path) -> list[Path]:
    """Without hidden files, and the lock files of office programs."""
    return sorted(p for p in folder.iterdir() if not p.is_dir() and not p.name.startswith((".", "~$")))


def recordings_among(files: Sequence[Path]) -> list[Path]:
    """Of the files in one folder."""
    suffixes = {file: file.suffix.lower() for file in files if kind_of(file)}
    ranks = {file: _LATER_CHOICES.get(suffix, 0) for file, suffix in suffixes.items()}
    best = min(ranks.values(), default=0)
    return [file for file, rank in ranks.items() if rank == best]


def name_key(name: str) -> str:
    """Equal for two spellings of a name that differ only in case, spacing or the encoding of accents."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a column's name is one of the patterns, in which * stands for any text."""
    escaped = (re.sub(r"[?\[]", r"[\g<0>]", name_key(pattern)) for pattern in patterns)
    return any(fnmatchcase(name_key(name), pattern) for pattern in escaped)


def as_text(name: str) -> str:
    """Spells out what a text file or XML cannot hold. Joiners stay, as some scripts need them."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]", lambda found: printable(found[0]), name)


class RecordingNames:
    """Tells which recording a name, a file name or a path in the labels stands for."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.ids = list(ids)
        self._by_key = {name_key(name): name for name in self.ids}
        self._by_video: dict[str, list[str]] = {}
        for name in filter(_TRACKER_ENDING.search, self.ids):
            video = Path(_TRACKER_ENDING.sub("", name) or name)
            self._by_video.setdefault(name_key(video.stem if kind_of(video) else video.name), []).append(name)

    def find(self, name: str) -> str | None:
        file = Path(PureWindowsPath(name).name)
        spellings = [name, file.name, file.stem if kind_of(file) else name]
        keys = list(map(name_key, spellings))
        if exact := next((self._by_key[key] for key in keys if key in self._by_key), None):
            return exact
        tracks = next((self._by_video[key] for key in keys if key in self._by_video), [])
        if len(tracks) > 1:
            raise InputError(f"{listed(tracks)} are all tracks of {name}; pass one of them")
        return tracks[0] if tracks else None

    def find_each(self, names: Any) -> Any:
        """For a pandas Series."""
        return names.map({name: self.find(name) for name in names.unique()}).astype("string")


def find_recordings(paths: Sequence[Path], labels: Path | None = None) -> dict[str, Path]:
    """Files of one kind, by their stems. `labels` is a file or folder of labels, which may lie among them."""
    files = [file for path in paths for file in _files_in(path, labels.resolve() if labels else None)]
    found: dict[str, Path] = {}
    for file in files:
        kinds = kind_of(files[0]), kind_of(file)
        if kinds[0] and kinds[1] and kinds[0] != kinds[1]:
            raise InputError(
                f"{files[0]} is {DESCRIPTIONS[kinds[0]]}, but {file} is {DESCRIPTIONS[kinds[1]]}; "
                f"pass recordings of one kind, such as {file.parent / ('*' + file.suffix)}"
            )
        # A bundle lists names one to a line, and strips what looks like a comment or a folder.
        name = file.stem
        if name != name.strip(" ") or name.startswith("#") or "\\" in name or as_text(name) != name:
            raise InputError(f"{file}: a split cannot list this name; rename the file")
        if (other := found.setdefault(name_key(name), file)).resolve() != file.resolve():
            raise InputError(f"{other} and {file} would share the id {name}; rename one")
    return {file.stem: file for _, file in sorted(found.items())}


def _files_in(path: Path, labels: Path | None) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        if not kind_of(path):
            raise InputError(f"{path}: recordings must be {_ANY_KIND}")
        return [] if path.resolve() == labels else [path]
    files = [file for file in visible_files(path) if file.resolve() != labels and file.suffix != ".eaf"]
    if path.resolve() == labels and any(kind_of(file) in ("video", "array") for file in files):
        files = [file for file in files if kind_of(file) != "table"]
    recordings = recordings_among(files)
    if others := sorted(set(files) - set(recordings)):
        log.warning(f"{path}: left out {len(others)} files that are no recordings, such as {others[0].name}")
    if not recordings:
        raise InputError(f"{path}: holds no {_ANY_KIND}; its subfolders are not searched")
    return recordings
