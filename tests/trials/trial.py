"""One case in one dtype and layout, with the plans to run it under, on the emulator or on a GPU."""

import contextlib
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from accuracy import assert_close_to_exact
from depthwise_cases import Case, memory_format
from widekernel.ops.depthwise.plans import choice, direct
from widekernel.ops.runtime.plan import GpuProperties

from .dry_run import PASSES, launches, run_pass
from .tiling_picks import picks

RESULT_OF = dict(zip(PASSES, ("output", "grad_input", "grad_weight"), strict=True))


class Step(NamedTuple):
    """One pass. Without a plan, it runs under the one that the product chooses."""

    name: str
    plan: choice.Plan | None = None

    def planned(self):
        return mock.patch.object(choice, self.name, return_value=self.plan) if self.plan else contextlib.nullcontext()


class Trial(NamedTuple):
    case: Case
    dtype: torch.dtype
    channels_last: bool
    properties: GpuProperties
    picks_tilings: bool = False  # runs each pass under several of its candidate tilings
    transposes: bool = False  # even where the product would not
    stacks: bool = False  # as the direct kernels do in a large channels-last map
    weight_dtype: torch.dtype | None = None

    def __str__(self):
        layout = "channels_last" if self.channels_last else "contiguous"
        return f"{self.case.name}-{str(self.dtype).removeprefix('torch.')}-{layout}"

    @property
    def geometry(self):
        return self.case.geometry(self.channels_last)

    def tensors(self):
        tensors = self.case.tensors(self.dtype, self.channels_last)
        if self.weight_dtype:
            return tensors._replace(
                weight=tensors.weight.to(self.weight_dtype), bias=tensors.bias.to(self.weight_dtype)
            )
        return tensors

    def result_dtype(self, step):
        return self.weight_dtype if self.weight_dtype and step.name == "weight_gradient" else self.dtype

    def picks(self, name):
        return picks(name, self.geometry, self.dtype, self.properties)

    def steps(self):
        if self.picks_tilings:
            return [Step(name, pick.plan) for name in PASSES for pick in self.picks(name)]
        if self.stacks:
            with mock.patch.object(direct, "FEWEST_STACKED", 0):
                problem = self.geometry, self.dtype, self.properties
                return [Step(name, getattr(choice, name).__wrapped__(*problem)) for name in PASSES]
        return [self._transposing(name) if self.transposes else Step(name) for name in PASSES]

    def _transposing(self, name):
        choose = getattr(choice, name)
        if choose(self.geometry, self.dtype, self.properties).transposes:
            return Step(name)
        return Step(name, choose(self.case.geometry(), self.dtype, self.properties)._replace(transposes=True))

    def launches(self, step):
        with step.planned():
            return launches(step.name, self.geometry, self.dtype, self.properties, self.weight_dtype)

    def variants(self):
        return {launch.variant for step in self.steps() for launch in self.launches(step)}

    def run(self, step, tensors, gpu):
        """Takes and gives CPU tensors."""
        device = gpu.empty((0,), self.dtype).device
        operands = [None if tensor is None else tensor.to(device) for tensor in tensors]
        with step.planned():
            return run_pass(step.name, self.geometry, operands, gpu).cpu()


def each(trials):
    return pytest.mark.parametrize("trial", trials, ids=str)


def assert_matches_float64(trial, *gpus):
    tensors = trial.tensors()
    exact = trial.case.exact(tensors)
    for step in trial.steps():
        for gpu in gpus:
            result = trial.run(step, tensors, gpu)
            assert_close_to_exact(result, getattr(exact, RESULT_OF[step.name]), trial.result_dtype(step), str(step))
            channels_last = trial.channels_last and step.name != "weight_gradient"
            assert result.is_contiguous(memory_format=memory_format(result.dim(), channels_last)), step
