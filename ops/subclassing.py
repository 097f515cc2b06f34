"""Changes what a module does by changing its class alone, so that its parameters, hooks and attributes all stay."""

import types
from functools import cache
from typing import Any

from torch import nn
from torch.nn.utils import parametrize


class Mixin:
    """Goes in front of somebody else's module class."""

    _restates = ""  # the name of a base class, to go in front of that one only: its subclasses call its `forward`

    def __init_subclass__(cls) -> None:
        """The other class's own may want arguments, or enter the new class in a registry."""

    def __prepare_scriptable__(self) -> Any:
        """`torch.jit.script` compiles this in the layer's place."""
        plain = object.__new__(original_class(self))
        vars(plain).update(vars(self))
        return plain


@cache
def subclass(mixin: Any, original: Any) -> Any:
    """It keeps the original's name and module, by which tracers and model summaries know a layer."""
    members = {
        "_mixin": mixin,
        "_original": original,
        "__module__": original.__module__,
        "__qualname__": original.__qualname__,
    }
    members["__reduce_ex__"] = _reduce
    base = next((each for each in original.__mro__[1:] if each.__name__ == mixin._restates), None)
    bases = (original, subclass(mixin, base)) if base else (mixin, original)
    return types.new_class(original.__name__, bases, exec_body=lambda body: body.update(members))


def original_class(layer: Any) -> Any:
    """The class that `layer` would have without our mixins."""
    ours = ("_mixin" in vars(each) or each.__module__.startswith("widekernel.ops") for each in type(layer).__mro__)
    return next(each for each, is_ours in zip(type(layer).__mro__, ours, strict=True) if not is_ours)


def class_of(layer: nn.Module) -> Any:
    return parametrize.type_before_parametrizations(layer)


def set_class(layer: nn.Module, new: type) -> None:
    if parametrize.is_parametrized(layer):
        # PyTorch has made a class for this one layer, and goes back to its base when the parametrizations go.
        new = type(f"Parametrized{new.__name__}", (new,), dict(vars(type(layer))))
    layer.__class__ = new


def _reduce(self: Any, protocol: Any) -> Any:
    # Pickle cannot find a class that was made here by its name.
    mixins: list[type] = []
    original: Any = type(self)
    while "_mixin" in vars(original):
        mixins.append(original._mixin)
        original = original._original
    if mixins and original.__reduce_ex__ is not object.__reduce_ex__:
        make, arguments, *state = original.__reduce_ex__(self, protocol)
    elif original.__reduce__ is not object.__reduce__:
        make, arguments, *state = self.__reduce__()
    else:
        return _new, (original, *reversed(mixins)), self.__getstate__()
    call = [original if each is type(self) else each for each in (make, *arguments)]
    return _remade, (mixins[::-1], *call), *state


def _remade(mixins: list[type], make: Any, *arguments: Any) -> nn.Module:
    """For a class that is pickled in a way of its own."""
    layer = make(*arguments)
    for mixin in mixins:
        if not isinstance(layer, mixin):  # a constructor may call `accelerate`
            set_class(layer, subclass(mixin, class_of(layer)))
    return layer


def _new(original: type, *mixins: type) -> nn.Module:
    for mixin in mixins:
        original = subclass(mixin, original)
    return object.__new__(original)
