"""How a refined run's second model is built, and labels frames."""

from torch import Tensor

from fastdil import TemporalSegmentTransformer
from fastdil.asrf.voting import vote_in_pieces
from fastdil.workflow import runs
from fastdil.workflow.models.recipe import Outputs, Recipe
from fastdil.workflow.runs.settings import architecture_fields


def build_refiner(run: runs.Run) -> TemporalSegmentTransformer:
    assert run.refiner is not None
    options = {name: getattr(run.refiner, name) for name in architecture_fields(type(run.refiner))}
    if options["class_head"] is None:
        # Changing a class merges segments, which does harm where the backbone already finds too few.
        options["class_head"] = not options["offset_head"] or (run.segment_ratio or 0) > 1
    return TemporalSegmentTransformer(run.settings.width, len(run.classes), **options)


def refined_labels(
    refiner: TemporalSegmentTransformer, recipe: Recipe, outputs: Outputs
) -> tuple[Tensor, Tensor]:
    """(B,T) labels, and each class's share (B,K,T) of the votes. A backbone's boundaries vote last."""
    labels, shares = refiner.shares(outputs.features, outputs.stages)
    return (labels, shares) if outputs.boundaries is None else vote_in_pieces(shares, outputs.boundaries)
