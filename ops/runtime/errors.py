"""The one exception of the kernel runtime."""


class KernelError(RuntimeError):
    """A kernel could not be compiled, loaded or launched."""
