"""A data folder in the making. It is hidden until it is whole, and then replaces nothing of the user's."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields, replace
from pathlib import Path

import numpy as np

from fastdil.workflow.data.features import map_array
from fastdil.workflow.data.folder import DataFolder
from fastdil.workflow.data.record import Preparation, Record, read_record, write_record
from fastdil.workflow.files import PARTIAL_FILES, checksum, locked, replacing, write_array, write_text
from fastdil.workflow.reporting import InputError, listed, log


class Draft:
    """Videos' features take long to make, so they outlast an error or a kill, for the next attempt."""

    def __init__(self, out: Path) -> None:
        self.out, self.earlier = out, _settled(out, read_record(out, unfinished=True))
        if not self.earlier and (out.is_file() or any(out.glob("[!.]*"))):
            raise InputError(f"{out}: exists and is neither empty nor prepared data; choose another --out")
        target = out.resolve()
        # On the same file system, and in no folder that would have to be made for it.
        home = next(folder for folder in (target, *target.parents) if folder.exists())
        self.path = home / f".{'-'.join(target.relative_to(home).parts) or 'data'}.preparing"
        self._extracted = self.path / "extracted"

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.path.mkdir(exist_ok=True)
        lock, busy = ExitStack(), f"{self.out}: another process is preparing it; wait for that to end"
        lock.enter_context(locked(self.path / "lock", busy))
        finished = 0
        try:
            shutil.rmtree(self.path / "new", ignore_errors=True)
            (self.path / "new").mkdir(parents=True)
            self.data = DataFolder(self.path / "new")
            yield
        except BaseException:
            if finished := len(list(self._extracted.glob("*/*.npy"))):
                log.warning(f"the features of {finished} videos wait in {self.path} for the next attempt")
            raise
        finally:
            lock.close()
            shutil.rmtree(self.data.path if finished else self.path, ignore_errors=True)

    def check_extends(self, recordings: Iterable[str]) -> None:
        if self.earlier and (lost := sorted(self.earlier.sources.keys() - set(recordings))):
            raise InputError(
                f"{self.out}: also holds {listed(lost)}; pass those too, or choose another --out"
            )

    def check_same(self, preparation: Preparation) -> None:
        for field in fields(Preparation) if self.earlier else ():
            assert self.earlier
            theirs, ours = getattr(self.earlier.preparation, field.name), getattr(preparation, field.name)
            if field.compare and theirs != ours:
                raise InputError(
                    f"{self.out}: was prepared with {field.name.replace('_', ' ')} {theirs}, not {ours}; "
                    "choose another --out"
                )

    def write_lines(self, path: Path, lines: Iterable[str]) -> None:
        write_text(path, "\n".join(lines) + "\n")

    def write_features(self, recording: str, features: np.ndarray) -> None:
        write_array(self.data.features_path(recording), features)

    def resume_extraction(self, preparation: Preparation) -> Preparation:
        """Takes on the image model's signature from earlier work, and drops what was made in another way."""
        attempt = read_record(self._extracted)
        if not attempt or attempt.preparation != preparation:
            shutil.rmtree(self._extracted, ignore_errors=True)
            attempt = None
        for partial in self._extracted.glob(f"*/{PARTIAL_FILES}"):
            partial.unlink()
        known = self.earlier or attempt
        return (
            replace(preparation, image_model_signature=known.preparation.image_model_signature)
            if known
            else preparation
        )

    def has_video(self, recording: str, source: str) -> bool:
        """Whether the features of a video with the checksum `source` exist."""
        return self._is_published(recording, source) or self._extracted_path(recording, source).exists()

    def start_extraction(self, preparation: Preparation) -> None:
        write_record(self._extracted, Record(preparation, {}, {}, {}, {}))

    def write_video(
        self, recording: str, source: str, shape: tuple[int, int], frames: Iterable[np.ndarray]
    ) -> None:
        """Frame by frame, as a (D,T) array in Fortran order."""
        with replacing(self._extracted_path(recording, source), durable=True) as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f4", "fortran_order": True, "shape": shape}
            )
            for features in frames:
                file.write(features.astype("<f4").tobytes())

    def _extracted_path(self, recording: str, source: str) -> Path:
        return self._extracted / source / f"{recording}.npy"

    def _is_published(self, recording: str, source: str) -> bool:
        is_known = self.earlier and self.earlier.sources.get(recording) == source
        return bool(is_known) and _is_whole(self.out / _features_of(recording))

    def changes(self, extracted: Mapping[str, Path] = {}) -> tuple[dict[str, Path | None], dict[str, str]]:
        """By path in the folder: the files to put there or to remove, and the checksums to record."""
        before = self.earlier.checksums if self.earlier else {}
        new = {p.relative_to(self.data.path).as_posix(): p for p in self.data.path.rglob("*") if p.is_file()}
        new |= extracted
        after = {name: checksum(path) for name, path in new.items()}
        changes: dict[str, Path | None] = {
            name: path
            for name, path in new.items()
            if after[name] != before.get(name) or not _is_whole(self.out / name)
        }
        changes |= {name: None for name in before if _is_split(name) and name not in new}
        edited = [
            name
            for name in {*changes, *filter(_is_split, new)}
            if _is_whole(self.out / name)
            and checksum(self.out / name) not in (before.get(name), after.get(name))
        ]
        if others := sorted(name for name in edited if not _is_split(name)):
            raise InputError(
                f"{self.out / others[0]}: was edited and would be replaced; delete it or choose another --out"
            )
        if edited:
            log.warning(f"{self.out / 'splits'}: was edited, so it stays as it is, without any new recording")
            changes = {name: path for name, path in changes.items() if not _is_split(name)}
        recorded = before | {name: after[name] for name, path in changes.items() if path}
        return changes, {name: value for name, value in sorted(recorded.items()) if changes.get(name, True)}

    def publish(self, record: Record) -> None:
        paths = {name: self._extracted_path(name, source) for name, source in record.sources.items()}
        extracted = {_features_of(name): path for name, path in paths.items() if path.exists()}
        changes, checksums = self.changes(extracted)
        is_new = not self.out.exists()
        target = self.data.path if is_new else self.out
        if changes and not is_new:  # so that no command uses the folder after a kill among the moves
            arriving = {name: checksums.get(name, "") for name in changes}
            before = self.earlier.checksums if self.earlier else {}
            write_record(target, replace(record, checksums=before, arriving=arriving))
        for name, path in changes.items():
            if path is None:
                (target / name).unlink(missing_ok=True)
            else:
                (target / name).parent.mkdir(exist_ok=True)
                path.replace(target / name)
        write_record(target, replace(record, checksums=checksums))
        if is_new:
            self.out.resolve().parent.mkdir(parents=True, exist_ok=True)
            target.rename(self.out.resolve())


def _settled(out: Path, record: Record | None) -> Record | None:
    """After a kill among the moves, the record of the files that are really there."""
    if record is None:
        return None
    arrived = {
        name: value
        for name, value in record.arriving.items()
        if (out / name).exists() and checksum(out / name) == value
    }
    missing = record.arriving.keys() - arrived.keys()
    sources = {name: "" if _features_of(name) in missing else old for name, old in record.sources.items()}
    return replace(record, sources=sources, checksums=record.checksums | arrived, arriving={})


def _features_of(recording: str) -> str:
    return f"features/{recording}.npy"


def _is_whole(path: Path) -> bool:
    """An array that is cut short counts as absent, and not as an edit of the user's."""
    if path.suffix != ".npy":
        return path.exists()
    try:
        map_array(path)
    except InputError:
        return False
    return True


def _is_split(name: str) -> bool:
    return Path(name).parent == Path("splits")
