"""Finds the source of labelled videos that the config names, and reads views of them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ....errors import InputError
from ...engine.loaders import UnreadableSample
from ..catalogue import make_splits
from ..class_folders import read_class_folders
from ..label_lists import read_label_lists
from ..labelled import LabelledImages, Splits, sample_name
from ..splitting import Purpose, existing_root
from .clip_config import ClipDataConfig
from .clip_views import Video
from .generated_clips import MIN_FRAMES, generated_splits
from .stored_videos import VIDEOS, StoredVideos, UnreadableVideo
from .video_lists import VideoListParser

# Checkpoints record these names, so they never change.
GENERATED = "generated_clips"
SOURCES = (GENERATED, "video_folder", "video_list", "kinetics")


def read_video_splits(config: ClipDataConfig, class_names: list[str] | None, for_training: bool) -> Splits:
    """As `read_splits` does for images."""
    if config.name not in SOURCES:
        raise InputError(f"unknown data.name {config.name!r} for videos; choose from {', '.join(SOURCES)}")
    if config.name == GENERATED:
        if config.root:
            raise InputError(f"data={GENERATED} reads no files; for data.root add data=video_folder or data=video_list")
        if config.frames and config.frames < MIN_FRAMES:
            raise InputError(f"data.frames must be {MIN_FRAMES} or more for a clip to show a turn, got {config.frames}")
        return generated_splits()
    root = existing_root(config.root)
    purpose: Purpose = "train" if for_training else "validate" if config.held_out else "score"
    if config.name == "video_folder":
        catalogue = read_class_folders(root, purpose, VIDEOS)
    else:
        parser = VideoListParser(config.videos, config.path_column)
        catalogue = read_label_lists(root, purpose, config.videos, config.label_column, VIDEOS, parser)
    return make_splits(catalogue, purpose, class_names, StoredVideos, config.val_fraction)


@dataclass
class VideoViews:
    """One sample for each video, whatever the number of views that `read` takes from it."""

    videos: LabelledImages
    read: Callable[[Video], Tensor]
    shuffle_frames: bool
    weights: Any = None

    def __len__(self) -> int:
        return len(self.videos)

    def name(self, index: int) -> str:
        return sample_name(self.videos, index)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        try:
            video, label = self.videos[index]
            views = self.read(video)
        except UnreadableVideo as error:
            raise UnreadableSample(str(error)) from error
        return views[..., torch.randperm(views.shape[-3]), :, :] if self.shuffle_frames else views, label
