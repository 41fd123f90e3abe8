"""The Temporal Segment Transformer, which corrects the segments of a frozen backbone."""

from fastdil.refiner.model import TemporalSegmentTransformer

__all__ = ["TemporalSegmentTransformer"]
