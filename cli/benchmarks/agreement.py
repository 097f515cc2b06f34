"""How far a result may be from its reference."""

import torch

# The relative L2 error that every operator promises. One element may be off by ten times that, times the largest.
ERROR_BOUNDS = {"fp32": 1e-5, "fp16": 1e-3, "bf16": 8e-3}
ELEMENT_FACTOR = 10
_TINY = torch.finfo(torch.float64).tiny


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    reference = reference.double()
    return ((result.double() - reference).norm() / reference.norm().clamp_min(_TINY)).item()


def broken_promise(result: torch.Tensor, reference: torch.Tensor, dtype: str) -> str | None:
    bound = ERROR_BOUNDS[dtype]
    error = relative_error(result, reference)
    if not error <= bound:
        return f"has a relative error of {error:.1e}, over {bound:.0e}"
    worst = ((result.double() - reference).abs().max() / reference.abs().max().clamp_min(_TINY)).item()
    if worst > ELEMENT_FACTOR * bound:
        return f"has an element off by {worst:.1e} of the largest, over {ELEMENT_FACTOR * bound:.0e}"
    return None
