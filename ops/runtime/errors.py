"""The exceptions of the kernel runtime."""

from ...errors import UnavailableError


class KernelError(RuntimeError):
    """A kernel could not be compiled, loaded or launched."""


class KernelUnavailableError(KernelError, UnavailableError):
    """The cause is the user's to mend: a missing compiler, an unsupported device, or a call that no kernel takes."""
