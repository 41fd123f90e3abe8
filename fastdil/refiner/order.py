"""Which class tends to follow which, and what that says about each segment of a video."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from fastdil.intervals import Runs
from fastdil.refiner.segments import accumulator, to_device

CHANGE_COST = 1.0  # of any change of class, in logits, on top of how unusual it is
UNSEEN_SHARE = 0.05  # the probability that is spread over all changes, so that none is impossible


class ClassOrder(nn.Module):
    """Counts the changes of class in the training labels, and weighs the segments' logits by them.

    Counting needs few videos, where a network that is given so few learns them by heart.
    """

    counts: Tensor  # (K,K), from the row's class to the column's

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        self.register_buffer("counts", torch.zeros(num_classes, num_classes, dtype=torch.int64))

    def count(self, truth: Sequence[Runs]) -> None:
        """A change into or out of unlabelled frames is none."""
        seen = np.zeros(self.counts.shape, np.int64)
        for runs in truth:
            before, after = runs.labels[:-1], runs.labels[1:]
            labelled = (before >= 0) & (after >= 0)
            np.add.at(seen, (before[labelled], after[labelled]), 1)
        self.counts += to_device(seen, self.counts.device)

    def scores(self) -> np.ndarray:
        """(K,K): what each class adds to a sequence of classes when it follows each other one."""
        counts = self.counts.cpu().numpy()
        others, totals = max(len(counts) - 1, 1), counts.sum(1, keepdims=True)
        shares = np.where(totals > 0, counts / totals.clip(1), 1 / others)
        scores = np.log((1 - UNSEEN_SHARE) * shares + UNSEEN_SHARE / others) - CHANGE_COST
        np.fill_diagonal(scores, 0)
        return scores

    def forward(self, logits: Tensor, per_video: Sequence[int]) -> Tensor:
        """Adds to (N,K) logits the best that the video's other segments can score, given each class.

        The argmax of the result is the best sequence of classes, as the Viterbi algorithm finds it.
        """
        scores, own = self.scores(), logits.detach().cpu().double().numpy()
        videos = np.split(own, np.cumsum(per_video)[:-1])
        rest = [_best_before(one, scores) + _best_before(one[::-1], scores.T)[::-1] for one in videos]
        return logits + torch.from_numpy(np.concatenate(rest)).to(accumulator(logits)).to(logits.device)


def _best_before(logits: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """For each segment and class, the best score of the segments before it, up to a constant."""
    best = np.zeros_like(logits)
    for index in range(1, len(logits)):
        so_far = best[index - 1] + logits[index - 1]
        best[index] = ((so_far - so_far.max())[:, None] + scores).max(0)
    return best
