"""`fastdil.load_run`."""

import numpy as np
import pytest
import torch

from fastdil import load_run
from fastdil.workflow.training import train
from tests.workflow.support import (
    CLASSES,
    STORED,
    TINY,
    edit_features,
    edit_text,
    predicted_names,
    write_data,
)


@pytest.fixture(scope="module", params=[None, "features", "labels"])
def causal(request, tmp_path_factory):
    """A run at a sample rate of 4, whose features or labels may be sampled already; and a test video."""
    folder = tmp_path_factory.mktemp("causal")
    data = write_data(folder / "data")
    if request.param == "features":
        edit_features(data.glob("features/*"), lambda x: x[:, ::4])
    elif request.param == "labels":
        edit_text(data.glob("groundTruth/*"), lambda text: "\n".join(text.split()[::4]))
    train(data, folder / "run", causal=True, sample_rate=4, standardize=True, learning_rate=0.05, **TINY)
    return folder / "run", np.load(data / "features/y.take.2.npy")


def test_predict_gives_the_labels_that_the_run_scored(causal):
    run, features = causal
    segmenter, expected = load_run(run), predicted_names(run / "predictions/y.take.2")
    labels, probabilities = segmenter.predict(features)
    assert len(set(expected)) > 1
    assert [segmenter.classes[label] for label in labels][: len(expected)] == expected
    np.testing.assert_array_equal(probabilities.argmax(0), labels)
    np.testing.assert_allclose(probabilities.sum(0), 1, rtol=1e-5)
    assert torch.equal(
        segmenter.predict(torch.from_numpy(features).double()).labels, torch.from_numpy(labels)
    )


@pytest.mark.parametrize("size", [1, 3, 7])
def test_chunks_get_the_result_of_the_whole_and_a_nan_changes_nothing(causal, size):
    segmenter, features = load_run(causal[0]), causal[1]
    stream, results = segmenter.stream(), []
    stream(features[:, :5])
    stream.reset()
    for start in range(0, features.shape[1], size):
        with pytest.raises(ValueError, match="non-finite"):
            stream(features[:, :2] * [1, np.nan])
        results.append(stream(features[:, start : start + size]))
    labels, probabilities = (np.concatenate(parts, -1) for parts in zip(*results, strict=True))
    np.testing.assert_allclose(probabilities, segmenter.predict(features).probabilities, atol=1e-5)
    np.testing.assert_array_equal(labels, probabilities.argmax(0))


def test_a_refined_run_predicts_with_its_refiner(data):
    run = STORED / "format-1/refined"
    labels, probabilities = load_run(run).predict(np.load(data / "features/x.npy"))
    assert [CLASSES[label] for label in labels] == predicted_names(run / "predictions/x")
    np.testing.assert_allclose(probabilities.sum(0), np.ones(70), rtol=1e-5)


def test_what_does_not_fit_is_refused(clean_run, data):
    state = torch.get_rng_state()
    segmenter = load_run(clean_run)
    assert torch.equal(torch.get_rng_state(), state)
    for call, phrase in [
        (segmenter.stream, "--causal"),
        (lambda: segmenter.predict(np.ones((5, 9))), "dimension 6"),
        (lambda: segmenter.predict(np.full((6, 9), np.nan)), "non-finite features"),
        (lambda: load_run(data), "not a run folder"),
    ]:
        with pytest.raises(ValueError, match=phrase):
            call()
