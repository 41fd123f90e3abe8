"""Finds recordings, and tells their kinds apart."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

from fastdil.workflow.data.record import Kind
from fastdil.workflow.reporting import InputError, log, printable

_SUFFIXES: dict[Kind, str] = {
    "video": ".mp4 .mov .m4v .avi .mkv .webm .mpg .mpeg .mts .m2ts .ts .wmv .asf .flv .ogv .3gp .mxf .gif",
    "table": ".csv .tsv .txt .dat .tab .xlsx",
    "array": ".npy",
}
_KINDS = {suffix: kind for kind, suffixes in _SUFFIXES.items() for suffix in suffixes.split()}
# These often lie beside recordings without being any, as notes or as second copies.
_SECOND_CHOICE = {".xlsx"}

DESCRIPTIONS: dict[Kind, str] = {"video": "a video", "table": "a table", "array": "a .npy array"}
_ANY_KIND = "videos, tables (.csv, .tsv, .txt, .xlsx) or .npy files"


def kind_of(path: Path) -> Kind | None:
    return _KINDS.get(path.suffix.lower())


def visible_files(folder: Path) -> list[Path]:
    """Without hidden files, and the lock files of office programs."""
    return sorted(p for p in folder.iterdir() if not p.is_dir() and not p.name.startswith((".", "~$")))


def recordings_among(files: Sequence[Path]) -> list[Path]:
    """Of the files in one folder."""
    known = list(filter(kind_of, files))
    return [file for file in known if file.suffix.lower() not in _SECOND_CHOICE] or known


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

    def find(self, name: str) -> str | None:
        file = Path(PureWindowsPath(name).name)
        spellings = [name, file.name, file.stem if kind_of(file) else name]
        return next((self._by_key[key] for key in map(name_key, spellings) if key in self._by_key), None)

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
