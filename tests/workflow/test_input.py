"""Data folders as people really save them."""

import unicodedata

import numpy as np
import pytest

from fastdil.workflow.evaluation import evaluate
from fastdil.workflow.prediction import predict
from fastdil.workflow.training import train
from tests.workflow.support import (
    FEATURE_DIM,
    TINY,
    TINY_FLAGS,
    assert_same_weights,
    contents,
    edit_features,
    edit_text,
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
    "three axes": (features(lambda x: x[None], "d.npy"), "d.npy", "(1, 6, 64)"),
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
    "space in a class": (texts("mapping.txt", lambda text: text + "4 add salt\n"), "line 5", "'add salt'"),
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
