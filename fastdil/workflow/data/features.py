"""Feature files: their headers are checked up front, and their contents mapped on demand."""

import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastdil.workflow.reporting import InputError

_PROBES = 8  # along each axis, so that a fingerprint reads only a few pages


class FeatureFile(NamedTuple):
    path: Path
    frames: int  # how many of them are used
    transposed: bool  # stored as (T,D)

    def mapped(self, step: int = 1) -> np.ndarray:
        """Every `step`th frame, as a (D,T) view of the file."""
        array = map_array(self.path)
        return (array.T if self.transposed else array)[:, : self.frames : step]

    def fingerprint(self) -> int:
        """A checksum of a grid of values, which is the same in any layout and exact type."""
        array = self.mapped()
        grid = np.ix_(*(np.arange(_PROBES) * (size - 1) // (_PROBES - 1) for size in array.shape))
        with np.errstate(over="ignore"):
            return zlib.crc32(array[grid].astype("<f4").tobytes())

    def check_finite(self, step: int = 1) -> None:
        with np.errstate(over="ignore"):
            finite = np.isfinite(self.mapped(step).astype(np.float32, copy=False)).all(0)
        if not finite.all():
            frame = int(finite.argmin()) * step
            raise InputError(
                f"{self.path}: non-finite features (NaN or infinite in float32) at frame {frame}"
            )


def map_array(path: Path) -> np.ndarray:
    try:
        # Copy-on-write, because torch wants a writable array. Nothing writes to it.
        array = np.load(path, mmap_mode="c", allow_pickle=False)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except Exception as error:  # a damaged header reaches Python's tokenizer and zipfile
        raise InputError(f"{path}: truncated, or not a .npy array of numbers") from error
    if not isinstance(array, np.ndarray) or array.dtype.kind not in "fiub":
        raise InputError(f"{path}: not a .npy array of real numbers")
    if array.ndim != 2 or array.size == 0:
        raise InputError(f"{path}: features must have a non-empty shape (D,T), got {array.shape}")
    return np.asarray(array)


def orient(
    paths: Sequence[Path], shapes: Sequence[tuple[int, ...]], dim: int, usual: bool | None = False
) -> list[FeatureFile]:
    """Finds each file's time axis. A square array is laid out like the files beside it.

    With none beside it, `usual` says whether it is (T,D); None means that either may be.
    """
    for path, shape in zip(paths, shapes, strict=True):
        if dim not in shape:
            raise InputError(f"{path}: expected features of dimension {dim}, got the shape {shape}")
    layouts = {rows != dim for rows, columns in shapes if rows != columns}
    layouts = layouts or ({False, True} if usual is None else {usual})
    files = []
    for path, (rows, columns) in zip(paths, shapes, strict=True):
        if rows == columns > 1 and len(layouts) > 1:
            raise InputError(
                f"{path}: the shape {rows, columns} could be (D,T) or (T,D), and the other files, "
                "or those that the model trained on, mix both; pass it with files of only its own layout"
            )
        transposed = layouts == {True} if rows == columns else rows != dim
        files.append(FeatureFile(path, rows if transposed else columns, transposed))
    return files
