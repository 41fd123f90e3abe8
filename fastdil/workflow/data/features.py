"""Feature files: their headers are checked up front, and their contents read on demand."""

import zlib
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdil.workflow.reporting import InputError, log

_PROBES = 8  # along each axis, so that a fingerprint reads only a few pages


class FeatureFile(NamedTuple):
    path: Path
    frames: int  # how many of them are used
    transposed: bool  # stored as (T,D)
    stamp: tuple[int, int]  # its size and time of change when it was checked

    def read(self, step: int = 1) -> np.ndarray:
        """Every `step`th frame, as (D,T). A mapping would kill the process if the file were saved again."""
        try:
            return self._frames(read_array(self.path))[:, ::step]
        finally:
            if _stamp(self.path) != self.stamp:
                raise InputError(
                    f"{self.path}: changed while in use; run the command again, a training with --resume"
                )

    def fingerprint(self) -> int:
        """A checksum of a grid of values, which is the same in any layout and exact type."""
        array = self._frames(map_array(self.path))
        grid = np.ix_(*(np.arange(_PROBES) * (size - 1) // (_PROBES - 1) for size in array.shape))
        with np.errstate(over="ignore"):
            return zlib.crc32(array[grid].astype("<f4").tobytes())

    @lru_cache(100_000)  # noqa: B019 (every split and seed checks the same files)
    def check_finite(self, step: int = 1) -> None:
        check_finite(self.path, self.read(step), step)

    def _frames(self, array: np.ndarray) -> np.ndarray:
        return (array.T if self.transposed else array)[:, : self.frames]


def check_finite(name: object, features: np.ndarray, step: int = 1) -> None:
    """For (D,T) features that hold every `step`th frame."""
    with np.errstate(over="ignore"):
        finite = np.isfinite(features.astype(np.float32, copy=False)).all(0)
    if not finite.all():
        frame = int(finite.argmin()) * step
        raise InputError(f"{name}: non-finite features (NaN or infinite in float32) at frame {frame}")


def map_array(path: Path) -> np.ndarray:
    """Reads no more than the header until it is indexed."""
    return read_array(path, mapped=True)


def read_array(path: Path, *, mapped: bool = False) -> np.ndarray:
    try:
        array = np.load(path, mmap_mode="c" if mapped else None, allow_pickle=False)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except MemoryError:
        raise
    except Exception as error:  # a damaged header reaches Python's tokenizer and zipfile
        raise InputError(f"{path}: truncated, or not a .npy array of numbers") from error
    if not isinstance(array, np.ndarray):
        raise InputError(f"{path}: not a .npy array of real numbers")
    return as_matrix(path, np.asarray(array))


def as_matrix(name: object, array: np.ndarray) -> np.ndarray:
    """Drops surplus axes of size 1, such as a video network's pooling leaves in (T,1,1,D)."""
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name}: not a .npy array of real numbers")
    if array.ndim < 2 or array.size == 0 or array.squeeze().ndim > 2:
        raise InputError(f"{name}: features must have a non-empty shape (D,T), got {array.shape}")
    return array.squeeze() if array.squeeze().ndim == 2 else array.reshape(len(array), -1)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def orient(
    paths: Sequence[Path], shapes: Sequence[tuple[int, ...]], dim: int, usual: bool | None = False
) -> list[FeatureFile]:
    found = zip(paths, shapes, find_transposed(paths, shapes, dim, usual), strict=True)
    return [FeatureFile(path, shape[not turned], turned, _stamp(path)) for path, shape, turned in found]


def find_transposed(
    names: Sequence[object], shapes: Sequence[tuple[int, ...]], dim: int, usual: bool | None
) -> list[bool]:
    """Which arrays are (T,D). A square one is laid out like those beside it.

    With none beside it, `usual` says whether it is (T,D); None means that either may be.
    """
    for name, shape in zip(names, shapes, strict=True):
        if dim not in shape:
            raise InputError(f"{name}: expected features of dimension {dim}, got the shape {shape}")
    layouts = {rows != dim for rows, columns in shapes if rows != columns}
    layouts = layouts or ({False, True} if usual is None else {usual})
    for name, (rows, columns) in zip(names, shapes, strict=True):
        if rows == columns > 1 and len(layouts) > 1:
            raise InputError(
                f"{name}: the shape {rows, columns} could be (D,T) or (T,D), and the other files, "
                "or those that the model trained on, mix both; pass it with files of only its own layout"
            )
    return [layouts == {True} if rows == columns else rows != dim for rows, columns in shapes]


def report_turned(name: object, frames: int, dim: int, transposed: bool, usual: bool | None) -> None:
    """An array that fits a model only in the other layout might instead hold other features."""
    if usual is not None and transposed != usual and frames != dim:
        layout, shape = ("(T,D)", (frames, dim)) if transposed else ("(D,T)", (dim, frames))
        log.warning(
            f"{name}: the shape {shape} fits the model only when transposed, so it is read as {layout}: "
            f"{frames} frames of {dim} features. If it holds {frames} features, it is not for this model"
        )
