"""Apple's MPS has no float64. A tensor subclass stands in for a device that refuses it."""

import pytest
import torch
from widekernel.models.deploy.folding import difference
from widekernel.training.tasks.interpolation import frame_scores
from widekernel.training.tasks.task import Task


class OnDevice(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return result.as_subclass(torch.Tensor)
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            raise TypeError("this device has no float64")
        return result


def on_device(shape, value):
    return torch.full(shape, value).as_subclass(OnDevice)


def test_the_stand_in_refuses():
    with pytest.raises(TypeError, match="no float64"):
        (on_device((1,), 1.0) + 1).double()


def test_the_check_of_a_merge():
    assert difference(on_device((4,), 3.0), on_device((4,), 2.0)) == 0.5


def test_interpolation_scores_and_their_mean():
    scores = frame_scores(on_device((2, 3, 16, 16), 0.2), on_device((2, 3, 16, 16), 0.3))
    assert Task.summarise(None, scores)["psnr"] == pytest.approx(20, abs=1e-4)
