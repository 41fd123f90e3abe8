from itertools import pairwise, product

import numpy as np
import torch

from fastdil.intervals import runs_of
from fastdil.refiner.order import ClassOrder
from tests.refiner.support import small_refiner, video


def test_each_video_takes_its_best_sequence_of_classes():
    order, per_video = ClassOrder(3), [5, 1, 4]
    order.count([runs_of(np.array([0, 1, 2, 0, 1, 0]))])
    scores = order.scores()
    for logits in 3 * torch.randn(10, 10, 3):
        found = order(logits, per_video).argmax(1)
        for own, classes in zip(logits.split(per_video), found.split(per_video), strict=True):
            totals = {
                path: own.numpy()[range(len(own)), path].sum() + sum(scores[pair] for pair in pairwise(path))
                for path in product(range(3), repeat=len(own))
            }
            assert tuple(classes.tolist()) == max(totals, key=totals.get)


def test_a_usual_change_costs_least_and_an_unseen_one_stays_possible():
    order = ClassOrder(3)
    order.count([runs_of(np.array([0, 1, 0, 1, -100, 2]))] * 1000)
    assert order.counts.tolist() == [[0, 2000, 0], [1000, 0, 0], [0, 0, 0]]
    stay, usual, unseen = order.scores()[0]
    assert stay > usual > unseen > -10


def test_only_the_loss_in_training_mode_counts():
    refiner, inputs, target = small_refiner(), video([4, 4]), torch.arange(8)[None] // 4
    refiner.loss(refiner(*inputs), target)
    refiner.train().predict(*inputs)
    assert not refiner.order.counts.any()
    refiner.loss(refiner(*inputs), target)
    assert refiner.state_dict()["order.counts"].nonzero().tolist() == [[0, 1]]
