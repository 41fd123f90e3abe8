"""`fastdil train` replays its steps, and still resumes exactly."""

import sys
from difflib import SequenceMatcher
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest

from fastdil.replay.graphs import Graphs
from fastdil.workflow import refinement, training
from tests.workflow import support


@pytest.fixture(autouse=True)
def any_edit_score(monkeypatch):
    """A GPU machine may lack rapidfuzz. These tests read no score, so another similarity will do."""
    if find_spec("rapidfuzz") is None:
        similar = SimpleNamespace(normalized_similarity=lambda a, b: SequenceMatcher(None, a, b).ratio())
        monkeypatch.setitem(sys.modules, "rapidfuzz.distance", SimpleNamespace(Levenshtein=similar))


@pytest.mark.parametrize(("model", "batch_size"), [("ms-tcn++", 1), ("ms-tcn", 2), ("asformer", 1)])
def test_a_resumed_run_repeats_an_unbroken_one(device, tmp_path, model, batch_size):
    data, replayed = support.write_data(tmp_path / "data"), []
    options = {
        "model": model,
        "batch_size": batch_size,
        "layers": 2,
        "stages": 2,
        "width": 8,
        "device": device,
    }

    def counted(graphs, *args, run=Graphs.run):
        results = run(graphs, *args)
        replayed.append(graphs.has_replayed and len(results.shared) > 0)
        return results

    with mock.patch.object(Graphs, "run", counted):
        training.train(data, tmp_path / "unbroken", epochs=2, **options)
    assert sum(replayed) == (9 if batch_size == 1 else 4), "all steps but the first of each batch size"
    training.train(data, tmp_path / "resumed", epochs=1, **options)
    training.train(data, tmp_path / "resumed", epochs=2, resume=True, **options)
    support.assert_same_weights(tmp_path / "unbroken", tmp_path / "resumed")


@pytest.mark.parametrize(
    "options",
    [{"model": name} for name in ("ss-tcn", "ms-tcn++sh", "asformer", "asrf")] + [{"boundaries": True}],
    ids=str,
)
def test_every_model_trains_and_predicts_in_buckets(device, tmp_path, options):
    padded = {"training": set(), "inference": set()}

    def noted(graphs, *args, run=Graphs.run):
        results = run(graphs, *args)
        padded["training" if results.shared else "inference"].add(args[-1])
        return results

    with mock.patch.object(Graphs, "run", noted):
        data = support.write_data(tmp_path / "data")
        training.train(data, tmp_path / "run", epochs=1, layers=2, width=8, device=device, **options)
    assert padded == {"training": {True}, "inference": {True}}


def test_the_many_snapshots_of_a_refiners_folds_keep_no_graphs(device, tmp_path):
    data, frozen = support.write_data(tmp_path / "data"), set()
    training.train(data, tmp_path / "run", model="ss-tcn", layers=1, width=8, epochs=2, device=device)

    def noted(graphs, *args, run=Graphs.run):
        results = run(graphs, *args)
        frozen.update([] if results.shared else [graphs])
        return results

    with mock.patch.object(Graphs, "run", noted):
        refinement.refine(
            tmp_path / "run", data, tmp_path / "out", **support.TINY_REFINER | {"device": device}
        )
    assert len(frozen) == 2, "the final backbone, for training and for the scores"
