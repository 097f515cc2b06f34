import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from video_fixtures import blend, make_video, pan, rgb_of, scene
from widekernel.media.interpolation.cuts import is_cut, thumbnail
from widekernel.media.interpolation.pipeline import interpolate_video


def tensor(image):
    return torch.from_numpy(image).permute(2, 0, 1) / 255


def cut(first, second):
    return is_cut(thumbnail(first), thumbnail(second))


def test_a_cut_gets_copies_and_a_fast_pan_gets_new_frames(tmp_path):
    shots = pan(4, 40, 160, 90, seed=1) + pan(4, 1, 160, 90, seed=2)
    source = make_video(tmp_path / "in.mp4", shots)
    summary = interpolate_video(source, tmp_path / "out.mp4", blend, factor=3, crf=0)
    frames = rgb_of(tmp_path / "out.mp4")
    assert (summary.cuts, summary.frames_made) == (1, 12)
    assert [i for i in range(1, 24) if np.array_equal(frames[i], frames[i - 1])] == [10, 11, 22, 23]
    assert interpolate_video(source, tmp_path / "all.mp4", blend, detect_cuts=False).frames_made == 7


@pytest.mark.parametrize(("down", "right"), [(0, 7), (0, 62), (0, -105), (48, 0), (-31, 53)])
def test_a_pan_is_no_cut(down, right):
    world = tensor(scene(3, 560, 300))
    assert not cut(world[:, 60:240, 120:440], world[:, 60 + down : 240 + down, 120 + right : 440 + right])


def test_zooms_fades_and_moving_objects_are_no_cuts():
    frame = tensor(scene(4, 320, 180))
    assert not cut(frame, F.interpolate(frame[None, :, 6:-6, 10:-10], (180, 320), mode="bilinear")[0])
    assert not cut(frame, frame * 0.95)
    first, second = frame.clone(), frame.clone()
    first[:, 40:120, 40:100] = second[:, 40:120, 90:150] = tensor(scene(5, 60, 80))
    assert not cut(first, second)


@pytest.mark.parametrize("seed", range(4))
def test_another_scene_with_the_same_colours_is_a_cut(seed):
    first = tensor(scene(seed, 320, 180))
    assert cut(first, tensor(scene(seed + 10, 320, 180)))
    assert cut(first, torch.zeros_like(first))


def cuts_in(tmp_path, frames):
    source = make_video(tmp_path / "in.mkv", frames, codec="ffv1")
    return interpolate_video(source, tmp_path / "out.mp4", blend, overwrite=True).cuts


def test_a_cut_in_the_dark_is_found(tmp_path):
    frames = [frame // 12 for frame in pan(4, seed=1) + pan(4, seed=2)]
    assert not cut(tensor(frames[3]), tensor(frames[4]))
    assert cuts_in(tmp_path, frames) == 1


def test_a_jump_within_one_setting_is_a_cut_unless_it_keeps_happening(tmp_path):
    def with_figures(seeds):
        frames = [scene(0, 160, 90) // 2 + index % 2 for index in range(len(seeds))]
        for frame, seed in zip(frames, seeds, strict=True):
            frame[15:75, 50:110] = scene(seed, 60, 60) // 2
        return frames

    assert cuts_in(tmp_path, with_figures([1, 1, 1, 1, 2, 2, 2, 2])) == 1
    assert cuts_in(tmp_path, with_figures(range(1, 9))) == 0


def test_two_named_images_are_no_cut(tmp_path):
    files = [tmp_path / f"{seed}.png" for seed in (1, 2)]
    for seed, file in enumerate(files):
        Image.fromarray(scene(seed)).save(file)
    assert interpolate_video(tmp_path, tmp_path / "folder", blend).cuts == 1
    assert interpolate_video(files, tmp_path / "named.mp4", blend).frames_made == 24
