import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from fastdil import TemporalSegmentTransformer
from fastdil.intervals import runs_of
from fastdil.refiner.segments import pack

FEATURES, CLASSES = 5, 4

segment_sizes = st.lists(st.sampled_from([1, 1, 2, 3, 7, 64, 65, 150]), min_size=1, max_size=9)


def small_refiner(**options):
    """In evaluation mode, with heads that are not constant."""
    refiner = TemporalSegmentTransformer(FEATURES, CLASSES, width=16, frame_width=8, heads=2, **options)
    for head in filter(None, (refiner.class_head, refiner.offset_head)):
        torch.nn.init.normal_(head.weight, std=0.1)
    if refiner.frame_head:
        refiner.frame_head.correction.reset_parameters()
    return refiner.eval()


def labels_of(sizes):
    return np.repeat(np.arange(len(sizes)) % CLASSES, sizes)


def video(sizes, dtype=torch.float32):
    """Features and logits whose segments have these sizes."""
    logits = F.one_hot(torch.from_numpy(labels_of(sizes)), CLASSES).T[None].to(dtype)
    return torch.randn(1, FEATURES, sum(sizes), dtype=dtype), logits + torch.rand_like(logits) / 2


def packed(*videos):
    runs = [runs_of(labels_of(sizes)) for sizes in videos]
    return pack(runs, max(map(sum, videos)), torch.device("cpu"))
