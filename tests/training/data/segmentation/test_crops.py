import numpy as np
import pytest
import torch
from mask_files import data_config
from PIL import Image
from widekernel.training.data.segmentation.crops import RandomCrops, scale_of
from widekernel.training.engine.seeding import seed_host

SETTINGS = {"input_size": [3, 32, 48], "mean": [0.2, 0.4, 0.6], "std": [0.5] * 3}


def crops(source, *arguments):
    return RandomCrops(source, SETTINGS, data_config("data.color_jitter=0", *arguments))


@pytest.mark.parametrize("scale", [0.4, 1.0, 1.7])
def test_labels_stay_on_their_pixels(scale):
    """Red and green are ramps, so they say from where in the image each pixel of the crop came."""
    rows, columns = np.mgrid[:50, :60]
    image = Image.fromarray(np.dstack([4 * rows, 4 * columns, 0 * rows]).astype(np.uint8))
    settings = f"data.scale_range=[{scale},{scale}]", "data.vertical_flip_probability=0.5"
    samples, errors = crops([(image, (100 * rows + columns).astype(np.int16))], *settings), []
    for seed in range(20):
        seed_host(seed)
        pixels, labels = samples[0]
        kept = labels >= 0
        assert kept.sum() == min(32, 50 * scale) * min(48, 60 * scale)
        assert not samples.finish([pixels[None], labels])[0][0, :, ~kept].round(decimals=4).any()
        errors.append((pixels[:2] / 4 - torch.stack([labels // 100, labels % 100]))[:, kept])
    errors = torch.cat(errors, 1)
    assert errors.abs().max() <= 1 and errors.mean(1).abs().max() < 0.15


@pytest.mark.parametrize("length", [2, 7])
def test_epochs_of_any_length_reach_every_image(length):
    source = [(Image.new("RGB", (99, 99)), np.full((99, 99), label, np.int16)) for label in range(3)]
    samples = crops(source, f"data.samples_per_epoch={length}")
    seed_host(0)
    assert {int(samples[index][1].max()) for index in list(range(length)) * 10} == {0, 1, 2}


def test_scaling_limits_the_long_side():
    assert [scale_of(size, 100) for size in ((200, 400), (800, 50))] == [0.5, 0.5]
