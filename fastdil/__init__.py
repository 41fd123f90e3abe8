"""Fused kernels behind drop-in PyTorch modules for temporal action segmentation."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastdil import functional as functional
    from fastdil.backends import use_backend as use_backend
    from fastdil.freezing import freeze as freeze
    from fastdil.modules.layers import DilatedResidualLayer as DilatedResidualLayer
    from fastdil.modules.layers import DualDilatedLayer as DualDilatedLayer
    from fastdil.modules.losses import SegmentationLoss as SegmentationLoss
    from fastdil.modules.losses import TruncatedMSELoss as TruncatedMSELoss
    from fastdil.modules.models import MS_TCN2 as MS_TCN2
    from fastdil.modules.models import MultiStageModel as MultiStageModel
    from fastdil.modules.stages import Prediction_Generation as Prediction_Generation
    from fastdil.modules.stages import Refinement as Refinement
    from fastdil.modules.stages import SingleStageModel as SingleStageModel
    from fastdil.refiner import TemporalSegmentTransformer as TemporalSegmentTransformer
    from fastdil.replay.step import TrainStep as TrainStep
    from fastdil.streaming import Stream as Stream
    from fastdil.swapping import swap as swap
    from fastdil.workflow.metrics import score as score
    from fastdil.workflow.segmenter import load_run as load_run

__version__ = "0.3.0"

# Names load on first use, so that commands which need no torch do not wait for it.
_HOMES = {
    "DilatedResidualLayer": "modules.layers",
    "DualDilatedLayer": "modules.layers",
    "MS_TCN2": "modules.models",
    "MultiStageModel": "modules.models",
    "Prediction_Generation": "modules.stages",
    "Refinement": "modules.stages",
    "SegmentationLoss": "modules.losses",
    "SingleStageModel": "modules.stages",
    "Stream": "streaming",
    "TemporalSegmentTransformer": "refiner",
    "TrainStep": "replay.step",
    "TruncatedMSELoss": "modules.losses",
    "freeze": "freezing",
    "load_run": "workflow.segmenter",
    "score": "workflow.metrics",
    "swap": "swapping",
    "use_backend": "backends",
}
__all__ = ["functional", *_HOMES]


def __getattr__(name: str) -> Any:
    if name == "functional":
        return import_module("fastdil.functional")
    if name not in _HOMES:
        raise AttributeError(f"module 'fastdil' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"fastdil.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
