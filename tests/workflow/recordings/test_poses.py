"""Tracked points."""

import pickle

import h5py
import numpy as np
import pandas as pd
import pytest
import sleap_io

from fastdil.workflow.recordings.poses import MOST_POINTS
from fastdil.workflow.recordings.reader import RecordingReader
from fastdil.workflow.reporting import InputError
from tests.workflow.recordings.support import RUNS_OF_A, write

pytestmark = pytest.mark.filterwarnings("ignore:serializing objects with pickle")  # as the tests write files

ENDING = "DLC_resnet50_ratsJan24shuffle1_5000_el"


def tracks(animals=2, points=3):
    """(T,animals,points,3), with x, y and the likelihood. The animals stay far apart."""
    random = np.random.default_rng(0)
    values = random.uniform(0, 20, (10, animals, points, 3)) + 200 * np.arange(animals)[:, None, None]
    values[..., 2] = random.uniform(0.5, 1, values.shape[:3])
    return values


def deeplabcut(values):
    _, animals, points, _ = values.shape
    levels = {
        "scorer": ["net"],
        "individuals": [f"rat {n}" for n in range(animals)],
        "bodyparts": [f"part {n}" for n in range(points)],
        "coords": ["x", "y", "likelihood"],
    }
    table = pd.DataFrame(values.reshape(len(values), -1))
    table.columns = pd.MultiIndex.from_product(levels.values(), names=levels)
    return table


@pytest.fixture
def features(lab):
    """Prepares one recording in a new folder."""

    def features(source, name=f"a{ENDING}.csv", **options):
        lab.empty()
        lab.out = lab.path / f"data{len(list(lab.path.iterdir()))}"
        path, source = lab.recordings / name, deeplabcut(source) if isinstance(source, np.ndarray) else source
        if isinstance(source, pd.DataFrame):
            source.to_hdf(path, key="tracks", format="table") if path.suffix == ".h5" else source.to_csv(path)
        else:
            source(path) if callable(source) else write(path, source)
        preparation = lab.prepare(fps=10, folds=1, **options).preparation
        np.testing.assert_array_equal(
            RecordingReader(preparation).read(path).features, lab.features(path.stem)
        )
        return lab.features(path.stem)

    return features


def test_the_features_of_one_animal(features):
    rows = [f"{i},{3 * i},0,0.9,{3 * i + 3},4,0.8,{20 + i % 2}\n" for i in range(10)]
    found = features(
        "frame,nose.x,nose.y,nose.score,tail.x,tail.y,tail.score,heat\n" + "".join(rows), "a.csv"
    )
    np.testing.assert_allclose(
        found[:, 1], [0.9, 0.8, np.log(1.1), np.log(0.62), np.log(0.62), 21], rtol=1e-6
    )


@pytest.mark.parametrize("animals", [1, 2, 3])
def test_place_direction_and_zoom_change_nothing(features, animals):
    values = tracks(animals)
    moved = values.copy()
    moved[..., :2] = 2.5 * values[..., :2] @ [[0.6, 0.8], [-0.8, 0.6]] + [300, -40]
    np.testing.assert_allclose(features(moved), features(values), atol=1e-4)
    assert np.abs(features(moved, poses="position") - features(values, poses="position")).max() > 100


@pytest.mark.parametrize("animals", [2, 3])
def test_the_animals_order_changes_nothing_unless_they_are_told_apart(features, animals):
    values = tracks(animals)
    values[3, 0, 1] = values[6, 1] = np.nan
    swapped = values.copy()
    swapped[4:7] = np.roll(values[4:7], 1, 1)
    expected = features(values)
    for other in (swapped, values[:, ::-1]):
        np.testing.assert_allclose(features(other), expected, atol=1e-5)
    apart = features(values, identities=True)
    np.testing.assert_allclose(apart[:3, 0], values[0, 0, :, 2], rtol=1e-6)


def test_the_labels_of_one_subject_need_the_animals_told_apart(lab, features):
    write(lab.labels, "file,start,end,label,subject\na,0,1,walk,rat 0\na,0,1,sit,rat 1\n")
    np.testing.assert_array_equal(
        features(tracks(), subjects=["rat 0"]), features(tracks(), subjects=["rat 0"], identities=True)
    )


def test_the_number_of_features_is_bounded(features):
    assert len(features(tracks(6, 40))) == len(features(tracks(2, MOST_POINTS))) == 240


@pytest.mark.parametrize("poses", ["relative", "raw"])
@pytest.mark.parametrize("form", ["blank", "sure of nothing", "no row"])
def test_a_point_that_was_not_detected_has_likelihood_0(features, poses, form):
    table = deeplabcut(tracks(1))
    table.iloc[4, :3] = [np.nan, np.nan, 1 if form == "sure of nothing" else np.nan]
    likelihoods = features(table.drop(4) if form == "no row" else table, poses=poses)[2 * (poses == "raw")]
    np.testing.assert_allclose(likelihoods, np.where(np.arange(10) == 4, 0, table.iloc[:, 2]), rtol=1e-6)


def test_where_a_very_unlikely_point_lies_changes_nothing(features):
    values, other = tracks(), tracks()
    values[4, 0, 0], other[4, 0, 0] = [0, 0, 0.01], [900, 900, 0.02]
    np.testing.assert_array_equal(features(values), features(other))


def test_a_point_or_an_animal_may_never_be_detected(features):
    values = tracks()
    values[:, 0, 0] = values[:, 1] = np.nan
    assert np.isfinite(features(values)).all()
    with pytest.raises(InputError, match="no point was detected"):
        features(values * np.nan)


def test_points_of_the_arena_give_distances(features):
    table = deeplabcut(tracks())
    table[[("net", "single", "corner", axis) for axis in ("x", "y", "likelihood")]] = [0, 0, 1]
    assert len(features(table)) == len(features(tracks())) + 2


def test_a_sensors_axes_are_no_points_unless_the_user_says_so(features):
    text = "acc_x,acc_y,gyro_x,gyro_y\n" + "".join(f"{i % 3},2,{i % 4},5.5\n" for i in range(10))
    assert features(text, "a.csv")[:, 1].tolist() == [1, 2, 1, 5.5]
    assert len(features(text, "a.csv", poses="relative")) == 5
    with pytest.raises(InputError, match="--poses needs two or more points"):
        features(text.replace("gyro_y", "heat"), "a.csv", poses="relative")


@pytest.mark.parametrize("stem", [f"a{ENDING}", "a.mp4.predictions", "a_superanimal_topviewmouse_hrnet"])
def test_tracks_get_the_labels_of_their_video(lab, features, stem):
    features(tracks(), f"{stem}.csv")
    assert lab.runs(stem) == RUNS_OF_A


def test_two_tracks_of_one_video_are_refused(lab, features):
    features(tracks())
    deeplabcut(tracks()).to_csv(lab.recordings / f"a{ENDING}_filtered.csv")
    with pytest.raises(InputError, match="are all tracks of a; pass one"):
        lab.prepare()


def sleap(values):
    skeleton = sleap_io.Skeleton([f"part {n}" for n in range(values.shape[2])])
    video = sleap_io.Video("absent.mp4", open_backend=False)
    names = [sleap_io.Track(f"track_{n + 5}") for n in range(values.shape[1])]
    return sleap_io.Labels.from_numpy(values, [video], skeleton, names, return_confidence=True)


@pytest.mark.parametrize("animals", [1, 2])
def test_binary_files_give_the_features_of_the_table(features, animals):
    values = tracks(animals)
    values[3, 0, 1] = values[5, 0] = np.nan
    expected = features(values)
    for name, source in [
        (f"a{ENDING}.h5", values),
        ("a.h5", lambda path: deeplabcut(values).to_hdf(path, key="tracks")),
        ("a.slp", lambda path: sleap_io.save_slp(sleap(values), str(path))),
        ("a.analysis.h5", lambda path: sleap_io.save_analysis_h5(sleap(values), str(path))),
    ]:
        np.testing.assert_allclose(features(source, name), expected, atol=1e-4)


def test_broken_tracks_are_refused(features):
    values = tracks(3)
    values[:5, 0] = values[5:, 1] = np.nan
    with pytest.raises(InputError, match="has 3 tracks, but at most 2 animals at once"):
        features(lambda path: sleap_io.save_slp(sleap(values), str(path)), "a.slp")


def test_a_file_that_is_damaged_or_holds_objects_is_refused(features):
    def with_object(path):
        deeplabcut(tracks()).to_hdf(path, key="tracks", format="table")
        with h5py.File(path, "a") as file:
            file["tracks/table"].attrs["values_block_0_kind"] = np.bytes_(pickle.dumps(range(3), 0))

    with pytest.raises(InputError, match="holds the Python object"):
        features(with_object, "a.h5")
    with pytest.raises(InputError, match="damaged, or not a file of DeepLabCut or SLEAP"):
        features("text", "a.h5")


@pytest.mark.parametrize(("name", "shape"), [("deeplabcut_animals.h5", (240, 100)), ("sleap.slp", (65, 101))])
def test_real_files(shared, features, name, shape):
    path = shared / "data/lab" / name
    assert features(path.read_bytes(), f"a{path.suffix}").shape == shape
