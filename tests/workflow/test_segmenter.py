"""`fastdil.load_run`."""

import pickle

import numpy as np
import onnxruntime
import pytest
import torch

from fastdil import load_run
from fastdil.workflow.exporting import export
from fastdil.workflow.segmenter import Segmenter, load_backbone
from fastdil.workflow.training import train
from tests.workflow.support import (
    CLASSES,
    STORED,
    TINY,
    checkpoint,
    copy_folder,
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


@pytest.fixture(scope="module")
def far_from_zero(tmp_path_factory):
    """A causal run on columns such as GPS degrees, a test video, and its probabilities in float64."""
    folder = tmp_path_factory.mktemp("far")
    data, run = write_data(folder / "data"), folder / "run"
    edit_features(data.glob("features/*"), lambda x: 48.1 + 1e-4 * x)
    train(data, run, causal=True, standardize=True, learning_rate=0.05, **TINY)
    state, features = checkpoint(run), np.load(data / "features/x.npy")
    model = load_run(run).backbone.double()
    model.load_state_dict(state["training_model"])
    mean, scale = (state["task"][f"standardizer.{name}"].double() for name in ("mean", "scale"))
    logits = model(((torch.from_numpy(features) - mean) * scale)[None])[-1, 0]
    return run, features, logits.softmax(0).detach().numpy()


def without_centre(weights):
    """As release 0.2 saved them."""
    for entry in weights._metadata.values():
        entry.pop("centre", None)
    return weights


@pytest.mark.parametrize("stored_by_0_2", [False, True])
def test_a_large_mean_costs_no_accuracy(far_from_zero, tmp_path, stored_by_0_2):
    run, features, expected = far_from_zero
    if stored_by_0_2:
        state = checkpoint(run := copy_folder(run, tmp_path / "run"))
        without_centre(state["model"])
        torch.save(state, run / "checkpoint.pt")
    segmenter = load_run(run)
    for label in (segmenter.predict, segmenter.stream(), pickle.loads(pickle.dumps(segmenter)).predict):
        np.testing.assert_allclose(label(features).probabilities, expected, atol=1e-5)


@pytest.mark.parametrize("streaming", [False, True])
def test_an_exported_model_subtracts_the_mean_first(far_from_zero, tmp_path, streaming):
    run, features, expected = far_from_zero
    export(run, tmp_path / "model.onnx", streaming=streaming)
    session, inputs = onnxruntime.InferenceSession(tmp_path / "model.onnx"), {"features": features[None]}
    if streaming:
        inputs["state"] = np.zeros((1, session.get_inputs()[1].shape[1]), np.float32)
    np.testing.assert_allclose(session.run(None, inputs)[0][0], expected, atol=1e-5)


def test_a_backbone_that_was_saved_without_its_mean_takes_the_recordings(far_from_zero):
    run, features, _ = far_from_zero
    description = load_run(run).run
    backbone = load_backbone(description, without_centre(checkpoint(run)["model"]), run)
    found = Segmenter(description, backbone).predict(features).probabilities
    expected = backbone.double()(torch.from_numpy(features).double()[None])[-1, 0].softmax(0)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-5)
