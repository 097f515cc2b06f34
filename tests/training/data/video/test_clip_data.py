"""Which frames make a clip, its crops, and where labelled videos come from."""

import random
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from video_fixtures import make_video, pan
from widekernel.media.video import frame_index
from widekernel.training.config.overrides import compose
from widekernel.training.config.schema import TrainConfig
from widekernel.training.data.video import clip_views, stored_videos
from widekernel.training.data.video.clip_views import ViewReader, average_views, normalise
from widekernel.training.data.video.clips import read_video_splits
from widekernel.training.data.video.generated_clips import CLASS_NAMES, GeneratedClip, generated_splits
from widekernel.training.data.video.stored_videos import StoredVideo, UnreadableVideo, list_videos
from widekernel.training.data.video.video_lists import VideoListParser

PREPROCESSING = {
    "input_size": [3, 4, 16, 16],
    "training_size": 12,
    "frame_stride": 2,
    "mean": [0.5] * 3,
    "std": [0.25] * 3,
}
READER = ViewReader(PREPROCESSING)
STEP = 4  # between the grey levels of numbered frames


def numbered(count):
    return [np.full((16, 24, 3), STEP * index, np.uint8) for index in range(count)]


def numbers_in(views):
    return (views.float().mean((1, 3, 4)) / STEP).round().int().tolist()


def write_frames(folder, frames):
    folder.mkdir(parents=True)
    for index, frame in enumerate(frames, 1):
        Image.fromarray(frame).save(folder / f"{index}.png")
    return folder


@pytest.mark.parametrize(
    ("name", "count", "settings", "clips"),
    [
        ("even.mp4", 21, {"rate": 30}, [[0, 2, 4, 6], [7, 9, 11, 13], [14, 16, 18, 20]]),
        ("no frame count.mkv", 21, {"rate": 30}, [[0, 2, 4, 6], [7, 9, 11, 13], [14, 16, 18, 20]]),
        ("late start.ts", 21, {"rate": 30}, [[0, 2, 4, 6], [7, 9, 11, 13], [14, 16, 18, 20]]),
        ("fast.mov", 41, {"rate": 60}, [[0, 4, 8, 12], [14, 18, 22, 26], [28, 32, 36, 40]]),
        ("short.mp4", 4, {"rate": 30}, [[0, 2, 3, 3]] * 3),
        ("still.mp4", 1, {"rate": 30}, [[0, 0, 0, 0]] * 3),
        ("variable.mkv", 7, {"times": [500, 533, 567, 700, 767, 833, 900]}, [[0, 2, 2, 3], [2, 2, 3, 4], [3, 4, 5, 6]]),
    ],
)
def test_clips_are_even_in_time_and_span_the_video(tmp_path, name, count, settings, clips):
    video = StoredVideo(make_video(tmp_path / name, numbered(count), **settings))
    assert numbers_in(READER.even_views(video, 3, 1)) == clips


def test_a_folder_of_frames_is_read_in_numeric_order(tmp_path):
    video = StoredVideo(write_frames(tmp_path / "frames", numbered(13)))
    assert numbers_in(READER.even_views(video, 2, 1)) == [[0, 2, 4, 6], [6, 8, 10, 12]]
    (tmp_path / "frames/3.png").write_bytes(b"")
    with pytest.raises(UnreadableVideo, match=r"3\.png"):
        READER.even_views(video, 2, 1)


def test_only_the_clip_is_decoded(tmp_path, monkeypatch):
    options = {"x264-params": "keyint=5:min-keyint=5:bframes=0:scenecut=0"}
    video = StoredVideo(make_video(tmp_path / "long.mp4", numbered(61), rate=30, options=options))
    decoded, decode = [], frame_index.decode_packet
    monkeypatch.setattr(frame_index, "decode_packet", lambda packet: decoded.append(packet) or decode(packet))
    assert numbers_in(READER.even_views(video, 1, 1)) == [[27, 29, 31, 33]]
    assert len(decoded) == len([0, *range(25, 34)])  # the first packet tells the decoder which encoder it was


def damaged(folder, lost):
    path = make_video(folder / "damaged.mp4", numbered(7), rate=30, options={"x264-params": "keyint=1"})
    with av.open(str(path)) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux()]
    content = bytearray(path.read_bytes())
    for start, size in (packets[index] for index in lost):
        content[start : start + size] = b"\xff" * size
    path.write_bytes(content)
    return StoredVideo(path)


def test_a_damaged_packet_costs_one_frame(tmp_path):
    assert numbers_in(READER.even_views(damaged(tmp_path, [4]), 1, 1)) == [[0, 2, 3, 6]]


def test_a_clip_that_is_mostly_lost_is_unreadable(tmp_path):
    with pytest.raises(UnreadableVideo, match=r"damaged\.mp4 is damaged"):
        READER.even_views(damaged(tmp_path, range(1, 7)), 1, 1)


def test_each_gif_is_a_video_and_not_a_frame_of_its_folder(tmp_path):
    first, *others = map(Image.fromarray, numbered(5))
    for name in ("1.gif", "2.GIF"):
        first.save(tmp_path / name, save_all=True, append_images=others, duration=70)
    assert list_videos(tmp_path) == [tmp_path / "1.gif", tmp_path / "2.GIF"]
    assert numbers_in(READER.even_views(StoredVideo(tmp_path / "2.GIF"), 1, 1)) == [[0, 1, 2, 3]]


@pytest.mark.parametrize(("rotation", "levels"), [(0, [40, 120, 200]), (90, [200, 120, 40]), (-90, [40, 120, 200])])
def test_crops_run_along_the_longer_side_of_the_upright_frame(tmp_path, rotation, levels):
    thirds = np.broadcast_to(np.repeat(np.uint8([40, 120, 200]), 32)[:, None], (32, 96, 3)).copy()
    views = READER.even_views(StoredVideo(make_video(tmp_path / "a.mp4", [thirds], rotation=rotation)), 1, 3)
    assert views.shape == (3, 3, 4, 16, 16)
    assert views.float().mean((1, 2, 3, 4)).tolist() == pytest.approx(levels, abs=2)


def test_one_crop_and_flip_serve_the_whole_clip(tmp_path):
    video = StoredVideo(write_frames(tmp_path / "still", pan(8, step=0)))

    def view(seed, flip_probability):
        random.seed(seed)
        return READER.random_view(video, 0.3, flip_probability)

    assert view(0, 0).shape == (3, 4, 12, 12)
    assert all(torch.equal(frame, view(0, 0)[:, 0]) for frame in view(0, 0).unbind(1))
    assert torch.equal(view(0, 1), view(0, 0).flip(-1))
    assert not torch.equal(view(0, 0), view(1, 0))


def test_a_random_view_keeps_a_share_of_the_area_within_its_bounds(monkeypatch):
    monkeypatch.setattr(clip_views.ViewReader, "_read", lambda self, video, at, choose, size: [choose(100, 160)[0][2]])
    random.seed(0)
    sides = [READER.random_view(None, 0.49, 0, max_crop_area=0.77) for _ in range(300)]
    assert (min(sides), max(sides)) == (70, 88)


def test_views_are_averaged_as_probabilities():
    videos = torch.randint(256, (2, 5, 3, 1, 1, 1), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    logits = (videos.flatten(2) / 255 - 0.5) / 0.25
    torch.testing.assert_close(normalise(videos[0], PREPROCESSING).flatten(1), logits[0])
    averaged = average_views(lambda views: views.flatten(1), videos, PREPROCESSING, batch_size=3)
    torch.testing.assert_close(averaged.softmax(1), logits.softmax(2).mean(1))


def test_generated_classes_differ_only_in_the_order_of_their_frames():
    reader = ViewReader(PREPROCESSING | {"input_size": [3, 8, 48, 48]})
    clips = {name: reader.middle_view(GeneratedClip(5, label)) for label, name in enumerate(CLASS_NAMES)}
    frames = [[frame.numpy().tobytes() for frame in clip.unbind(1)] for clip in clips.values()]
    assert len(set(map(tuple, frames))) == 4 and len(set(map(frozenset, frames))) == 1

    def direction(clip, time):
        shifts = [(down, across) for down in range(-4, 5) for across in range(-7, 8) if across]
        best = max(shifts, key=lambda shift: (clip[:, time].roll(shift, (1, 2)) == clip[:, time + 1]).all(0).sum())
        return "left" if best[1] < 0 else "right"

    for name, clip in clips.items():
        assert (direction(clip, 0), direction(clip, 6)) == (name.split()[0], name.split()[-1])
    splits = generated_splits()
    train, validation = ({split[i][0].seed for i in range(len(split))} for split in (splits.train, splits.validation))
    assert not train & validation


def splits_of(data, root, **keys):
    overrides = {"model": "x3d", "data": data, "data.root": str(root)}
    overrides |= {f"data.{key}": str(value) for key, value in keys.items()}
    return read_video_splits(compose("train", TrainConfig, overrides).data, None, True)


def labelled(splits):
    return [
        {split[index][0].path.name: splits.class_names[split[index][1]] for index in range(len(split))}
        for split in (splits.train, splits.validation)
    ]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    root = tmp_path_factory.mktemp("library")
    (root / "air drumming").mkdir()
    content = make_video(root / "air drumming/a b.MP4", numbered(2)).read_bytes()
    for name in ("b.mp4", "-x_Y_000003_000013.mp4", "plain_id.mp4"):
        (root / name).write_bytes(content)
    write_frames(root / "frames/take 2", numbered(2))
    return root


@pytest.mark.parametrize(
    ("suffix", "train", "labels"),
    [
        ("csv", "air drumming/a b.MP4 10\nframes/take 2 2\nmissing.mp4 2\n", ("10", "2")),
        ("txt", "\ufeffair drumming\\a b.MP4  10\r\n\r\nframes/take 2 300 2\r\nmissing.mp4 2", ("10", "2")),
        ("txt", '"air drumming/a b.MP4" air drumming\nframes/take 2 2\nb.mp4\n', ("air drumming", "2")),
        ("txt", "air drumming/a b.MP4 2\nframes/take 2 360 spin\nmissing.gif 2", ("2", "360 spin")),
        ("txt", "air drumming/a b.MP4 2\nframes/take 2 2 air drumming\nmissing.mp4 2", ("2", "air drumming")),
        ("csv", "path,label\nair drumming/a b.MP4,air drumming\nframes/take 2,2\nmissing.mp4,2", ("air drumming", "2")),
        ("csv", "\ufeffair drumming;air drumming/a b.MP4\r\n2;frames/take 2\r\n2;gone.mp4\r\n", ("air drumming", "2")),
    ],
)
def test_label_lists_in_every_form(library, tmp_path, suffix, train, labels):
    (tmp_path / f"train.{suffix}").write_bytes(train.encode())
    (tmp_path / f"val.{suffix}").write_text("b.mp4 2\n")
    splits = splits_of("video_list", tmp_path, videos=library)
    assert labelled(splits) == [{"a b.MP4": labels[0], "take 2": labels[1]}, {"b.mp4": "2"}]
    assert len(splits.unreadable) == 1


def test_kinetics_own_annotations(library, tmp_path):
    header = "label,youtube_id,time_start,time_end,split,is_cc\n"
    (tmp_path / "train.csv").write_text(
        f'{header}"a, b",-x_Y,3,13,train,0\nc,plain_id,0,10,train,0\nc,gone,1,11,train,0\n'
    )
    (tmp_path / "val.csv").write_text(f"{header}c,b,5,15,val,1\n")
    splits = splits_of("kinetics", tmp_path, videos=library)
    assert labelled(splits) == [{"-x_Y_000003_000013.mp4": "a, b", "plain_id.mp4": "c"}, {"b.mp4": "c"}]
    assert ["gone_000001_000011.mp4" in problem for problem in splits.unreadable] == [True]


@pytest.mark.parametrize(
    "content",
    [
        "LABEL,YOUTUBE_ID,TIME_START,TIME_END\nc,b,5,15\n",
        'label, youtube_id, time_start, time_end\n"c", b, 5, 15\n',
        "sep=;\r\nKinetics;;;\r\n\r\nLabel;Youtube ID;Time start;Time end\r\nc;b;5;15\r\n",
    ],
)
def test_kinetics_annotations_as_a_spreadsheet_saves_them(library, tmp_path, content):
    (tmp_path / "list.csv").write_bytes(content.encode())
    [row] = VideoListParser(str(library))(tmp_path / "list.csv", None)
    assert (row.line, Path(row.path).name, row.label) == (content.count("\n"), "b.mp4", "c")


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ("b.mp4 1 2\n", "line 1 has several labels"),
        ("1.jpg,cat\n", "names no videos"),
        ("label,youtube_id,time_start,time_end\nc,b,soon,15\n", "line 2"),
        ("gone.mp4 1\n", "data.videos=DIR"),
    ],
)
def test_lists_that_cannot_serve_are_refused(tmp_path, content, named):
    (tmp_path / "list.txt").write_text(content)
    with pytest.raises(ValueError, match=named):
        splits_of("video_list", tmp_path / "list.txt")


def test_a_header_that_asks_for_too_much_memory_is_the_files_fault(library, monkeypatch):
    def fail(path):
        raise av.error.MemoryError(12, "Cannot allocate memory")

    monkeypatch.setattr(stored_videos, "SeekingReader", fail)
    with pytest.raises(UnreadableVideo, match=r"b\.mp4: Cannot allocate memory"):
        StoredVideo(library / "b.mp4")
