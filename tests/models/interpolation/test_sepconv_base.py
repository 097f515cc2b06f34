import pytest
import torch
from safetensors.torch import save_file
from widekernel import models
from widekernel.errors import UnavailableError


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """In half precision, and with the layers that start at zero at work too."""
    torch.manual_seed(0)
    state = models.create_model("sepconv_base").state_dict()
    state = {key: value if value.any() else 0.005 * torch.randn_like(value) for key, value in state.items()}
    file = tmp_path_factory.mktemp("base") / "weights.safetensors"
    save_file({key: value.half().contiguous() for key, value in state.items()}, file)
    return file


def test_has_no_pretrained_weights():
    with pytest.raises(UnavailableError, match=r"no pretrained weights; train it .* --checkpoint FILE"):
        models.FrameInterpolator("sepconv_base")
    with pytest.raises(ValueError, match="it has none"):
        models.create_model("sepconv_base.v1")


@pytest.mark.parametrize("shape", [(3, 3, 21, 30), (1, 3, 1, 1), (1, 3, 5, 76), (0, 3, 8, 8)])
def test_starts_as_a_blend_at_any_size_and_time(shape):
    first, second, time = torch.rand(shape), torch.rand(shape), torch.rand(shape[0], 1, 1, 1)
    made = models.create_model("sepconv_base")(first, second, time)
    torch.testing.assert_close(made, first.lerp(second, time), atol=1e-4, rtol=0)


def test_tiles_match_the_whole_frame(weights, device):
    assert weights.stat().st_size < 15e6
    interpolate = models.FrameInterpolator("sepconv_base", checkpoint=weights, device=device)
    first, second = torch.rand(2, 3, 19, 701)
    whole = interpolate(first, second, 0.3)
    interpolate.tile = 128
    torch.testing.assert_close(interpolate(first, second, 0.3), whole, atol=2e-4 if device == "cpu" else 5e-3, rtol=0)
    assert interpolate.tile_used == 128 and (whole - first.lerp(second, 0.3)).abs().mean() > 0.01


@pytest.mark.gpu
def test_a_graph_in_half_precision_agrees_with_the_cpu(weights):
    on_cpu, on_gpu = (models.FrameInterpolator("sepconv_base", checkpoint=weights, device=d) for d in ("cpu", "cuda"))
    for time in (0.5, 0.2, 0.7, 0.4):
        first, second = torch.rand(2, 3, 90, 150)
        assert (on_gpu(first, second, time) - on_cpu(first, second, time)).abs().mean() < 1e-3
    assert on_gpu.replay.graph is not None
