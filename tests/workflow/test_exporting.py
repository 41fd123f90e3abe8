import json
from itertools import cycle

import numpy as np
import onnxruntime
import pytest

from fastdil import load_run
from fastdil.workflow import exporting
from fastdil.workflow.exporting import export
from fastdil.workflow.training import train
from tests.workflow.recordings.support import Lab
from tests.workflow.support import CLASSES, FEATURE_DIM, STORED, TINY, edit_features


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def assert_agrees(probabilities, labels, expected):
    np.testing.assert_allclose(probabilities, expected.probabilities, atol=2e-5)
    np.testing.assert_array_equal(labels, expected.labels)


def with_differences(columns):
    return np.concatenate([columns, np.diff(columns, prepend=columns[:, :1])])


def random_features(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    "options",
    [
        TINY | {"sample_rate": 2},
        {
            "model": "asformer",
            "boundaries": True,
            "boundary_stages": 1,
            "layers": 2,
            "stages": 1,
            "width": 8,
            "epochs": 1,
        },
    ],
)
def test_the_model_takes_raw_features_of_any_length(command, data, out, tmp_path, options):
    edit_features(data.glob("features/*"), lambda x: 100 * x + 300)
    train(data, out, standardize=True, **options)
    assert command("export", out, "--out", tmp_path / "model.onnx").status == 0
    assert b"exporting.py" not in (tmp_path / "model.onnx").read_bytes()
    session, segmenter = session_of(tmp_path / "model.onnx"), load_run(out)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == CLASSES
    for batch, frames in [(1, 1), (3, 37), (1, 1000)]:
        features = 100 * random_features(batch, FEATURE_DIM, frames) + 300
        for x, *result in zip(features, *session.run(None, {"features": features}), strict=True):
            assert_agrees(*result, segmenter.predict(x))


@pytest.fixture(scope="module")
def causal_run(tmp_path_factory):
    """On tables of two columns, with their differences, at every second row."""
    lab = Lab(tmp_path_factory.mktemp("lab"))
    lab.prepare(differences=True)
    train(lab.out, lab.path / "run", causal=True, sample_rate=2, **TINY)
    return lab.path / "run"


def test_differences_are_part_of_the_model(causal_run, tmp_path):
    export(causal_run, tmp_path / "model.onnx")
    session, columns = session_of(tmp_path / "model.onnx"), random_features(1, 2, 51)
    assert json.loads(session.get_modelmeta().custom_metadata_map["preparation"])["columns"] == ["x", "y"]
    (probabilities,), (labels,) = session.run(None, {"features": columns})
    assert_agrees(probabilities, labels, load_run(causal_run).predict(with_differences(columns[0])))


def test_chunks_and_their_state_give_the_result_of_the_whole(causal_run, tmp_path):
    export(causal_run, tmp_path / "model.onnx", streaming=True)
    session, columns = session_of(tmp_path / "model.onnx"), random_features(2, 2, 500)
    state, results, done = np.zeros((2, session.get_inputs()[1].shape[1]), np.float32), [], 0
    sizes = cycle([2, 2, 40, 6])
    while done < 500:
        if done == 100:
            state[1] = 0  # the second sequence starts anew
        chunk = columns[..., done : (done := done + next(sizes))]
        *result, state = session.run(None, {"features": chunk, "state": state})
        results.append(result)
    probabilities, labels = (np.concatenate(parts, -1) for parts in zip(*results, strict=True))
    for row, start in enumerate([0, 100]):
        expected = load_run(causal_run).predict(with_differences(columns[row, :, start:]))
        assert_agrees(probabilities[row, :, start:], labels[row, start:], expected)
    with pytest.raises(Exception, match="Reshape"):
        session.run(None, {"features": columns[..., :3], "state": state})


def test_what_cannot_be_exported_is_refused(command, clean_run, monkeypatch, out):
    model = out / "model.onnx"
    command("export", STORED / "format-1/refined", "--out", model, "--split", 2).assert_refused("split 1,")
    command("export", STORED / "format-1/refined", "--out", model).assert_refused("a refined run cannot")
    command("export", clean_run, "--out", model, "--streaming").assert_refused("--causal")
    command("export", clean_run, "--out", out / "checkpoint.pt").assert_refused(".onnx")
    monkeypatch.setattr(exporting, "find_spec", lambda name: name == "onnx")
    command("export", clean_run, "--out", model).assert_refused("needs onnxscript", "fastdil[export]")
    assert not out.exists()


def test_a_kernel_of_size_one_streams_with_an_empty_state(data, out, tmp_path):
    train(data, out, causal=True, kernel_size=1, **TINY)
    export(out, tmp_path / "model.onnx", streaming=True)
    session, features = session_of(tmp_path / "model.onnx"), random_features(3, FEATURE_DIM, 9)
    state = np.zeros((3, session.get_inputs()[1].shape[1]), np.float32)
    for _ in range(2):
        probabilities, labels, state = session.run(None, {"features": features, "state": state})
        assert_agrees(probabilities[2], labels[2], load_run(out).predict(features[2]))
