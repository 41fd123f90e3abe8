"""Reads and writes files of tensors."""

import io
import warnings
import zipfile
from argparse import Namespace
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch import Tensor, nn
from torch.serialization import safe_globals

from fastdil.workflow.files import replacing
from fastdil.workflow.reporting import InputError

Weights = dict[str, Tensor]


class _Skipped:
    """Loads in place of a NumPy value, so that none of NumPy's code runs on the file's bytes."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


# What training scripts save beside the weights, such as their options and their best score.
_BESIDE_WEIGHTS: list[Any] = [
    Namespace,
    *((_Skipped, f"numpy.{name}") for name in ("dtype", "ndarray")),
    *(
        (_Skipped, f"numpy.{core}.multiarray.{name}")
        for core in ("core", "_core")  # before NumPy 2, and since
        for name in ("scalar", "_reconstruct")
    ),
]


def write_tensors(path: Path, contents: dict[str, Any]) -> None:
    archive = io.BytesIO()  # torch's own writer hides why a write failed
    torch.save(contents, archive)
    with replacing(path, durable=True) as file:
        file.write(archive.getbuffer())


def read_tensors(path: Path, *keys: str) -> dict[str, Any]:
    """A saved dictionary that has `keys`. Loading it runs no code."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with path.open("rb") as file, warnings.catch_warnings(), safe_globals(_BESIDE_WEIGHTS):
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            _check_checksums(path, file)
            file.seek(0)
            contents = torch.load(file, map_location="cpu", weights_only=True)
    except (PermissionError, InputError):
        raise
    except Exception as error:  # a damaged archive raises nearly anything
        raise InputError(
            f"{path}: truncated or damaged, or not a checkpoint that holds only tensors"
        ) from error
    if not isinstance(contents, dict) or not all(key in contents for key in keys):
        raise InputError(f"{path}: not a checkpoint of the expected kind")
    return contents


def _check_checksums(path: Path, file: BinaryIO) -> None:
    """torch.load does not. Files of torch before 1.6 are no archives, and checksums can be switched off."""
    if file.read(2) != b"PK" and not zipfile.is_zipfile(file):
        return
    with zipfile.ZipFile(file) as archive:
        if any(member.CRC for member in archive.infolist()) and archive.testzip():
            raise InputError(f"{path}: damaged, as its checksums show; restore it from a copy")


def has_finished(checkpoint: dict[str, Any], epochs: int) -> bool:
    return len(checkpoint["history"]) >= epochs or checkpoint.get("stopped", False)


def load_weights(model: nn.Module, weights: Weights, path: Path) -> None:
    try:
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{path}: the weights do not fit the model: {cause}") from None
