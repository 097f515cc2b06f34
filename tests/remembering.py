"""Remembers results that the tests' hundreds of runs and exports would work out again, in half of their time."""

import io
import math
import os
import pickle
from functools import cache

import hydra
from lightning.fabric.utilities import registry
from omegaconf import OmegaConf
from torch.onnx._internal._lazy_import import onnxscript_apis
from widekernel.training.engine import curves


def remember_results(monkeypatch):
    monkeypatch.setattr(OmegaConf, "load", _parsing_each_text_once(OmegaConf.load))
    monkeypatch.setattr(hydra, "compose", _composing_each_command_once(hydra.compose))
    monkeypatch.setattr(curves, "draw_curves", _drawing_each_form_once(curves.draw_curves))
    monkeypatch.setattr(registry, "entry_points", cache(registry.entry_points))  # each Trainer scans all packages
    # Each export to ONNX parses the source of every operator's translation.
    monkeypatch.setattr(onnxscript_apis, "get_torchlib_ops", cache(onnxscript_apis.get_torchlib_ops))


def _parsing_each_text_once(load):
    parsed = {}

    def load_once(file):
        if not isinstance(file, io.TextIOBase):
            return load(file)
        if (text := file.read()) not in parsed:
            file.seek(0)
            parsed[text] = pickle.dumps(load(file))
        return pickle.loads(parsed[text])  # much faster than a deep copy

    return load_once


def _composing_each_command_once(compose):
    composed = {}

    def compose_once(name, overrides, **options):
        if any("hydra" in each for each in overrides):  # these bring in a test's own files and environment
            return compose(name, overrides, **options)
        if (key := repr((name, overrides, options))) not in composed:
            composed[key] = pickle.dumps(compose(name, overrides, **options))
        config = pickle.loads(composed[key])
        config.hydra.runtime.cwd = os.getcwd()
        return config

    return compose_once


def _drawing_each_form_once(draw):
    """A run gets the picture of an earlier one whose curves differ only in their finite values."""
    pictures = {}

    def draw_once(panels, best_step, file):
        form = [
            (name, split, [step if math.isfinite(value) else (step, value) for step, value in curve.items()])
            for name, splits in panels.items()
            for split, curve in splits.items()
        ]
        if (key := repr((form, best_step))) not in pictures:
            draw(panels, best_step, picture := io.BytesIO())
            pictures[key] = picture.getvalue()
        file.write(pictures[key])

    return draw_once
