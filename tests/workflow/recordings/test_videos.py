import os
import shutil

import av
import numpy as np
import pytest
import torch

from fastdil.workflow.data.record import Clock, read_preparation
from fastdil.workflow.recordings import motion, reader
from fastdil.workflow.recordings.extraction import Extractor
from fastdil.workflow.recordings.image_model import ImageModel, import_transformers
from fastdil.workflow.recordings.reader import RecordingReader
from fastdil.workflow.recordings.videos import read_pictures, read_timeline
from fastdil.workflow.reporting import InputError
from tests.workflow.recordings.support import RUNS_OF_A, greys, write, write_video


def sampled(path, fps, size=(16, 16)):
    pictures = read_pictures(path, read_timeline(path, fps), size)
    return [picture for picture, repeats in pictures for _ in range(repeats)]


def numbers_shown(path, fps):
    """For pictures whose grey is 20 times their number."""
    return [round(picture.mean() / 20) for picture in sampled(path, fps)]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.avi", "libx264"),
        ("a.ts", "mpeg2video"),
        ("a.mpg", "mpeg1video"),
        ("a.webm", "libvpx"),
    ],
)
def test_each_frame_is_the_picture_on_show_in_its_middle(tmp_path, name, codec):
    path = write_video(tmp_path / name, greys(range(0, 240, 20)), fps=30, codec=codec)
    assert numbers_shown(path, 30) == list(range(12))
    assert numbers_shown(path, 10) == [1, 4, 7, 10]
    assert numbers_shown(path, 60) == [number for number in range(12) for _ in "ab"]


def test_metadata_need_not_be_utf8(tmp_path):
    path = write_video(tmp_path / "a.mkv", greys([0, 20]))
    assert b"Lavf" in path.read_bytes()  # the encoder's name
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe4vf"))
    assert numbers_shown(path, 10) == [0, 1]


def test_a_variable_rate_is_sampled_by_time(tmp_path):
    times = [0, 0.02, 0.04, 0.06, 0.5, 0.6, 0.62, 0.9]
    path = write_video(tmp_path / "a.mkv", greys(range(0, 160, 20)), times=times)
    assert numbers_shown(path, 10) == [2, 3, 3, 3, 3, 4, 6, 6, 6, 7]


def test_a_camera_that_drops_frames_keeps_its_clock(tmp_path):
    path = write_video(tmp_path / "a.avi", greys([0, 20, 40]), times=[0, 0.1, 0.5], codec="mpeg4")
    assert numbers_shown(path, 10)[:5] == [0, 1, 1, 1, 1]
    assert read_timeline(path, 10).edges[2] == pytest.approx(0.5)


@pytest.mark.parametrize(("turns", "mirrored"), [(1, False), (2, False), (3, False), (0, True), (1, True)])
def test_a_phones_video_is_turned_as_a_player_turns_it(tmp_path, turns, mirrored):
    stored = (
        np.kron([[0, 60, 120], [180, 240, 30]], np.ones((16, 16)))[..., None].repeat(3, 2).astype(np.uint8)
    )
    path = write_video(tmp_path / "a.mp4", [stored], rotation=90 * turns, mirrored=mirrored)
    upright = np.rot90(stored, turns)[:, :: -1 if mirrored else 1]
    assert np.abs(sampled(path, 10, upright.shape[:2])[0] - upright.astype(float)).mean() < 3


def test_the_real_videos_length_and_pictures(shared):
    path = shared / "data/lab/mouse.mp4"
    timeline = read_timeline(path, 15)
    assert (timeline.frames, len(timeline.edges) - 1) == (1165, 2330)
    pictures = read_pictures(path, timeline, (480, 640))
    with av.open(str(path)) as container:
        frames = container.decode(video=0)
        expected = [next(frames).to_ndarray(format="rgb24") for _ in range(4)][1::2]
    for one in expected:
        assert np.abs(next(pictures)[0] - one.astype(float)).mean() < 0.1
    pictures.close()


def save_model(folder, seed=0):
    """A classifier, whose checkpoint lacks the pooler of the bare model."""
    transformers = import_transformers()
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
    transformers.ViTForImageClassification(config).save_pretrained(folder)
    write(
        folder / "preprocessor_config.json",
        '{"image_processor_type": "ViTImageProcessor", "size": 16, "image_mean": [0.2, 0.4, 0.6]}',
    )
    return folder


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def videos(lab):
    lab.empty()
    for name, step in (("a", 8), ("b", 5)):
        write_video(lab.recordings / f"{name}.mp4", greys(range(0, 30 * step, step)), fps=30)
    return lab


@pytest.fixture
def extracted(monkeypatch):
    names, extract = [], Extractor.extract

    def counted(self, path, timeline):
        names.append(path.stem)
        return extract(self, path, timeline)

    monkeypatch.setattr(Extractor, "extract", counted)
    return names


def test_features_are_those_of_transformers_own_pipeline(model):
    transformers = import_transformers()
    picture = np.random.default_rng(0).integers(0, 256, (16, 16, 3), np.uint8)
    inputs = transformers.AutoImageProcessor.from_pretrained(model)(picture, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(model)(**inputs).last_hidden_state.mean(1).detach()
    features = ImageModel(str(model), "cpu").embed(torch.from_numpy(picture)[None])
    np.testing.assert_allclose(features, expected, atol=1e-5)


def test_a_new_video_gets_the_features_that_prepare_gave_it(videos, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "copy")
    videos.prepare(fps=10, image_model=os.path.relpath(copy))
    assert (videos.runs(), videos.features().shape) == (RUNS_OF_A, (16 + motion.DIM, 10))
    assert len(np.unique(videos.features()[0])) == 10
    preparation = read_preparation(videos.out)
    assert preparation.image_model == str(copy)
    features, clock = RecordingReader(preparation).read(videos.recordings / "a.mp4")
    assert (features.tolist(), clock) == (videos.features().tolist(), Clock(0, 10))
    save_model(copy, seed=1)
    with pytest.raises(InputError, match="has changed since"):
        RecordingReader(preparation).read(videos.recordings / "a.mp4")


def test_a_second_run_extracts_only_what_is_missing(videos, model, extracted, monkeypatch):
    embed = ImageModel.embed

    def interrupted(self, pictures):
        if extracted == ["a", "b"]:
            raise KeyboardInterrupt
        return embed(self, pictures)

    monkeypatch.setattr(ImageModel, "embed", interrupted)
    with pytest.raises(KeyboardInterrupt):
        videos.prepare(image_model=model)
    assert not videos.out.exists()
    extracted.clear()
    videos.prepare(image_model=model)
    assert (extracted, videos.features().shape) == (["b"], (16 + motion.DIM, 15))
    videos.prepare("file,start,end,label\na,0,1,run\nb,0,1,walk\n", image_model=model)
    assert (extracted, videos.runs()) == (["b"], [("run", 15)])
    shutil.copy(videos.recordings / "b.mp4", videos.recordings / "a.mp4")
    videos.prepare(image_model=model)
    assert (extracted, videos.features("a").tolist()) == (["b", "a"], videos.features("b").tolist())
    assert not list(videos.path.rglob(".*"))


@pytest.mark.parametrize("damage", [lambda video: b"", lambda video: b"text", lambda video: video[:-900]])
def test_a_damaged_video_is_refused_before_any_extraction(videos, model, extracted, damage):
    write(path := videos.recordings / "b.mp4", damage(path.read_bytes()))
    before = videos.snapshot()
    with pytest.raises(InputError, match=r"b\.mp4: "):
        videos.prepare(image_model=model)
    assert (videos.snapshot(), extracted) == (before, [])


def test_a_damaged_model_is_refused(videos, model, tmp_path):
    write(shutil.copytree(model, tmp_path / "copy") / "model.safetensors", "cut short")
    before = videos.snapshot()
    with pytest.raises(InputError, match="cannot be loaded as a transformers image model"):
        videos.prepare(image_model=tmp_path / "copy")
    assert videos.snapshot() == before


def test_a_missing_library_is_named(videos, monkeypatch):
    monkeypatch.setattr(reader, "find_spec", lambda name: name != "transformers")
    with pytest.raises(InputError, match=r"need transformers: pip install 'fastdil\[video\]'"):
        videos.prepare()
