"""The models in plain PyTorch. These are the peers that fastdil is timed against, and use nothing from it."""

from bench.plain.asformer import MyTransformer
from bench.plain.asrf import ActionSegmentRefinementFramework, ASRFLoss
from bench.plain.mstcn import (
    MS_TCN2,
    DilatedResidualLayer,
    DualDilatedLayer,
    MultiStageModel,
    Prediction_Generation,
    Refinement,
    SegmentationLoss,
    SingleStageModel,
)

__all__ = [
    "MS_TCN2",
    "ASRFLoss",
    "ActionSegmentRefinementFramework",
    "DilatedResidualLayer",
    "DualDilatedLayer",
    "MultiStageModel",
    "MyTransformer",
    "Prediction_Generation",
    "Refinement",
    "SegmentationLoss",
    "SingleStageModel",
]
