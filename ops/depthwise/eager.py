"""A depthwise convolution, transposed or not, on ordinary tensors, as a `binding.Call`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .. import backends, binding, layout, modes, torch_internals
from ..binding import Gradients, Operands
from ..norm.cuda import channel_sums
from ..norm.operator import Form
from . import arguments, cuda, definition, operator, widening
from .dispatch import Convolution


class _Call:
    def __init__(self, operands: Operands, options: tuple) -> None:
        window, self._backend, self._autocast_device, *_ = options
        input, weight, bias = operands
        with torch.no_grad():
            cast = modes.autocast(self._autocast_device, *operands) if self._autocast_device else operands
        shapes = operator.forward_shapes(*cast)
        channels_last = layout.is_channels_last(input.shape, input.stride())
        self._options = arguments.check_window(input.dim() - 2, window)
        self._is_transposed = arguments.is_transposed(window)
        if self._is_transposed:
            arguments.check_shapes(*shapes, transposed=True)
            geometry = arguments.transposed_geometry(input.shape, weight.shape, self._options, channels_last)
        else:
            stride, padding, dilation = window
            geometry = arguments.checked_geometry(*shapes, stride, padding, dilation, channels_last)
        self._widens = self._is_transposed and geometry.output_shape != input.shape
        self._dtype, offered = cast[0].dtype, weight.dtype if bias is None or bias.dtype == weight.dtype else None
        self._convolution = Convolution(geometry, self._dtype, input.device, self._backend, offered)
        self._channel_sums: Callable[[Tensor], Tensor] | None = None
        self._is_new = True
        self._casts_input = input.dtype != self._dtype
        self._casts_weight = self._convolution.weight_dtype != offered
        # A channels-last weight differs only in the stride of its axis of length 1, but DDP warns of that.
        differs = weight.is_contiguous() and weight.stride() != self._convolution.weight_strides
        self._weight_strides = weight.stride() if differs and weight.shape[1] == 1 else None

    def __call__(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self._convolution.is_plain_pytorch:
            backends.note_run("torch")
            output = definition.for_window(self._options)(input, weight, bias, *self._options)
            return output.contiguous(memory_format=self._convolution.memory_format)
        if self._casts_input:
            input = input.to(self._dtype)
        if self._casts_weight:
            weight, bias = modes.autocast(self._autocast_device, weight, bias)
        if self._widens:
            input, _ = widening.padded(input, self._options)
            input, weight = widening.multiplied(input, weight, self._convolution.geometry.channels_last)
        return binding.run(self, (input, weight, bias))

    def forward(self, operands: Operands, needed: Sequence[bool] | None) -> tuple[Tensor, Operands]:
        input, weight, bias = operands
        if self._is_new and needed is not None:
            self._compile_ahead(needed)
        saved = () if needed is None else (input if needed[1] else None, weight if needed[0] else None)
        run = self._convolution.input_gradient if self._is_transposed else self._convolution.forward
        return run(input, weight, bias), saved

    def backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        (input, weight), convolution = saved, self._convolution
        if needed[0] and needed[1]:
            grad_output = layout.dense(grad_output, convolution.memory_format)  # one copy at most, for both
        grad_input = None
        if needed[0]:
            run = convolution.forward if self._is_transposed else convolution.input_gradient
            grad_input = run(grad_output, weight, None)
        grad_weight = self._weight_gradient(input, grad_output) if needed[1] else None
        return grad_input, grad_weight, self._bias_gradient(grad_output) if needed[2] else None

    def _compile_ahead(self, needed: Sequence[bool]) -> None:
        self._is_new, passes = False, self._convolution.passes
        if isinstance(passes, cuda.Passes) and self._convolution.geometry.batch:
            passes.compile_ahead(needed[0] and self._is_transposed, needed[0] and not self._is_transposed, needed[1])

    def _weight_gradient(self, input: Tensor, grad_output: Tensor) -> Tensor:
        maps = (grad_output, input) if self._is_transposed else (input, grad_output)
        gradient = self._convolution.weight_gradient(*maps)
        return gradient.as_strided_(gradient.shape, self._weight_strides) if self._weight_strides else gradient

    def _bias_gradient(self, grad_output: Tensor) -> Tensor:
        convolution = self._convolution
        if not isinstance(convolution.passes, cuda.Passes):
            return operator.bias_gradient(grad_output, convolution.weight_dtype)
        if self._channel_sums is None:
            form = Form(grad_output.shape, self._dtype, convolution.geometry.channels_last)
            self._channel_sums = channel_sums(form, convolution.weight_dtype, convolution.passes.gpu)
        return self._channel_sums(layout.dense(grad_output, convolution.memory_format))

    def traced_backward(self, grad_output: Tensor, saved: Operands, needed: Sequence[bool]) -> Gradients:
        (input, weight), g = saved, self._convolution.geometry
        options = (g.stride, self._options[1], g.dilation, g.channels_last, self._backend)
        grad_input = grad_weight = None
        if needed[0] and self._is_transposed:
            grad_input = operator.forward(grad_output, weight.to(self._dtype), None, *options)
        elif needed[0]:
            grad_input = operator.input_gradient(grad_output, weight.to(self._dtype), g.input_shape, *options)
        if needed[1]:
            maps = (grad_output, input) if self._is_transposed else (input, grad_output)
            grad_weight = operator.weight_gradient(*maps, g.kernel, *options)
        return grad_input, grad_weight, operator.bias_gradient(grad_output) if needed[2] else None


bindings = binding.Bindings(_Call)


def depthwise_conv(input: Tensor, weight: Tensor, bias: Tensor | None, window: tuple, backend: str) -> Tensor:
    """`input` has a batch axis, and `window` is what `arguments.check_window` takes."""
    try:
        hash(window)
    except TypeError:  # a list cannot be a key
        window = arguments.check_window(input.dim() - 2, window)
        window = (window[0], arguments.as_argument(window[1]), *window[2:])
    device_type = "cuda" if input.is_cuda else input.device.type
    autocast = (
        (device_type, torch.get_autocast_dtype(device_type)) if torch.is_autocast_enabled(device_type) else (None,)
    )
    # The types, since 1.0 is an error although it equals 1.
    settings = torch_internals.cudnn_enabled(), *map(type, window)
    return bindings((input, weight, bias), (window, backend, *autocast, settings))(input, weight, bias)
