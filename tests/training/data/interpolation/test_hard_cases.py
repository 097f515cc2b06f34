from random import Random

import torch
from widekernel.models.interpolation.motion import offsets_to_frames, warp
from widekernel.training.data.interpolation.drawings import draw_line_art, draw_overlays
from widekernel.training.data.interpolation.generated_motion import RandomTensors, Samples, generate
from widekernel.training.data.interpolation.hard_cases import add_overlays, add_shake, add_thin_objects


def rng():
    return RandomTensors(torch.device("cpu"), torch.Generator().manual_seed(0))


def test_overlays_stand_still_on_a_fraction_of_the_samples():
    overlays = draw_overlays(8, 64, Random(0))
    assert (overlays[:, :3].int() <= overlays[:, 3:].int() + 1).all() and overlays.equal(
        draw_overlays(8, 64, Random(0))
    )
    frames = torch.tensor([0, 0.2, 1]).view(1, 3, 1, 1, 1).repeat(64, 1, 3, 64, 64)
    covered = add_overlays(frames, overlays, 0.5, rng())
    changed = (covered - frames).abs().flatten(1).amax(1) > 1e-6
    still = ((covered.amax(1) - covered.amin(1)) < 0.03).flatten(1).any(1)
    assert 20 < changed.sum() < 44 and still.sum() > changed.sum() / 2 and not still[~changed].any()


def test_thin_objects_move_as_their_motion_says():
    empty = Samples(torch.ones(24, 3, 3, 96, 96), torch.linspace(0.1, 0.9, 24), torch.zeros(24, 2, 96, 96))
    frames, time, motion = add_thin_objects(empty, 1, rng())
    ends, outside = warp(frames[:, ::2].flatten(0, 1), offsets_to_frames(motion, time.view(-1, 1, 1, 1)))
    on_object = motion.any(1, keepdim=True).repeat_interleave(2, 0) & ~outside
    errors = (ends - frames[:, 1].repeat_interleave(2, 0)).abs().mean(1, keepdim=True)[on_object]
    assert 0.005 < on_object.float().mean() < 0.15 and motion.abs().max() > 20 and errors.quantile(0.8) < 0.03


def test_shake_moves_the_middle_frame_off_the_path_of_a_pan():
    ramp = (torch.arange(32) * 8 / 255).expand(400, 3, 3, 32, 32).contiguous()
    shaken = add_shake(ramp, 0.5, rng())
    first, middle, second = ((shaken - ramp) * 255 / 8)[..., 12:20, 12:20].mean((2, 3, 4)).unbind(1)  # in pixels
    assert 170 < (shaken - ramp).abs().flatten(1).amax(1).lt(1e-6).sum() < 230
    assert (first + second).abs().max() < 0.15 and 0.8 < first.std() < 1.4
    assert 0.3 < middle.std() / first.std() < 0.5


def test_large_steps_over_line_art():
    textures = draw_line_art(4, 42, Random(0))
    usual, large = (generate(textures, 64, 32, rng(), large_steps=part).motion.norm(dim=1) for part in (0, 1))
    assert large.median() > 2 * usual.median() and textures.flatten(2).float().std(2).min() > 5


def test_cartoons_take_every_layer_from_the_line_art():
    textures = torch.tensor([255] * 6 + [0] * 2, dtype=torch.uint8).view(8, 1, 1, 1).expand(8, 3, 42, 42)
    none, half, each = (
        generate(textures, 64, 32, rng(), cartoons=part, line_art=2).frames.flatten(1).amax(1) < 0.3
        for part in (0, 0.5, 1)
    )
    assert none.sum() < 12 and 22 < half.sum() < 48 and each.all()
