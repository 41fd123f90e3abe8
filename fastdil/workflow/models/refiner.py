"""How a refined run's second model is built, and labels frames."""

from torch import Tensor

from fastdil import TemporalSegmentTransformer
from fastdil.workflow import runs
from fastdil.workflow.models.recipe import Outputs, Recipe


def build_refiner(run: runs.Run) -> TemporalSegmentTransformer:
    assert run.refiner is not None
    sizes = run.settings.width, len(run.classes)
    return TemporalSegmentTransformer(*sizes, width=run.refiner.width, frame_width=run.refiner.frame_width)


def refined_labels(
    refiner: TemporalSegmentTransformer, recipe: Recipe, outputs: Outputs
) -> tuple[Tensor, Tensor]:
    """(B,T) labels and (B,K,T) probabilities: the winner's share of votes, the rest by the backbone."""
    labels, share = (one[:, None] for one in refiner.vote(outputs.features, outputs.stages))
    others = outputs.stages[-1].scatter(1, labels, -1e30).softmax(1) * (1 - share)
    return labels[:, 0], others.scatter(1, labels, share.to(others))
