"""Data folders as people really save them."""

import json
import re
import unicodedata

import numpy as np
import pytest

from fastdil import load_run
from fastdil.workflow.data.labels import read_ground_truth, write_prediction
from fastdil.workflow.evaluation import evaluate
from fastdil.workflow.prediction import predict
from fastdil.workflow.training import train
from tests.workflow.support import (
    CLASSES,
    FEATURE_DIM,
    TINY,
    TINY_FLAGS,
    assert_same_weights,
    contents,
    edit_features,
    edit_text,
    poison,
    predicted_names,
    write_lines,
)


def texts(pattern, change):
    return lambda data: edit_text([p for p in data.glob(pattern) if p.suffix in (".txt", ".bundle")], change)


def features(change, pattern="*"):
    return lambda data: edit_features(data.glob(f"features/{pattern}"), change)


def raw(name, change):
    return lambda data: (data / name).write_bytes(change((data / name).read_bytes()))


def lines(change):
    return lambda text: "".join(change(text.splitlines(keepends=True)))


def rename_all(change):
    return lambda data: [path.rename(change(path)) for path in list(data.rglob("*.*"))]


def rename_video(data, old, on_disk, in_bundles):
    for path in list(data.glob(f"*/{old}.???")):
        path.rename(path.with_stem(on_disk))
    edit_text(data.glob("splits/*"), lambda text: re.sub(rf"(?m)^{old}\.txt", f"{in_bundles}.txt", text))


HARMLESS = {
    "crlf": texts("**/*", lambda text: text.replace("\n", "\r\n")),
    "bom": texts("**/*", lambda text: "\ufeff" + text),
    "no final newline": texts("**/*", str.rstrip),
    "trailing blanks": texts("**/*", lambda text: text.replace("\n", " \t\n") + "\n  \n"),
    "tabs in the mapping": texts("mapping.txt", lambda text: text.replace(" ", "\t")),
    "mapping out of order": texts("mapping.txt", lines(reversed)),
    "decomposed accents": texts("groundTruth/*", lambda text: unicodedata.normalize("NFD", text)),
    "folder prefix": texts("splits/*", lines(lambda rows: [f"./data/groundTruth/{row}" for row in rows])),
    "windows prefix": texts("splits/*", lines(lambda rows: [f"C:\\data\\{row}" for row in rows])),
    "prefix that leaves the folder": texts("splits/*", lines(lambda rows: [f"../../{row}" for row in rows])),
    "no extension": texts("splits/*", lambda text: text.replace(".txt", "")),
    "bundle header": texts("splits/*", lambda text: "#bundle\n" + text),
    "float16": features(lambda x: x.astype(np.float16)),
    "float64": features(lambda x: x.astype(np.float64)),
    "big-endian": features(lambda x: x.astype(">f4")),
    "fortran order": features(np.asfortranarray),
    "frames first": features(lambda x: np.ascontiguousarray(x.T)),
    "pooled axes": features(lambda x: x.T[:, None, None]),
    "a batch of one": features(lambda x: x[None]),
    "indices as labels": texts(
        "groundTruth/*", lines(lambda rows: [f"{CLASSES.index(r.strip())}\n" for r in rows])
    ),
    "indices from savetxt": texts(
        "groundTruth/a*", lines(lambda rows: [f"{CLASSES.index(r.strip()):e}\n" for r in rows])
    ),
    "name before index": texts("mapping.txt", lambda text: re.sub(r"(\d) (.*)", r"\2 \1", text)),
    "commas in the mapping": texts("mapping.txt", lambda text: "index,name\n" + text.replace(" ", ",")),
    "comments in the mapping": texts("mapping.txt", lambda text: text.replace("\n", "  # step 2\n")),
    "upper-case extensions": rename_all(lambda path: path.with_suffix(path.suffix.upper())),
    "upper case in the bundles": texts("splits/*", lambda text: text.replace(".txt", ".TXT")),
    "a video commented out": texts("splits/train*", lambda text: text + "#x.txt\n#./groundTruth/x.txt\n"),
    "one file with frames first": features(lambda x: x.T, "a.npy"),
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_a_harmless_variant_gives_the_result_of_clean_files(data, out, clean_run, tmp_path, change):
    change(data)
    train(data, out, **TINY)
    assert_same_weights(out, clean_run)
    assert contents(out / "predictions") == contents(clean_run / "predictions")
    assert sorted(tmp_path.iterdir()) == [data, out]


@pytest.mark.parametrize(
    "change",
    [
        features(lambda x: np.pad(x, ((0, 0), (0, 8)), constant_values=np.nan), "[ac].npy"),
        texts("groundTruth/[ac].txt", lambda text: text + "pour\n" * 8),
    ],
    ids=["features", "labels"],
)
def test_a_few_surplus_frames_are_cut_with_one_notice(command, data, out, clean_run, change):
    change(data)
    (note,) = command("train", data, "--out", out, *TINY_FLAGS).notes
    assert "2 of 7 videos" in note
    assert_same_weights(out, clean_run)


def test_a_square_file_is_laid_out_like_the_others(data, out, tmp_path):
    features(lambda x: x[:, :FEATURE_DIM], "a.npy")(data)
    texts("groundTruth/a.txt", lines(lambda rows: rows[:FEATURE_DIM]))(data)
    train(data, tmp_path / "standard", **TINY)
    HARMLESS["frames first"](data)
    train(data, out, **TINY)
    assert_same_weights(out, tmp_path / "standard")


@pytest.mark.parametrize(
    ("change", "frames"),
    [(features(lambda x: x[:, ::2]), 70), (texts("groundTruth/*", lines(lambda rows: rows[::2])), 35)],
    ids=["features", "labels"],
)
def test_the_suggested_sample_rate_works(command, data, out, tmp_path, change, frames):
    train(data, tmp_path / "whole", sample_rate=2, **TINY)
    change(data)
    command("train", data, "--out", out, *TINY_FLAGS).assert_refused("a.npy", "a.txt", "--sample-rate 2")
    assert command("train", data, "--out", out, "--sample-rate", 2, *TINY_FLAGS).status == 0
    assert_same_weights(out, tmp_path / "whole")
    command("predict", out, data, "--out", tmp_path / "predictions")
    assert len(predicted_names(tmp_path / "predictions" / "x")) == frames


@pytest.mark.parametrize("start", [0, 29], ids=["first of 30", "last of 30"])
def test_coarse_features_give_predictions_as_long_as_the_labels(data, out, tmp_path, start):
    features(lambda x: x[:, start::30])(data)
    scores = train(data, out, sample_rate=30, **TINY)
    predict(out, data, tmp_path / "again", device="cpu")
    assert [len(predicted_names(out / "predictions" / name)) for name in ("x", "y.take.2")] == [70, 95]
    assert scores == evaluate(data, out) == evaluate(data, tmp_path / "again")


def test_a_coarse_rate_does_not_widen_the_tolerance(command, data, out):
    features(lambda x: x[:, ::15])(data)
    features(lambda x: x[:, :3], "c.npy")(data)  # 45 frames of 90
    command("train", data, "--out", out, "--sample-rate", 15, *TINY_FLAGS).assert_refused(
        "c.npy has 3 frames"
    )


FATAL = {
    "large mismatch": (features(lambda x: x[:, :60], "c.npy"), "c.npy has 60 frames", "c.txt has 90"),
    "unknown label": (
        texts("groundTruth/x.txt", lines(lambda rows: [*rows[:4], "stir\n", *rows[5:]])),
        "x.txt, line 5",
        "'stir'",
    ),
    "blank label": (
        texts("groundTruth/a.txt", lambda text: text.replace("\n", "\n\n", 1)),
        "line 2",
        "blank",
    ),
    "no labels": (texts("groundTruth/a.txt", lambda text: "\n"), "a.txt", "no labels"),
    "missing features": (lambda data: (data / "features/x.npy").unlink(), "x.npy", "No such file"),
    "missing labels": (lambda data: (data / "groundTruth/e.txt").unlink(), "e.txt", "No such file"),
    "truncated": (raw("features/x.npy", lambda content: content[:-9]), "x.npy", "truncated"),
    "truncated header": (raw("features/x.npy", lambda content: content[:30]), "x.npy", "truncated"),
    "empty features": (raw("features/x.npy", lambda content: b""), "x.npy", "truncated"),
    "pickled": (features(lambda x: x.astype(object), "d.npy"), "d.npy", "array of numbers"),
    "three axes": (features(lambda x: np.stack([x, x]), "d.npy"), "d.npy", "(2, 6, 64)"),
    "first file of another dimension": (
        features(lambda x: x[:5], "a.npy"),
        "a.npy",
        "dimension 6",
        "(5, 60)",
    ),
    "empty split": (
        texts("splits/test.split1.bundle", lambda text: "# none\n"),
        "test.split1.bundle",
        "empty",
    ),
    "video listed twice": (texts("splits/train.*", lambda text: text + "d\n"), "line 6", "line 4"),
    "line that names no video": (texts("splits/test.*", lambda text: "a/..\n"), "line 1", "does not name"),
    "one spelling for two classes": (
        texts("mapping.txt", lambda text: text + "4 a b\n5 a_b\n"),
        "line 6",
        "'a_b'",
    ),
    "mapping in two layouts": (texts("mapping.txt", lambda text: text + "stir 4\n"), "line 5", "'stir 4'"),
    "index past the classes": (texts("groundTruth/a.txt", lambda text: "0\n4\n" * 30), "line 2", "'4'"),
    "test video that also trains": (
        texts("splits/train.*", lambda text: text + "x\n"),
        "such as x",
        "also training",
    ),
    "NaN in a test video": (lambda data: poison(data / "features/x.npy"), "x.npy", "frame 8"),
    "index listed twice": (texts("mapping.txt", lambda text: text + "3 stir\n"), "line 5", "index 3"),
    "class listed twice": (texts("mapping.txt", lambda text: text + "4 cut\n"), "line 5", "'cut'"),
    "gap in the indices": (
        texts("mapping.txt", lambda text: text + "5 stir\n"),
        "mapping.txt",
        "4 is missing",
    ),
    "latin-1": (raw("mapping.txt", lambda text: text.decode().encode("latin-1")), "mapping.txt", "UTF-8"),
}


@pytest.mark.parametrize("case", FATAL.values(), ids=FATAL)
def test_a_faulty_file_is_named_before_any_training(command, data, out, case):
    change, *phrases = case
    change(data)
    command("train", data, "--out", out, *TINY_FLAGS).assert_refused(*phrases)
    assert not out.exists()


def test_names_reach_the_terminal_as_text(command, data, out):
    write_lines(data / "splits" / "test.split1.bundle", ["[bold]:smile:\x1b[2J"])
    command("train", data, "--out", out, *TINY_FLAGS).assert_refused(r"[bold]:smile:\x1b[2J.txt")


@pytest.mark.parametrize(
    ("on_disk", "listed"), [("#6", "#6"), ("cafe\u0301", "caf\xe9"), ("caf\xe9", "cafe\u0301")]
)
def test_a_video_is_found_under_an_unusual_name(data, out, clean_run, on_disk, listed):
    rename_video(data, "x", on_disk, listed)
    assert (
        train(data, out, **TINY)
        == evaluate(data, out)
        == json.loads((clean_run / "scores.json").read_bytes())
    )
    assert (out / "predictions" / listed).read_bytes() == (clean_run / "predictions/x").read_bytes()


def test_class_names_with_spaces_get_underscores_only_in_predictions(data, out, clean_run):
    texts("**/*", lambda text: text.replace("pour", "pour step #2"))(data)
    assert (
        train(data, out, **TINY)
        == evaluate(data, out)
        == json.loads((clean_run / "scores.json").read_bytes())
    )
    assert load_run(out).classes[3] == "pour step #2"
    write_prediction(out / "new", np.array([3, 0]), load_run(out).classes)
    assert predicted_names(out / "new") == ["pour_step_#2", "background"]


def test_numbers_that_are_class_names_are_never_read_as_indices(tmp_path):
    write_lines(tmp_path / "a.txt", ["1", "2"])
    assert read_ground_truth(tmp_path / "a.txt", ["1", "2", "3"]).tolist() == [0, 1]
    write_lines(tmp_path / "a.txt", ["0", "1"])
    with pytest.raises(ValueError, match="unknown label '0'"):
        read_ground_truth(tmp_path / "a.txt", ["1", "2", "3"])


def test_a_persian_name_prints_as_itself(command, data, out):
    name = "\u0645\u06cc\u200c\u0631\u0648\u062f"
    texts("groundTruth/a.txt", lambda text: name + text[len("background") :])(data)
    command("train", data, "--out", out, *TINY_FLAGS).assert_refused(f"'{name}'")
