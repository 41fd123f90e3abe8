"""Reads and writes files of tensors."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fastdil.workflow.files import replacing
from fastdil.workflow.reporting import InputError

Weights = dict[str, Tensor]


def write_tensors(path: Path, contents: dict[str, Any]) -> None:
    with replacing(path, durable=True) as file:
        torch.save(contents, file)


def read_tensors(path: Path, *keys: str) -> dict[str, Any]:
    """A saved dictionary that has `keys`. Loading it runs no code."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Detected pickle protocol")
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except PermissionError:
        raise
    except Exception as error:  # a damaged archive raises nearly anything
        raise InputError(f"{path}: truncated, or not a checkpoint that holds only tensors") from error
    if not isinstance(contents, dict) or not all(key in contents for key in keys):
        raise InputError(f"{path}: not a checkpoint of the expected kind")
    return contents


def load_weights(model: nn.Module, weights: Weights, path: Path) -> None:
    try:
        model.load_state_dict(weights)
    except (RuntimeError, TypeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"{path}: the weights do not fit the model: {cause}") from None
