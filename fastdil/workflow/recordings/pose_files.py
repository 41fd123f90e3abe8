"""Reads the binary files of DeepLabCut and SLEAP as the tables that they would export."""

import io
import pickle
import re
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fastdil.workflow.recordings.delimited import Table
from fastdil.workflow.reporting import InputError


class _PlainValues(pickle.Unpickler):
    """Lists, tuples and strings. A pickle that imports a name could run code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it holds the Python object {module}.{name}; pass the CSV file instead")


def read_pose_file(path: Path) -> Table:
    if not all(map(find_spec, ("h5py", "sleap_io"))):
        raise InputError(f"{path}: .h5 and .slp files need an extra: pip install 'fastdil[poses]'")
    import h5py

    try:
        with h5py.File(path) as file:
            if "track_occupancy" not in file and "pred_points" not in file:
                return _read_deeplabcut(path, file)
        return _read_sleap(path)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has errors of its own
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{path}: damaged, or not a file of DeepLabCut or SLEAP ({cause})") from None


def _read_deeplabcut(path: Path, file: Any) -> Table:
    """A DataFrame in either of pandas's layouts. `pandas.read_hdf` would unpickle whatever the file holds."""
    (group,) = file.values()
    columns: list[Sequence[str]] = []
    if "table" in group:
        rows = group["table"][:]
        index, keys = rows["index"], [key for key in rows.dtype.names if key.startswith("values_block")]
        blocks = [rows[key] for key in keys]
        for key in keys:
            columns += _PlainValues(io.BytesIO(group["table"].attrs[f"{key}_kind"])).load()
    else:
        keys = [f"block{number}" for number in range(group.attrs["nblocks"])]
        index, blocks = group.get("axis1", np.empty(0))[:], [group[f"{key}_values"][:] for key in keys]
        for key in keys:
            levels = [
                np.char.decode(group[f"{key}_items_level{n}"][:])[group[f"{key}_items_label{n}"][:]].tolist()
                for n in range(group.attrs[f"{key}_items_nlevels"])
            ]
            columns += zip(*levels, strict=True)
    values = np.column_stack(blocks)
    # A column's name is the scorer, perhaps the individual, the body part and the coordinate.
    individuals = [" ".join(column[1:-2]) for column in columns]
    names = [f"{part} {coordinate}" for *_, part, coordinate in columns]
    return _as_table(
        path, index if index.dtype.kind in "iu" else range(len(values)), values, individuals, names
    )


def _read_sleap(path: Path) -> Table:
    import sleap_io

    file = str(path.absolute())
    is_project = path.suffix.lower() == ".slp"
    labels = sleap_io.load_slp(file, open_videos=False) if is_project else sleap_io.load_analysis_h5(file)
    if len(labels.videos) != 1:
        raise InputError(f"{path}: holds {len(labels.videos)} videos; pass the predictions for one video")
    # (T,animals,points,3). Without tracks, the animals come in any order.
    values = labels.numpy(untracked=not labels.tracks, return_confidence=True).astype(np.float64)
    is_seen = ~np.isnan(values[..., 0])
    # A point that a person placed has no score.
    values[..., 2] = np.where(is_seen, np.nan_to_num(values[..., 2], nan=1), np.nan)
    used = np.flatnonzero(is_seen.any((0, 2)))
    if len(used) > (together := is_seen.any(2).sum(1).max()):
        raise InputError(
            f"{path}: has {len(used)} tracks, but at most {together} animals at once; "
            "join each animal's tracks in SLEAP, or delete all tracks"
        )
    # The numbers that SLEAP gives its tracks differ from file to file.
    tracks = [labels.tracks[index].name if labels.tracks else "" for index in used]
    tracks = [
        f"animal{n}" if re.fullmatch(r"(track_\d+)?", name) else name for n, name in enumerate(tracks, 1)
    ]
    names = [f"{node} {axis}" for node in labels.skeleton.node_names for axis in ("x", "y", "likelihood")]
    individuals = [track for track in tracks for _ in names]
    cells = values[:, used].reshape(len(values), -1)
    return _as_table(path, range(len(values)), cells, individuals, names * len(tracks))


def _as_table(
    path: Path, frames: Sequence[int], values: np.ndarray, individuals: list[str], names: list[str]
) -> Table:
    """As in a CSV file, a name begins with the animal's only if it would otherwise repeat."""
    if not values.size:
        raise InputError(f"{path}: holds no tracked points")
    if len(set(names)) < len(names):
        names = [f"{individual} {name}" for individual, name in zip(individuals, names, strict=True)]
    cells = pd.DataFrame(np.column_stack([frames, values]))
    return Table(path, ["", *names], True, cells, individuals=["", *individuals])
