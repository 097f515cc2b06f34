import pytest
import torch
import torch.nn.functional as F
from widekernel.training.config.schema import AugmentationConfig
from widekernel.training.tasks.augmentation import BatchAugmentation

IMAGES, CLIPS = (1, 9, 12), (1, 3, 9, 12)


def augmentation(device, **settings):
    torch.manual_seed(0)
    off = {"mixup": 0, "cutmix": 0, "shift": 0, "flip_probability": 0, "erase_probability": 0, "preload": False}
    return BatchAugmentation(AugmentationConfig(**off | settings), classes=5, black=[-7.0]).to(device)


@pytest.mark.parametrize("shape", [IMAGES, CLIPS])
def test_each_sample_gets_its_own_flip_and_shift(device, shape):
    sample = torch.randn(shape, device=device)
    padded = [F.pad(side, [1] * 4, value=-7) for side in (sample, sample.flip(-1))]
    possible = [side[..., y : y + 9, x : x + 12] for side in padded for y in range(3) for x in range(3)]
    results, _ = augmentation(device, shift=1, flip_probability=0.5)(sample.expand(300, *shape), None)
    assert torch.equal(results.unique(dim=0), torch.stack(possible).unique(dim=0))


def test_erasing_replaces_one_rectangle_in_its_fraction_of_the_samples(device):
    results, _ = augmentation(device, erase_probability=0.25)(torch.full((800, 1, 20, 20), 99.0, device=device), None)
    erased = results[:, 0] != 99
    assert torch.equal(erased, erased.any(1, keepdim=True) & erased.any(2, keepdim=True))
    areas = erased.sum((1, 2))
    assert 150 < (areas > 0).sum() < 250 and areas[areas > 0].min() >= 9 and areas.max() <= 144
    assert erased.any(0).float().mean() > 0.9


@pytest.mark.parametrize("kind", ["mixup", "cutmix"])
@pytest.mark.parametrize("shape", [IMAGES, CLIPS])
@pytest.mark.parametrize("count", [1, 5])
def test_mixed_labels_are_the_fractions_of_the_pixels(device, kind, shape, count):
    labels = torch.arange(count, device=device)
    samples = labels.float().view(-1, *[1] * len(shape)).expand(count, *shape)
    mixed, fractions = augmentation(device, **{kind: 5.0})(samples, labels)
    assert type(mixed) is torch.Tensor and (count == 1 or fractions.max() < 1)
    torch.testing.assert_close(mixed.flatten(1).mean(1), fractions @ torch.arange(5.0, device=device))
    assert len(shape) == 3 or torch.equal(mixed[:, :, 0], mixed[:, :, 2]), "the cut is the same in every frame"
