"""What the fused operators share: choosing between kernels and definition, registration, and differentiation.

Each is two `torch.library` operators. `NAME` gives the output and then what its backward reads, and `NAME_backward`
the gradients asked for. Both take the operands that are `present` as one list. Higher derivatives use the definition.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import Parameter

from ...errors import InputError
from .. import backends, binding, layout, modes, torch_internals
from ..binding import Gradients, Operands
from ..layout import Sizes, dense_strides
from ..runtime import gpu as runtime
from ..runtime.errors import KernelUnavailableError
from ..runtime.plan import Gpu

DTYPES = (torch.bfloat16, torch.float16, torch.float32)

_library = torch.library.Library("widekernel", "FRAGMENT")


class Form(NamedTuple):
    """Of a dense tensor."""

    shape: Sizes
    dtype: torch.dtype
    channels_last: bool = False


class Passes(Protocol):
    """An operator's launches for one signature."""

    def forward(self, operands: Operands) -> tuple[Tensor, ...]:
        """The output, then the extras that `backward` reads."""

    def backward(self, grad_output: Tensor, operands: Operands, extras: Operands, needed: Sequence[bool]) -> list:
        """New tensors, one for each operand that is `needed`."""

    def compile_ahead(self, needed: Sequence[bool]) -> None:
        """Before the first call that will be differentiated, so that its kernels compile side by side."""
        return


class FusedOperator(ABC):
    """`options` is a NamedTuple with the fields of `schema`. Sizes may be symbolic everywhere but in `bind`."""

    def __init__(self, name: str, options: Any, schema: str) -> None:
        self.name, self._options = name, options
        self.bindings = binding.Bindings(self._bind_call)
        self._passes = binding.Bindings(self._bind_passes)
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        _library.define(f"{name}(Tensor[] operands, bool[] present, {schema}) -> Tensor[]", tags=tags)
        _library.define(
            f"{name}_backward(Tensor grad_output, Tensor[] extras, bool[] needed, Tensor[] operands, bool[] present, "
            f"{schema}) -> Tensor[]",
            tags=tags,
        )
        self.forward = getattr(torch.ops.widekernel, name).default
        self.backward = getattr(torch.ops.widekernel, f"{name}_backward").default
        _library.impl(self.forward, self._run_forward, "CompositeExplicitAutograd")
        _library.impl(self.backward, self._run_backward, "CompositeExplicitAutograd")
        torch.library.register_fake(self.forward, self._fake_forward, lib=_library)
        torch.library.register_fake(self.backward, self._fake_backward, lib=_library)
        torch.library.register_autograd(self.forward, self._differentiate, setup_context=self._save, lib=_library)

    @abstractmethod
    def mismatch(self, operands: Operands, options: Any) -> str | None:
        """What is wrong with the arguments."""

    @abstractmethod
    def unsupported_reason(self, operands: Operands, options: Any) -> str | None:
        """Why the kernels cannot take sound arguments."""

    @abstractmethod
    def definition(self, operands: Operands, options: Any) -> Tensor: ...

    @abstractmethod
    def results(self, operands: Operands, options: Any) -> list[Form]:
        """Of the output and the extras."""

    @abstractmethod
    def bind(self, operands: Operands, options: Any, gpu: Gpu) -> Passes:
        """It gets either all operands or those `for_backward`."""

    def gradient_form(self, operands: Operands, index: int, options: Any) -> Form:
        """Maps have the input's layout, and parameters are contiguous."""
        operand, first = operands[index], operands[0]
        return Form(operand.shape, operand.dtype, operand.dim() == first.dim() and is_channels_last(first))

    def for_backward(self, operands: Operands, options: Any) -> Operands:
        """With `None` for the operands that the gradients do not depend on."""
        return operands

    def summand(self, operands: Operands, options: Any) -> int | None:
        """The place of an operand that is only added to the output, and so has the output's gradient."""
        return None

    def forget(self) -> None:
        """Drops what is bound, so that the next calls are planned anew."""
        self.bindings.clear()
        self._passes.clear()

    def traced(self, operands: Operands, options: Any) -> Tensor:
        return self.forward(*packed(operands), *options)[0]

    def __call__(self, operands: Operands, options: Any, backend: str | None) -> Tensor:
        """As a public function: checks the arguments, and follows `backend`."""
        backend = backends.requested(backend)
        if backend in backends.WITH_OUR_KERNELS and (output := self.attempt(operands, options)) is not None:
            return output
        if mismatch := self.mismatch(operands, options):
            raise InputError(mismatch)
        if backend == "custom" and not operands[0].is_meta:
            reason = self._any_unsupported_reason(operands, options) or "a tracer or torch.func is active"
            raise KernelUnavailableError(f"backend 'custom' cannot run {self.name}: {reason}")
        backends.note_definition()
        return self.definition(operands, options)

    def attempt(self, operands: Operands, options: Any) -> Tensor | None:
        """The result of the kernels, or `None` if they cannot give it."""
        if modes.is_eager(*operands):
            call = self.bindings(operands, options)
            return None if call is None else binding.run(call, operands)
        # What is exported or traced should load without us.
        if torch.jit.is_tracing() or modes.is_transformed() or torch_internals.is_exporting():
            return None
        if not torch.compiler.is_compiling() and torch.overrides.has_torch_function(operands):
            return None
        if self.mismatch(operands, options) or self._any_unsupported_reason(operands, options):
            return None
        return self.traced(operands, options)

    def gradients(
        self, grad_output: Tensor, operands: Operands, extras: Operands, needed: Sequence[bool], options: Any
    ) -> list:
        """Through operators that autograd and tracers can follow. `operands` are those `for_backward`."""
        wanted = [need and operand is not None for need, operand in zip(needed, operands, strict=True)]
        if not any(wanted):
            return [None] * len(operands)
        if not torch.is_grad_enabled():
            return unpacked(self.backward(grad_output, list(extras), wanted, *packed(operands), *options), wanted)
        # Through fresh views, or a residual's gradient would include what reaches it by way of the input.
        views: list = [None if operand is None else operand.view_as(operand) for operand in operands]
        sources = [view for view, want in zip(views, wanted, strict=True) if want]
        with torch_internals.DisableAutocast():
            output = self.definition(views, options)
        return unpacked(torch.autograd.grad(output, sources, grad_output, create_graph=True), wanted)

    def _any_unsupported_reason(self, operands: Operands, options: Any) -> str | None:
        input = operands[0]
        reason = device_unsupported_reason(input.device, input.dtype, getattr(options, "dtype", input.dtype))
        return reason or self.unsupported_reason(operands, options)

    def _bind_call(self, operands: Operands, options: Any) -> "BoundCall | None":
        if self.mismatch(operands, options) or self._any_unsupported_reason(operands, options):
            return None
        return BoundCall(self, self._bind_passes(operands, options), operands, options)

    def _bind_passes(self, operands: Operands, options: Any) -> Passes:
        if reason := self._any_unsupported_reason(operands, options):
            raise KernelUnavailableError(f"{self.name} cannot run: {reason}")
        gpu = runtime.gpu_for(operands[0].device)
        if operands[0].numel():
            return self.bind(operands, options, gpu)
        kept = self.for_backward(operands, options)
        forms = [None if each is None else self.gradient_form(kept, at, options) for at, each in enumerate(kept)]
        return _EmptyPasses(self.results(operands, options), forms, gpu)

    def _arguments(self, tensors: list[Tensor], present: list[bool], *options: Any) -> tuple[list, Any]:
        hashable = (tuple(option) if isinstance(option, list) else option for option in options)
        return unpacked(tensors, present), self._options(*hashable)

    def _run_forward(self, *arguments: Any) -> list[Tensor]:
        operands, options = self._arguments(*arguments)
        call = self.bindings(operands, options)
        if call is None and (mismatch := self.mismatch(operands, options)):
            raise InputError(mismatch)
        backends.hold_for_recomputation()  # for compiled code inside an eager checkpoint
        backends.note_run("custom")
        return list((call.passes if call else self._passes(operands, options)).forward(operands))

    def _run_backward(self, grad_output: Tensor, extras: list[Tensor], needed: list[bool], *arguments: Any) -> list:
        operands, options = self._arguments(*arguments)
        backends.note_run("custom")
        return packed(self._passes(operands, options).backward(grad_output, operands, extras, needed))[0]

    def _fake_forward(self, *arguments: Any) -> list[Tensor]:
        operands, options = self._arguments(*arguments)
        return [_empty(operands[0], form) for form in self.results(operands, options)]

    def _fake_backward(self, grad_output: Tensor, extras: list[Tensor], needed: list[bool], *arguments: Any) -> list:
        operands, options = self._arguments(*arguments)
        forms = (self.gradient_form(operands, index, options) for index, need in enumerate(needed) if need)
        return [_empty(grad_output, form) for form in forms]

    def _save(self, ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
        operands, ctx.options = self._arguments(*inputs)
        ctx.present, ctx.summand = inputs[1], self.summand(operands, ctx.options)
        ctx.needed = [operand is not None and operand.requires_grad for operand in operands]
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*self.for_backward(operands, ctx.options), *output[1:])

    def _differentiate(self, ctx: Any, grad_outputs: list[Tensor]) -> tuple:
        saved, count = ctx.saved_tensors, len(ctx.present)
        gradients = self.gradients(grad_outputs[0], saved[:count], saved[count:], ctx.needed, ctx.options)
        if ctx.summand is not None and ctx.needed[ctx.summand]:
            gradients[ctx.summand] = grad_outputs[0]
        given = [gradient for gradient, present in zip(gradients, ctx.present, strict=True) if present]
        return given, None, *(None for _ in ctx.options)


class BoundCall:
    """A `binding.Call`."""

    def __init__(self, operator: FusedOperator, passes: Passes, operands: Operands, options: Any) -> None:
        self.operator, self.passes, self.options = operator, passes, options
        self._is_new = True
        self._count, self._summand = len(operands), operator.summand(operands, options)
        # A channels-last kernel differs only in the strides of its axes of length 1, but DDP warns of that.
        self._own_strides = {
            place: each.stride()
            for place, each in enumerate(operands)
            if place
            and isinstance(each, Parameter)
            and each.is_contiguous()
            and place != self._summand
            and each.stride() != dense_strides(each.shape, False)
        }

    def forward(self, operands: Operands, needed: Sequence[bool] | None) -> tuple[Tensor, Operands]:
        if self._is_new and needed is not None:
            self._is_new = False
            self.passes.compile_ahead(needed)
        output, *extras = self.passes.forward(operands)
        backends.note_run("custom")
        return output, () if needed is None else (*self.operator.for_backward(operands, self.options), *extras)

    def backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        gradients = self.passes.backward(grad_output, saved[: self._count], saved[self._count :], needed)
        backends.note_run("custom")
        for place, strides in self._own_strides.items():
            if needed[place]:
                gradients[place].as_strided_(gradients[place].shape, strides)
        return self._with_summand(gradients, grad_output)

    def traced_backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        operands, extras = saved[: self._count], saved[self._count :]
        gradients = self.operator.gradients(grad_output, operands, extras, needed, self.options)
        return self._with_summand(gradients, grad_output)

    def _with_summand(self, gradients: list, grad_output: Tensor) -> Gradients:
        if self._summand is not None:
            gradients[self._summand] = grad_output
        return gradients


class _EmptyPasses(Passes):
    """For an input without elements: nothing to launch, and parameters have a gradient of zero."""

    def __init__(self, results: Sequence[Form], gradients: Sequence[Form | None], gpu: Gpu) -> None:
        self._results, self._gradients, self._gpu = results, gradients, gpu

    def forward(self, operands: Operands) -> tuple[Tensor, ...]:
        return tuple(self._gpu.empty(*form).zero_() for form in self._results)

    def backward(self, grad_output: Tensor, operands: Operands, extras: Operands, needed: Sequence[bool]) -> list:
        pairs = zip(self._gradients, needed, strict=True)
        return [self._gpu.empty(*form).zero_() if need and form else None for form, need in pairs]


@torch_internals.run_while_tracing
def device_unsupported_reason(device: torch.device, *dtypes: torch.dtype) -> str | None:
    return runtime.unsupported_reason(device, *dtypes)


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.dim() > 3 and layout.is_channels_last(tensor.shape, tensor.stride())


def packed(operands: Operands) -> tuple[list[Tensor], list[bool]]:
    return [operand for operand in operands if operand is not None], [operand is not None for operand in operands]


def unpacked(tensors: Sequence[Any], present: Sequence[bool]) -> list:
    remaining = iter(tensors)
    return [next(remaining) if here else None for here in present]


def _empty(like: Tensor, form: Form) -> Tensor:
    return like.new_empty_strided(form.shape, dense_strides(form.shape, form.channels_last), dtype=form.dtype)
