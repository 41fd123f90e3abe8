import json
from argparse import Namespace
from itertools import groupby

import numpy as np
import pytest
import torch

from fastdil import MS_TCN2, MultiStageModel, Refinement, SingleStageModel, backends, freeze, load_run
from fastdil.workflow import segmenter
from fastdil.workflow.evaluation import evaluate
from fastdil.workflow.prediction import predict
from fastdil.workflow.training import train
from tests.workflow.support import (
    CLASSES,
    FRAMES,
    TINY,
    assert_labels_of,
    contents,
    copy_folder,
    edit_features,
    edit_text,
    last_logits,
    poison,
    predicted_names,
    saved,
    write_lines,
)


@pytest.fixture
def model():
    return MS_TCN2(3, 2, 2, 8, 6, 4)


@pytest.fixture
def official(model, tmp_path):
    return saved(model, tmp_path / "epoch-50.model")


def test_a_run_predicts_what_it_scored(command, data, out, clean_run):
    assert command("predict", clean_run, data, "--out", out, "--device", "cpu").status == 0
    assert contents(out) == contents(clean_run / "predictions")


def test_a_run_needs_only_features_and_keeps_its_split_and_rate(data, out, tmp_path):
    train(data, tmp_path / "run", split=2, sample_rate=2, **TINY)
    assert predict(tmp_path / "run", data, out, device="cpu") == [out / "a", out / "c"]
    loose = copy_folder(data / "features", tmp_path / "loose")
    predict(tmp_path / "run", [loose / "a.npy", loose / "c.npy"], tmp_path / "again", device="cpu")
    assert contents(out) == contents(tmp_path / "again") == contents(tmp_path / "run" / "predictions")


@pytest.mark.parametrize(
    ("build", "prefix"),
    [
        (lambda: MS_TCN2(11, 3, 2, 8, 6, 4), ""),
        (lambda: MS_TCN2(3, 2, 0, 5, 6, 4), "module."),
        (lambda: MS_TCN2(3, 2, 2, 8, 6, 4, pass_features=True, kernel_size=5), ""),
        (lambda: MultiStageModel(3, 4, 8, 6, 4, num_layers_later=2), "_orig_mod."),
        (lambda: MultiStageModel(2, 3, 8, 6, 4, dual_layers=True), ""),
        (lambda: SingleStageModel(3, 8, 6, 4), ""),
    ],
)
def test_an_official_checkpoint_gives_its_architecture(data, out, tmp_path, build, prefix):
    model = build()
    predict(saved(model, tmp_path / "epoch-50.model", prefix), data, out, device="cpu")
    expected = [CLASSES[label] for label in last_logits(model, data).argmax(0)]
    assert len(set(expected)) > 1
    assert predicted_names(out / "y.take.2") == expected


@pytest.mark.parametrize(
    ("name", "flags", "step"),
    [("50salads", [], 2), ("50salads", ["--sample-rate", 1], 1), ("gtea", ["--sample-rate", 3], 3)],
)
def test_each_prediction_is_repeated_at_the_sample_rate(
    command, data, out, model, official, name, flags, step
):
    data = data.rename(data.with_name(name))
    outcome = command("predict", official, data, "--out", out, "--device", "cpu", *flags)
    labels = last_logits(model, data, step).argmax(0).repeat_interleave(step)[:95]
    assert predicted_names(out / "y.take.2") == [CLASSES[label] for label in labels]
    assert ("--sample-rate" in "".join(outcome.notes)) == (not flags)


def test_segments_cover_the_video_with_their_confidence(data, out, model, official):
    for _ in range(2):  # its own files may be replaced
        predict(official, data, out, segments=True, device="cpu")
    segments = json.loads((out / "y.take.2.json").read_text(encoding="utf-8"))
    runs = [(name, len(list(run))) for name, run in groupby(predicted_names(out / "y.take.2"))]
    assert [(one["label"], one["end"] - one["start"]) for one in segments] == runs
    probabilities = last_logits(model, data).softmax(0)
    for one in segments:
        expected = probabilities[CLASSES.index(one["label"]), one["start"] : one["end"]].mean().item()
        assert one["confidence"] == pytest.approx(expected, abs=1e-4)


def test_loose_features_need_class_names(command, data, out, official, tmp_path):
    loose = copy_folder(data / "features", tmp_path / "loose") / "x.npy"
    command("predict", official, loose, "--out", out).assert_refused(official, "--mapping")
    assert command("predict", official, loose, "--out", out, "--mapping", data / "mapping.txt").status == 0
    assert len(predicted_names(out / "x")) == 70


def test_other_classes_are_refused(command, data, out, official, clean_run):
    edit_text([data / "mapping.txt"], lambda text: text + "4 stir\n")
    command("predict", official, data, "--out", out).assert_refused(official, "4 classes", "lists 5")
    command("predict", clean_run, data, "--out", out).assert_refused("mapping.txt", "class 4 is 'stir'")
    assert not out.exists()


def test_bad_features_are_named(command, data, out, clean_run):
    poison(data / "features" / "x.npy")
    command("predict", clean_run, data, "--out", out).assert_refused("x.npy", "non-finite")
    edit_features([data / "features" / "y.take.2.npy"], lambda x: x[:3])
    command("predict", clean_run, data, "--out", out).assert_refused("y.take.2.npy", "dimension 6")
    assert not out.exists()


def test_a_checkpoint_that_holds_objects_is_not_loaded(command, data, out, model, official):
    torch.save(model, official)
    command("predict", official, data, "--out", out).assert_refused(official, "only tensors")
    torch.save({"weight": torch.ones(3)}, official)
    command("predict", official, data, "--out", out).assert_refused(official, "not the state_dict")


def test_bundle_lines_write_only_inside_out(data, tmp_path, clean_run):
    write_lines(data / "splits" / "test.split1.bundle", ["../x.txt", tmp_path / "y.take.2.txt"])
    predict(clean_run, data, tmp_path / "deep" / "out")
    written = [path for path in tmp_path.rglob("*") if path.is_file() and data not in path.parents]
    assert sorted(written) == [tmp_path / "deep" / "out" / name for name in ("x", "y.take.2")]


def test_no_other_file_is_replaced(command, data, out, clean_run, tmp_path):
    write_lines(out / "x", ["my notes"])
    command("predict", clean_run, data, "--out", out).assert_refused(out / "x", "not a prediction")
    twin = copy_folder(data / "features", tmp_path / "loose") / "x.npy"
    command("predict", clean_run, data, twin, "--out", out).assert_refused(twin, "share")
    assert contents(out) == {"x": b"my notes\n"}


@pytest.mark.parametrize("name", ["mstcn2_hapt.model", "asformer_hapt.model"])
def test_an_official_hapt_model_keeps_its_score(shared, out, name):
    predict(shared / "golden" / name, shared / "data" / "hapt", out)
    expected = json.loads((shared / "golden" / "scores.json").read_text())[name]
    assert evaluate(shared / "data" / "hapt", out) == pytest.approx(expected, abs=0.1)


def test_the_official_gtea_model_gives_its_labels(shared, out, tmp_path):
    np.save(tmp_path / "x.npy", np.random.RandomState(0).rand(2048, 600).astype("float32"))
    mapping = shared / "data" / "gtea" / "mapping.txt"
    predict(shared / "golden" / "mstcn_gtea.model", tmp_path / "x.npy", out, mapping=mapping, device="cpu")
    labels = np.load(shared / "golden" / "mstcn_gtea_logits.npy")[-1, 0].argmax(0)
    assert predicted_names(out / "x") == [mapping.read_text().split()[1::2][label] for label in labels]


def test_a_square_file_is_laid_out_as_in_training(command, data, out, clean_run, tmp_path):
    square = tmp_path / "square.npy"
    np.save(square, np.load(data / "features" / "x.npy")[:, 11:17])
    predict(clean_run, square, tmp_path / "standard", segments=True, device="cpu")
    edit_features([square, *data.glob("features/*")], np.transpose)
    train(data, tmp_path / "run", **TINY)
    predict(tmp_path / "run", square, out, segments=True, device="cpu")
    assert contents(out) == contents(tmp_path / "standard")

    edit_features([data / "features" / "a.npy"], np.transpose)
    train(data, tmp_path / "mixed", **TINY)
    command("predict", tmp_path / "mixed", square, "--out", out).assert_refused(square, "could be")


def test_a_runs_own_predictions_are_not_replaced(command, data, out, clean_run, official):
    copy_folder(clean_run, out)
    command("predict", official, data, "--out", out / "predictions").assert_refused(out, "another --out")
    assert contents(out / "predictions") == contents(clean_run / "predictions")


def test_earlier_segments_go_with_their_labels(data, out, clean_run, official):
    predict(official, data, out, segments=True)
    write_lines(out / "x.json", ["my notes"])
    predict(clean_run, data, out)
    assert contents(out).keys() == {"x", "x.json", "y.take.2"}


@pytest.mark.parametrize(
    ("features", "mapping", "phrase"),
    [
        ("50salads", "data", "using --sample-rate 2"),
        ("a", "50salads", "using --sample-rate 2"),
        ("a", "data", "using 1"),
    ],
)
def test_the_rate_of_loose_features_is_never_guessed_silently(
    command, data, out, official, tmp_path, features, mapping, phrase
):
    copy_folder(data / "features", tmp_path / features)
    data = data.rename(tmp_path / mapping)
    outcome = command(
        "predict", official, tmp_path / features / "x.npy", "--out", out, "--mapping", data / "mapping.txt"
    )
    assert phrase in "".join(outcome.notes)


def test_features_may_be_sampled_otherwise_than_in_training(data, out, tmp_path):
    sampled, loose = (
        copy_folder(data, tmp_path / "sampled"),
        copy_folder(data / "features", tmp_path / "loose"),
    )
    edit_features(sampled.glob("features/*"), lambda x: x[:, ::2])
    for trained, given in ((sampled, data), (data, sampled)):
        run = tmp_path / f"run-{trained.name}"
        train(trained, run, sample_rate=2, **TINY)
        predict(run, given, out, device="cpu")
        predict(run, loose / "x.npy", out, sample_rate=2, device="cpu")
        assert contents(out) == contents(run / "predictions")
        assert len(predicted_names(out / "y.take.2")) == 95


def test_too_deep_an_official_model_is_refused_for_its_depth(command, data, out, official):
    saved(SingleStageModel(25, 2, 6, 4, max_dilation=4), official)
    command("predict", official, data, "--out", out).assert_refused(official, "at most 24")


HIDDEN = [
    ({"causal": True}, "--causal"),
    ({"max_dilation": 1}, "--max-dilation 1"),
    ({"dual_form": "paper"}, "--dual-form paper"),
]


@pytest.mark.parametrize(("keywords", "flags"), HIDDEN)
def test_what_a_file_does_not_record_is_an_option_and_a_notice(command, data, out, official, keywords, flags):
    saved(model := MS_TCN2(3, 2, 2, 8, 6, 4, **keywords), official)
    notes = " ".join(command("predict", official, data, "--out", out).notes)
    assert "no --max-dilation, no --causal, --dual-form official" in notes
    assert "no sample rate, so using 1" in notes
    assumed = contents(out)
    assert command("predict", official, data, "--out", out, *flags.split()).status == 0
    assert contents(out) != assumed
    assert_labels_of(model, data, out)


def test_a_run_is_not_run_as_another_model(command, data, out, clean_run):
    command("predict", clean_run, data, "--out", out, "--causal").assert_refused("built with no --causal")
    command("predict", clean_run / "checkpoint.pt", data, "--out", out).assert_refused("pass its folder")


@pytest.mark.parametrize("entry", ["state_dict", "model", "network"])
def test_weights_are_found_in_a_training_checkpoint(data, out, model, official, entry):
    optimizer = torch.optim.Adam(model.parameters()).state_dict()
    others = {"epoch": 3, "args": Namespace(a=1), "best": np.mean([1, 2]), "losses": np.ones(3, np.float32)}
    torch.save({entry: model.state_dict(), "optimizer": optimizer, **others}, official)
    predict(official, data, out, device="cpu")
    assert_labels_of(model, data, out)


def test_a_folder_of_arrays_is_labelled_with_probabilities(data, clean_run, tmp_path):
    loose = copy_folder(data / "features", tmp_path / "loose")
    (loose / "x.npy").rename(loose / "x.NPY")
    for _ in range(2):  # its own output is no input
        assert predict(clean_run, loose, loose, probabilities=True, device="cpu") == [
            loose / v for v in FRAMES
        ]
    assert (loose / "x").read_bytes() == (clean_run / "predictions/x").read_bytes()
    expected = last_logits(load_run(clean_run).backbone, data).softmax(0)
    np.testing.assert_allclose(np.load(loose / "y.take.2.probabilities.npy"), expected, atol=1e-6)


def test_features_are_never_transposed_to_fit_in_silence(command, data, out, clean_run, tmp_path):
    np.save(tmp_path / "other.npy", np.ones((3, 6)))
    (note,) = command("predict", clean_run, tmp_path / "other.npy", "--out", out).notes
    assert "3 frames of 6 features" in note
    np.save(data / "features/x.npy", np.ones((3, 6)))
    write_lines(data / "groundTruth/x.txt", ["cut"] * 6)
    command("predict", clean_run, data, "--out", out).assert_refused("x.npy", "has 3 features")


@pytest.mark.parametrize("keywords", [keywords for keywords, _ in HIDDEN])
@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.DataParallel], ids=["bare", "wrapped"])
def test_a_checkpoint_runs_as_the_model_that_saved_it(command, data, out, official, keywords, wrap):
    saved(model := MS_TCN2(3, 2, 2, 8, 6, 4, **keywords), official)
    torch.save({"state_dict": wrap(model).state_dict()}, official)
    assert command("predict", official, data, "--out", out, "--sample-rate", 1).notes == []
    assert_labels_of(model, data, out)
    command("predict", official, data, "--out", out, "--max-dilation", 2).assert_refused("was built with")


def test_a_lone_stage_keeps_its_settings_and_unlike_stages_are_refused(command, data, out, official, model):
    saved(stage := SingleStageModel(3, 8, 6, 4, causal=True), official)
    torch.save(stage.state_dict(), official)
    predict(official, data, out, device="cpu")
    assert_labels_of(stage, data, out)
    model.Rs[1] = Refinement(2, 8, 4, 4, causal=True)
    torch.save(model.state_dict(), official)
    command("predict", official, data, "--out", out).assert_refused(official, "causal")


def test_seconds_need_a_rate_and_replace_no_file_of_the_users(command, data, out, clean_run):
    arguments = ["predict", clean_run, data, "--out", out, "--format", "csv"]
    command(*arguments).assert_refused("--fps")
    command(*arguments, "--format", "doc").assert_refused("csv, srt, eaf")
    assert not out.exists()
    for _ in range(2):
        assert command(*arguments, "--fps", 10, "--format", "srt").status == 0
    assert float((out / "x.csv").read_text("utf-8").splitlines()[-1].split(",")[1]) == 7
    assert "--format srt renews" in command(*arguments, "--fps", 10).notes[0]
    write_lines(out / "x.csv", ["mine"])
    command(*arguments, "--fps", 10).assert_refused(out / "x.csv", "not a prediction")


@pytest.mark.parametrize("suffix", ["csv", "srt", "eaf"])
def test_a_corrected_result_is_not_replaced(command, data, out, clean_run, suffix):
    arguments = ["predict", clean_run, data, "--out", out, "--fps", 10, "--format", suffix]
    assert [command(*arguments).status for _ in range(2)] == [0, 0]
    edit_text([out / f"x.{suffix}"], lambda text: text.replace("7", "6"))  # the last segment's end
    corrected = contents(out)
    command(*arguments).assert_refused(out / f"x.{suffix}", "was edited")
    assert contents(out) == corrected


def test_another_programs_probabilities_are_not_replaced(command, data, out, clean_run):
    write_lines(out / "x.probabilities.npy", ["mine"])
    command("predict", clean_run, data, "--out", out, "--probabilities").assert_refused("not a prediction")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (None, "auto", False)),
        (["--no-graphs", "--backend", "reference", "--precision", "bfloat16"], (False, "reference", True)),
    ],
)
def test_graphs_back_end_and_precision_reach_the_model(
    command, monkeypatch, clean_run, data, out, flags, expected
):
    calls = []

    def noting(model, graphs):
        def call(x, **options):
            calls.append((graphs, backends.chosen(), torch.is_autocast_enabled("cpu")))
            return freeze(model, graphs=graphs)(x, **options)

        return call

    exact = load_run(clean_run).predict(data / "features/x.npy").probabilities
    monkeypatch.setattr(segmenter, "freeze", noting)
    command("predict", clean_run, data, "--out", out, "--device", "cpu", "--probabilities", *flags)
    assert calls == [expected] * 2
    found = np.load(out / "x.probabilities.npy")
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, exact, atol=0.01)
