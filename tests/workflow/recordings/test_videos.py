import json
import logging
import os
import shutil

import av
import numpy as np
import pytest
import torch

from bench.videos import write_videos
from fastdil.workflow import reporting
from fastdil.workflow.data.record import Clock, read_preparation
from fastdil.workflow.preparation import prepare
from fastdil.workflow.recordings import motion, reader
from fastdil.workflow.recordings.extraction import Extractor
from fastdil.workflow.recordings.image_model import ImageModel, import_transformers
from fastdil.workflow.recordings.reader import RecordingReader
from fastdil.workflow.recordings.video_files import read_pictures, read_timeline
from fastdil.workflow.reporting import InputError
from fastdil.workflow.training import cross_validate
from tests.workflow.recordings.support import RUNS_OF_A, greys, write, write_video


def sampled(path, fps, size=(16, 16), crop=()):
    pictures = read_pictures(path, read_timeline(path, fps), size, crop)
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
    part = sampled(path, 10, (12, 20), [10, 8, 20, 12])[0]
    assert np.abs(part - upright[8:20, 10:30].astype(float)).mean() < 3


def noise(count):
    return np.random.default_rng(0).integers(0, 256, (count, 32, 48, 3), np.uint8)


def without_middle(video):
    return video[: len(video) // 3] + bytes(len(video) // 3) + video[2 * (len(video) // 3) :]


@pytest.mark.parametrize(
    ("name", "codec", "damage", "cause"),
    [
        ("a.avi", "mpeg4", lambda video: video[: len(video) // 2], "cut short"),
        ("a.mkv", "libx264", lambda video: video[: len(video) // 2], "cut short"),
        ("a.ts", "mpeg2video", lambda video: video * 2, "joined"),
        ("a.ts", "libx264", without_middle, "damaged"),
        ("a.mkv", "mpeg4", without_middle, "clock jumps"),
        ("a.flv", "flv", without_middle, "damaged"),
    ],
)
def test_a_video_that_lacks_pictures_is_refused(tmp_path, name, codec, damage, cause):
    path = write_video(tmp_path / name, noise(100), codec=codec)
    assert len(sampled(path, 10)) == 100
    with pytest.raises(InputError, match=cause):
        sampled(write(path, damage(path.read_bytes())), 10)


def test_half_an_mp4_whose_index_comes_first_is_refused(tmp_path):
    whole, path = write_video(tmp_path / "whole.mp4", noise(100)), tmp_path / "a.mp4"
    with av.open(str(whole)) as source, av.open(str(path), "w", options={"movflags": "faststart"}) as copy:
        stream = copy.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            copy.mux(packet)
    with pytest.raises(InputError, match="cut short"):
        read_timeline(write(path, path.read_bytes()[: path.stat().st_size // 2]), 10)


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_long_waits_for_a_picture_and_a_longer_sound_are_no_damage(tmp_path, name):
    with av.open(str(tmp_path / name), "w") as container:
        video, sound = container.add_stream("libx264", 10), container.add_stream("aac", 8000, layout="mono")
        video.codec_context.height, video.codec_context.width = 32, 48
        for tick, picture in zip([0, 1, 2, 50, 51], greys(range(0, 100, 20)), strict=True):
            frame = av.VideoFrame.from_ndarray(picture, "rgb24")
            frame.pts = tick
            container.mux(video.encode(frame))
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 80_000), np.float32), "fltp", "mono")
        samples.sample_rate, samples.pts = 8000, 0
        container.mux([*video.encode(), *sound.encode(samples), *sound.encode()])
    assert numbers_shown(tmp_path / name, 1)[:5] == [2] * 5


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


def save_model(folder, seed=0, kind=("ViTConfig", "ViTForImageClassification"), size=16, width=16):
    """A classifier, whose checkpoint lacks the pooler of the bare model."""
    transformers = import_transformers()
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(transformers, kind[0])(image_size=size, patch_size=size // 2, **sizes)
    getattr(transformers, kind[1])(config).save_pretrained(folder)
    write(
        folder / "preprocessor_config.json",
        json.dumps(
            {"image_processor_type": "ViTImageProcessor", "size": size, "image_mean": [0.2, 0.4, 0.6]}
        ),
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


def test_a_masked_autoencoder_sees_the_whole_picture(tmp_path):
    model = ImageModel(str(save_model(tmp_path, kind=("ViTMAEConfig", "ViTMAEModel"))), "cpu")
    features = model.embed(torch.from_numpy(noise(1)[:, :16, :16].repeat(8, 0)))
    np.testing.assert_allclose(features, features[:1].repeat(8, 0), atol=1e-5)


def test_a_model_whose_features_are_random_is_refused(model, monkeypatch):
    monkeypatch.setattr(ImageModel, "embed", lambda self, pictures: torch.rand(1, 16).numpy())
    with pytest.raises(InputError, match="other features each time"):
        ImageModel(str(model), "cpu")


def test_the_model_sees_few_pictures_and_a_cut_stays_at_its_frame(videos, model, monkeypatch):
    path = write_video(videos.recordings / "a.mp4", greys([40] * 7 + [200] * 8), fps=15)
    videos.prepare(image_model=model)
    reader, counts, embed = RecordingReader(read_preparation(videos.out)), [], ImageModel.embed
    each = reader.extractor.model.embed(torch.from_numpy(np.stack(sampled(path, 15))))
    monkeypatch.setattr(ImageModel, "embed", lambda self, x: counts.append(len(x)) or embed(self, x))
    np.testing.assert_allclose(reader.read(path).features[:16].T, each, atol=1e-4)
    assert sum(counts) == 5


def test_a_folder_of_release_0_2_keeps_the_features_of_every_picture_alone(videos, model):
    videos.prepare(image_model=model, image_fps=15, motion=False)
    record = json.loads((videos.out / "prepared.json").read_text())
    for name in ("image_fps", "motion", "crop", "picture_size"):
        del record["preparation"][name]
    write(videos.out / "prepared.json", json.dumps(record | {"format": 1, "options": None}))
    path = write_video(videos.recordings / "a.mp4", noise(15), fps=15)
    videos.prepare(image_model=model)
    each = ImageModel(str(model), "cpu").embed(torch.from_numpy(np.stack(sampled(path, 15))))
    np.testing.assert_allclose(videos.features().T, each, atol=1e-5)


def test_a_crop_hides_the_rest_and_suits_only_videos_of_its_size(videos, model, command, tmp_path):
    pictures = np.stack(greys([100] * 10))
    pictures[::2, :, 32:] = 250
    write_video(videos.recordings / "a.mp4", pictures)
    arguments = ["prepare", videos.recordings, "--labels", videos.labels, "--out", videos.out]
    for crop, phrase in (("0,0,16", "X,Y,WIDTH,HEIGHT"), ("40,0,16,16", "48x32"), ("0,0,0,9", "--crop")):
        command(*arguments, "--image-model", model, "--crop", crop).assert_refused(phrase)
    assert command(*arguments, "--image-model", model, "--crop", "0,8,16,16").status == 0
    assert np.ptp(videos.features(), axis=1).max() < 1e-3
    larger = write_video(tmp_path / "new.mp4", pictures.repeat(2, 1))
    with pytest.raises(InputError, match="crop is for videos of 48x32"):
        RecordingReader(read_preparation(videos.out)).read(larger)


def test_progress_is_logged_where_there_is_no_terminal(videos, model, caplog, monkeypatch):
    monkeypatch.setattr(reporting, "_LOG_SECONDS", 0)
    with caplog.at_level(logging.INFO, "fastdil"):
        videos.prepare(image_model=model)
    assert "frames of a.mp4: 5 of 15, about" in caplog.text
    assert "videos: all 2" in caplog.text


def test_classes_that_differ_only_by_motion_are_told_apart(tmp_path):
    """The model is as wide as the default one, whose features must not drown those of motion."""
    labels = write_videos(tmp_path, "motion", 6, 12, width=160)
    model = save_model(tmp_path / "model", size=64, width=384)
    prepare(tmp_path / "videos", labels, tmp_path / "data", image_model=model, folds=3)
    small = {"layers": 3, "later_layers": 2, "stages": 2, "epochs": 30, "device": "cpu"}
    assert cross_validate(tmp_path / "data", tmp_path / "runs", jobs=1, **small)["mean"]["Acc"] > 90
