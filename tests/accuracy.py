"""The accuracy that every operator promises, as an assertion."""

import torch

RELATIVE_ERROR = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def assert_close_to_exact(got, want64, dtype, name="result"):
    """`want64` is the float64 result on the same rounded inputs.

    The bound on single elements catches what one norm hides, such as a wrong border.
    """
    assert want64.dtype == torch.float64, f"the reference for {name} is {want64.dtype}"
    assert got.dtype == dtype, f"{name} is {got.dtype}, not {dtype}"
    assert got.shape == want64.shape, f"{name} has shape {tuple(got.shape)}, not {tuple(want64.shape)}"
    if got.numel() == 0:
        return
    want64 = want64.detach()
    error = (got.detach().to(want64.device, torch.float64) - want64).abs()
    bound = RELATIVE_ERROR[dtype]
    worst = tuple(int(index) for index in torch.unravel_index(error.argmax().cpu(), error.shape))
    assert error.max() <= 10 * bound * want64.abs().max(), (
        f"{name}{list(worst)} is {got[worst].item()}, not {want64[worst].item()}"
    )
    assert error.norm() <= bound * want64.norm(), (
        f"{name} has a relative error of {error.norm() / want64.norm():.3g}, above {bound}"
    )


def relative_error(got, want):
    """The L2 error of a whole result, for networks, whose rounding no operator's bound describes."""
    assert got.shape == want.shape, f"the result has shape {tuple(got.shape)}, not {tuple(want.shape)}"
    return ((got.double() - want.double()).norm() / want.double().norm()).item()
