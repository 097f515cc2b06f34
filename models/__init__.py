"""Models. Importing this package registers the classifiers with timm."""

from .checkpoint import Checkpoint, Description, read_checkpoint
from .factory import create_model, load_model
from .folding import merge_for_inference
from .frame_interpolator import FrameInterpolator
from .growth import grow_kernels
from .replknet import RepLKNet
from .sepconv import SepConv
from .sepconv_lite import SepConvLite
from .sepconv_plus import SepConvPlus
from .slak import SLaK
from .trained import TrainedClassifier, load_classifier
from .unireplknet import UniRepLKNet

__all__ = [
    "Checkpoint",
    "Description",
    "FrameInterpolator",
    "RepLKNet",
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
