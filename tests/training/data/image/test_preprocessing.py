"""Training's short cuts from a file to the model's input give what timm's transforms give."""

import numpy as np
import pytest
import torch
from PIL import Image
from timm.data import create_transform
from widekernel.media.image.images import read_image
from widekernel.training.data.catalogue import Entry, StoredImages
from widekernel.training.data.config import DataConfig
from widekernel.training.data.image.images import PreprocessedImages
from widekernel.training.data.image.preprocessing import Preprocess
from widekernel.training.engine.seeding import seed_host
from widekernel.training.tasks.classification import Classification
from widekernel.training.train import train

CONFIG = DataConfig("folder", None, 2, 0, image_size=None, crop_pct=None, min_crop_area=0.4, flip_probability=0.5)


def settings(channels=3, interpolation="bicubic"):
    statistics = {"mean": [0.4, 0.5, 0.6][:channels], "std": [0.2, 0.25, 0.3][:channels]}
    return {"input_size": [channels, 40, 56], "interpolation": interpolation, **statistics}


def texture(width, height, grain):
    coarse = np.random.default_rng(0).integers(256, size=(height // grain, width // grain, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def levels_from_timm(data, image, preprocessing, seed):
    seed_host(seed)
    images, _ = data.finish((data[0][0][None], None))
    seed_host(seed)
    ratio = (3 / 4 * 56 / 40, 4 / 3 * 56 / 40)  # timm's, around the input's own proportions
    expected = create_transform(**preprocessing, is_training=True, scale=(0.4, 1), ratio=ratio, color_jitter=None)(
        image
    )
    assert images.is_contiguous() and images.shape[1:] == expected.shape
    return (images[0] - expected).abs() * 255 * torch.tensor(preprocessing["std"])[:, None, None]


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("interpolation", ["bicubic", "bilinear", "lanczos", "random"])
@pytest.mark.parametrize(("side", "levels"), [(30, 0), (200, 2.01)])
def test_random_crops_are_timms_up_to_rounding(channels, interpolation, side, levels):
    image, preprocessing = texture(side + 20, side, grain=3), settings(channels, interpolation)
    data = PreprocessedImages([(image, 0)], Preprocess(preprocessing, CONFIG))
    for seed in range(3):
        assert levels_from_timm(data, image.convert(data.preprocess.mode), preprocessing, seed).max() <= levels


def test_only_training_decodes_a_large_jpeg_smaller(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6  # on its side
    texture(640, 480, grain=80).save(path := tmp_path / "large.jpg", exif=exif, quality=95)
    stored, whole = StoredImages([Entry(str(path), "a")], {"a": 0}), read_image(path)
    data = PreprocessedImages(stored, Preprocess(settings(), CONFIG))
    assert stored.read(0, data.preprocess.sufficient_side)[0].size == (120, 160)
    assert stored.read(0, 121)[0].size == (240, 320)
    scored = PreprocessedImages(stored, Preprocess(settings()))
    assert torch.equal(scored[0][0], create_transform(**settings())(whole))
    data.preprocess.transform = lambda image: torch.empty(1, *image.size)
    assert data[0][0].shape == (120, 160, 1)


def test_the_task_gets_normalised_batches_in_its_precision(quick, monkeypatch):
    got, compute_loss = [], Classification.compute_loss
    monkeypatch.setattr(
        Classification, "compute_loss", lambda task, batch: got.append(batch[0]) or compute_loss(task, batch)
    )
    train([*quick, "trainer.max_steps=1", "trainer.precision=64-true"])
    (images,) = got
    assert images.dtype == torch.float64 and images.shape == (8, 3, 32, 32) and -3 < images.min() < 0 < images.max() < 3


def evaluation_settings(crop_mode, height=32):
    statistics = {"mean": [0.0] * 3, "std": [1.0] * 3, "interpolation": "bicubic"}
    return {"input_size": [3, height, 32], "crop_pct": 0.875, "crop_mode": crop_mode, **statistics}


@pytest.mark.parametrize("size", [(400, 13), (7, 301), (900, 50), (70, 50)])
@pytest.mark.parametrize("height", [32, 48])
def test_a_long_image_gets_timms_crop(size, height):
    """In middle tones: Pillow clips between its two passes, whose order it chooses by the sizes."""
    noise = torch.randint(64, 192, (*size[::-1], 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    image, settings = Image.fromarray(noise.numpy()), evaluation_settings("center", height)
    expected = create_transform(**settings)(image)
    torch.testing.assert_close(Preprocess(settings)(image), expected, rtol=0, atol=1.01 / 255)


@pytest.mark.parametrize("size", [(20000, 1), (1, 20000)])
@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
def test_memory_follows_the_output_whatever_the_aspect(monkeypatch, size, crop_mode):
    resize, areas = Image.Image.resize, []

    def recording(image, size, *arguments, **options):
        areas.append(size[0] * size[1])
        return resize(image, size, *arguments, **options)

    monkeypatch.setattr(Image.Image, "resize", recording)
    pixels = Preprocess(evaluation_settings(crop_mode))(Image.new("RGB", size, "red"))
    assert pixels.shape == (3, 32, 32) and pixels.amax((1, 2)).tolist() == [1, 0, 0]
    assert max(areas) <= 2 * 32 * 32
