import pytest
import torch
import torch.nn.functional as F
from widekernel.errors import DivergenceError
from widekernel.models.segmentation import volume_windows
from widekernel.models.segmentation.volume_windows import VolumeWindows

CPU = torch.device("cpu")


def itself(windows):
    assert windows.shape[2:] == (8, 6, 4)
    return windows


@pytest.mark.parametrize("limit", [2**29, 4000])
@pytest.mark.parametrize(
    ("sides", "shape"),
    [((20, 17, 9),) * 2, ((20, 17, 9), (31, 8, 20)), ((3, 5, 1), (4, 5, 2)), ((30, 2, 25), (1, 2, 9))],
)
def test_windows_and_blocks_leave_a_voxelwise_model_as_it_is(monkeypatch, sides, shape, limit):
    monkeypatch.setattr(volume_windows, "BLOCK_LOGITS", limit)
    monkeypatch.setattr(volume_windows, "_SLAB_LOGITS", limit // 4)
    image = torch.randn(3, *sides, generator=torch.Generator().manual_seed(0))
    mask = VolumeWindows((8, 6, 4), 0.5, (0, 2)).segment(itself, image, 3, shape, CPU)
    assert torch.equal(mask, F.interpolate(image[None], shape, mode="trilinear")[0].argmax(0).byte())


@pytest.mark.parametrize("shape", [(512, 512, 600), (2048, 2048, 3)])
@pytest.mark.parametrize("classes", [3, 14, 105])
def test_the_blocks_of_a_large_scan_are_within_the_limit(shape, classes):
    windows, largest = VolumeWindows((128, 128, 128)), 1
    for cuts, side in zip(windows._cuts(shape, shape, classes), shape, strict=True):
        boxes = [windows._around(torch.arange(side)[cut], side, 128) for cut in cuts]
        largest *= max(box.stop - box.start for box in boxes) + sum(windows._margins(side, 128))
        assert sum(cut.stop - cut.start for cut in cuts) == side
    assert (classes + 2) * largest <= volume_windows.BLOCK_LOGITS


@pytest.mark.parametrize(("overlap", "count"), [(0.5, 4), (0.0, 1)])
def test_every_window_on_a_small_volume_holds_all_of_it(overlap, count):
    sums = []

    def model(windows):
        sums.extend(windows.sum((1, 2, 3, 4)).tolist())
        return windows

    VolumeWindows((16, 16, 16), overlap).segment(model, torch.ones(1, 10, 16, 13), 1, (10, 16, 13), CPU)
    assert sums == [10 * 16 * 13] * count


def test_mirrors_are_averaged():
    def leaning(windows):
        return torch.cat([torch.arange(4.0).view(4, 1, 1).expand_as(windows), windows], 1)

    image = torch.full((1, 4, 4, 4), 1.6)
    masks = [VolumeWindows((4, 4, 4), 0.5, axes).segment(leaning, image, 2, (4, 4, 4), CPU) for axes in ((), (0,))]
    assert [mask[:, 0, 0].tolist() for mask in masks] == [[1, 1, 0, 0], [1, 1, 1, 1]]


def test_damaged_weights_give_no_mask():
    with pytest.raises(DivergenceError):
        VolumeWindows((4, 4, 4)).segment(lambda x: x * torch.nan, torch.ones(2, 4, 4, 4), 2, (4, 4, 4), CPU)
