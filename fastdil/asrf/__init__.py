"""ASRF, which predicts boundaries beside classes, and lets the frames between two boundaries vote."""

from fastdil.asrf.loss import ASRFLoss, BoundaryLoss, loss_weights
from fastdil.asrf.model import ActionSegmentRefinementFramework, WithBoundaries
from fastdil.asrf.voting import vote

__all__ = [
    "ASRFLoss",
    "ActionSegmentRefinementFramework",
    "BoundaryLoss",
    "WithBoundaries",
    "loss_weights",
    "vote",
]
