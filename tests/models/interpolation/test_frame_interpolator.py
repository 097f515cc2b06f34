import json
from pathlib import Path

import pytest
import torch
from reference.weights import synthetic_state_dict
from video_fixtures import scene
from widekernel import models, ops
from widekernel.models import memory

REFERENCE = Path(__file__).parents[2] / "reference" / "models"


def moving(width, height, step=6):
    """Three frames of a pan by `step` in all."""
    world = torch.from_numpy(scene(0, width + step, height)).permute(2, 0, 1) / 255
    return [world[:, :, shift : shift + width] for shift in (0, step // 2, step)]


def psnr(result, reference):
    return -10 * (result - reference).square().mean().log10().item()


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    files = {name: tmp_path_factory.mktemp(name) / "network.pytorch" for name in ("sepconv", "sepconv_plus")}
    for name, path in files.items():
        manifest = json.loads((REFERENCE / f"{name}.json").read_text())
        torch.save(synthetic_state_dict(manifest, manifest["weight_seed"]), path)
    return files


def test_two_tensors(device):
    first, middle, second = moving(96, 64)
    interpolate = models.FrameInterpolator(device=device)
    result = interpolate(first, second)
    assert (result.shape, result.device, result.dtype) == (first.shape, first.device, first.dtype)
    assert not result.requires_grad and 0 <= result.min() <= result.max() <= 1
    assert psnr(result, middle) > psnr((first + second) / 2, middle) + 5
    assert interpolate.backends == {"custom"} and interpolate.tile_used is None
    assert torch.equal(interpolate(first, second, 0), first) and torch.equal(interpolate(first, second, 1), second)


def test_the_default_model_follows_the_device_unless_a_file_names_none(device, tmp_path):
    assert models.FrameInterpolator(device=device).name == {"cpu": "sepconv_lite", "cuda": "sepconv_base"}[str(device)]
    torch.save(models.create_model("sepconv_lite").state_dict(), tmp_path / "bare.pt")
    assert models.FrameInterpolator(checkpoint=tmp_path / "bare.pt", device=device).name == "sepconv_lite"


def test_a_batch_in_which_one_pair_is_identical(device):
    first, _, second = (frame.to(device).double() for frame in moving(33, 17))
    interpolate = models.FrameInterpolator(device=device)
    result = interpolate(torch.stack([first, first]), torch.stack([second, first]), 0.3)
    torch.testing.assert_close(result[0], interpolate(first, second, 0.3))
    assert torch.equal(result[1], first)


def test_the_backend_is_the_arguments_or_else_the_blocks():
    first, _, second = moving(16, 16)
    following, fixed = models.FrameInterpolator(device="cpu"), models.FrameInterpolator(device="cpu", backend="custom")
    with ops.use_backend("torch"):
        torch.testing.assert_close(following(first, second), fixed(first, second))
    assert (following.backends, fixed.backends) == ({"torch"}, {"custom"})


@pytest.mark.parametrize(
    ("times", "calls"),
    [([0.25, 0.5, 0.75], 3), ([i / 8 for i in range(8)], 7), ([1 / 3], 4), ([i / 50 for i in range(50)], 15)],
)
def test_halving_meets_each_time_and_makes_no_frame_twice(official, times, calls):
    interpolate = models.FrameInterpolator("sepconv_plus", checkpoint=official["sepconv_plus"], device="cpu")
    made = []
    interpolate.model = lambda first, second: made.append(None) or (first + second) / 2
    frames = interpolate.frames(torch.zeros(3, 2, 2), torch.ones(3, 2, 2), times)
    assert [frame.mean().item() for frame in frames] == pytest.approx(times)
    assert len(made) == calls


@pytest.mark.parametrize(
    ("name", "size", "tile"),
    [
        ("sepconv_lite", (481, 449), 128),
        ("sepconv_base", (701, 40), 128),
        ("sepconv_plus", (16, 501), 100),
        ("sepconv_plus", (501, 16), 100),
        ("sepconv", (961, 16), 128),
    ],
)
def test_tiles_match_the_whole_frame(official, device, name, size, tile):
    first, _, second = moving(*size, step=24)
    first, second = (frame * torch.linspace(0.3, 1, size[0]) for frame in (first, second))  # so that tiles differ
    interpolate = models.FrameInterpolator(name, checkpoint=official.get(name), device=device)
    whole = interpolate(first, second)
    seen = []
    interpolate.model.register_forward_pre_hook(lambda model, frames: seen.append(frames[0].numel()))
    interpolate.tile = tile
    assert psnr(interpolate(first, second), whole) > (90 if name in official and device == "cpu" else 45)
    assert len(seen) > 1 and max(seen) < first.numel()


def test_little_free_memory_means_tiles(monkeypatch):
    first, _, second = moving(900, 24)
    whole = models.FrameInterpolator(device="cpu")(first, second)
    assert memory.free_bytes(torch.device("cpu")) > 2**26
    monkeypatch.setattr(memory, "free_bytes", lambda device: 20 * 10**6)
    interpolate = models.FrameInterpolator(device="cpu")
    assert psnr(interpolate(first, second), whole) > 45
    assert interpolate.tile_used


def test_running_out_of_memory_means_smaller_tiles_and_at_last_an_error():
    first, _, second = moving(900, 24)
    interpolate = models.FrameInterpolator(device="cpu")
    whole = interpolate(first, second)
    widest, failures = 500, []

    def allocate(model, frames):
        if frames[0].shape[3] > widest:
            failures.append(None)
            raise torch.OutOfMemoryError("CUDA out of memory")

    interpolate.model.register_forward_pre_hook(allocate)
    for _ in range(2):
        assert psnr(interpolate(first, second), whole) > 45
    assert len(failures) == 1
    widest = 10
    with pytest.raises(RuntimeError, match="too little memory for 900x24"):
        interpolate(first, second)


@pytest.mark.gpu
def test_graphs_equal_eager_calls_as_frames_times_sizes_and_backends_change():
    graphed, eager = (models.FrameInterpolator(device="cuda") for _ in range(2))
    eager.replay = None
    results = []
    for size, backend in (((200, 120), "custom"), ((97, 63), "custom"), ((97, 63), "torch"), ((200, 120), "custom")):
        for index in range(6):
            first, _, second = (frame.cuda() for frame in moving(*size, step=4 + 2 * index))
            time = (index + 1) / 8
            with ops.use_backend(backend), ops.record_backends() as ran, torch.inference_mode(index == 2):
                result = graphed(first, second, time)
            assert ran == {backend} and (graphed.replay.graph is not None) == (index >= 2)
            with ops.use_backend(backend):
                results.append((result, eager(first, second, time)))
    assert min(psnr(*pair) for pair in results) > 70  # at the end: no replay may have overwritten a result


@pytest.mark.gpu
def test_a_graph_with_timed_algorithms_agrees_and_restores_the_settings():
    first, _, second = (frame.cuda() for frame in moving(1280, 720))
    interpolate, cudnn = models.FrameInterpolator(device="cuda"), torch.backends.cudnn
    settings = cudnn.benchmark, cudnn.allow_tf32
    results = [interpolate(first, second) for _ in range(4)]
    assert interpolate.replay.graph and psnr(results[-1], results[0]) > 55
    assert (cudnn.benchmark, cudnn.allow_tf32) == settings


@pytest.mark.gpu
def test_a_capture_that_runs_out_of_memory_leaves_eager_calls():
    first, _, second = moving(97, 63)
    interpolate = models.FrameInterpolator(device="cuda")

    def allocate(model, frames, result):
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError("CUDA out of memory")

    interpolate.model.register_forward_hook(allocate)
    results = [interpolate(first, second) for _ in range(5)]
    assert interpolate.replay.graph is None and interpolate.tile_used is None
    assert psnr(results[-1], results[0]) > 70


@pytest.mark.gpu
def test_a_gpu_that_really_runs_out_recovers():
    first, _, second = (frame.cuda() for frame in moving(3840, 2160, step=24))
    interpolate = models.FrameInterpolator(device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    whole = interpolate(first, second)
    needed = torch.cuda.max_memory_allocated() - before
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 0.7 * needed
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        tiled = interpolate(first, second)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert interpolate.tile_used and psnr(tiled, whole) > 45


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "replknet_nano"}, "no frame interpolator"),
        ({"checkpoint": Path(__file__).parents[1] / "checkpoints" / "version_1.ckpt"}, "holds replknet_nano"),
        ({"device": "gpu"}, "device must be"),
        ({"device": "cuda:99"}, "no device cuda:99"),
        ({"backend": "fast"}, "backend must be"),
        ({"tile": 0}, "tile must be"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        models.FrameInterpolator(**arguments)


def test_wrong_frames_and_times():
    first, _, second = moving(8, 8)
    interpolate = models.FrameInterpolator(device="cpu")
    for time in (-0.1, 2, float("nan")):
        with pytest.raises(ValueError, match="time must"):
            interpolate(first, second, time)
    with pytest.raises(ValueError, match="one shape"):
        interpolate(first, second[:, 1:])
    with pytest.raises(TypeError, match="floating-point"):
        interpolate(first.byte(), second.byte())
    with pytest.raises(TypeError, match="second must be a tensor"):
        interpolate(first, second.numpy())
    with pytest.raises(ValueError, match=r"scaled to \[0, 1\]"):
        interpolate(first * 255, second * 255)
