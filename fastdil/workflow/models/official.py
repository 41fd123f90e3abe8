"""Finds the model that a `state_dict` belongs to, as the official code and training scripts save them."""

import re
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fastdil.workflow import runs
from fastdil.workflow.models import MODELS, settings_for
from fastdil.workflow.reporting import InputError, log
from fastdil.workflow.runs.checkpoints import Weights, read_tensors
from fastdil.workflow.runs.settings import Settings, as_typed, hidden_fields

# What DataParallel, torch.compile and training frameworks put before every key.
_WRAPPERS = re.compile(r"^((module|_orig_mod|model|net)\.)+")
_USUAL_ENTRIES = ("state_dict", "model_state_dict", "model")


class Official(NamedTuple):
    weights: Weights
    settings: Settings
    feature_dim: int
    num_classes: int


def read_official(path: Path, given: Mapping[str, Any], *, overrule: bool = False) -> Official:
    """`given` supplies the settings that the keys cannot show, unless the file records them.

    With `overrule`, it replaces what the file records, and is not refused for differing.
    """
    if path.name in (runs.CHECKPOINT, runs.BACKBONE) and runs.is_run(path.parent):
        raise InputError(f"{path}: is part of a run; pass its folder, which also has its settings")
    weights, recorded = _unwrap(path, read_tensors(path))
    if not overrule:
        check_agrees(path, recorded, given)
    try:
        model, found = next((name, keys) for name in MODELS if (keys := MODELS[name].recognise(weights)))
        feature_dim, num_classes = found.pop("feature_dim"), found.pop("num_classes")
        settings = settings_for(model, **found | recorded | dict(given))
    except InputError as error:
        raise InputError(
            f"{path}: does not fit the options, or the official ones in their place: {error}"
        ) from None
    except (StopIteration, KeyError, ValueError, AttributeError, TypeError, IndexError) as error:
        raise InputError(
            f"{path}: not the state_dict of a known model; for a run, pass its folder"
        ) from error
    unknown = [name for name in hidden_fields() if name in MODELS[model].takes and name not in given]
    if unknown and not recorded:
        assumed = ", ".join(as_typed(name, getattr(settings, name)) for name in unknown)
        log.warning(
            f"{path} does not record how it was built, so assuming the official code's way: {assumed}"
        )
    return Official(weights, settings, feature_dim, num_classes)


def check_agrees(model: Path, recorded: Mapping[str, Any], given: Mapping[str, Any]) -> None:
    for name, value in given.items():
        if recorded.get(name, value) != value:
            raise InputError(
                f"{model}: was built with {as_typed(name, recorded[name])}, not {as_typed(name, value)}"
            )


def _unwrap(path: Path, contents: dict[str, Any]) -> tuple[Weights, dict[str, Any]]:
    """The weights under their official keys, and the settings that fastdil's modules recorded with them."""
    inner = [name for name, value in contents.items() if _is_state_dict(value)]
    inner = [name for name in inner if name in _USUAL_ENTRIES] or inner
    if len(inner) > 1:
        raise InputError(f"{path}: holds several models ({', '.join(map(str, inner))}); save one by itself")
    state = contents[inner[0]] if inner else contents
    lone_stage = any(_WRAPPERS.sub("", str(key)) == "conv_1x1.weight" for key in state)

    def renamed(key: object) -> str:
        return "stage1." * lone_stage + _WRAPPERS.sub("", str(key))

    weights: Any = OrderedDict((renamed(key), value) for key, value in state.items())
    # It goes along so that loading refuses what no setting can build, such as stages that differ.
    metadata = {
        prefix: entry for prefix, entry in getattr(state, "_metadata", {}).items() if "fastdil" in entry
    }
    weights._metadata = {
        renamed(prefix and f"{prefix}.").rstrip("."): entry for prefix, entry in metadata.items()
    }
    recorded = {
        name: value for entry in reversed(metadata.values()) for name, value in entry["fastdil"].items()
    }
    return weights, {name: recorded[name] for name in hidden_fields() if name in recorded}


def _is_state_dict(value: Any) -> bool:
    return isinstance(value, dict) and any(
        str(key).endswith(".weight") and isinstance(one, Tensor) for key, one in value.items()
    )
