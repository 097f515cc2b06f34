"""Keeps released module paths and names importable, for programs and for pickles, which store each class's module."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# From a released path under `widekernel` to the module that took its place.
MOVES = {
    "media.clip": "media.video.clip",
    "media.colour": "media.video.colour",
    "media.confusion_picture": "media.plots.confusion_matrix",
    "media.cuts": "media.interpolation.cuts",
    "media.field_picture": "media.plots.receptive_fields",
    "media.folder_reader": "media.video.folder_reader",
    "media.folder_writer": "media.video.folder_writer",
    "media.fonts": "media.plots.fonts",
    "media.formats": "media.video.formats",
    "media.idx": "media.image.idx",
    "media.images": "media.image.images",
    "media.interpolation": "media.interpolation.pipeline",
    "media.listing": "media.files.listing",
    "media.making": "media.interpolation.synthesis",
    "media.planes": "media.video.planes",
    "media.publishing": "media.files.publishing",
    "media.request": "media.interpolation.request",
    "media.retiming": "media.interpolation.retiming",
    "media.seeking": "media.video.seeking",
    "media.sound": "media.video.sound",
    "media.spreadsheet": "media.files.spreadsheet",
    "media.stills": "media.image.stills",
    "media.survey": "media.video.probe",
    "media.tracks": "media.video.tracks",
    "media.video_reader": "media.video.video_reader",
    "media.video_writer": "media.video.video_writer",
    "models.capture": "ops.runtime.capture",
    "models.checkpoint": "models.checkpoints.checkpoint",
    "models.classifier": "models.image.classifier",
    "models.clip_norm": "ops.norm.module",
    "models.clip_resnet": "models.video.clip_resnet",
    "models.clips": "models.video.clips",
    "models.csn": "models.video.csn",
    "models.download": "models.checkpoints.download",
    "models.flash_internimage": "models.image.flash_internimage",
    "models.folding": "models.deploy.folding",
    "models.frame_interpolator": "models.interpolation.frame_interpolator",
    "models.frames": "models.interpolation.frames",
    "models.fusion": "ops.norm.fusion",
    "models.growth": "models.layers.growth",
    "models.inference": "models.deploy.inference",
    "models.interpolators": "models.interpolation.interpolators",
    "models.loading": "models.checkpoints.loading",
    "models.matrix_product": "models.layers.matrix_product",
    "models.merging": "models.layers.merging",
    "models.motion": "models.interpolation.motion",
    "models.onnx_export": "models.deploy.onnx_export",
    "models.records": "models.checkpoints.records",
    "models.replay": "models.interpolation.replay",
    "models.replknet": "models.image.replknet",
    "models.replknet3d": "models.video.replknet3d",
    "models.sepconv": "models.interpolation.sepconv",
    "models.sepconv_lite": "models.interpolation.sepconv_lite",
    "models.sepconv_plus": "models.interpolation.sepconv_plus",
    "models.slak": "models.image.slak",
    "models.tiling": "models.interpolation.tiling",
    "models.trained": "models.deploy.trained",
    "models.unireplknet": "models.image.unireplknet",
    "models.x3d": "models.video.x3d",
    "ops.norm.eager": "ops.norm.batch",
    "training.augmentation": "training.tasks.augmentation",
    "training.averaging": "training.callbacks.averaging",
    "training.checkpointing": "training.callbacks.checkpointing",
    "training.class_report": "training.tasks.class_report",
    "training.classification": "training.tasks.classification",
    "training.config": "training.config.schema",
    "training.data.clip_config": "training.data.video.clip_config",
    "training.data.clip_views": "training.data.video.clip_views",
    "training.data.clips": "training.data.video.clips",
    "training.data.fashion_mnist": "training.data.image.fashion_mnist",
    "training.data.footage": "training.data.interpolation.footage",
    "training.data.generated_clips": "training.data.video.generated_clips",
    "training.data.generated_motion": "training.data.interpolation.generated_motion",
    "training.data.images": "training.data.image.images",
    "training.data.interpolation": "training.data.interpolation.samples",
    "training.data.preprocessing": "training.data.image.preprocessing",
    "training.data.shards": "training.data.image.shards",
    "training.data.stored_videos": "training.data.video.stored_videos",
    "training.data.synthetic": "training.data.image.synthetic",
    "training.data.textures": "training.data.interpolation.textures",
    "training.data.triplets": "training.data.interpolation.triplets",
    "training.data.video_lists": "training.data.video.video_lists",
    "training.graphs": "ops.runtime.graphs",
    "training.interpolation": "training.tasks.interpolation",
    "training.loaders": "training.engine.loaders",
    "training.optimization": "training.engine.optimization",
    "training.overrides": "training.config.overrides",
    "training.progress": "training.callbacks.progress",
    "training.ranks": "training.engine.ranks",
    "training.resuming": "training.engine.resuming",
    "training.run_folder": "training.engine.run_folder",
    "training.run_log": "training.engine.run_log",
    "training.seeding": "training.engine.seeding",
    "training.speed": "training.engine.speed",
    "training.task": "training.tasks.task",
    "training.tasks": "training.tasks.registry",
    "training.trainer": "training.engine.trainer",
    "training.video_classification": "training.tasks.video_classification",
}

# By present module, from a released name to the present one. Such a module sets `__getattr__` to `attributes_of`.
RENAMES: dict[str, dict[str, str]] = {
    "media.image.images": {
        "PICTURE_SUFFIXES": "IMAGE_SUFFIXES",
        "UnreadablePicture": "UnreadableImage",
        "is_picture": "is_image",
        "list_pictures": "list_images",
        "read_picture": "read_image",
    },
    "media.interpolation.synthesis": {"Maker": "Synthesiser"},
    "media.video.probe": {"survey": "probe"},
    "models.checkpoints.records": {"picture_preprocessing": "image_preprocessing"},
    "models.receptive_field": {"cloud_pictures": "cloud_images"},
    "ops.dcnv4.cpu": {"obstacle": "unsupported_reason"},
    "ops.dcnv4.cuda": {"obstacle": "unsupported_reason"},
    "ops.depthwise.cpu": {"obstacle": "unsupported_reason"},
    "ops.depthwise.cuda": {"obstacle": "unsupported_reason"},
    "ops.depthwise.plans.helpers": {"sum_shares": "sum_splits"},
    "ops.norm.module": {"ClipBatchNorm": "BatchNorm3d"},
    "ops.runtime.cache": {"write_obstacle": "unwritable_reason"},
    "ops.runtime.cpp": {"library_or_obstacle": "library_or_reason", "obstacle": "unsupported_reason"},
    "ops.runtime.gpu": {"obstacle": "unsupported_reason"},
    "ops.runtime.plan": {"Card": "GpuProperties"},
    "ops.sepconv.cpu": {"obstacle": "unsupported_reason"},
    "ops.sepconv.cuda": {"obstacle": "unsupported_reason"},
    "training.data.catalogue": {"PICTURES": "IMAGES"},
    "training.data.interpolation.generated_motion": {"Dice": "RandomTensors"},
    "training.data.splitting": {"HELD_OUT_SHARE": "HELD_OUT_FRACTION"},
    "training.erf": {"SHARES": "FRACTIONS", "sample_pictures": "sample_images"},
    "training.predict": {"find_pictures": "find_images"},
}


class _MovedModules:
    """An import finder and loader. It is asked last, so a package that took an old module's name is found first."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader) if _new_name(name) else None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        # One module under both names, so that classes, caches and patches exist once.
        sys.modules[module.__name__] = import_module(_new_name(module.__name__))


def install() -> None:
    sys.meta_path.append(_MovedModules())


def attributes_of(module: str) -> Callable[[str], Any]:
    """A module's `__getattr__`. It finds renamed names, moved submodules, and the names of a module it replaced."""

    def find(name: str) -> Any:
        if renamed := RENAMES.get(module.removeprefix("widekernel."), {}).get(name):
            return getattr(sys.modules[module], renamed)
        if moved := _new_name(f"{module}.{name}"):
            return import_module(moved)
        if (replaced := _new_name(module)) and not name.startswith("__") and not find_spec(f"{module}.{name}"):
            return getattr(import_module(replaced), name)
        raise AttributeError(f"module {module!r} has no attribute {name!r}")

    return find


def _new_name(name: str) -> str:
    """Empty unless the module has moved."""
    root, _, path = name.partition(".")
    return f"{root}.{MOVES[path]}" if root == "widekernel" and path in MOVES else ""
