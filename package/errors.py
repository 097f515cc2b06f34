"""The errors that a user can mend. The command prints these in one line, and any other with its traceback."""


class UserError(Exception):
    """Its message names the cause. Each subclass is also the built-in error that a caller would expect."""


class InputError(UserError, ValueError):
    """A setting, an argument or a file's content is wrong."""


class UnavailableError(UserError, RuntimeError):
    """The request is sound, but something that it needs is missing: a device, memory, a library or weights."""


class DivergenceError(UserError, FloatingPointError):
    """Weights, outputs or a loss hold NaN or Inf."""
