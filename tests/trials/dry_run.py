"""Finds out what the passes would launch, without memory or compilers."""

import torch
from widekernel.ops.depthwise import cuda
from widekernel.ops.runtime.plan import Gpu

PASSES = ("forward", "input_gradient", "weight_gradient")


class RecordingGpu(Gpu):
    def __init__(self, properties):
        self.properties = properties
        self.launches = []

    def empty(self, shape, dtype, channels_last=False):
        return torch.empty(shape, dtype=dtype, device="meta")

    def launch(self, launch, *tensors):
        self.launches.append(launch)


def run_pass(name, geometry, tensors, gpu):
    input, weight, bias, grad_output = tensors
    operands = {
        "forward": (input, weight, bias),
        "input_gradient": (grad_output, weight),
        "weight_gradient": (input, grad_output),
    }
    return getattr(cuda.Passes(geometry, input.dtype, weight.dtype, gpu), name)(*operands[name])


def launches(name, geometry, dtype, properties, weight_dtype=None):
    """Of one pass, helper kernels included."""
    gpu = RecordingGpu(properties)
    shapes = (geometry.input_shape, geometry.weight_shape, geometry.weight_shape[:1], geometry.output_shape)
    dtypes = (dtype, weight_dtype or dtype, weight_dtype or dtype, dtype)
    run_pass(name, geometry, list(map(gpu.empty, shapes, dtypes)), gpu)
    return gpu.launches
