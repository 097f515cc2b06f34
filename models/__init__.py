"""Models. Importing this package registers the classifiers with timm."""

from .checkpoint import Checkpoint, Description, read_checkpoint
from .csn import CSN
from .factory import create_model, load_model
from .flash_internimage import FlashInternImage
from .folding import merge_for_inference
from .frame_interpolator import FrameInterpolator
from .growth import grow_kernels
from .inference import FastInference
from .replknet import RepLKNet
from .replknet3d import RepLKNet3d
from .sepconv import SepConv
from .sepconv_lite import SepConvLite
from .sepconv_plus import SepConvPlus
from .slak import SLaK
from .trained import TrainedClassifier, load_classifier
from .unireplknet import UniRepLKNet
from .x3d import X3D

__all__ = [
    "CSN",
    "X3D",
    "Checkpoint",
    "Description",
    "FastInference",
    "FlashInternImage",
    "FrameInterpolator",
    "RepLKNet",
    "RepLKNet3d",
    "SLaK",
    "SepConv",
    "SepConvLite",
    "SepConvPlus",
    "TrainedClassifier",
    "UniRepLKNet",
    "create_model",
    "grow_kernels",
    "load_classifier",
    "load_model",
    "merge_for_inference",
    "read_checkpoint",
]
