import logging
import random
from types import SimpleNamespace

import av
import numpy as np
import pytest
import torch
from PIL import Image
from video_fixtures import make_video, pan
from widekernel.media.video.seeking import SeekingReader
from widekernel.training.data.interpolation.footage import Source, load_clips
from widekernel.training.data.interpolation.samples import TrainingCrops
from widekernel.training.data.interpolation.triplets import read_triplets


def save_frames(folder, frames, names=None):
    folder.mkdir(parents=True, exist_ok=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / (names[index] if names else f"{index + 1}.png"))


def stacked(frames):
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


@pytest.mark.parametrize("kind", ["video", "frames"])
def test_cuts_and_repeats_are_skipped(tmp_path, kind):
    first, second = pan(9), pan(6, seed=1)
    frames = first[:4] + first[3:] + second  # frame 4 repeats frame 3, and frame 10 starts another shot
    for split in ("train", "val"):
        (tmp_path / split).mkdir()
        if kind == "video":
            make_video(tmp_path / split / "clip.mkv", frames)
        else:
            save_frames(tmp_path / split / "clip", frames)
    splits = read_triplets("videos", tmp_path, gaps=(1, 2))
    ones = [1, 2, 5, 6, 7, 8, 11, 12, 13, 14]
    assert splits.validation.middles.tolist() == ones
    assert splits.train.middles.tolist() == [*ones, 6, 7, 12, 13]
    assert splits.train.gaps.tolist() == [1] * 10 + [2] * 4
    error = (splits.train[-1].float() - stacked(frames[11:16:2])).abs().mean()
    assert error < 4 if kind == "video" else error == 0


def test_unevenly_timed_frames_are_skipped(tmp_path):
    path = make_video(tmp_path / "phone.mkv", pan(7), times=[0, 40, 80, 160, 200, 240, 280])
    assert read_triplets("videos", path, "score").validation.middles.tolist() == [1, 4, 5]


def test_footage_beyond_the_budget_gives_the_same_items_from_disk(tmp_path):
    make_video(tmp_path / "a.mp4", pan(80), options={"g": "10"})
    save_frames(tmp_path / "b", pan(4, width=40))
    held, streamed = (read_triplets("videos", tmp_path, "score", memory_budget=size).validation for size in (2**30, 0))
    assert held.clips.tolist() == streamed.clips.tolist() == [0] * 78 + [1] * 2
    for index in (0, 9, 69, 70, 79):
        assert torch.equal(held[index], streamed[index])
    assert held[0].untyped_storage().data_ptr() == held[1].untyped_storage().data_ptr()
    assert streamed[0].untyped_storage().nbytes() == 3 * 3 * 48 * 64


@pytest.mark.parametrize(("weighed", "share"), [(False, 0.5), (True, 0.8)])
def test_crops_can_be_drawn_in_proportion_to_area(tmp_path, weighed, share):
    save_frames(tmp_path / "dark", [frame // 3 for frame in pan(4, width=32)])
    save_frames(tmp_path / "light", [frame // 3 + 170 for frame in pan(4, width=128)])
    config = SimpleNamespace(image_size=32, samples_per_epoch=300, weigh_by_area=weighed)
    crops = TrainingCrops(read_triplets("videos", tmp_path, "score").validation, [], config)
    random.seed(0)
    assert np.mean([crops[index].max() > 128 for index in range(300)]) == pytest.approx(share, abs=0.08)


def test_without_a_split_whole_clips_are_held_out(tmp_path, caplog):
    for seed in range(3):
        save_frames(tmp_path / f"clip {seed}", pan(4, seed=seed))
    with caplog.at_level(logging.INFO):
        splits = read_triplets("videos", tmp_path)
    assert "validating on 1 of 3 clips" in caplog.text
    assert (len(splits.train), len(splits.validation)) == (4, 2)
    assert not set(splits.train.clip_names) & set(splits.validation.clip_names)
    assert read_triplets("videos", tmp_path, "validate").validation.clip_names == splits.validation.clip_names
    assert len(read_triplets("videos", tmp_path, "score").validation) == 6
    assert len(read_triplets("videos", tmp_path, val_fraction=0.6).validation) == 4


def test_a_lone_video_shares_no_frame_between_the_splits(tmp_path):
    splits = read_triplets("videos", make_video(tmp_path / "only.mp4", pan(22)), gaps=(1, 2))
    assert splits.validation.middles.tolist() == [19, 20]
    assert (splits.train.middles + splits.train.gaps).max() == 17


def test_unreadable_files_are_named_and_counted(tmp_path, caplog):
    whole = make_video(tmp_path / "good.mp4", pan(5)).read_bytes()
    (tmp_path / "cut short.mp4").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "._good.mp4").write_bytes(b"resource fork")
    save_frames(tmp_path / "frames", pan(7))
    (tmp_path / "frames" / "4.png").write_bytes(b"")
    splits = read_triplets("videos", tmp_path, "score")
    assert splits.validation.middles.tolist() == [1, 2, 3, 1, 5]
    assert len(splits.unreadable) == 2
    assert all(text in caplog.text for text in ("2 unreadable", "cut short.mp4", "4.png"))
    with pytest.raises(ValueError, match=r"no triplets to score.*cut short\.mp4"):
        read_triplets("videos", tmp_path / "cut short.mp4", "score")


def test_vimeo_layout(tmp_path):
    names = ["00001/0001", "00001/0002", "00002/0001", "00003/0007"]
    for seed, name in enumerate(names):
        save_frames(tmp_path / "sequences" / name, pan(3, seed=seed), ["im1.png", "im2.png", "im3.png"])
    (tmp_path / "tri_trainlist.txt").write_bytes("\r\n".join([*names[:3], "00009/0009", ""]).encode("utf-8-sig"))
    (tmp_path / "tri_testlist.txt").write_text(names[3] + "\n\n")
    splits = read_triplets("vimeo90k", tmp_path)
    assert splits.train.clips.tolist() == [0, 0, 1]
    assert "00009/0009/im1.png is missing" in splits.unreadable[0]
    assert len(splits.validation) == 1
    assert torch.equal(splits.validation[0], stacked(pan(3, seed=3)))
    with pytest.raises(FileNotFoundError, match=r"tri_trainlist\.txt"):
        read_triplets("vimeo90k", tmp_path / "sequences")


def test_middlebury_layout(tmp_path):
    first, middle, last = frames = pan(3)
    save_frames(tmp_path / "other-data" / "Venus", [first, last], ["frame10.png", "frame11.png"])
    save_frames(tmp_path / "other-gt-interp" / "Venus", [middle], ["frame10i11.png"])
    (item,) = read_triplets("middlebury", tmp_path, "score").validation
    assert torch.equal(item, stacked(frames))
    with pytest.raises(ValueError, match="evaluation only"):
        read_triplets("middlebury", tmp_path)


def test_whatever_a_video_decoder_raises_leaves_out_that_file_alone(tmp_path, monkeypatch):
    sources = [Source(make_video(tmp_path / name, pan(4))) for name in ("bad.mp4", "good.mp4")]
    convert = SeekingReader._convert

    def fail_on_one(reader, frame):
        if reader.path.name == "bad.mp4":
            raise av.error.PatchWelcomeError(1, "Not yet implemented in FFmpeg")
        return convert(reader, frame)

    monkeypatch.setattr(SeekingReader, "_convert", fail_on_one)
    clips, problems = load_clips(sources, 0)
    assert (list(clips), problems) == ([sources[1].path], [f"{sources[0].path}: Not yet implemented in FFmpeg"])
