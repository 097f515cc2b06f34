"""Large-kernel networks for PyTorch. `widekernel.ops` has the operators, and `widekernel.models` the models."""

from . import moves

__version__ = "0.1.0"

moves.install()
