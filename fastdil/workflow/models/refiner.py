"""How a refined run's second model is built."""

from fastdil import TemporalSegmentTransformer
from fastdil.workflow import runs


def build_refiner(run: runs.Run) -> TemporalSegmentTransformer:
    assert run.refiner is not None
    sizes = run.settings.width, len(run.classes)
    return TemporalSegmentTransformer(*sizes, width=run.refiner.width, frame_width=run.refiner.frame_width)
