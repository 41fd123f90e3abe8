"""Features of how a video's picture changes, wherever in the picture that happens.

Stored runs were trained on these very numbers, so another kind of motion needs a preparation of its own.
"""

from collections import deque

import numpy as np

_LAGS = (1, 2, 4, 8)  # in frames; a change grows with the lag if something travels, but not if it shakes
_SCALES = 3  # each half as wide as the last, for ever faster movement
_THRESHOLDS = (4, 16)  # grey levels, above a camera's noise
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# At full strength, a model learns a few videos by heart from the image model's many features, and
# overlooks motion. At half of this, it begins to miss classes that differ by appearance.
_APPEARANCE_DEVIATION = 0.25

DIM = _SCALES * len(_LAGS) * (9 + len(_THRESHOLDS))


def deviations(feature_dim: int) -> np.ndarray:
    """What standardising gives each of a video's features. Those of motion come last."""
    return np.repeat([_APPEARANCE_DEVIATION, 1.0], [feature_dim - DIM, DIM])


class Motion:
    """Takes one video's (height,width,3) pictures in order, and gives each its (DIM,) features."""

    def __init__(self) -> None:
        self._earlier: deque[list[np.ndarray]] = deque(maxlen=max(_LAGS))

    def __call__(self, picture: np.ndarray) -> np.ndarray:
        grey = picture.astype(np.float32) @ _LUMA
        pyramid = [grey := _halved(grey) for _ in range(_SCALES)]
        if not self._earlier:
            self._earlier.extend([pyramid] * max(_LAGS))
        features = [
            _describe(now, np.stack([self._earlier[-lag][scale] for lag in _LAGS]))
            for scale, now in enumerate(pyramid)
        ]
        self._earlier.append(pyramid)
        return np.concatenate(features, axis=None, dtype=np.float32)


def _halved(grey: np.ndarray) -> np.ndarray:
    rows = grey[:-1:2] + grey[1::2]
    return (rows[:, :-1:2] + rows[:, 1::2]) / 4


def _describe(now: np.ndarray, before: np.ndarray) -> list[np.ndarray]:
    """For an (H,W) picture and (L,H,W) earlier ones: how much has changed, how widely, and which way."""
    change, pixels = now - before, (1, 2)
    size, energy = np.abs(change), np.square(change)
    features = [
        np.log(0.01 + amount) for amount in (size.mean(pixels), energy.mean(pixels), size.max(pixels))
    ]
    features += [np.log1p(np.count_nonzero(size > level, pixels)) for level in _THRESHOLDS]

    for profile in (energy.sum(2), energy.sum(1)):  # over the rows, and over the columns
        weights, place = profile / (1 + profile.sum(1, keepdims=True)), np.linspace(0, 1, profile.shape[1])
        variance = (weights * np.square(place - (weights @ place)[:, None])).sum(1)
        features.append(np.log(1e-4 + variance))

    # An edge that moves along its slope darkens the pixel, so the product's sign gives the direction.
    flows = [-change * slope for slope in np.gradient(now + before, axis=pixels)]
    total = 1 + sum(np.abs(flow).sum(pixels) for flow in flows)
    directions = [flow.sum(pixels) / total for flow in flows]
    return [*features, *directions, *map(np.abs, directions)]
